"""Scores of clips of motion. A clip is (T, J, 3) in metres at 30 fps, +y up, NaN where unknown."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.body.kinematics import leftward

Poses = NDArray[np.float32]

PLANTED_M = 0.03  # a foot this near to the lowest that one gets within a second is on the floor
FROZEN_M = 0.005  # the joints of a frozen clip stray less than this from where they are on average
KNOWN_POSES = 20_000
POSES_A_SECOND = 200  # that are looked up among the known ones, from all clips together
SECONDS = 60
PAIRS = 2000


def scores(clips: Sequence[Poses], body: Body) -> dict[str, Any]:
    """A score is None if the clips are too few or too short."""
    centred = [clip - clip[:, :1] for clip in clips]
    jerks = (_lengths(np.diff(clip, 3, axis=0)) * FPS**3 for clip in centred)
    shown = [poses for clip in centred if len(poses := _shown(clip)) > 1]
    sways = [
        _mean([_lengths(clip - np.ma.masked_invalid(clip).mean(axis=0).data)]) for clip in shown
    ]
    return {
        "foot_skating_m_s": _mean(planted_speeds(clip, body) for clip in clips),
        "jerk_m_s3": _mean(jerks),
        "diversity_mm": _diversity_mm(shown, body),
        "frozen_share": _mean([np.array(sways, float) < FROZEN_M * body.size]),
    }


def known_poses(clips: Sequence[Poses], body: Body) -> Poses:
    step = sum(map(len, clips)) // KNOWN_POSES + 1
    poses = np.concatenate([clip[::step] for clip in clips])
    return facing_ahead(_shown(poses), body)


def planted_speeds(clip: Poses, body: Body) -> NDArray[np.floating]:
    """Over the ground, in m/s, of the lowest foot in each step in which it is on the floor."""
    if not body.feet:
        return np.empty(0)
    feet = clip[:, list(body.feet)]
    speeds = _lengths(np.diff(feet[..., ::2], axis=0)) * FPS
    return speeds[is_planted(feet[..., 1] / body.size)]


def is_planted(heights: NDArray[np.floating]) -> NDArray[np.bool_]:
    """From the feet's (T, F) heights to a (T - 1, F) mask of steps."""
    lowest = heights.min(axis=1)
    around = np.lib.stride_tricks.sliding_window_view(np.pad(lowest, FPS // 2, "edge"), FPS + 1)
    is_near_floor = lowest < np.fmin.reduce(around, axis=1) + PLANTED_M
    is_low = (heights == lowest[:, None]) & is_near_floor[:, None]
    return is_low[1:] & is_low[:-1]


def facing_ahead(poses: Poses, body: Body) -> Poses:
    """Centred on the root, and turned about the up axis so that the body's left is +x."""
    x, y, z = np.moveaxis(poses - poses[:, :1], 2, 0)
    left = leftward(body, poses)
    angle = np.arctan2(left[:, 2], left[:, 0])[:, None]
    sin, cos = np.sin(angle), np.cos(angle)
    return np.stack([x * cos + z * sin, y, z * cos - x * sin], axis=2).astype(np.float32)


def _diversity_mm(clips: list[Poses], body: Body) -> float | None:
    """Between two clips at the same time. Copies of one clip score 0, however lively it is."""
    if len(clips) < 2:
        return None
    random = np.random.default_rng(0)
    pairs = [random.choice(len(clips), 2, replace=False) for _ in range(PAIRS)]
    frames = [random.integers(min(len(clips[a]), len(clips[b]))) for a, b in pairs]
    first, second = (
        facing_ahead(np.array([clips[i][t] for i, t in zip(side, frames, strict=True)]), body)
        for side in zip(*pairs, strict=True)
    )
    return _mean([1000 * _lengths(first - second)])


def nearest_by_second(clips: Sequence[Poses], known: Poses, body: Body) -> list[float | None]:
    """The mean distance in mm from a pose to the nearest of the `known_poses`."""
    distances: list[float | None] = []
    for start in range(0, min(max(map(len, clips), default=0), SECONDS * FPS), FPS):
        poses = np.concatenate([clip[start : start + FPS] for clip in clips])
        poses = _shown(poses)
        poses = facing_ahead(poses[:: len(poses) // POSES_A_SECOND + 1], body)
        if not len(poses) or not len(known):
            distances.append(None)
            continue
        distances.append(_mean([1000 * _lengths(poses - _nearest(poses, known))]))
    return distances


def _nearest(poses: Poses, known: Poses) -> Poses:
    """Among the known poses that show the most of a pose's joints, and by those joints."""
    ours, theirs = (np.nan_to_num(each).reshape(len(each), -1) for each in (poses, known))
    has, have = (np.isfinite(each).reshape(len(each), -1).astype("f4") for each in (poses, known))
    squares = ours**2 @ have.T - 2 * ours @ theirs.T + has @ (theirs**2).T
    shared = has @ have.T
    squares[shared < shared.max(axis=1, keepdims=True)] = np.inf
    return known[squares.argmin(axis=1)]


def _shown(poses: Poses) -> Poses:
    """The frames that have a root to measure from."""
    return poses[np.isfinite(poses[:, 0, 0])]


def _lengths(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.linalg.norm(vectors, axis=-1)


def _mean(parts: Iterable[NDArray[Any]]) -> float | None:
    values = np.concatenate([np.empty(0), *(part.ravel() for part in parts)])
    values = values[np.isfinite(values)]
    return float(values.mean()) if len(values) else None
