"""The `motion` grammar's tokens and their ids. Trained embeddings depend on this order."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MIN_WINDOW_FRAMES, Body
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.codec.motion.constants import HEIGHT, MAX_LIFT, MAX_TURN, VERSION
from posetok.codec.motion.lattice import Lattice, lattice

NO_TOKEN = -1


class Role(IntEnum):
    WRAPPER, START, NO_TRAVEL, RESUME, TURN, LIFT, KNOT, RING, AROUND = range(9)


class Meaning(NamedTuple):
    role: Role
    curve: int  # -1 for a token that is no part of a knot
    value: int  # a place, a ring, a step around it, or the number in the token


def header(body: Body, window_frames: int) -> str:
    return f"<motion{VERSION}_{body.name}_w{window_frames}>"


@dataclass(frozen=True)
class Vocabulary:
    """All of a body's tokens but the headers, which follow in the order of their lengths."""

    body: Body
    lattice: Lattice
    tokens: list[str]
    meanings: list[Meaning]
    spellings: NDArray[np.int32]  # (places, 2): each place's ids; the second may be NO_TOKEN

    def with_headers(self, window_frames: int) -> list[str]:
        lengths = range(MIN_WINDOW_FRAMES, window_frames + 1)
        return self.tokens + [header(self.body, frames) for frames in lengths]

    def header_id(self, window_frames: int) -> int:
        return len(self.tokens) + window_frames - MIN_WINDOW_FRAMES

    def id_of(self, role: Role, value: int = 0) -> int:
        return self.ids[Meaning(role, -1, value)]

    @cached_property
    def ids(self) -> dict[Meaning, int]:
        return {meaning: index for index, meaning in enumerate(self.meanings)}

    @cached_property
    def by_token(self) -> dict[str, Meaning]:
        return dict(zip(self.tokens[2:], self.meanings[2:], strict=True))

    def place_at(self, curve: int, ring: int, around: int) -> int | None:
        """The place that a rare knot's two tokens name, if the ring reaches that far."""
        ring += self.lattice.curve_rings[curve]
        start, stop = self.lattice.ring_starts[ring : ring + 2].tolist()
        is_even = (stop - start) % 2 == 0
        place = (start + stop) // 2 + around - (is_even and around > 0)
        return place if start <= place < stop and (around or not is_even) else None


@cache
def vocabulary(body: Body) -> Vocabulary:
    grid = lattice(body)
    tokens = [AGENT_OPEN, AGENT_CLOSE, "<pelvis_start>", "<pelvis_no_travel>"]
    roles = [(Role.WRAPPER, 0), (Role.WRAPPER, 1), (Role.START, 0), (Role.NO_TRAVEL, 0)]
    meanings = [Meaning(role, -1, value) for role, value in roles]

    def add(
        role: Role, curve: int, values: NDArray[np.int64], names: list[str]
    ) -> NDArray[np.int64]:
        tokens.extend(names)
        meanings.extend(Meaning(role, curve, value) for value in values.tolist())
        return np.arange(len(tokens) - len(names), len(tokens))

    turns, lifts = np.arange(-MAX_TURN, MAX_TURN + 1), np.arange(-MAX_LIFT, MAX_LIFT + 1)
    lifts = lifts[lifts != 0]
    add(Role.RESUME, -1, turns, [f"<pelvis_resume_{turn}>" for turn in turns])
    add(Role.TURN, -1, turns, [f"<pelvis_turn_{turn}>" for turn in turns])
    add(Role.LIFT, -1, lifts, [f"<pelvis_floor_{lift}>" for lift in lifts])

    spellings = np.full((len(grid.places), 2), NO_TOKEN, np.int32)
    for curve, joint in enumerate(("pelvis", *body.joints)):
        own = np.arange(grid.first_place(curve), grid.first_place(curve + 1))
        usual, rare = own[grid.is_usual[own]], own[~grid.is_usual[own]]
        pairs = zip(grid.rings[usual].tolist(), grid.arounds[usual].tolist(), strict=True)
        names = [f"<{joint}_h{r}>" if curve == HEIGHT else f"<{joint}_r{r}_a{a}>" for r, a in pairs]
        spellings[usual, 0] = add(Role.KNOT, curve, usual, names)
        parts = (Role.RING, "r", grid.rings), (Role.AROUND, "a", grid.arounds)
        for column, (role, letter, numbers) in enumerate(parts):
            values, which = np.unique(numbers[rare], return_inverse=True)
            names = [f"<{joint}_{letter}{value}>" for value in values.tolist()]
            spellings[rare, column] = add(role, curve, values, names)[which]
    return Vocabulary(body, grid, tokens, meanings, spellings)
