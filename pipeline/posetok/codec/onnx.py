"""The decoders of `xyz` and `compact` as ONNX graphs: ids in, poses and a validity flag out."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec import compact, xyz
from posetok.codec.compact import BONE_LENGTHS, GRID_STARTS, JOINT_COUNT, PARENTS, all_points
from posetok.codec.grammar import Grammar
from posetok.errors import UsageError, import_extra

onnx = import_extra("onnx", "onnx")

OPSET = 17
IR_VERSION = 8  # the one that came with opset 17, so that older runtimes load the file
FLOAT, INT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[tuple[Any, ...], Any] = {}

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> "Tensor":
        """Add a node. An input that is not a Tensor becomes a float32, int64 or bool constant."""
        names = [each.name if isinstance(each, Tensor) else self._constant(each) for each in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return Tensor(self, output)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype({"f": np.float32, "i": np.int64, "b": np.bool_}[array.dtype.kind])
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = onnx.numpy_helper.from_array(array, f"c{len(self.constants)}")
        return self.constants[key].name

    def model(self, inputs: list[tuple[Any, ...]], outputs: list[tuple[Any, ...]]) -> Any:
        """Inputs are (name, type, shape); outputs are (tensor, name, type, shape)."""
        helper = onnx.helper
        naming = [helper.make_node("Identity", [each.name], [name]) for each, name, *_ in outputs]
        graph = helper.make_graph(
            self.nodes + naming,
            "posetok_decoder",
            [helper.make_tensor_value_info(*each) for each in inputs],
            [helper.make_tensor_value_info(*each[1:]) for each in outputs],
            list(self.constants.values()),
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="posetok"
        )


def _binary(operator: str) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda self, other: self.op(operator, other)


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. As in ONNX, types do not mix, and `/` on integers drops the rest."""

    graph: Graph
    name: str

    __add__, __sub__, __mul__ = _binary("Add"), _binary("Sub"), _binary("Mul")
    __truediv__, __and__, __or__ = _binary("Div"), _binary("And"), _binary("Or")
    __lt__, __gt__, equals = _binary("Less"), _binary("Greater"), _binary("Equal")

    def __invert__(self) -> "Tensor":
        return self.op("Not")

    def op(self, operator: str, *others: Any, **attributes: Any) -> "Tensor":
        return self.graph.op(operator, self, *others, **attributes)

    def to(self, kind: int) -> "Tensor":
        return self.op("Cast", to=kind)

    def choose(self, if_true: Any, if_false: Any) -> "Tensor":
        return self.op("Where", if_true, if_false)

    def look_up(self, table: Any) -> "Tensor":
        return self.graph.op("Gather", table, self)

    def take(self, indices: "Tensor", axis: int) -> "Tensor":
        return self.op("GatherElements", indices, axis=axis)

    def cut(self, start: int, end: int | None, axis: int) -> "Tensor":
        return self.op("Slice", [start], [2**31 - 1 if end is None else end], [axis])

    def total(self, *axes: int) -> "Tensor":
        return self.op("ReduceSum", axes, keepdims=0)

    def all(self, *axes: int) -> "Tensor":
        return (~self).to(INT).total(*axes).equals(0)

    def widened(self, *axes: int) -> "Tensor":
        return self.op("Unsqueeze", axes)

    def summed_into(self, size: int, indices: "Tensor") -> "Tensor":
        """Integers added up by index along the last axis, which then has this size."""
        shape = self.op("Shape", end=-1).op("Concat", [size], axis=0)
        zeros = self.graph.op("Expand", 0, shape)
        inside = indices.op("Clip", 0, size - 1)
        return zeros.op("ScatterElements", inside, self, axis=-1, reduction="add")


