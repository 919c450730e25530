"""The `compact` decoder in ONNX operators."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact import vocabulary as compact
from posetok.codec.compact.grid import (
    BONE_LENGTHS,
    GRID_SIZES,
    GRID_STARTS,
    JOINT_COUNT,
    PARENTS,
    all_points,
)
from posetok.codec.grammar import Grammar
from posetok.codec.onnx.decoder import PADDING, KnotTable, is_one_window
from posetok.codec.onnx.graph import INT, Tensor
from posetok.codec.onnx.pchip import interpolate

_KNOT, _TIME, _END, _HEADER, _BLANK, _WRONG = range(6)
# The place of each joint in a compact window. The pelvis, which has no tokens, is first.
_PLACES = np.argsort((0, *compact.JOINT_ORDER))


def _tables(grammar: Grammar) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each id's kind, place and number (a grid row or a time), and which may follow which."""
    kind, place, number = table = np.zeros((3, len(grammar.vocabulary)), np.int64)
    kind[:] = _WRONG
    kind[PADDING], kind[compact.header_id(grammar.window_frames)] = _BLANK, _HEADER
    times = np.arange(1, grammar.window_frames - 1)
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


def decode(ids: Tensor, grammar: Grammar) -> tuple[Tensor, Tensor]:
    frames = grammar.window_frames
    (kinds, places, numbers), follows = _tables(grammar)
    kind, number = ids.look_up(kinds), ids.look_up(numbers)
    is_point = kind.equals(_KNOT) | kind.equals(_END)
    knots = KnotTable(ids.look_up(places), is_point, JOINT_COUNT, frames)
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
    return poses, valid & is_one_window(ids, kinds * JOINT_COUNT + places, follows)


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
