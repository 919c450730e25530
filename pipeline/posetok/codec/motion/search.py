"""`--method motion`: where keyframes fall, what the kernels are given, and how well they did."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, combinations, compress, groupby
from typing import Any

import msgspec
import numpy as np

from posetok.body.body import BODY_TOLERANCE_MM, Body
from posetok.body.kinematics import hand_rotation, leftward, rigid_rotation
from posetok.body.rotations import Array, norm, normalized
from posetok.codec.grammar import LEVELS, Errors, Fitted, Grammar, Limits, Search
from posetok.codec.motion import constants as c
from posetok.codec.motion import frames as decoding
from posetok.codec.motion.constants import KEY, PLAIN, RESUME, START
from posetok.codec.motion.frames import Resolved, Restore
from posetok.codec.motion.job import ROW, TUNINGS, Batch, Course, Goal, Window, tables
from posetok.codec.motion.layout import Ints, Layout, Mask, Mode, Role, layout_of, vocabulary_of
from posetok.errors import DataError, UsageError
from posetok.pose.geometry import with_carriers
from posetok.pose.track import Windows

LEAST_DEGREES = 7.0
_ROUNDING_MM, _ROUNDING_DEGREES = 0.02, 0.05  # of a tolerance are left for float32 and for angle_of
_ROOM_MM = 14.5  # what a child's own places may add to its parent's error along it
_MISS = 1e4  # in squared tolerances: more than all else that a curve can cost
_MOST_BELOW = 8  # joints that add to a curve's weight
_PATH_SHARE = 0.58  # of the bound, for a root whose error counts in the other joints' too
_LEAP_MM = 500.0  # across frames that show nothing, beyond which the path resumes with a keyframe
# An excerpt's first window lacks the slopes with which it arrived. Where that moves a joint by more
# than this, it gets new knots.
_EXCERPT_MM, _EXCERPT_DEGREES = 18.0, 9.0


class Fitter:
    """The kernels, with their tables and what they remember of the last window."""

    def __init__(
        self, grammar: Grammar, mm: float, degrees: float, knots: int, keeps: bool
    ) -> None:
        body, frames, tuning = grammar.body, grammar.window_frames, TUNINGS[grammar.detail]
        self._words, self._grammar = vocabulary_of(body), grammar
        layout, thinning = self._words.layout, LEVELS[grammar.detail].thinning
        self._tables = tables(layout, thinning, grammar.rotations)
        joints, self.curves, *_ = self._tables
        self.bounds = mm * (np.array(body.tolerances_mm) / (BODY_TOLERANCE_MM * body.size))
        joints["bound"] = self.bounds - _ROUNDING_MM
        limbs = [layout.limbs[curve.joint] & ~layout.finger_bits for curve in layout.curves]
        below = np.clip([limb.bit_count() - 1 for limb in limbs], 0, _MOST_BELOW)
        weights = 1 + tuning.limb_weight * below
        weights[: c.PATH_CURVES] = tuning.path_weight
        self.curves["price"] = tuning.price * mm * mm / weights[: len(self.curves)]
        radians = (degrees - _ROUNDING_DEGREES) * np.pi / 180
        # The built-in bodies' bound is on the pose about the root, and on the root's path.
        in_world = not body.is_built_in
        stride = 3 * frames // 32  # of eight samples, over three quarters of the next window
        foresight = tuning.foresight * (stride > 0 and not keeps)
        self.goal = Goal.new(
            frames=frames,
            most_knots=min(knots, frames),
            miss=_MISS * mm * mm,
            tuning=tuning._replace(slip_price=tuning.slip_price * mm, foresight=foresight),
            polishes=thinning > 1,
            keeps=keeps,
            in_world=in_world and not keeps,
            # The search bounds a chord, which is notably shorter than its arc only at wide angles.
            most_radians=radians * min(1.004 - radians * radians / 24, 1),
            first_child_limit=1 / (np.square(mm - _ROUNDING_MM) - _ROOM_MM * _ROOM_MM),
            times=np.cumsum([1] * frames + [stride] * (ROW - frames)),
        )
        self.course = Course.new(
            path_bound=max(_PATH_SHARE * mm, 13.5) if in_world else mm - _ROUNDING_MM,
            no_travel_id=self._words.id_of(Role.NO_TRAVEL),
            turn_id=self._words.id_of(Role.TURN),
            lift_id=self._words.id_of(Role.LIFT, 1),
        )

    def batch(self, windows: Array, poses: Array, turns: Array | None, seen: Mask | None) -> Batch:
        """`poses` and `turns` become NaN wherever the tokens will say nothing."""
        layout, body, (count, frames, joints, _) = self._words.layout, self._words.body, poses.shape
        counts, weights = np.full((count, len(self.curves)), -1), np.ones((count, frames))
        needed = np.full((count, 1, joints), True) if seen is None else with_carriers(seen, body)
        for mode, rows in _modes(windows):
            own = needed[rows]
            own[..., layout.finger_joints] &= mode.fingers
            curves, rotations = layout.wakers(mode)
            counts[rows, : curves.shape[1]] = np.where(own.any(axis=1) @ curves > 0, 0, -1)
            if turns is not None and seen is not None:
                is_untold = np.zeros(turns.shape[:3], np.bool_)
                is_untold[rows] = own.reshape(-1, joints).dot(rotations).reshape(own.shape) == 0
                turns[is_untold] = np.nan
        if seen is not None:
            poses[:, :, 1:][~needed[:, :, 1:]] = np.nan
            weights *= needed[:, :, 0]
        counts[:, : c.PATH_CURVES] = 0
        turns = np.zeros((count, 0, joints, 4)) if turns is None else turns
        kept = np.zeros((*counts.shape, (frames + 1) * self.goal["keeps"][0]), np.int64)
        errors = np.empty((2, count, frames, joints), np.float32)
        most_places = len(self.curves) * (frames + 1) + c.MAX_LEAP_STEPS + 2
        ids = np.empty(2 * most_places * count, np.int32)
        return Batch(windows, poses, turns, weights, counts, kept, errors, ids)

    def fit(self, batch: Batch) -> None:
        # This loads the compiler, whose target a command may still have to set.
        from posetok.codec.motion.fit_windows import fit_windows

        fit_windows(self.goal, self.course, self._tables, batch)

    def ids(self, batch: Batch, seen: Mask | None) -> tuple[Any, Ints]:
        """All the windows' ids in a row, and the (N + 1) offsets at which windows start."""
        windows, offsets = batch.windows, np.append(0, batch.windows["end"])
        id_of, layout, is_keyframe = self._words.id_of, self._words.layout, windows["kind"] != PLAIN
        openings: list[list[int]] = [[] for _ in range(len(windows))]  # header, marks and sight
        for row in np.flatnonzero(is_keyframe).tolist():
            window = windows[row]
            starts = {START: [(Role.START, 0)], RESUME: [(Role.RESUME, window["leap_turn"])]}
            marks = [(Role.HEADER, self._grammar.window_frames), *starts.get(window["kind"], [])]
            if self._grammar.rotations and not layout.always_rotates:
                marks.append((Role.ROTATIONS if window["rotations"] else Role.NO_ROTATIONS, 0))
            if layout.hands and not window["fingers"]:
                marks.append((Role.NO_FINGERS, 0))
            openings[row] = [id_of(*mark) for mark in marks]
        if seen is not None:
            hidden = np.packbits(~seen, axis=2, bitorder="little")
            before = np.roll(hidden.reshape(-1, hidden.shape[2]), 1, axis=0).reshape(hidden.shape)
            before[is_keyframe, 0] = 0
            for row, frame in np.argwhere((before != hidden).any(axis=2)).tolist():
                sets = (int.from_bytes(each[row, frame], "little") for each in (before, hidden))
                absent = 0 if windows["fingers"][row] else layout.finger_bits
                if changes := self._words.sight_changes(*sets, absent):
                    openings[row] += [id_of(Role.FRAME, frame), *changes] if frame else changes
        sizes = [0, *map(len, openings)]
        at = np.repeat(offsets[:-1], sizes[1:])
        ids = np.insert(batch.ids[: offsets[-1]], at, list(chain(*openings)))
        return ids, offsets + np.cumsum(sizes)


