"""The `compact` grammar's tokens and their ids. Trained embeddings depend on this order."""

from functools import cache

from posetok.body.body import MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES
from posetok.codec.compact.grid import GRID_SIZES, GRID_VERSION, JOINT_COUNT, JOINTS
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN

# A window's last knot has tokens of its own, so that a window cut short always shows.
# The bone with the smallest grid goes last, as that makes them cheapest.
LAST_JOINT = JOINTS.index("head_top")
JOINT_ORDER = (*(joint for joint in range(1, JOINT_COUNT) if joint != LAST_JOINT), LAST_JOINT)

FIRST_KNOT_ID = 2  # a knot's id is this plus its row in `grid.all_points()`
FIRST_END_ID = FIRST_KNOT_ID + sum(GRID_SIZES)
FIRST_HEADER_ID = FIRST_END_ID + GRID_SIZES[LAST_JOINT]


def header(window_frames: int) -> str:
    return f"<compact{GRID_VERSION}_w{window_frames}>"


@cache
def compact_vocabulary(window_frames: int = MAX_WINDOW_FRAMES) -> tuple[str, ...]:
    """Every token for windows up to this length; a token's id is its index."""
    tokens = [AGENT_OPEN, AGENT_CLOSE]
    for joint, size in zip(JOINTS, GRID_SIZES, strict=True):
        tokens += [f"<{joint}_d_{point}>" for point in range(size)]
    tokens += [f"<{JOINTS[LAST_JOINT]}_end_{point}>" for point in range(GRID_SIZES[LAST_JOINT])]
    tokens.append(header(MIN_WINDOW_FRAMES))
    # Each further frame brings one more inner time, so a longer window only ever appends.
    for frames in range(MIN_WINDOW_FRAMES + 1, window_frames + 1):
        tokens += [f"<{joint}_at_{frames - 2}>" for joint in JOINTS[1:]]
        tokens.append(header(frames))
    return tuple(tokens)


def header_id(window_frames: int) -> int:
    return FIRST_HEADER_ID + JOINT_COUNT * (window_frames - MIN_WINDOW_FRAMES)


def time_id(joint: int, time: int) -> int:
    """The id of an inner time, from 1. Arrays work too."""
    return FIRST_HEADER_ID + JOINT_COUNT * (time - 1) + joint
