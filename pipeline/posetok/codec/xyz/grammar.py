"""The `xyz` grammar as a value, and the two methods that write it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from posetok.body.body import other_side
from posetok.codec.grammar import Grammar, Meanings, random_knots
from posetok.codec.method import Method
from posetok.codec.xyz import well_formed
from posetok.codec.xyz.knots import RANGE_M, Knots, dequantize
from posetok.codec.xyz.reader import XyzReader
from posetok.codec.xyz.state import XyzState
from posetok.codec.xyz.vocabulary import LEVELS, TOKEN_IDS, vocabulary

if TYPE_CHECKING:
    from posetok.codec.onnx.graph import Tensor


class XyzGrammar(Grammar):
    name = "xyz"
    reader = XyzReader
    reach_m = RANGE_M
    knot_end = r"_z_\d+>"

    def _tokens(self) -> Sequence[str]:
        return vocabulary(self.window_frames)

    def quantisation(self) -> dict[str, Any]:
        return {"levels": LEVELS, "min_m": -RANGE_M, "max_m": RANGE_M}

    def sample_windows(self, count: int) -> list[list[int]]:
        random = np.random.default_rng(0)
        is_knot = random_knots(random, (count, len(self.body.joints), self.window_frames), 2)
        levels = random.integers(LEVELS, size=(is_knot.sum(), 3), dtype=np.uint8)
        levels[:, 2] = levels[:, 2] % 3 * 100  # flat stretches have slope rules of their own
        ids, offsets = Knots(is_knot, levels).token_ids()
        return [window.tolist() for window in np.split(ids, offsets[1:-1])]

    def start(self) -> XyzState:
        return XyzState(self)

    def meanings(self) -> Meanings:
        size = len(self.vocabulary)
        kinds, numbers = well_formed.KIND[:size], well_formed.NUMBER[:size]
        places = np.zeros((size, 3))
        for axis, kind in enumerate((well_formed.X, well_formed.Y, well_formed.Z)):
            places[kinds == kind, axis] = dequantize(numbers[kinds == kind])
        is_time = kinds == well_formed.TIME
        places[is_time, 0] = numbers[is_time] / self.window_frames
        return Meanings(well_formed.JOINT[:size].astype(np.int64), kinds.astype(np.int64), places)

    def onnx_decoder(self, ids: "Tensor") -> tuple["Tensor", "Tensor"]:
        from posetok.codec.xyz.onnx import decode

        return decode(ids, self)

    def mirrored(self, texts: Sequence[str]) -> list[str]:
        """Reflected in the plane x = 0, which holds the up axis unless that is x."""
        windows = ([_MIRRORED[token] for token in text.split()] for text in texts)
        joints = well_formed.JOINT.tolist()
        return [" ".join(sorted(w, key=lambda tag: joints[TOKEN_IDS[tag]])) for w in windows]


class _Mirrored(dict[str, str]):
    def __missing__(self, token: str) -> str:
        opening = "</" if token.startswith("</") else "<"
        name, is_x, level = other_side(token.strip("</>")).partition("_x_")
        self[token] = f"{opening}{name}{is_x and f'_x_{LEVELS - 1 - int(level)}'}>"
        return self[token]


_MIRRORED = _Mirrored()

CURVATURE = Method(
    XyzGrammar, "posetok.codec.xyz.curvature:CurvatureSearch", ("tau_low", "tau_high", "max_cps")
)
FIT = Method(
    XyzGrammar,
    "posetok.codec.xyz.fit:FitSearch",
    ("tolerance_mm", "max_cps"),
    tolerance_mm=20.0,
    floor=(13.6, "the quantiser alone can put a joint 13.6 mm off"),
)