def _modes(windows: Array) -> Iterator[tuple[Mode, Mask]]:
    codes = 2 * windows["rotations"] + windows["fingers"]
    for code in sorted(set(codes.tolist())):
        yield Mode(code > 1, code % 2 > 0), codes == code


class MotionSearch(Search):
    def __init__(self, grammar: Grammar, settings: Limits) -> None:
        super().__init__(grammar, settings)
        self._layout = layout_of(grammar.body)
        least = LEAST_DEGREES * LEVELS[grammar.detail].thinning
        if grammar.rotations and settings.tolerance_deg < least:
            raise UsageError(
                f"a tolerance of {settings.tolerance_deg:g}° is too small for motion: its lattice "
                f"alone can turn a joint nearly {least:g}°. Give --tolerance-deg {least:g} or more"
            )

    @cached_property
    def _fitter(self) -> Fitter:
        own = self.settings
        return Fitter(self.grammar, own.bound_mm or 0, own.tolerance_deg, own.most_knots, False)

    def regrouped(self, batches: Iterable[Windows]) -> Iterator[Windows]:
        """Batches that begin at keyframes, with a channel that says how each window starts."""
        frames, every = self.grammar.window_frames, self.settings.keyframe_every
        for _, video in groupby(batches, lambda batch: batch.video_id):
            held: Windows | None = None  # from the last keyframe on
            first_kind = START
            for batch in video:
                if held and len(batch.poses):
                    batch = Windows.joined([held, batch])
                steps = np.diff(batch.window_ids, prepend=-1)
                kinds = np.where(steps == frames, PLAIN, np.where(steps > frames, RESUME, START))
                kinds[1:][(kinds[1:] == PLAIN) & self._breaks(batch)] = RESUME
                kinds[0] = first_kind
                rows = np.arange(len(kinds))
                since = rows - np.maximum.accumulate(np.where(kinds != PLAIN, rows, 0))
                kinds[(since % every == 0) & (kinds == PLAIN)] = KEY
                batch = batch.changed(kind=kinds.astype(np.float32))
                if last := int(np.flatnonzero(kinds)[-1]):
                    yield batch.rows(slice(last))
                held, first_kind = batch.rows(slice(last, None)), kinds[last]
            if held:
                yield held

    def _breaks(self, batch: Windows) -> Mask:
        """Between which windows the modes change, or the path leaps while nothing is seen."""
        modes = self._holdings(batch)
        if self._layout.always_rotates and not modes[:, 1].all():
            raise DataError(
                f"the body {self.grammar.body.name} has hinges, whose angles positions do not "
                "tell. Give a source with rotations, such as rows of joint angles"
            )
        breaks = (modes[1:] != modes[:-1]).any(axis=1)
        if "seen" in batch.channels and "travel" in batch.channels:
            path = batch.channels["travel"]
            ends = _filled(path)[:, [0, -1]]
            is_far = norm(ends[1:, 0] - ends[:-1, 1]) > _LEAP_MM / 1000 * self.grammar.body.size
            breaks |= is_far & np.isnan(path[1:, 0, 0] + path[:-1, -1, 0])
        return np.asarray(breaks)

    def _holdings(self, batch: Windows) -> Mask:
        """(N, 3): whether each window has travel, rotations and fingers."""
        modes, fingers = np.zeros((len(batch.poses), 3), np.bool_), self._layout.finger_joints
        for column, name in enumerate(["travel", "rotations"][: 1 + self.grammar.rotations]):
            if name in batch.channels:
                values = batch.channels[name][..., 0].reshape(len(modes), -1)
                modes[:, column] = np.isfinite(values).any(axis=1)
        if fingers:  # those that a source lacks are NaN, but not unseen
            is_lacking = np.isnan(batch.poses[..., 0]) & (batch.channels.get("seen", 1) > 0)
            modes[:, 2] = ~np.all(is_lacking[..., fingers].any(axis=1), axis=1)
        return modes

    def fit(self, batches: list[Windows]) -> Fitted:
        body, layout, whole = self.grammar.body, self._layout, Windows.joined(batches)
        windows = Window.new(len(whole.poses), kind=whole.channels["kind"])
        windows["travels"], windows["rotations"], windows["fingers"] = self._holdings(whole).T
        given, turns, seen = _given(whole, windows, layout, counts := Counter[str]())
        windows["first_facing"], windows["last_facing"] = _facings(body, given, seen)
        if windows["travels"].any():
            windows["lowest"] = np.where(windows["travels"], _lowest(body, given, seen), 0)
        batch, path = self._fitter.batch(windows, given, turns, seen), given[:, :, 0].copy()
        self._fitter.fit(batch)

        errors = batch.errors[0] * np.float32(body.size)
        errors[:, :, 0] = norm(batch.poses[:, :, 0] - path) * body.size
        if seen is not None:
            errors[~seen] = np.nan
        misses = (errors > self._fitter.bounds * body.size).any(axis=(1, 2))
        if (rows := windows["rotations"]).any():
            degrees = np.degrees(batch.errors[1, rows])
            degrees[np.isnan(errors[rows])] = np.nan
            is_over = (degrees > self.settings.tolerance_deg).any(axis=(1, 2))
            misses[rows] |= is_over
            counts["windows.over_tolerance_deg"] = int(is_over.sum())
            counts["rotations.measured"] = int(np.isfinite(degrees).sum())
            thousandths = np.nansum(np.rint(1000 * degrees), dtype=float)
            counts["rotations.error_millidegrees"] = int(thousandths)
        restores, missed = self._restores(windows, batches, whole), int(misses.sum())

        def measure() -> Errors:
            if (source := whole.channels.get("source")) is None:
                return errors, None
            is_moved = windows["travels"].any() or any("rest" in each.facts for each in batches)
            if not is_moved and np.array_equal(source, whole.poses):
                return errors, errors  # restoring will change nothing
            spans = [restores[at] for at in np.cumsum(windows["kind"] != PLAIN) - 1]
            source_errors = _source_errors(body, batch, spans, source)
            return errors, np.where(np.isnan(errors), errors, source_errors)

        column: list[Any] = [None] * len(windows)
        for key, restore in zip(np.flatnonzero(windows["kind"]).tolist(), restores, strict=True):
            column[key] = msgspec.to_builtins(restore)
        is_knot = decoding.knot_frames(batch.counts, layout, self.grammar.window_frames)
        ids, offsets = self._fitter.ids(batch, seen)
        return Fitted(ids, offsets, is_knot, measure, {"restore": column}, counts, missed)

    def _restores(self, windows: Array, batches: list[Windows], whole: Windows) -> list[Restore]:
        """One for each keyframe."""
        body, keys = self.grammar.body, np.flatnonzero(windows["kind"])
        source = whole.channels.get("source", whole.poses)
        if not (is_finite := np.isfinite(source)).all():
            source = np.where(is_finite, source, whole.poses)
        # (3, J, frames), so that numpy's inner loops are long.
        planes = np.ascontiguousarray(source.reshape(-1, *source.shape[2:]).T)

        def means(values: Array, otherwise: Any) -> Array:
            is_known, starts = np.isfinite(values), keys * self.grammar.window_frames
            totals = np.add.reduceat(np.where(is_known, values, 0), starts, 1, np.float64).T
            counts = np.add.reduceat(is_known, starts, 1, np.int32).T
            return np.where(counts > 0, totals / np.maximum(counts, 1), otherwise)

        scales = np.ones(len(keys))
        if "scale" in whole.channels:
            scales = np.fmax.reduce(whole.channels["scale"][keys].astype(np.float64), axis=1)
            scales = np.nan_to_num(scales, nan=1)
        bones = norm((planes[:, 1:] - planes.take(body.parents[1:], axis=1)).T).T
        bones = means(bones, body.lengths[1:] / scales[:, None])
        places = windows["position"][keys] / (1000 / body.size) / scales[:, None]
        places = np.where(windows["travels"][keys, None], places, means(planes[:, 0], 0))
        owners = np.repeat(np.arange(len(batches)), [len(batch.poses) for batch in batches])[keys]
        facts = [dict(batches[owner].facts) for owner in owners]
        places += [own.pop("origin", (0, 0, 0)) for own in facts]
        digits = 4 + (body.size < 0.3)
        rounded = [(places, 5), (windows["facing"][keys], 7), (scales, 7), (bones, digits)]
        values = ((np.round(each, digits) + 0).tolist() for each, digits in rounded)
        kept = [own or None if self.settings.grammar_version > 1 else None for own in facts]
        return [Restore(*fields) for fields in zip(*values, kept, strict=True)]