def _interpolate(times: Tensor, values: Tensor, counts: Tensor, frames: int) -> Tensor:
    """Evaluate curves at every frame, giving (batch, curves, W, 3).

    `times` (batch, curves, W) and `values` (batch, curves, W, 3) start with each curve's knots,
    of which there are `counts` (batch, curves, 1): two or more, from frame 0 to frame W - 1.
    """
    steps = np.arange(frames)
    knots_so_far = (counts > steps).to(INT).summed_into(frames, times).op("CumSum", 2)
    last_segment = counts - 2
    segment = (knots_so_far - 1).op("Min", last_segment)

    def knot(index: Tensor) -> tuple[Tensor, Tensor]:
        index = index.op("Clip", 0, frames - 1)
        for_each_axis = index.widened(3).op("Tile", [1, 1, 1, 3])
        return times.take(index, 2).to(FLOAT).widened(3), values.take(for_each_axis, 2)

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
    return ((bend / width * elapsed + square) * elapsed + start) * elapsed + value


def _inner_slope(width_before: Tensor, before: Tensor, width: Tensor, after: Tensor) -> Tensor:
    weight_before, weight_after = width * 2.0 + width_before, width + width_before * 2.0
    product = before * after
    mean = (
        (weight_before + weight_after) * product / (weight_before * after + weight_after * before)
    )
    return (product > 0.0).choose(mean, 0.0)


def _end_slope(near_width: Tensor, near: Tensor, far_width: Tensor, far: Tensor) -> Tensor:
    slope = ((near_width * 2.0 + far_width) * near - near_width * far) / (near_width + far_width)
    # Only a turn can make the slope three times the secant, so that needs no test of its own.
    overshoots = slope.op("Abs") > near.op("Abs") * 3.0
    return (slope * near > 0.0).choose(overshoots.choose(near * 3.0, slope), 0.0)


PAD_ID = -1
# In a row, ids 0 and 1 (<agent>, </agent>) count as padding, and 1 then stands for a foreign id.
PADDING, FOREIGN = 0, 1


def decoder_model(grammar: Grammar) -> Any:
    if not grammar.onnx_decoder:
        raise UsageError(
            f"the {grammar.name} grammar has no ONNX decoder, which reads each window alone. "
            "Decode it with posetok.decode or `posetok decode`"
        )
    graph = Graph()
    ids = Tensor(graph, "ids")
    ids = (ids < 2).choose(PADDING, (ids < len(grammar.vocabulary)).choose(ids, FOREIGN))
    # With padding at both ends, a window always has a token before and after it.
    ids = ids.op("Pad", [0, 1, 0, 1])
    poses, valid = pkgutil.resolve_name(grammar.onnx_decoder)(ids, grammar)
    poses = valid.widened(1, 2, 3).choose(poses.op("Transpose", perm=[0, 2, 1, 3]), np.nan)
    return graph.model(
        [("ids", INT, ["batch", "length"])],
        [
            (poses, "poses", FLOAT, ["batch", grammar.window_frames, len(grammar.body.joints), 3]),
            (valid, "valid", BOOL, ["batch"]),
        ],
    )


def padded(rows: list[list[int]]) -> NDArray[np.int64]:
    ids = np.full((len(rows), max(map(len, rows))), PAD_ID, np.int64)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return ids


def earlier(row: Tensor, by: int) -> Tensor:
    return row.op("Pad", [0, by, 0, 0]).cut(0, -by, 1)


def is_one_window(ids: Tensor, states: NDArray[Any], follows: NDArray[np.bool_]) -> Tensor:
    """Whether each token may follow the one before it, and the padding ends only once."""
    pair = earlier(ids, 1).look_up(states * len(follows)) + ids.look_up(states)
    begins = earlier(ids, 1).equals(PADDING) & (ids > PADDING)
    return pair.look_up(follows.ravel()).all(1) & begins.to(INT).total(1).equals(1)


