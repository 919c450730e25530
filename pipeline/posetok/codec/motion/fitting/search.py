"""`--method motion`: where keyframes fall, and from the kernel's places to tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.codec.grammar import Errors, Fitted, Search, joint_errors_mm
from posetok.codec.motion.constants import (
    FIRST_BONE,
    HEIGHT,
    KEY,
    MAX_LIFT,
    MAX_TURN,
    NO_KNOT,
    PLAIN,
    RESUME,
    START,
)
from posetok.codec.motion.curves import knot_frames
from posetok.codec.motion.fitting.curve import TABLES, WORK
from posetok.codec.motion.fitting.windows import WINDOW, fit_windows
from posetok.codec.motion.lattice import lattice
from posetok.codec.motion.restoring import restore_column, restored
from posetok.codec.motion.vocabulary import NO_TOKEN, Role, Vocabulary, vocabulary
from posetok.pose.track import Windows


class MotionSearch(Search):
    def regrouped(self, batches: Iterable[Windows]) -> Iterator[Windows]:
        """Batches that begin at keyframes, with a channel that says how each window starts."""
        for _, video in groupby(batches, lambda batch: batch.video_id):
            yield from self._keyed(video)

    def _keyed(self, video: Iterable[Windows]) -> Iterator[Windows]:
        frames, every = self.grammar.window_frames, self.settings.keyframe_every
        held: Windows | None = None  # from the last keyframe on
        first_kind = START
        for batch in video:
            if held and len(batch.poses):
                batch = Windows.joined([held, batch])
            steps = np.diff(batch.window_ids, prepend=-1)
            kinds = np.where(steps == frames, PLAIN, np.where(steps > frames, RESUME, START))
            kinds[0] = first_kind
            rows = np.arange(len(kinds))
            since = rows - np.maximum.accumulate(np.where(kinds != PLAIN, rows, 0))
            kinds[(since % every == 0) & (kinds == PLAIN)] = KEY
            batch = replace(batch, channels={**batch.channels, "kind": kinds.astype(np.float32)})
            if last := int(np.flatnonzero(kinds)[-1]):
                yield batch.rows(slice(last))
            held, first_kind = batch.rows(slice(last, None)), kinds[last]
        if held:
            yield held

    @cached_property
    def _work(self) -> NDArray[np.void]:
        settings = self.settings
        return new_work(self.grammar.window_frames, settings.bound_mm or 0, settings.most_knots)

    def fit(self, batches: list[Windows]) -> Fitted:
        body, batch = self.grammar.body, Windows.joined(batches)
        given = 1000 * batch.poses.astype(np.float64)
        given[:, :, 0] = 1000 * batch.channels.get("travel", np.float32("nan")).astype(np.float64)
        windows = describe(given, body)
        windows["kind"] = batch.channels["kind"]
        given[~windows["travels"], :, 0] = 0
        decoded = given.copy()
        places = np.full((len(given), len(body.joints) + 1, given.shape[1] + 1), NO_KNOT, np.int32)
        fit_windows(tables(body), self._work, windows, decoded, places, False)
        column = restore_column(windows, batch, body)

        def measure() -> Errors:
            errors = joint_errors_mm(decoded / 1000, given / 1000)
            if (source := batch.channels.get("source")) is None:
                return errors, None
            return errors, joint_errors_mm(*restored(decoded, source, windows, column, body))

        ids, offsets = token_ids(vocabulary(body), windows, places)
        is_knot = knot_frames((places[:, :, 1:] != NO_KNOT).sum(axis=2), given.shape[1])
        return Fitted(ids, offsets, is_knot, measure, {"restore": column})


def new_work(frames: int, tolerance_mm: float, most_knots: int) -> NDArray[np.void]:
    work = np.zeros(1, WORK)
    work["frames"], work["most_knots"] = frames, min(most_knots, frames)
    work["tolerance"] = tolerance_mm
    # In squared mm for a token. It keeps the mean error a little over a third of the tolerance.
    work["price"] = 1.3 * tolerance_mm * tolerance_mm
    return work


@cache
def tables(body: Body) -> NDArray[np.void]:
    grid, record = lattice(body), np.zeros(1, TABLES)
    columns: dict[str, Any] = {
        name: getattr(grid, name) for name in TABLES.names or () if hasattr(grid, name)
    }
    columns |= {"tokens": 2 - grid.is_usual, "parents": body.parents}
    columns["lengths"] = 1000 * np.array(body.lengths)
    for name, values in columns.items():
        record[name][0, : len(values)] = values
    return record


def describe(poses: NDArray[np.float64], body: Body) -> NDArray[np.void]:
    """The kernel's record for each window of (N, W, J, 3) poses, whose first joint is the path."""
    windows = np.zeros(len(poses), WINDOW)
    windows["leap"] = NO_KNOT
    windows["travels"] = np.isfinite(poses[:, :, 0]).all(axis=(1, 2))
    lowest = poses[:, :, 0, 1] + np.minimum(poses[:, :, 1:, 1].min(axis=2), 0)
    windows["lowest"] = np.where(windows["travels"], lowest.min(axis=1), 0)

    ends = poses[:, [0, -1]]
    hip, shoulder = (body.joints.index(f"l_{part}") for part in ("hip", "shoulder"))
    hips, shoulders = (ends[:, :, left] - ends[:, :, body.mirror[left]] for left in (hip, shoulder))
    x, y, z = np.moveaxis(hips + shoulders, 2, 0)
    facings = np.stack([-z, x], axis=2)
    is_level = 3 * (x * x + z * z) > y * y
    windows["last_facing"] = facings[:, 1] * is_level[:, 1:]
    # On its side, a body faces the way that its chest does.
    trunk = ends[:, 0, body.joints.index(body.top)]
    chest = np.stack([trunk[:, 2], -trunk[:, 0]], axis=1) * np.sign(y[:, :1])
    first = np.where(is_level[:, :1], facings[:, 0], chest)
    norms = np.sqrt(first[:, :1] * first[:, :1] + first[:, 1:] * first[:, 1:])
    windows["first_facing"] = np.where(norms > 0, first / np.maximum(norms, 1e-300), (0, 1))
    return windows


