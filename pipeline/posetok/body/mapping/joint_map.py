"""How a body's joints are made from a source's points."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, Body

Weights = dict[int, float]  # by the index of a source point; they add up to 1
Points = dict[str, Weights]  # by plain name

# The index of the one point that is no weighted sum. See `Pelvis`.
BELOW_PELVIS = -1


def blend(terms: Iterable[tuple[Weights, float]]) -> Weights:
    total: Weights = {}
    for weights, share in terms:
        for index, weight in weights.items():
            total[index] = total.get(index, 0) + share * weight
    return total


@dataclass(frozen=True)
class Pelvis:
    """The markers around a pelvis. They lie in a plane, and the hip joints lie under it."""

    left: Weights
    right: Weights
    back: Weights
    mirrored: bool = False

    def below(self, points: NDArray) -> NDArray:
        """One pelvis width under the middle of the two front markers."""
        left, right, back = (_sum(points, each) for each in (self.left, self.right, self.back))
        front = (left + right) / 2
        down = np.cross(left - right, front - back) * (-1 if self.mirrored else 1)
        width, length = (np.linalg.norm(v, axis=1, keepdims=True) for v in (left - right, down))
        return front + down * width / np.where(length > 0, length, np.nan)


@dataclass(frozen=True)
class JointMap:
    weights: tuple[Weights, ...]  # for each of the body's joints
    names: tuple[str, ...]  # of the source's points
    body: Body = H36M17
    pelvis: Pelvis | None = None  # if the points are markers on the skin
    since: int = 1  # the readers' version from which these names are mapped as they are now

    def positions(self, points: NDArray) -> NDArray:
        """(T, points, 3) to (T, J, 3). A joint is NaN exactly when one of its sources is."""
        if self.pelvis:
            below = self.pelvis.below(points).astype(points.dtype)
            points = np.concatenate([points, below[:, None]], axis=1)
        joints = points[:, [next(iter(weights)) for weights in self.weights]]
        for joint, weights in enumerate(self.weights):
            if len(weights) > 1:
                joints[:, joint] = _sum(points, weights)
        return joints

    def confidence(self, scores: NDArray) -> NDArray:
        """(T, points) to (T, J). A joint is as sure as the least sure of its sources."""
        return np.stack([scores[:, self._sources(w)].min(axis=1) for w in self.weights], axis=1)

    def used(self) -> list[int]:
        return sorted({index for weights in self.weights for index in self._sources(weights)})

    def origins(self) -> dict[str, str]:
        """For each joint, the source's points that it comes from, in words."""
        origins = {}
        for joint, weights in zip(self.body.joints, self.weights, strict=True):
            names = [self.names[index] for index in self._sources(weights)]
            how = "the mean of" if len(set(weights.values())) == 1 else "derived from"
            origins[joint] = names[0] if len(names) == 1 else f"{how} {', '.join(names)}"
        return origins

    def _sources(self, weights: Weights) -> list[int]:
        return [index for index in weights if index != BELOW_PELVIS]


def _sum(points: NDArray, weights: Weights) -> NDArray:
    return np.asarray(sum(np.float64(w) * points[:, index] for index, w in weights.items()))
