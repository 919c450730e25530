"""A decoder as an ONNX graph: ids in, poses and a validity flag out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Grammar
from posetok.codec.onnx.graph import BOOL, FLOAT, INT, Graph, Tensor

PAD_ID = -1
# In a row, ids 0 and 1 (<agent>, </agent>) count as padding, and 1 then stands for a foreign id.
PADDING, FOREIGN = 0, 1


def decoder_model(grammar: Grammar) -> Any:
    graph = Graph()
    ids = Tensor(graph, "ids")
    ids = (ids < 2).choose(PADDING, (ids < len(grammar.vocabulary)).choose(ids, FOREIGN))
    # With padding at both ends, a window always has a token before and after it.
    ids = ids.op("Pad", [0, 1, 0, 1])
    poses, valid = grammar.onnx_decoder(ids)
    poses = valid.widened(1, 2, 3).choose(poses.op("Transpose", perm=[0, 2, 1, 3]), np.nan)
    return graph.model(
        [("ids", INT, ["batch", "length"])],
        [
            (poses, "poses", FLOAT, ["batch", grammar.window_frames, len(grammar.body.joints), 3]),
            (valid, "valid", BOOL, ["batch"]),
        ],
    )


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
