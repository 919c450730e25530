"""The decoders of `xyz` and `compact` as ONNX graphs: ids in, poses and a validity flag out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec import compact, xyz
from posetok.codec.grammar import Grammar
from posetok.codec.lexicon import JOINT_COUNT, Lexicon
from posetok.errors import UsageError, import_extra

onnx = import_extra("onnx", "onnx")

OPSET = 17
FLOAT, INT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
PAD_ID = -1
PADDING = 0  # what a row's ids below 2 become, which include <agent> and </agent>


def apply(operator: str, *inputs: Any, **attributes: Any) -> "Tensor":
    """Add a node. An input that is not a Tensor becomes a float32, int64 or bool constant."""
    nodes, names = next(each.nodes for each in inputs if isinstance(each, Tensor)), []
    for each in inputs:
        names.append(each.name if isinstance(each, Tensor) else f"Constant_{len(nodes)}")
        if not isinstance(each, Tensor):
            dtype = {"f": np.float32, "i": np.int64, "b": np.bool_}[np.asarray(each).dtype.kind]
            value = onnx.numpy_helper.from_array(np.asarray(each, dtype))
            nodes.append(onnx.helper.make_node("Constant", [], names[-1:], value=value))
    output = f"{operator}_{len(nodes)}"
    nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
    return Tensor(nodes, output)


def _method(operator: str) -> Callable[..., "Tensor"]:
    return lambda *inputs, **attributes: apply(operator, *inputs, **attributes)


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. As in ONNX, types do not mix, and `/` on integers drops the rest."""

    nodes: list[Any]  # of the whole graph
    name: str

    __add__, __sub__, __mul__ = _method("Add"), _method("Sub"), _method("Mul")
    __truediv__, __and__, __or__ = _method("Div"), _method("And"), _method("Or")
    __lt__, __gt__, equals = _method("Less"), _method("Greater"), _method("Equal")
    __invert__, choose, take = _method("Not"), _method("Where"), _method("GatherElements")

    def op(self, operator: str, *others: Any, **attributes: Any) -> "Tensor":
        return apply(operator, self, *others, **attributes)

    def to(self, kind: int) -> "Tensor":
        return self.op("Cast", to=kind)

    def look_up(self, table: Any) -> "Tensor":
        return apply("Gather", table, self)

    def cut(self, start: int, end: int, axis: int) -> "Tensor":
        return self.op("Slice", [start], [end], [axis])

    def total(self, *axes: int) -> "Tensor":
        return self.op("ReduceSum", axes, keepdims=0)

    def all(self, *axes: int) -> "Tensor":
        return (~self).to(INT).total(*axes).equals(0)

    def widened(self, *axes: int) -> "Tensor":
        return self.op("Unsqueeze", axes)

    def summed_into(self, size: int, indices: "Tensor") -> "Tensor":
        """Integers added up by index along the last axis, which then has this size."""
        shape = self.op("Shape", end=-1).op("Concat", [size], axis=0)
        zeros, inside = apply("Expand", 0, shape), indices.op("Clip", 0, size - 1)
        return zeros.op("ScatterElements", inside, self, axis=-1, reduction="add")


def _interpolate(times: Tensor, values: Tensor, counts: Tensor, frames: int) -> tuple[Tensor, ...]:
    """Curves at every frame, (batch, curves, W, 3); and whether all times rise from 0 to W - 1.

    `times` (batch, curves, W) and `values` (batch, curves, W, 3) start with each curve's knots,
    of which there are `counts` (batch, curves, 1).
    """
    steps = np.arange(frames)
    knots_so_far = (counts > steps).to(INT).summed_into(frames, times).op("CumSum", 2)
    last_segment = counts - 2
    segment = (knots_so_far - 1).op("Min", last_segment)

    def knot(index: Tensor) -> tuple[Tensor, Tensor]:
        index = index.op("Clip", 0, frames - 1)
        for_each_axis = index.widened(3).op("Tile", [1, 1, 1, 3])
        return times.take(index, axis=2).to(FLOAT).widened(3), values.take(for_each_axis, axis=2)

    def width_and_secant(index: Tensor) -> tuple[Tensor, Tensor]:
        # A curve's first and last segments are their own neighbours.
        index = index.op("Max", 0).op("Min", last_segment)
        (start, low), (end, high) = knot(index), knot(index + 1)
        return end - start, (high - low) / (end - start)

    before, here, after = (width_and_secant(segment + shift) for shift in (-1, 0, 1))
    is_first, is_last = segment.equals(0).widened(3), segment.equals(last_segment).widened(3)
    start = is_first.choose(_end_slope(*here, *after), _inner_slope(*before, *here))
    end = is_last.choose(_end_slope(*here, *before), _inner_slope(*here, *after))

    (width, secant), (time, value) = here, knot(segment)
    elapsed = time.op("Neg") + steps[:, None].astype(float)
    bend = (start + end - secant * 2.0) / width
    square = (secant - start) / width - bend
    curves = ((bend / width * elapsed + square) * elapsed + start) * elapsed + value

    rises = (times.cut(1, frames, 2) > times.cut(0, -1, 2)) | ~(counts > steps[1:])
    last_time = times.take((counts - 1).op("Clip", 0, frames - 1), axis=2)
    spans = times.cut(0, 1, 2).equals(0) & last_time.equals(frames - 1) & (counts < frames + 1)
    return curves, (rises & spans).all(1, 2)


