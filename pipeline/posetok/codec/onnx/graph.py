"""Write an ONNX graph as arithmetic on tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from posetok.errors import import_extra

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