def _filled(path: Array) -> Array:
    """(N, W, 3), in which a frame that is NaN repeats the one before, or the first that is not."""
    is_known = np.isfinite(path[..., 0])
    frames = np.maximum.accumulate(is_known * np.arange(path.shape[1]), axis=1)
    frames = np.maximum(frames, is_known.argmax(axis=1)[:, None])
    return np.take_along_axis(path, frames[..., None], axis=1)


def _given(
    batch: Windows, windows: Array, layout: Layout, counts: Counter[str]
) -> tuple[Array, Array | None, Mask | None]:
    """Poses in mm with the path in the root's row, their rotations, and what is seen if not all."""
    body, turns, seen = layout.body, None, None
    poses = np.multiply(batch.poses, 1000 / body.size, dtype=np.float64, order="C")
    if "seen" in batch.channels or not np.isfinite(batch.poses).all():
        seen = np.isfinite(poses[..., 0] + poses[..., 1] + poses[..., 2])
        for joint, parent in enumerate(body.parents):
            seen[..., joint] &= seen[..., parent]
        seen &= batch.channels.get("seen", 1) > 0
    if windows["rotations"].any() or windows["fingers"].any():
        if (rows := windows["rotations"]).any():
            turns = batch.channels["rotations"].astype(np.float64, "C")
            turns /= norm(turns)[..., None]
        else:
            turns = np.full((*poses.shape[:3], 4), np.nan)
        for wrist, fingers in layout.hands if (rows := windows["fingers"] & ~rows).any() else ():
            turns[rows, :, wrist] = _hand_turns(body, wrist, poses[rows])
            if seen is not None:  # a finger's place cannot be told without its hand's frame
                is_lost = rows[:, None] & np.isnan(turns[:, :, wrist, 0])
                lost = int(seen[is_lost][:, own := list(chain(*fingers))].sum())
                counts.update({"joint_frames.seen": -lost, "joint_frames.unseen": lost})
                seen[..., own] &= ~is_lost[..., None]
    poses[:, :, 0] = 0
    if (rows := windows["travels"]).any():
        path = _filled(batch.channels["travel"][rows])
        poses[rows, :, 0] = (1000 / body.size) * path.astype(np.float64)
    return poses, turns, seen