def _inner_slope(width_before: Tensor, before: Tensor, width: Tensor, after: Tensor) -> Tensor:
    first, second = width * 2.0 + width_before, width + width_before * 2.0
    product = before * after
    mean = (first + second) * product / (first * after + second * before)
    return (product > 0.0).choose(mean, 0.0)


def _end_slope(near_width: Tensor, near: Tensor, far_width: Tensor, far: Tensor) -> Tensor:
    slope = ((near_width * 2.0 + far_width) * near - near_width * far) / (near_width + far_width)
    # Only a turn can make the slope three times the secant, so that needs no test of its own.
    overshoots = slope.op("Abs") > near.op("Abs") * 3.0
    return (slope * near > 0.0).choose(overshoots.choose(near * 3.0, slope), 0.0)


class _Row:
    """Rows of ids, whose numbers go to (batch, 17, W) tables in which a joint's knots come first.

    `order` gives the joints in the order of a window, which the tables have too.
    """

    def __init__(
        self, ids: Tensor, words: Lexicon, grammar: Grammar, order: Any, *knots: int
    ) -> None:
        size, self.frames = len(grammar.vocabulary), grammar.window_frames
        is_known = (ids < size).all(1)
        # With padding at both ends, a window always has a token before and after it.
        ids = ((ids > 1) & (ids < size)).choose(ids, PADDING).op("Pad", [0, 1, 0, 1])
        self.kind, self.number = ids.look_up(words.kind[:size]), ids.look_up(words.number[:size])
        self.joint, slot = ids.look_up(words.joint[:size].clip(0)), ids.look_up(words.slot[:size])

        follows, padding = words.follows.copy(), words.slot[PADDING]
        follows[padding, padding] = True
        before, after = slot.cut(0, -1, 1), slot.cut(1, 2**31 - 1, 1)
        begins = (before.equals(padding) & ~after.equals(padding)).to(INT).total(1)
        in_order = (before * len(follows) + after).look_up(follows.ravel()).all(1)
        self.is_one_window = is_known & in_order & begins.equals(1)

        self._place = self.joint.look_up(np.argsort(order))
        self.is_knot = ids.look_up(np.isin(words.kind[:size], knots))
        counts = self.is_knot.to(INT).summed_into(JOINT_COUNT, self._place)
        earlier = counts.op("CumSum", 1, exclusive=1).take(self._place, axis=1)
        self.counts = counts.widened(2)
        self._knot = self.is_knot.to(INT).op("CumSum", 1) - earlier - 1

    def table(self, mask: Tensor, numbers: Tensor, shift: int = 0) -> Tensor:
        cells = self._place * self.frames + self._knot + shift
        table = mask.choose(numbers, 0).summed_into(JOINT_COUNT * self.frames, cells)
        return table.op("Reshape", [0, JOINT_COUNT, self.frames])


def _decode_xyz(ids: Tensor, grammar: Grammar) -> tuple[Tensor, Tensor]:
    row = _Row(ids, xyz.lexicon(), grammar, range(JOINT_COUNT), xyz.TIME)
    x, y, z = (row.table(row.kind.equals(k), row.number).widened(3) for k in (xyz.X, xyz.Y, xyz.Z))
    times, levels = row.table(row.is_knot, row.number), x.op("Concat", y, z, axis=3).to(FLOAT)
    curves, is_timely = _interpolate(times, levels, row.counts, row.frames)
    metres = curves * (2 * xyz.RANGE_M / (xyz.LEVELS - 1)) - xyz.RANGE_M
    return metres, row.is_one_window & is_timely


