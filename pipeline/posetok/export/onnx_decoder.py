"""The decoder of each grammar as an ONNX graph: ids in, poses and a validity flag out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact import vocabulary as compact
from posetok.codec.compact.grid import GRID_SIZES, GRID_STARTS, all_points
from posetok.codec.onnx.graph import BOOL, FLOAT, INT, Graph, Tensor
from posetok.codec.onnx.pchip import interpolate
from posetok.codec.xyz import well_formed as xyz
from posetok.codec.xyz.knots import RANGE_M
from posetok.codec.xyz.vocabulary import CLOSE_IDS, LEVELS
from posetok.export.layout import Layout
from posetok.pose.body import BONE_LENGTHS, JOINT_COUNT, PARENTS

PAD_ID = -1
# In a row, ids 0 and 1 (<agent>, </agent>) count as padding, and 1 then stands for a foreign id.
_PADDING, _FOREIGN = 0, 1


def decoder_model(layout: Layout) -> Any:
    graph = Graph()
    ids = Tensor(graph, "ids")
    ids = (ids < 2).choose(_PADDING, (ids < len(layout.vocabulary)).choose(ids, _FOREIGN))
    # With padding at both ends, a window always has a token before and after it.
    ids = ids.op("Pad", [0, 1, 0, 1])
    poses, valid = (_compact if layout.is_compact else _xyz)(ids, layout)
    poses = valid.widened(1, 2, 3).choose(poses.op("Transpose", perm=[0, 2, 1, 3]), np.nan)
    return graph.model(
        [("ids", INT, ["batch", "length"])],
        [
            (poses, "poses", FLOAT, ["batch", layout.frames, JOINT_COUNT, 3]),
            (valid, "valid", BOOL, ["batch"]),
        ],
    )


def _earlier(row: Tensor, by: int) -> Tensor:
    return row.op("Pad", [0, by, 0, 0]).cut(0, -by, 1)


def _is_one_window(ids: Tensor, states: NDArray[Any], follows: NDArray[np.bool_]) -> Tensor:
    """Whether each token may follow the one before it, and the padding ends only once."""
    pair = _earlier(ids, 1).look_up(states * len(follows)) + ids.look_up(states)
    begins = _earlier(ids, 1).equals(_PADDING) & (ids > _PADDING)
    return pair.look_up(follows.ravel()).all(1) & begins.to(INT).total(1).equals(1)


@dataclass
class _KnotTable:
    """Moves numbers from tokens to a (batch, 17, W) table, in which a joint's knots come first."""

    joint: Tensor
    starts_knot: Tensor
    frames: int

    def __post_init__(self) -> None:
        ones = self.starts_knot.to(INT)
        counts = ones.summed_into(JOINT_COUNT, self.joint)
        self.counts = counts.widened(2)
        earlier_knots = counts.op("CumSum", 1, exclusive=1).take(self.joint, 1)
        self.latest = ones.op("CumSum", 1) - earlier_knots - 1

    def of(self, mask: Tensor, numbers: Tensor, shift: int = 0) -> Tensor:
        cells = self.joint * self.frames + self.latest + shift
        table = mask.choose(numbers, 0).summed_into(JOINT_COUNT * self.frames, cells)
        return table.op("Reshape", [0, JOINT_COUNT, self.frames])