def _hand_turns(body: Body, wrist: int, poses: Array) -> Array:
    turns = hand_rotation(body, wrist, poses)
    for pair in map(list, combinations(body.children[wrist], 2)):  # any two knuckles will do
        bones = poses[..., pair, :] - poses[..., [wrist], :]
        if (is_lost := np.isnan(turns[..., 0]) & np.isfinite(bones).all(axis=(-1, -2))).any():
            turns[is_lost] = rigid_rotation(body.offsets[pair], bones[is_lost])
    return turns


def _lowest(body: Body, poses: Array, seen: Mask | None) -> Array:
    """How low each window reaches. A body whose feet are unseen is taken to stand."""
    lowest = np.fmin.reduce(poses[:, :, 1:, 1], axis=2, initial=0)
    if seen is not None:
        standing = np.minimum(lowest, body.rest_pose[:, 1].min() * 1000 / body.size)
        lowest = np.where(seen[..., body.feet].any(axis=2) | (not body.feet), lowest, standing)
        lowest[~seen.any(axis=2)] = np.inf
    return np.asarray(np.nan_to_num((poses[:, :, 0, 1] + lowest).min(axis=1), posinf=0))


def _facings(body: Body, poses: Array, seen: Mask | None) -> tuple[Array, Array]:
    """Each window's (x, z), in the first and in the last frame that shows anything."""
    rows, frames = np.arange(len(poses))[:, None], np.array([[0, -1]])
    if seen is not None:
        shows = np.asarray(seen.any(axis=2))
        frames = np.stack([shows.argmax(axis=1), -1 - shows[:, ::-1].argmax(axis=1)], axis=1)
    ends = poses[rows, frames]
    ends[:, :, 0] = 0
    trunk = ends[:, 0, body.trunk[-1]].copy()
    if seen is not None:
        ends[~seen[rows, frames]] = np.nan
    x, y, z = np.moveaxis(leftward(body, ends), 2, 0)
    facings = np.stack([-z, x], axis=2)
    is_level = 3 * (x * x + z * z) > y * y
    # On its side, a body faces the way that its chest does.
    chest = np.stack([trunk[:, 2], -trunk[:, 0]], axis=1) * np.sign(y[:, :1])
    first = np.where(is_level[:, :1], facings[:, 0], chest)
    first = np.where(norm(first)[:, None] > 0, normalized(first), (0, 1))
    return first, facings[:, 1] * is_level[:, 1:]


