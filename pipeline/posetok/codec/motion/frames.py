"""From the knots of windows to their frames, many windows at once, and back onto their source."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Annotated, Any

import msgspec
import numpy as np

from posetok.body.body import Body
from posetok.body.retarget import unretargeted
from posetok.body.rotations import UNTURNED, Array, cross, inverse, multiply, rotate, swing_between
from posetok.codec.grammar import Evaluated, Grammar
from posetok.codec.motion import constants as c
from posetok.codec.motion.constants import GROUND, HEIGHT, NO_CURVE, NO_JOINT, TURN_STEP
from posetok.codec.motion.layout import Ints, Layout, Mask, Mode, layout_of
from posetok.errors import DataError
from posetok.pose.geometry import with_carriers

# For each curve, the place that it starts from and then its knots; nothing if it has no value.
Curves = list[list[int]]
# From which frame on which joints are unseen, as bits. It begins with frame 0.
Sight = tuple[tuple[int, int], ...]
ALL_SEEN: Sight = ((0, 0),)

_FLOAT32_METRES = 8192  # up to here it holds a millimetre
_Number = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class Restore(msgspec.Struct, omit_defaults=True):
    """The `restore` side column of keyframe records: where the source was, and what it was like."""

    place: tuple[_Number, _Number, _Number]  # on the floor below the root, as the window starts
    facing: tuple[_Number, _Number]  # the heading's x and z
    scale: Annotated[float, msgspec.Meta(gt=0, le=1e12)]  # the tokens' path over the source's
    bones: list[_Number]  # in metres, on average until the next keyframe
    facts: dict[str, Any] | None = None

    def rest(self) -> Any:
        return (self.facts or {}).get("rest")


def read_restore(column: object, body: Body) -> Restore:
    if column is None:
        raise DataError(
            "it has no `restore` side column, which says where the source was. Give the records "
            "that the run wrote, or put generated tokens on a body with --restore-from FILE"
        )
    try:
        restore = msgspec.convert(column, Restore)
        rest = msgspec.convert(restore.rest(), list[tuple[Any, Any, Any]] | None)
        joints = len(body.joints if rest is None else np.array(rest, np.float64))
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise DataError(f"its `restore` column is damaged: {error}") from error
    if wrong := {len(restore.bones), joints - 1} - {bones := len(body.joints) - 1}:
        raise DataError(f"its `restore` column has {min(wrong)} bones, not {bones}")
    return restore


class Resolved(msgspec.Struct):
    """A window, with all that it takes from those before it."""

    mode: Mode
    curves: Curves = []
    before: Curves | None = None  # the last window's, which give the slopes; None after a keyframe
    turn: int = 0
    last_turn: int = 0
    heading: float = 0.0  # at its start, in radians
    position: tuple[float, ...] = (0.0, 0.0, 0.0)  # likewise, in mm; its height is the floor's
    travels: bool = False
    sight: Sight = ALL_SEEN
    restore: Restore | None = None


def evaluate(windows: list[Resolved], grammar: Grammar) -> Evaluated:
    body, frames = grammar.body, grammar.window_frames
    layout, shape = layout_of(body), (len(windows), frames, len(body.joints))
    poses, is_knot = np.empty((*shape, 3)), np.empty((shape[0], shape[2], frames), np.bool_)
    channels: dict[str, Array] = {}
    for mode in sorted({window.mode for window in windows}):
        rows = [row for row, window in enumerate(windows) if window.mode == mode]
        own = [windows[row] for row in rows]
        placed, turns, counts = trace(own, layout, frames)
        turns, seen = turns if mode.rotations else None, seen_joints(own, layout, frames)
        if seen is not None:
            needed = with_carriers(seen, body)
            placed[~needed] = np.nan
            if turns is not None:
                turns[needed @ layout.wakers(mode)[1] == 0] = np.nan
        placed *= body.size / 1000
        if len(restores := [window.restore for window in own if window.restore]) == len(own):
            travels = np.array([window.travels for window in own])
            placed, turns = restored(body, placed, turns, restores, travels)
        else:
            placed[:, :, 1:] += placed[:, :, :1].copy()
        if turns is not None:
            channels.setdefault("rotations", np.full((*shape, 4), np.nan, np.float32))[rows] = turns
        if seen is not None:
            channels.setdefault("seen", np.ones(shape, np.bool_))[rows] = seen
            if (is_bridged := needed & ~seen).any():
                bridged = channels.setdefault("bridged", np.full((*shape, 3), np.nan))
                bridged[rows] = np.where(is_bridged[..., None], placed, np.nan)
            placed[~seen] = np.nan
        poses[rows], is_knot[rows] = placed, knot_frames(counts, layout, frames)
    places = (window.restore.place for window in windows if window.restore)
    is_far = max((abs(metres) for place in places for metres in place), default=0) > _FLOAT32_METRES
    return Evaluated(poses.astype(np.float64 if is_far else np.float32), is_knot, channels)


def seen_joints(windows: Sequence[Resolved], layout: Layout, frames: int) -> Mask | None:
    """(N, W, J) or None if all are seen."""
    if all(window.sight == ALL_SEEN for window in windows):
        return None
    joints = len(layout.leads)
    hidden = np.empty((len(windows), frames, size := -(-joints // 8)), np.uint8)
    for rows, window in zip(hidden, windows, strict=True):
        for frame, unseen in window.sight:
            rows[frame:] = list(unseen.to_bytes(size, "little"))
    return np.asarray(np.unpackbits(hidden, axis=2, count=joints, bitorder="little") == 0)


def knot_frames(counts: Array, layout: Layout, frames: int) -> Mask:
    """(N, J, W), true at the frame on or after each knot of any of a joint's curves."""
    by_count = np.diff(np.arange(frames + 1) * np.arange(frames + 1)[:, None] // frames) > 0
    is_knot = np.zeros((len(counts), len(layout.leads), frames), np.bool_)
    for curve, own in zip(layout.curves, counts.clip(0).T, strict=False):
        is_knot[:, curve.joint] |= by_count.take(own, axis=0)
    return is_knot


def trace(windows: list[Resolved], layout: Layout, frames: int) -> tuple[Array, Array | None, Ints]:
    """The poses, rotations and counts of knots, as a `Batch` has them, of windows of one mode."""
    values, counts = _knots([window.curves for window in windows], layout)
    forgotten: Curves = [[]] * counts.shape[1]
    last_values, last_counts = _knots([window.before or forgotten for window in windows], layout)
    continues = last_counts >= 0
    turn, last_turn, heading = np.array([(w.turn, w.last_turn, w.heading) for w in windows]).T

    incoming = _final_slopes(last_values, last_counts) * last_counts[..., None]  # per window
    incoming[:, GROUND] = _turned(incoming[:, GROUND], -TURN_STEP * last_turn)
    paths = _interpolated(values, counts, incoming, continues, frames)

    slope = np.where(continues[:, GROUND], _limited(last_turn, turn), turn)[:, None]
    u = np.arange(1, frames + 1) / frames
    headings = heading[:, None] + TURN_STEP * (
        turn[:, None] * u + (slope - turn[:, None]) * u * (1 - u) ** 2
    )
    joints, turns = _posed(paths, layout, windows[0].mode)
    if turns is not None:
        turns = multiply(_about(np.array([0, 1, 0]), headings[..., None]), turns)
    poses, starts = _turned(joints, headings[..., None]), np.array([[w.position] for w in windows])
    poses[:, :, 0] = _turned(paths[:, GROUND], heading[:, None]) + paths[:, HEIGHT] + starts
    return poses, turns, counts


def _posed(paths: Array, layout: Layout, mode: Mode) -> tuple[Array, Array | None]:
    """The joints and their rotations in the frame of the heading, from (N, curves, W, 3) values."""
    body, turning, shape = layout.body, layout.turning(mode), paths[:, 0].shape[:2]
    joints = np.zeros((*shape, len(turning), 3))
    turns = np.full((*shape, len(turning) if any(turning) else 0, 4), np.nan)

    def scaled(curve: int, length: float) -> Array:
        vectors = paths[:, curve]
        norms = np.sqrt(np.einsum("nwc,nwc->nw", vectors, vectors))[..., None]
        if (vanishes := norms < min(1, length / 50)).any():  # between opposite knots
            vectors, norms = np.where(vanishes, (0, 0, 1), vectors), np.where(vanishes, 1, norms)
        return np.asarray(vectors * (length / norms))

    for joint, parent in enumerate(body.parents):
        if joint in layout.finger_joints:
            continue
        above = turns[:, :, parent] if joint and turning[parent] else UNTURNED
        bone, curve = np.zeros(3), layout.bones[joint]
        if joint and turning[parent] and body.rides[joint]:
            bone = rotate(above, layout.offsets[joint])
        elif curve != NO_CURVE:
            bone = scaled(curve, layout.lengths[joint])
        for slide in range(layout.slides[joint], layout.slides[joint] + layout.slide_counts[joint]):
            bone = bone + rotate(above, paths[:, slide, :, :1] * layout.curves[slide].chart.axes[0])
        joints[:, :, joint] = joints[:, :, parent] + bone
        if not turning[joint]:
            continue

        axis, lead = layout.axes[joint], layout.leads[joint]
        if not mode.rotations and curve != NO_CURVE:  # a hand on an arm whose twist is not known
            usual = layout.curves[curve].chart.axes[2]
            above = multiply(swing_between(usual, bone), swing_between(axis, usual))
        if lead != NO_JOINT:
            points = rotate(inverse(above), scaled(layout.bones[lead], layout.lengths[lead]))
            above = multiply(above, swing_between(axis, points))
        elif layout.aims[joint] != NO_CURVE:
            above = multiply(above, swing_between(axis, scaled(layout.aims[joint], c.ARM_MM)))
        if (curve := layout.angles[joint]) != NO_CURVE:
            angles = paths[:, curve, :, 0] / c.ARM_MM
            if layout.curves[curve].chart.shape == c.CIRCLE:
                angles = np.arctan2(*np.moveaxis(scaled(curve, c.ARM_MM)[..., ::2], -1, 0))
            above = multiply(above, _about(axis, angles))
        turns[:, :, joint] = above
    if mode.fingers:
        shapes = paths[:, [layout.fingers[knuckle] for knuckle in layout.knuckles]]
        _add_fingers(layout, shapes.swapaxes(1, 2), joints, turns)
    return joints, turns if any(turning) else None


def _add_fingers(layout: Layout, shapes: Array, joints: Array, turns: Array) -> None:
    """Put (..., fingers, 3) shapes on the hands of these joints and rotations."""
    body = layout.body
    axes = np.array([layout.curves[layout.fingers[at]].chart.axes for at in layout.knuckles])
    bends, spreads = cross(axes[:, 0], axes[:, 1]), cross(axes[:, 0], axes[:, 2])
    angles = shapes * np.array([c.BEND_STEP, c.SPREAD_STEP, c.CURL_STEP]) / c.FINGER_MM
    steps = (
        multiply(_about(bends, angles[..., 0]), _about(spreads, angles[..., 1])),
        _about(bends, angles[..., 2]),
        _about(bends, c.LAST_CURL * angles[..., 2]),
    )
    parents = [body.parents[knuckle] for knuckle in layout.knuckles]
    for first, step in enumerate(steps):
        own, above = layout.finger_joints[first::3], turns[..., parents, :]
        joints[..., own, :] = joints[..., parents, :] + rotate(above, layout.offsets[own])
        turns[..., own, :], parents = multiply(above, step), own


def restored(
    body: Body, poses: Array, turns: Array | None, restores: Sequence[Restore], travels: Mask
) -> tuple[Array, Array | None]:
    """Traced windows in metres, put on the source's bones and rest pose, with its path."""
    lengths = np.array(body.lengths[1:])
    stretches = np.array([restore.bones for restore in restores]) / np.where(lengths, lengths, 1)
    stretches[:, [kind == "slide" for kind in body.kinds[1:]]] = 1
    planes = poses.T.copy()  # so that numpy's inner loops are long
    path, planes[:, 0] = planes[:, 0] / np.array([restore.scale for restore in restores]), 0
    bones = planes[:, 1:] - planes.take(body.parents[1:], axis=1)
    bones *= stretches.T[:, None].astype(bones.dtype, "C")
    planes[:, 0] = path
    for joint, parent in enumerate(body.parents[1:], 1):
        np.add(planes[:, parent], bones[:, joint - 1], out=planes[:, joint])
    placed = np.ascontiguousarray(planes.T)
    start = 0
    for rest, same in groupby(map(Restore.rest, restores)):
        rows = slice(start, start := start + len(list(same)))
        if rest is not None:
            own = None if turns is None else turns[rows]
            rest = np.array(rest, np.float64)
            placed[rows], own = unretargeted(body, rest, placed[rows], own, travels[rows, None])
            if turns is not None:
                turns[rows] = own
    return placed, turns


def _knots(windows: list[Curves], layout: Layout) -> tuple[Array, Ints]:
    """(N, curves, most knots + 1, 3) values in mm, and each curve's count of knots, or -1."""
    curves = list(chain.from_iterable(windows))
    sizes = np.fromiter(map(len, curves), np.int64, len(curves)).reshape(len(windows), -1)
    places = np.zeros((*sizes.shape, max(sizes.max(), 2)), np.int64)
    places[np.arange(places.shape[2]) < sizes[..., None]] = list(chain.from_iterable(curves))
    values = layout.places.take(places, axis=0, mode="clip")
    # Heights are counted from the window's last floor, so they may lie outside the lattice.
    values[:, HEIGHT] = 0
    values[:, HEIGHT, :, 1] = c.HEIGHT_MM * (places[:, HEIGHT] - c.HEIGHTS_BELOW_FLOOR)
    values[:, GROUND] = values[:, GROUND].cumsum(axis=1)
    return values, sizes - 1


def _interpolated(
    values: Array, counts: Ints, incoming: Array, continues: Mask, frames: int
) -> Array:
    """(N, curves, W, 3): PCHIP through evenly spread knots, of which the first is at frame -1."""
    paths = np.empty((*counts.shape, frames, 3))
    paths[counts <= 0] = values[counts <= 0][:, :1]
    for count in set(counts[counts > 0].tolist()):
        chosen = counts == count
        knots = values[chosen][:, : count + 1]
        secants = np.diff(knots, axis=1)
        slopes = np.zeros_like(knots)
        before, after = secants[:, :-1], secants[:, 1:]
        np.divide(2 * before * after, before + after, out=slopes[:, 1:-1], where=before * after > 0)
        inward = min(count - 1, 1)
        own = _end_slope(secants[:, 0], secants[:, inward])
        carried = _limited(incoming[chosen] / count, secants[:, 0])
        slopes[:, 0] = np.where(continues[chosen][:, None], carried, own)
        slopes[:, -1] = _end_slope(secants[:, -1], secants[:, -1 - inward])

        progress = np.arange(1, frames + 1) * count
        left = (progress - 1) // frames
        u = (progress / frames - left)[:, None]
        paths[chosen] = (
            knots[:, left]
            + u * u * (3 - 2 * u) * secants[:, left]
            + u * (1 - u) ** 2 * slopes[:, left]
            + u * u * (u - 1) * slopes[:, left + 1]
        )
    return paths


def _final_slopes(values: Array, counts: Ints) -> Array:
    """In mm per segment; 0 for a still curve."""
    last, middle, first = (
        np.take_along_axis(values, (counts - back).clip(0)[..., None, None], axis=2)[:, :, 0]
        for back in range(3)
    )
    return _end_slope(last - middle, np.where(counts[..., None] > 1, middle - first, last - middle))


def _end_slope(near: Array, far: Array) -> Array:
    """From the secants of the two segments nearest to a curve's end."""
    return _limited(1.5 * near - 0.5 * far, near)


def _limited(slope: Array, secant: Array) -> Array:
    """The nearest slope with which a segment does not overshoot."""
    return np.clip(slope, np.minimum(3 * secant, 0), np.maximum(3 * secant, 0))


def _about(axes: Array, radians: Array) -> Array:
    half = radians[..., None] / 2
    return np.concatenate([axes * np.sin(half), np.cos(half)], axis=-1)


def _turned(vectors: Array, radians: Array) -> Array:
    """About +y: a positive angle turns +z, ahead, towards +x, the left."""
    sin, cos = np.sin(radians), np.cos(radians)
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.stack([x * cos + z * sin, y, z * cos - x * sin], axis=-1)