@dataclass
class KnotTable:
    """Moves numbers from tokens to a (batch, J, W) table, in which a joint's knots come first."""

    joint: Tensor
    starts_knot: Tensor
    joints: int
    frames: int

    def __post_init__(self) -> None:
        ones = self.starts_knot.to(INT)
        counts = ones.summed_into(self.joints, self.joint)
        self.counts = counts.widened(2)
        earlier_knots = counts.op("CumSum", 1, exclusive=1).take(self.joint, 1)
        self.latest = ones.op("CumSum", 1) - earlier_knots - 1

    def of(self, mask: Tensor, numbers: Tensor, shift: int = 0) -> Tensor:
        cells = self.joint * self.frames + self.latest + shift
        table = mask.choose(numbers, 0).summed_into(self.joints * self.frames, cells)
        return table.op("Reshape", [0, self.joints, self.frames])


def decode_xyz(ids: Tensor, grammar: Grammar) -> tuple[Tensor, Tensor]:
    size, frames = len(grammar.vocabulary), grammar.window_frames
    states, follows = xyz.STATE[:size].copy(), xyz.FOLLOWS.copy()
    states[PADDING] = padding = len(follows) - 1
    follows[padding, padding] = follows[states[xyz.CLOSE_IDS[-1]], padding] = True
    follows[padding, states[xyz.KIND[:size] == xyz.RATE]] = True

    kind, number = ids.look_up(xyz.KIND[:size]), ids.look_up(xyz.NUMBER[:size])
    is_time, last_time = kind.equals(xyz.TIME), earlier(number, 4)
    is_first = earlier(kind, 1).equals(xyz.OPEN)
    rises = (is_first & number.equals(0)) | (~is_first & (number > last_time))
    timely = (~is_time | rises) & (~kind.equals(xyz.CLOSE) | last_time.equals(frames - 1))

    knots = KnotTable(ids.look_up(xyz.JOINT[:size].clip(0)), is_time, JOINT_COUNT, frames)
    x, y, z = (knots.of(kind.equals(axis), number).widened(3) for axis in (xyz.X, xyz.Y, xyz.Z))
    levels = x.op("Concat", y, z, axis=3).to(FLOAT)
    curves = _interpolate(knots.of(is_time, number), levels, knots.counts, frames)
    poses = curves * (2 * xyz.RANGE_M / (xyz.LEVELS - 1)) - xyz.RANGE_M
    return poses, is_one_window(ids, states, follows) & timely.all(1)


_WRONG, _KNOT, _END, _TIME, _HEADER, _BLANK = range(6)  # the first four as in `compact`
# The place of each joint in a compact window. The pelvis, which has no tokens, is first.
_PLACES = np.argsort((0, *compact.JOINT_ORDER))


def _tables(grammar: Grammar) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each id's kind, place and number (a grid row or a time), and which may follow which."""
    kind, place, number = table = compact.described_ids()[:, : len(grammar.vocabulary)].copy()
    number += np.take(GRID_STARTS, place) * np.isin(kind, (_KNOT, _END))
    place[:] = _PLACES[place.clip(0)]
    kind[PADDING], kind[compact.header_id(grammar.window_frames)] = _BLANK, _HEADER

    follows = np.zeros((_BLANK + 1, JOINT_COUNT) * 2, np.bool_)
    places = np.arange(1, JOINT_COUNT)
    for before, after in (_KNOT, _KNOT), (_KNOT, _TIME), (_TIME, _KNOT):
        follows[before, places, after, places] = True
    follows[_KNOT, places[:-1], _KNOT, places[1:]] = follows[_KNOT, -2:, _END, -1] = True
    follows[_BLANK, 0, [_BLANK, _HEADER], 0] = True
    follows[_HEADER, 0, _KNOT, 1] = follows[_END, -1, _BLANK, 0] = True
    return table, follows.reshape((_BLANK + 1) * JOINT_COUNT, -1)


def decode_compact(ids: Tensor, grammar: Grammar) -> tuple[Tensor, Tensor]:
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

    vectors = _interpolate(times, rows.look_up(all_points()), counts, frames)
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
