"""The `xyz` grammar's tokens and their ids. Trained embeddings depend on this order."""

from functools import cache

import numpy as np

from posetok.body.body import H36M17, MAX_WINDOW_FRAMES
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN

LEVELS = 256
MAX_FPS = 60
JOINTS = H36M17.joints
JOINT_COUNT = len(JOINTS)


@cache
def vocabulary(window_frames: int = MAX_WINDOW_FRAMES) -> tuple[str, ...]:
    """Every token for windows up to this length; a token's id is its index."""
    tokens = [AGENT_OPEN, AGENT_CLOSE]
    tokens += [tag for joint in JOINTS for tag in (f"<{joint}>", f"</{joint}>")]
    tokens += [f"<fps_{fps}>" for fps in range(1, MAX_FPS + 1)]
    for joint in JOINTS:
        tokens += [f"<{joint}_{axis}_{level}>" for axis in "xyz" for level in range(LEVELS)]
        tokens += [f"<{joint}_t_{time}>" for time in range(8)]
    if window_frames > 8:
        tokens += [f"<{joint}_t_{time}>" for joint in JOINTS for time in range(8, 24)]
    # Time-major from here, so that a longer window only ever appends.
    tokens += [f"<{joint}_t_{time}>" for time in range(24, window_frames) for joint in JOINTS]
    return tuple(tokens)


TOKEN_IDS = {token: index for index, token in enumerate(vocabulary())}

OPEN_IDS = np.array([TOKEN_IDS[f"<{joint}>"] for joint in JOINTS], np.int32)
CLOSE_IDS = np.array([TOKEN_IDS[f"</{joint}>"] for joint in JOINTS], np.int32)
# (joint, axis): the id of level 0. Levels have consecutive ids.
LEVEL_ZERO_IDS = np.array(
    [[TOKEN_IDS[f"<{joint}_{axis}_0>"] for axis in "xyz"] for joint in JOINTS], np.int32
)
TIME_IDS = np.array(
    [TOKEN_IDS[f"<{joint}_t_{time}>"] for joint in JOINTS for time in range(MAX_WINDOW_FRAMES)],
    np.int32,
).reshape(JOINT_COUNT, MAX_WINDOW_FRAMES)
