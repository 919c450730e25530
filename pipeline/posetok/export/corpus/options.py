"""What the user asks of the documents."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from posetok.errors import UsageError

CAPTION_THEN_MOTION = "{caption} {motion}"


@dataclass(frozen=True)
class CorpusOptions:
    captions: Path | None = None
    template: str | None = None  # None means the caption, if there are any, and then the motion
    agent_tags: bool = True
    mirror: bool = False
    max_tokens: int | None = None
    splits: tuple[str, ...] = ()
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.splits and (self.val_fraction or self.test_fraction):
            raise UsageError("give --splits or fractions, not both")
        if not self.val_fraction + self.test_fraction < 1:
            raise UsageError("--val-fraction and --test-fraction must add up to less than 1")

    @property
    def template_in_effect(self) -> str:
        if self.template is not None:
            return self.template
        return CAPTION_THEN_MOTION if self.captions else "{motion}"

    @property
    def is_plain(self) -> bool:
        """Whether only --val-fraction and --seed are given, as the first Megatron export took."""
        return self == CorpusOptions(val_fraction=self.val_fraction, seed=self.seed)

    def description(self) -> dict[str, Any]:
        """For a sidecar."""
        if self.is_plain:
            return {"val_fraction": self.val_fraction, "seed": self.seed}
        captions = self.captions and str(self.captions)
        return asdict(self) | {"captions": captions, "template": self.template_in_effect}
