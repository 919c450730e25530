"""The loops of `--method curvature`, and of writing any `xyz` knots as ids."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.search.jit import entry, kernel

_LARGEST = np.finfo(np.float32).max


@entry
def choose_knots(
    poses: NDArray[np.float32],
    tau_low: float,
    tau_high: float,
    most_inner: int,
    curvature: NDArray[np.float32],
    is_knot: NDArray[np.bool_],
    samples: NDArray[np.float32],
) -> None:
    """Set the knots of (N, W, J, 3) poses in (N, J, W), and list the poses' values at them."""
    frames, listed = poses.shape[1], 0
    for window in range(len(poses)):
        for joint in range(poses.shape[2]):
            pose, chosen, peak = poses[window], is_knot[window, joint], 0.0
            for frame in range(1, frames - 1):
                curvature[frame] = _curvature(pose, frame, joint)
                peak = max(peak, curvature[frame])
            wanted = 0 if peak < tau_low else min(2, most_inner) if peak < tau_high else most_inner
            chosen[0] = chosen[frames - 1] = True
            for _ in range(min(wanted, frames - 2)):
                sharpest, most = 0, np.float32(0)
                for frame in range(1, frames - 1):
                    if curvature[frame] >= most:  # of two equal frames, the later
                        sharpest, most = frame, curvature[frame]
                chosen[sharpest], curvature[sharpest] = True, -1
            for frame in range(frames):
                for axis in range(3):
                    samples[listed, axis] = pose[frame, joint, axis]
                listed += chosen[frame]


@kernel
def _curvature(pose: NDArray[np.float32], frame: int, joint: int) -> np.float32:
    """In float32. What overflows ranks above all else, and NaN above that."""
    total = np.float32(0)
    for axis in range(3):
        here = pose[frame, joint, axis]
        change = (pose[frame + 1, joint, axis] - here) - (here - pose[frame - 1, joint, axis])
        total += change * change
    return min(np.sqrt(total), _LARGEST) if total == total else np.float32(np.inf)


@entry
def write_knots(
    is_knot: NDArray[np.bool_],
    levels: NDArray[np.uint8],
    header: int,
    tags: NDArray[np.int32],
    level_zero_ids: NDArray[np.int32],
    time_ids: NDArray[np.int32],
    ids: NDArray[np.int32],
    offsets: NDArray[np.int64],
) -> None:
    """`tags` is (2, J): each joint's opening id, and its closing one."""
    at = knot = 0
    for window in range(len(is_knot)):
        ids[at] = header
        at += 1
        for joint in range(is_knot.shape[1]):
            ids[at] = tags[0, joint]
            at += 1
            for frame in range(is_knot.shape[2]):
                if is_knot[window, joint, frame]:
                    ids[at] = time_ids[joint, frame]
                    for axis in range(3):
                        ids[at + 1 + axis] = level_zero_ids[joint, axis] + levels[knot, axis]
                    at, knot = at + 4, knot + 1
            ids[at] = tags[1, joint]
            at += 1
        offsets[window + 1] = at
