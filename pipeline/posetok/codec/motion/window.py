"""Read the tokens of one window, or of the pose that a keyframe states, keeping what is sound."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from posetok.codec.motion.constants import FIRST_BONE, GROUND, HEIGHT
from posetok.codec.motion.vocabulary import Meaning, Role, Vocabulary
from posetok.codec.text import longest_in_order, shown

# With more tokens than this out of order, a turn token is probably lost, and two windows are one.
MOST_OUT_OF_ORDER = 2
_NAMED = re.compile(r"<(\w+?)_(?:h|r|a|r\d+_a)-?\d+>")


@dataclass
class Knots:
    places: list[list[int]]  # for each curve
    lift: int = 0
    spoiled: set[int] = field(default_factory=set)  # curves that may have lost a knot
    faults: list[tuple[int, str]] = field(default_factory=list)  # by the token's index

    @property
    def keeps_the_path(self) -> bool:
        return not self.spoiled & {HEIGHT, GROUND}


def read_knots(words: Vocabulary, tokens: list[str], first: int, stop: int) -> Knots:
    """`tokens[first:stop]` should be a lift, if any, and then the curves' knots in order."""
    knots = Knots([[] for _ in range(len(words.body.joints) + 1)])
    meanings = {at: words.by_token.get(tokens[at]) for at in range(first, stop)}
    if (lift := meanings.get(first)) and lift.role == Role.LIFT:
        knots.lift = lift.value
        del meanings[first]
        first += 1
    curves = {at: each.curve for at, each in meanings.items() if each and each.curve >= 0}
    kept = longest_in_order(curves)
    if len(kept) < len(meanings):
        _blame(words, tokens, curves, [first - 1, *kept, stop], knots)

    ring: Meaning | None = None
    for at in kept:
        meaning = meanings[at]
        assert meaning
        role, curve, place = meaning
        if ring and role == Role.AROUND and curve == ring.curve:
            found, ring = words.place_at(curve, ring.value, place), None
            if found is None:
                _spoil(knots, curve, at, f"{tokens[at]} lies beyond the ends of its ring")
            else:
                knots.places[curve].append(found)
            continue
        if ring:
            _spoil(knots, ring.curve, at, f"expected a place on the last ring, got {tokens[at]}")
        ring = meaning if role == Role.RING else None
        if role == Role.KNOT:
            knots.places[curve].append(place)
        elif role == Role.AROUND:
            _spoil(knots, curve, at, f"{tokens[at]} does not follow a ring")
    if ring:
        _spoil(knots, ring.curve, kept[-1], f"{tokens[kept[-1]]} lacks a place on its ring")
    return knots


def _spoil(knots: Knots, curve: int, at: int, message: str) -> None:
    if curve not in knots.spoiled:  # what follows a bad knot is noise
        knots.faults.append((at, message))
    knots.spoiled.add(curve)


def _blame(
    words: Vocabulary, tokens: list[str], curves: dict[int, int], kept: list[int], knots: Knots
) -> None:
    """A fault for each token that was not kept, and the curves whose knot it may have replaced."""
    last = len(knots.places) - 1
    if len(curves) - (len(kept) - 2) > MOST_OUT_OF_ORDER:
        knots.spoiled.update(range(last + 1))
    for rank, (before, after) in enumerate(pairwise(kept)):
        low, high = curves.get(before, 0), curves.get(after, last)
        for at in range(before + 1, after):
            is_ours = tokens[at] in words.by_token
            why = "is out of place" if is_ours else "is not a token of this grammar"
            knots.faults.append((at, f"{shown(tokens[at])} {why}"))
            named = _NAMED.fullmatch(tokens[at])
            own = (
                FIRST_BONE - 1 + words.body.joints.index(named[1])
                if named and named[1] in words.body.joints
                else -1
            )
            if not is_ours and max(low, FIRST_BONE) <= own <= high:  # only its number is wrong
                knots.spoiled.add(own)
                continue
            # Of two tokens that disagree about the order, the one that was kept may be wrong.
            if at in curves and curves.get(kept[max(rank - 1, 0)], 0) <= curves[at] < low:
                low = curves[at]
            if at in curves and high < curves[at] <= curves.get(
                kept[min(rank + 2, len(kept) - 1)], last
            ):
                high = curves[at]
            knots.spoiled.update(range(low, high + 1))
