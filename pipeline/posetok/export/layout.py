"""What an export needs to know about a grammar at one window length."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from posetok.codec.compact import grid
from posetok.codec.compact.knots import NO_KNOT, Directions
from posetok.codec.compact.vocabulary import compact_vocabulary
from posetok.codec.xyz.knots import RANGE_M, Knots
from posetok.codec.xyz.vocabulary import LEVELS, vocabulary
from posetok.pose.body import BONE_LENGTHS, FPS, JOINT_COUNT, JOINTS, PARENTS


@dataclass(frozen=True)
class Layout:
    method: str
    frames: int

    @property
    def is_compact(self) -> bool:
        return self.method == "compact"

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return (compact_vocabulary if self.is_compact else vocabulary)(self.frames)

    def description(self, export: str, recipe: dict[str, Any] | None = None) -> dict[str, Any]:
        """The part of a sidecar that says how to read the tokens."""
        quantisation: dict[str, Any]
        if self.is_compact:
            quantisation = {
                "grid_version": grid.GRID_VERSION,
                "grid_radius": grid.GRID_RADIUS,
                "grid_sizes": grid.GRID_SIZES,
                "bone_lengths_m": BONE_LENGTHS,
            }
        else:
            quantisation = {"levels": LEVELS, "min_m": -RANGE_M, "max_m": RANGE_M}
        return {
            "export": export,
            "posetok_version": version("posetok"),
            "grammar": "compact" if self.is_compact else "xyz",
            "joints": JOINTS,
            "parents": PARENTS,
            "quantisation": quantisation,
            "interpolation": "pchip",
            "window_frames": self.frames,
            "fps": FPS,
            "pose_tokens": len(self.vocabulary),
            # An export that reads no run has only these settings.
            "recipe": recipe
            or {"window": {"frames": self.frames}, "tokens": {"method": self.method}},
        }

    def sample_windows(self, count: int) -> list[list[int]]:
        """Seeded random windows, as ids, with every knot count if there are `frames` or more."""
        random = np.random.default_rng(0)
        shape = (count, JOINT_COUNT, self.frames)
        fewest = 1 if self.is_compact else 2
        turn = np.arange(count)[:, None] + np.arange(JOINT_COUNT)
        knot_counts = fewest + turn % (self.frames + 1 - fewest)
        order = random.random(shape)
        order[..., 0], order[..., -1] = -2, -1
        is_knot = order.argsort().argsort() < knot_counts[..., None]
        if self.is_compact:
            is_knot[:, 0] = False
            points = random.random(shape) * np.array(grid.GRID_SIZES)[:, None]
            # Leaving out time tokens moves the knots, but keeps the window well formed.
            is_timed = random.random(shape) < random.random((count, JOINT_COUNT, 1))
            is_timed[..., [0, -1]] = False
            directions = Directions(np.where(is_knot, points, NO_KNOT).astype(np.int16))
            ids, offsets = directions.token_ids(is_timed)
        else:
            levels = random.integers(LEVELS, size=(is_knot.sum(), 3), dtype=np.uint8)
            levels[:, 2] = levels[:, 2] % 3 * 100  # flat stretches have slope rules of their own
            ids, offsets = Knots(is_knot, levels).token_ids()
        return [window.tolist() for window in np.split(ids, offsets[1:-1])]

    def text(self, ids: list[int]) -> str:
        return " ".join(map(self.vocabulary.__getitem__, ids))
