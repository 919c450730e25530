"""Scores of clips of motion. A clip is (T, J, 3) in metres at 30 fps, +y up, NaN where broken."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body

Poses = NDArray[np.float32]

PLANTED_M = 0.03  # an ankle this near to the lowest that it gets within a second is on the floor
FROZEN_M = 0.005  # the joints of a frozen clip stray less than this from where they are on average
KNOWN_POSES = 20_000
POSES_A_SECOND = 200  # that are looked up among the known ones, from all clips together
SECONDS = 60
PAIRS = 2000


def scores(clips: Sequence[Poses], body: Body) -> dict[str, Any]:
    """A score is None if the clips are too few or too short."""
    centred = [clip - clip[:, :1] for clip in clips]
    jerks = (_lengths(np.diff(clip, 3, axis=0)) * FPS**3 for clip in centred)
    whole = [clip[_is_whole(clip)] for clip in centred]
    whole = [clip for clip in whole if len(clip) > 1]
    sways = [_lengths(clip - clip.mean(axis=0)).mean() for clip in whole]
    return {
        "foot_skating_m_s": _mean(planted_speeds(clip, body) for clip in clips),
        "jerk_m_s3": _mean(jerks),
        "diversity_mm": _diversity_mm(whole, body),
        "frozen_share": _mean([np.less(sways, FROZEN_M)]),
    }


def known_poses(clips: Sequence[Poses], body: Body) -> Poses:
    step = sum(map(len, clips)) // KNOWN_POSES + 1
    poses = np.concatenate([clip[::step] for clip in clips])
    return facing_ahead(poses[_is_whole(poses)], body)


def planted_speeds(clip: Poses, body: Body) -> NDArray[np.floating]:
    """Over the ground, in m/s, of the lower ankle in each step in which it is on the floor."""
    ankles = clip[:, [body.joints.index("l_ankle"), body.joints.index("r_ankle")]]
    speeds = _lengths(np.diff(ankles[..., ::2], axis=0)) * FPS
    return speeds[is_planted(ankles[..., 1])]


def is_planted(heights: NDArray[np.floating]) -> NDArray[np.bool_]:
    """From the ankles' (T, 2) heights to a (T - 1, 2) mask of steps."""
    lower = heights.min(axis=1)
    around = np.lib.stride_tricks.sliding_window_view(np.pad(lower, FPS // 2, "edge"), FPS + 1)
    is_low = (heights == lower[:, None]) & (lower < np.fmin.reduce(around, axis=1) + PLANTED_M)[
        :, None
    ]
    return is_low[1:] & is_low[:-1]


def facing_ahead(poses: Poses, body: Body) -> Poses:
    """Centred on the pelvis, and turned about the up axis so that the hips lie along x."""
    x, y, z = np.moveaxis(poses - poses[:, :1], 2, 0)
    left, right = body.joints.index("l_hip"), body.joints.index("r_hip")
    angle = np.arctan2(z[:, left] - z[:, right], x[:, left] - x[:, right])[:, None]
    sin, cos = np.sin(angle), np.cos(angle)
    return np.stack([x * cos + z * sin, y, z * cos - x * sin], axis=2)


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
    return 1000 * float(_lengths(first - second).mean())


def nearest_by_second(clips: Sequence[Poses], known: Poses, body: Body) -> list[float | None]:
    """The mean distance in mm from a pose to the nearest of the `known_poses`."""
    flat = known.reshape(len(known), 3 * len(body.joints))
    halves = np.einsum("kc,kc->k", flat, flat) / 2
    distances: list[float | None] = []
    for start in range(0, min(max(map(len, clips), default=0), SECONDS * FPS), FPS):
        poses = np.concatenate([clip[start : start + FPS] for clip in clips])
        poses = poses[_is_whole(poses)]
        poses = facing_ahead(poses[:: len(poses) // POSES_A_SECOND + 1], body)
        if not len(poses) or not len(known):
            distances.append(None)
            continue
        nearest = known[(poses.reshape(len(poses), -1) @ flat.T - halves).argmax(axis=1)]
        distances.append(_mean([1000 * _lengths(poses - nearest)]))
    return distances


def _is_whole(poses: Poses) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite(poses).all(axis=(1, 2)))


def _lengths(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.linalg.norm(vectors, axis=-1)


def _mean(parts: Iterable[NDArray[Any]]) -> float | None:
    values = np.concatenate([np.empty(0), *(part.ravel() for part in parts)])
    values = values[np.isfinite(values)]
    return float(values.mean()) if len(values) else None