def _xyz(ids: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    size, frames = len(layout.vocabulary), layout.frames
    states, follows = xyz.STATE[:size].copy(), xyz.FOLLOWS.copy()
    states[_PADDING] = padding = len(follows) - 1
    follows[padding, padding] = follows[states[CLOSE_IDS[-1]], padding] = True
    follows[padding, states[xyz.KIND[:size] == xyz.RATE]] = True

    kind, number = ids.look_up(xyz.KIND[:size]), ids.look_up(xyz.NUMBER[:size])
    is_time, last_time = kind.equals(xyz.TIME), _earlier(number, 4)
    is_first = _earlier(kind, 1).equals(xyz.OPEN)
    rises = (is_first & number.equals(0)) | (~is_first & (number > last_time))
    timely = (~is_time | rises) & (~kind.equals(xyz.CLOSE) | last_time.equals(frames - 1))

    knots = _KnotTable(ids.look_up(xyz.JOINT[:size].clip(0)), is_time, frames)
    x, y, z = (knots.of(kind.equals(axis), number).widened(3) for axis in (xyz.X, xyz.Y, xyz.Z))
    levels = x.op("Concat", y, z, axis=3).to(FLOAT)
    curves = interpolate(knots.of(is_time, number), levels, knots.counts, frames)
    poses = curves * (2 * RANGE_M / (LEVELS - 1)) - RANGE_M
    return poses, _is_one_window(ids, states, follows) & timely.all(1)


_KNOT, _TIME, _END, _HEADER, _BLANK, _WRONG = range(6)
# The place of each joint in a compact window. The pelvis, which has no tokens, is first.
_PLACES = np.argsort((0, *compact.JOINT_ORDER))


def _compact_tables(layout: Layout) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each id's kind, place and number (a grid row or a time), and which may follow which."""
    kind, place, number = table = np.zeros((3, len(layout.vocabulary)), np.int64)
    kind[:] = _WRONG
    kind[_PADDING], kind[compact.header_id(layout.frames)] = _BLANK, _HEADER
    times = np.arange(1, layout.frames - 1)
    for joint in range(1, JOINT_COUNT):
        rows = GRID_STARTS[joint] + np.arange(GRID_SIZES[joint])
        groups = [(_KNOT, compact.FIRST_KNOT_ID + rows, rows)]
        groups.append((_TIME, compact.time_id(joint, 0) + JOINT_COUNT * times, times))
        if joint == compact.LAST_JOINT:
            groups.append((_END, compact.FIRST_END_ID + rows - rows[0], rows))
        for each, ids, numbers in groups:
            kind[ids], place[ids], number[ids] = each, _PLACES[joint], numbers

    follows = np.zeros((_WRONG + 1, JOINT_COUNT) * 2, np.bool_)
    places = np.arange(1, JOINT_COUNT)
    for before, after in (_KNOT, _KNOT), (_KNOT, _TIME), (_TIME, _KNOT):
        follows[before, places, after, places] = True
    follows[_KNOT, places[:-1], _KNOT, places[1:]] = follows[_KNOT, -2:, _END, -1] = True
    follows[_BLANK, 0, [_BLANK, _HEADER], 0] = True
    follows[_HEADER, 0, _KNOT, 1] = follows[_END, -1, _BLANK, 0] = True
    return table, follows.reshape((_WRONG + 1) * JOINT_COUNT, -1)


def _compact(ids: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    frames = layout.frames
    (kinds, places, numbers), follows = _compact_tables(layout)
    kind, number = ids.look_up(kinds), ids.look_up(numbers)
    is_point = kind.equals(_KNOT) | kind.equals(_END)
    knots = _KnotTable(ids.look_up(places), is_point, frames)
    rows, pins = knots.of(is_point, number), knots.of(kind.equals(_TIME), number, shift=1)
    # A still bone gets its knot at both ends.
    counts = knots.counts.op("Max", 2)
    rows = (knots.counts < 2).choose(rows.cut(0, 1, 2), rows)
    rows = rows.op("Min", len(all_points()) - 1)  # in a broken window, knots can share a cell
    times = _spread_times(pins, counts, frames)

    steps = np.arange(frames)
    rises = (times.cut(1, None, 2) > times.cut(0, -1, 2)) | ~(counts > steps[1:])
    pinned_inside = pins.equals(0) | (counts > steps + 1)
    valid = rises.all(1, 2) & pinned_inside.all(1, 2) & (counts < frames + 1).all(1, 2)

    vectors = interpolate(times, rows.look_up(all_points()), counts, frames)
    lengths = (vectors * vectors).total(3).op("Sqrt").widened(3)
    directions = (lengths < 1.0).choose([0.0, 0.0, 1.0], vectors / lengths)
    # A joint is the sum of the bones between it and the pelvis.
    chains = np.zeros((JOINT_COUNT, JOINT_COUNT))
    for joint in range(1, JOINT_COUNT):
        chains[joint] = chains[PARENTS[joint]]
        chains[joint, _PLACES[joint]] = BONE_LENGTHS[joint]
    joints = ids.graph.op("MatMul", chains, directions.op("Reshape", [0, JOINT_COUNT, frames * 3]))
    poses = joints.op("Reshape", [0, JOINT_COUNT, frames, 3])
    return poses, valid & _is_one_window(ids, kinds * JOINT_COUNT + places, follows)


def _spread_times(pins: Tensor, counts: Tensor, frames: int) -> Tensor:
    """Every knot's time: a knot without a time token lies evenly between two that have one."""
    steps = np.arange(frames)
    is_inner = counts > steps + 1
    anchor_times = is_inner.choose(pins, frames - 1)
    is_anchor = (anchor_times > 0) | (steps == 0)
    latest = is_anchor.to(INT).op("CumSum", 2) - 1
    anchors = is_anchor.choose(steps, 0).summed_into(frames, latest)
    first, last = anchors.take(latest, 2), anchors.take((latest + 1).op("Min", frames - 1), 2)
    start, end = anchor_times.take(first, 2), anchor_times.take(last, 2)
    between = (last - first).op("Max", 1)
    return start + ((first.op("Neg") + steps) * (end - start) * 2 + between) / (between * 2)
