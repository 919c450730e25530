"""A file's own skeleton, in its own axes and units."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from posetok.body.rotations import Array, norm

Units = Literal["m", "cm", "mm", "relative"]
Axis = Literal["+x", "-x", "+y", "-y", "+z", "-z"]

METRES_PER_UNIT: dict[Units, float] = {"m": 1.0, "cm": 0.01, "mm": 0.001}


class Hinge(NamedTuple):
    """A robot's joint with one degree of freedom."""

    joint: int
    name: str  # of its column among the joint angles
    axis: tuple[float, float, float]  # in the world, at rest
    limits: tuple[float, float] = (-math.inf, math.inf)  # radians, or metres if it slides
    slides: bool = False


@dataclass(frozen=True, eq=False)
class Rig:
    """Sequences are indexed by joint, parents first."""

    names: Sequence[str]
    parents: Sequence[int]  # -1 for a root
    rest: Array  # (K, 3): where each joint is when none is turned
    ends: frozenset[int] = frozenset()  # BVH's End Sites, which are points and not joints
    hinges: Sequence[Hinge] = ()  # a robot's, in the order of its columns. Other joints are fixed

    @classmethod
    def from_offsets(
        cls,
        names: Sequence[str],
        parents: Sequence[int],
        offsets: Sequence[Sequence[float]] | Array,
        ends: frozenset[int] = frozenset(),
    ) -> "Rig":
        rest = np.array(offsets, np.float64).reshape(-1, 3)
        for joint, parent in enumerate(parents):
            if parent >= 0:
                rest[joint] += rest[parent]
        return cls(tuple(names), tuple(parents), rest, ends)

    @cached_property
    def offsets(self) -> Array:
        """From each joint's parent, or from the origin."""
        return np.asarray(self.rest - np.vstack([self.rest, np.zeros(3)])[list(self.parents)])

    @cached_property
    def lengths(self) -> list[float]:
        return list(norm(self.offsets).tolist())

    def line(self, joint: int) -> list[int]:
        """From the root down to this joint."""
        line = [joint]
        while self.parents[line[-1]] >= 0:
            line.append(self.parents[line[-1]])
        return line[::-1]

    def shared_line(self, joints: Iterable[int]) -> list[int]:
        """From the root down to where the lines to these joints part."""
        steps = zip(*map(self.line, joints), strict=False)
        return [step[0] for step in steps if len(set(step)) == 1]

    def children(self, joint: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == joint]

    def below(self, joint: int) -> list[int]:
        """This joint and all that hang from it."""
        found = {joint}
        for child in range(joint + 1, len(self.parents)):
            if self.parents[child] in found:
                found.add(child)
        return sorted(found)

    @cached_property
    def _hierarchy(self) -> dict[str, str | None]:
        names, joints = [*self.names, None], enumerate(self.parents)
        return {self.names[j]: names[parent] for j, parent in joints if j not in self.ends}

    def differences(self, other: "Rig") -> str:
        """In words, how its hierarchy is not the other's; empty if it is."""
        ours, theirs = self._hierarchy, other._hierarchy
        ways = {
            "lacks": [name for name in theirs if name not in ours],
            "also has": [name for name in ours if name not in theirs],
            "gives another parent to": [n for n, at in ours.items() if theirs.get(n, at) != at],
        }
        return "; ".join(f"it {way} {some_of(names)}" for way, names in ways.items() if names)


def some_of(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