def _decode_compact(ids: Tensor, grammar: Grammar) -> tuple[Tensor, Tensor]:
    order, frames = (0, *compact.JOINT_ORDER), grammar.window_frames  # The pelvis has no tokens.
    row = _Row(ids, compact.lexicon(), grammar, order, compact.KNOT, compact.END)
    points = row.table(row.is_knot, row.number + row.joint.look_up(compact.GRID_STARTS))
    pins = row.table(row.kind.equals(compact.AT), row.number, shift=1)
    # A still bone gets its knot at both ends. In a broken window, knots can share a cell.
    counts, grid = row.counts.op("Max", 2), compact.all_points()
    points = (row.counts < 2).choose(points.cut(0, 1, 2), points).op("Min", len(grid) - 1)
    times = _spread_times(pins, counts, frames)
    vectors, is_timely = _interpolate(times, points.look_up(grid), counts, frames)
    is_pinned_inside = (pins.equals(0) | (counts > np.arange(frames) + 1)).all(1, 2)
    has_length = (~row.kind.equals(compact.HEADER) | row.number.equals(frames)).all(1)

    lengths = (vectors * vectors).total(3).op("Sqrt").widened(3)
    directions = (lengths < 1.0).choose([0.0, 0.0, 1.0], vectors / lengths)
    # A joint is the sum of the bones between it and the pelvis.
    chains = np.zeros((JOINT_COUNT, JOINT_COUNT))
    for joint in range(1, JOINT_COUNT):
        chains[joint] = chains[compact.PARENTS[joint]]
        chains[joint, order.index(joint)] = compact.BONE_LENGTHS[joint]
    joints = apply("MatMul", chains, directions.op("Reshape", [0, JOINT_COUNT, frames * 3]))
    valid = row.is_one_window & is_timely & is_pinned_inside & has_length
    return joints.op("Reshape", [0, JOINT_COUNT, frames, 3]), valid


def _spread_times(pins: Tensor, counts: Tensor, frames: int) -> Tensor:
    """Every knot's time: a knot without a time token lies evenly between two that have one."""
    steps = np.arange(frames)
    is_inner = counts > steps + 1
    anchor_times = is_inner.choose(pins, frames - 1)
    is_anchor = (anchor_times > 0) | (steps == 0)
    latest = is_anchor.to(INT).op("CumSum", 2) - 1
    anchors = is_anchor.choose(steps, 0).summed_into(frames, latest)
    first = anchors.take(latest, axis=2)
    last = anchors.take((latest + 1).op("Min", frames - 1), axis=2)
    start, end = anchor_times.take(first, axis=2), anchor_times.take(last, axis=2)
    between = (last - first).op("Max", 1)
    return start + ((first.op("Neg") + steps) * (end - start) * 2 + between) / (between * 2)


def decoder_model(grammar: Grammar) -> Any:
    if not (decode := {"xyz": _decode_xyz, "compact": _decode_compact}.get(grammar.name)):
        raise UsageError(
            f"the {grammar.name} grammar has no ONNX decoder, which reads each window alone. "
            "Decode it with posetok.decode or `posetok decode`"
        )
    poses, valid = decode(Tensor([], "ids"), grammar)
    poses = valid.widened(1, 2, 3).choose(poses.op("Transpose", perm=[0, 2, 1, 3]), np.nan)
    helper, info = onnx.helper, onnx.helper.make_tensor_value_info
    named = {"poses": poses, "valid": valid}.items()
    nodes = poses.nodes + [helper.make_node("Identity", [own.name], [name]) for name, own in named]
    shape = ["batch", grammar.window_frames, JOINT_COUNT, 3]
    outputs = [info("poses", FLOAT, shape), info("valid", BOOL, ["batch"])]
    graph = helper.make_graph(nodes, "decoder", [info("ids", INT, ["batch", "length"])], outputs)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="posetok")


def padded(rows: list[list[int]]) -> NDArray[np.int64]:
    longest = max(map(len, rows))
    return np.array([row + [PAD_ID] * (longest - len(row)) for row in rows], np.int64)
