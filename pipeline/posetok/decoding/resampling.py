"""Motion at another frame rate."""

from dataclasses import replace
from math import ceil, floor

import numpy as np
from numpy.typing import NDArray

from posetok.decoding.animation.motion import BLOCK_FRAMES, Motion
from posetok.errors import DataError
from posetok.pose.geometry import Floats
from posetok.pose.track import MAX_TRACK_FRAMES

_SLACK = 1e-6  # in seconds: a time this near to a frame falls on it


def resampled(motion: Motion, fps: float) -> Motion:
    """Frame t is at t / fps seconds. It is missing if a frame on either side of it is."""
    if fps == motion.fps:
        return motion
    ratio, slack = fps / motion.fps, _SLACK * fps / 2
    frames = floor((motion.frames - 1) * ratio + slack) + 1
    if frames > MAX_TRACK_FRAMES:
        raise DataError(
            f"at {fps:g} fps it has {frames:,} frames, over the limit of {MAX_TRACK_FRAMES:,}. "
            "Give a lower --fps"
        )
    spans = (motion.frame_ids[rows] * ratio for rows in motion.stretches())
    inside = [np.arange(ceil(span[0] - slack), floor(span[-1] + slack) + 1) for span in spans]
    ids = np.concatenate([np.empty(0, np.int64), *inside])
    poses = np.empty((len(ids), *motion.poses.shape[1:]), np.float32)
    for start in range(0, len(ids), BLOCK_FRAMES):
        rows = slice(start, start + BLOCK_FRAMES)
        poses[rows] = _between(motion, ids[rows] / ratio)
    return replace(motion, fps=fps, frames=frames, frame_ids=ids, poses=poses).without_empty_rows()


def _between(motion: Motion, times: NDArray[np.float64]) -> Floats:
    """The pelvis moves in a straight line, and bones turn without getting shorter on the way."""
    times = np.where(np.abs(times - times.round()) < _SLACK * motion.fps, times.round(), times)
    low, high = (motion.at(side(times).astype(np.int64)) for side in (np.floor, np.ceil))
    share = (times % 1)[:, None, None]
    straight = low + (high - low) * share
    parents = list(motion.body.parents)
    bones, first, last = (poses - poses[:, parents] for poses in (straight, low, high))
    length, before, after = (np.linalg.norm(b, axis=2, keepdims=True) for b in (bones, first, last))
    with np.errstate(invalid="ignore", divide="ignore"):
        shifts = np.nan_to_num(bones * ((before + (after - before) * share) / length - 1))
    for joint, parent in enumerate(parents):
        shifts[:, joint] += shifts[:, parent]
    return np.where(share > 0, straight + shifts, low)