def _source_errors(body: Body, batch: Batch, restores: list[Restore], source: Array) -> Array:
    """Between what restoring will give and the source, which is centred if it has no travel."""
    poses = np.multiply(batch.poses, body.size / 1000, dtype=np.float32)
    travels, errors = batch.windows["travels"], np.empty(poses.shape[:3], np.float32)
    if not travels.all() and source[:, :, 0].any():
        source = source - source[:, :, :1] * ~travels[:, None, None, None]
    for mode, is_own in _modes(batch.windows):
        rows: Any = slice(None) if is_own.all() else is_own
        turns = batch.turns[rows].astype(np.float32) if mode.rotations else None
        own = list(compress(restores, is_own.tolist()))
        placed, _ = decoding.restored(body, poses[rows], turns, own, travels[rows])
        errors[rows] = 1000 * norm(placed - source[rows])
    return errors


def refitted(resolved: list[Resolved], grammar: Grammar) -> list[str]:
    """An unbroken run's knots after a new keyframe, wherever they still give the same motion."""
    frames, first, layout = grammar.window_frames, resolved[0], layout_of(grammar.body)
    slack = LEVELS[grammar.detail].thinning ** 2
    fitter = Fitter(grammar, slack * _EXCERPT_MM, slack * _EXCERPT_DEGREES, frames, keeps=True)
    poses, turns, _ = decoding.trace(resolved, layout, frames)
    seen = decoding.seen_joints(resolved, layout, frames)
    windows = Window.new(len(resolved), travels=first.travels, **first.mode._asdict())
    windows["turn"] = [window.turn for window in resolved]
    windows["position"] = [window.position for window in resolved]
    windows["kind"] = [KEY, *(PLAIN if window.before else KEY for window in resolved[1:])]
    batch = fitter.batch(windows, np.ascontiguousarray(poses), turns, seen)
    for places, counts, window in zip(batch.kept, batch.counts, resolved, strict=True):
        for curve, own in enumerate(window.curves):
            places[curve, : len(own)], counts[curve] = own, len(own) - 1
    numbers = layout.thinned(LEVELS[grammar.detail].thinning)[1]
    batch.kept[:, c.GROUND :] = numbers[:-1].searchsorted(batch.kept[:, c.GROUND :])
    starts = np.where(batch.counts[0] < 0, -1, batch.kept[0, :, 0])
    fitter.curves["last"][c.GROUND :] = starts[c.GROUND :]

    # In a fall, the first height is far above the window's last floor.
    course, (x, floor, z), height = fitter.course, first.position, first.curves[c.HEIGHT][0]
    lifts = 0 if 0 <= height < c.HEIGHTS else (height - c.HEIGHTS // 2) // c.HEIGHTS_A_LIFT
    course["position"] = x, floor + lifts * c.LIFT_MM, z
    course["height"] = height - lifts * c.HEIGHTS_A_LIFT
    course["facing"] = np.sin(first.heading), np.cos(first.heading)
    fitter.fit(batch)
    windows["kind"][0] = START
    ids, offsets = fitter.ids(batch, seen)
    return [grammar.text(window.tolist()) for window in np.split(ids, offsets[1:-1])]
