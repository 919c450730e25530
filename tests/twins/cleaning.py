"""Filling, resampling, smoothing, normalising and windowing, one frame and joint at a time."""

from math import ceil, floor

import numpy as np

from posetok.body.body import H36M17


def clean(positions, frame_numbers, fps, max_gap_frames=5, smooth_frames=5):
    """{frame id: (17, 3)} for a track in metres, +y up, whose only fault is NaN."""
    ticks = [round(number * 30 / fps, 6) for number in frame_numbers]
    ids = range(ceil(ticks[0]), floor(ticks[-1]) + 1)
    poses = np.full((len(ids), 17, 3), np.nan)
    for joint in range(17):
        seen = [row for row, pose in enumerate(positions) if np.isfinite(pose[joint]).all()]
        for at, frame in enumerate(ids):
            left = max((row for row in seen if ticks[row] <= frame), default=None)
            right = min((row for row in seen if ticks[row] >= frame), default=None)
            if left is None or right is None:
                continue
            skipped = frame_numbers[right] - frame_numbers[left] - 1
            if skipped / fps <= max_gap_frames / 30 * 1.005:
                share = 0 if left == right else (frame - ticks[left]) / (ticks[right] - ticks[left])
                poses[at, joint] = (1 - share) * positions[left, joint]
                poses[at, joint] += share * positions[right, joint]

    for _ in range(smooth_frames // 2):
        rough = poses.copy()
        for at in range(1, len(ids) - 1):
            for joint in range(17):
                if np.isfinite(rough[at - 1 : at + 2, joint]).all():
                    poses[at, joint] = [0.25, 0.5, 0.25] @ rough[at - 1 : at + 2, joint]
    return {frame: _canonical(pose) for frame, pose in zip(ids, poses, strict=True)}


def _canonical(pose):
    rebuilt = pose - pose[0]
    for joint in range(1, 17):
        bone = pose[joint] - pose[H36M17.parents[joint]]
        rebuilt[joint] = (
            rebuilt[H36M17.parents[joint]] + bone / np.linalg.norm(bone) * H36M17.lengths[joint]
        )
    return rebuilt


def windows(poses, scores, length, stride):
    """The ids of the stored windows, and the numbers missing and absent, from dicts by frame id."""
    kept, missing, absent = [], 0, 0
    for start in range(0, max(poses) + 1, stride):
        frames = [frame for frame in range(start, start + length) if frame in poses]
        is_whole = len(frames) == length and np.isfinite([poses[frame] for frame in frames]).all()
        if not (frames if stride == length else is_whole):
            missing += min(poses) <= start <= max(poses) - length + 1
        elif 2 * sum(scores[frame] < 0.75 for frame in frames) >= len(frames):
            absent += 1
        else:
            kept.append(start)
    return kept, missing, absent
