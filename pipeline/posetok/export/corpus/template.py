"""Where a document's caption and motion stand, and what is done to a caption's words."""

import re
from collections.abc import Container
from dataclasses import dataclass
from string import Formatter

from posetok.errors import UsageError

_ANGLES = str.maketrans("<>", "\u2039\u203a")
_SIDE = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # a word's start, in turn_left and TurnLeft too
    r"(?i:(left|right|(?:(?:counter|anti)[- ]?)?clockwise)(?:wards?|most|hand(?:ed)?|side)?)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
)
_OTHER_SIDE = {"left": "right", "right": "left", "clockwise": "counterclockwise"}


@dataclass(frozen=True)
class Template:
    # The text on each side of the motion, cut where the caption goes.
    before: tuple[str, ...]
    after: tuple[str, ...]

    @classmethod
    def parse(cls, template: str, pose_tokens: Container[str]) -> "Template":
        def refusal(cause: str) -> UsageError:
            return UsageError(
                f"--template {template!r} {cause}. Give {{motion}} once and {{caption}} where it "
                "belongs, as in '{caption} {motion}'. Write a brace of your own twice"
            )

        try:
            parts = list(Formatter().parse(template.replace(r"\n", "\n").replace(r"\t", "\t")))
        except ValueError as error:
            raise refusal("has a brace without its partner") from error
        sides = [[""]]
        for literal, name, format_spec, conversion in parts:
            sides[-1][-1] += literal
            if format_spec or conversion or name not in (None, "caption", "motion"):
                raise refusal("has a field other than {caption} and {motion}")
            if name == "caption":
                sides[-1].append("")
            elif name == "motion":
                sides.append([""])
        if len(sides) != 2:
            raise refusal("does not place the motion once")
        if any(tag in pose_tokens for tag in re.findall(r"<[^<>]*>", template)):
            raise refusal("holds a pose token")
        if re.search(r"<[^<>\s]*\{caption\}", template):
            raise refusal("puts the caption inside a tag, which could make it a pose token")
        return cls(tuple(sides[0]), tuple(sides[1]))

    @property
    def has_caption(self) -> bool:
        return len(self.before) + len(self.after) > 2

    def around(self, caption: str) -> tuple[str, str]:
        """The text before the motion, and the text after it."""
        plain = without_tags(caption)
        return plain.join(self.before), plain.join(self.after)


def without_tags(caption: str) -> str:
    """With other angle brackets wherever a tokenizer could see a tag, ours or its own."""
    if "<" not in caption:
        return caption
    words = re.split(r"(\s)", caption)
    return "".join(
        word.translate(_ANGLES) if "<" in word and ">" in word else word for word in words
    )


def with_sides_swapped(caption: str) -> str:
    def swap(match: re.Match[str]) -> str:
        side = match[1]
        other = _OTHER_SIDE.get(side.lower(), "clockwise")
        cased = other.upper() if side.isupper() else other.title() if side[0].isupper() else other
        return cased + match[0][len(side) :]

    return _SIDE.sub(swap, caption)
