"""The method, window length and body that an export is for."""

from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

from posetok.body.body import FPS, H36M17
from posetok.codec.grammar import Grammar
from posetok.codec.registry import grammar


@dataclass(frozen=True)
class Layout:
    method: str
    frames: int
    body: str = H36M17.name

    @cached_property
    def grammar(self) -> Grammar:
        return grammar(self.method, self.frames, self.body)

    @property
    def vocabulary(self) -> list[str]:
        return self.grammar.vocabulary

    def description(self, export: str, recipe: dict[str, Any] | None = None) -> dict[str, Any]:
        """The part of a sidecar that says how to read the tokens."""
        tokens = {"method": self.method} | ({} if self.body == H36M17.name else {"body": self.body})
        return {
            "export": export,
            "posetok_version": version("posetok"),
            "grammar": self.grammar.name,
            "joints": self.grammar.body.joints,
            "parents": self.grammar.body.parents,
            "quantisation": self.grammar.quantisation(),
            "interpolation": "pchip",
            "window_frames": self.frames,
            "fps": FPS,
            "pose_tokens": len(self.vocabulary),
            # An export that reads no run has only these settings.
            "recipe": recipe or {"window": {"frames": self.frames}, "tokens": tokens},
        }
