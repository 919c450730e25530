"""The `compact` grammar as a value, and the method that writes it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.compact import grid
from posetok.codec.compact import vocabulary as ids_of
from posetok.codec.compact.knots import NO_KNOT, Directions
from posetok.codec.compact.reader import CompactReader
from posetok.codec.compact.state import CompactState
from posetok.codec.grammar import Grammar, Meanings, random_knots
from posetok.codec.method import Method

if TYPE_CHECKING:
    from posetok.codec.onnx.graph import Tensor


class CompactGrammar(Grammar):
    name = "compact"
    reader = CompactReader
    needs_canonical_bones = True
    knot_end = r"_(d|end)_\d+>"

    def _tokens(self) -> Sequence[str]:
        return ids_of.compact_vocabulary(self.window_frames)

    def quantisation(self) -> dict[str, Any]:
        return {
            "grid_version": grid.GRID_VERSION,
            "grid_radius": grid.GRID_RADIUS,
            "grid_sizes": grid.GRID_SIZES,
            "bone_lengths_m": self.body.lengths,
        }

    def sample_windows(self, count: int) -> list[list[int]]:
        random = np.random.default_rng(0)
        shape = (count, len(self.body.joints), self.window_frames)
        is_knot = random_knots(random, shape, 1)
        is_knot[:, 0] = False
        points = random.random(shape) * np.array(grid.GRID_SIZES)[:, None]
        # Leaving out time tokens moves the knots, but keeps the window well formed.
        is_timed = random.random(shape) < random.random((*shape[:2], 1))
        is_timed[..., [0, -1]] = False
        directions = Directions(np.where(is_knot, points, NO_KNOT).astype(np.int16))
        ids, offsets = directions.token_ids(is_timed)
        return [window.tolist() for window in np.split(ids, offsets[1:-1])]

    def start(self) -> CompactState:
        return CompactState(self)

    def meanings(self) -> Meanings:
        size, last = len(self.vocabulary), ids_of.LAST_JOINT
        joints, roles, places = np.full(size, -1), np.zeros(size, np.int64), np.zeros((size, 3))
        owners = np.repeat(np.arange(len(grid.GRID_SIZES)), grid.GRID_SIZES)
        bones = grid.all_points() / grid.GRID_RADIUS * np.take(self.body.lengths, owners)[:, None]
        knots = slice(ids_of.FIRST_KNOT_ID, ids_of.FIRST_END_ID)
        joints[knots], roles[knots], places[knots] = owners, 1, bones
        ends = slice(ids_of.FIRST_END_ID, ids_of.FIRST_HEADER_ID)
        joints[ends], roles[ends], places[ends] = last, 2, bones[owners == last]
        for time in range(1, self.window_frames - 1):
            for joint in ids_of.JOINT_ORDER:
                row = ids_of.time_id(joint, time)
                joints[row], roles[row], places[row, 0] = joint, 3, time / self.window_frames
        return Meanings(joints, roles, places)

    def onnx_decoder(self, ids: "Tensor") -> tuple["Tensor", "Tensor"]:
        from posetok.codec.compact.onnx import decode

        return decode(ids, self)


COMPACT = Method(
    CompactGrammar,
    "posetok.codec.compact.fit:CompactSearch",
    ("tolerance_mm", "max_cps"),
    max_cps=MAX_WINDOW_FRAMES,
    tolerance_mm=24.0,
    floor=(18.0, "its grid of directions alone can put a joint nearly 18 mm off"),
)