def token_ids(
    words: Vocabulary, windows: NDArray[np.void], places: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """All the windows' ids in a row, and the (N + 1) offsets at which windows start."""
    count, kinds, lifts = len(windows), windows["kind"], windows["lift"]
    spellings = np.append(words.spellings, [[NO_TOKEN, NO_TOKEN]], axis=0).astype(np.int32)

    def spelled(knots: NDArray[np.int32]) -> NDArray[np.int32]:
        return spellings.take(knots, axis=0, mode="wrap").reshape(count, -1)

    def numbered(role: Role, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return words.id_of(role, -MAX_TURN) + MAX_TURN + numbers

    marks: list[Any] = [words.id_of(Role.START), numbered(Role.RESUME, windows["leap_turn"])]
    lift = words.id_of(Role.LIFT, -MAX_LIFT) + MAX_LIFT + lifts - (lifts > 0)
    lift = np.where(lifts, lift, NO_TOKEN)
    height = spelled(places[:, HEIGHT, 0])[:, 0]
    keyframes: NDArray[Any] = np.column_stack(
        [
            np.full(count, words.header_id(places.shape[2] - 1)),
            np.select([kinds == START, kinds == RESUME], marks, NO_TOKEN),
            lift,
            np.where(kinds[:, None] == RESUME, spelled(windows["leap"]), NO_TOKEN),
            spelled(places[:, FIRST_BONE:, 0]),
            np.where(windows["travels"], height, words.id_of(Role.NO_TRAVEL)),
        ]
    )
    keyframes[kinds == PLAIN] = NO_TOKEN
    lift[kinds != PLAIN] = NO_TOKEN
    columns = [keyframes, lift, spelled(places[:, :, 1:]), numbered(Role.TURN, windows["turn"])]
    slots = np.column_stack([column.astype(np.int32, copy=False) for column in columns])
    is_token = slots != NO_TOKEN
    return slots[is_token], np.concatenate([[0], np.cumsum(is_token.sum(axis=1))])
