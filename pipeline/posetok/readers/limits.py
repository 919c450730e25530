"""How large an input may be. Each limit is tested before the memory is spent."""

from posetok.errors import DataError
from posetok.pose.track import MAX_TRACK_FRAMES, MAX_TRACK_SECONDS

MAX_FRAMES = MAX_TRACK_FRAMES  # of one video
MAX_SECONDS = MAX_TRACK_SECONDS  # from a video's start to its last frame
MAX_POINTS = 2_000  # joints or markers in a frame
MAX_VIDEOS = 1_000_000  # in one file
MAX_DIMENSIONS = 8
MAX_ELEMENTS = 10**9  # of one array
MAX_ARRAY_BYTES = 8 * MAX_ELEMENTS + (1 << 16)
MAX_NESTING = 16  # of a pickle's lists and dicts
FREE_PICKLE_ITEMS = 10**7  # that a pickle may refer to beyond what its size explains
MAX_JSON_BYTES = 512 << 20  # of a JSON file, or of one line of JSONL
MAX_TABLE_LINE = 1 << 20  # characters in a line of CSV or TRC
MAX_EXPANSION = 500  # of compressed rows, once they pass the size below
FREE_EXPANSION_BYTES = 64 << 20

FAR_SIZES = 1000  # body sizes from the origin, where float32 rounds a place by 0.1 mm
FEWEST_FRAMES = 8  # a shorter axis beside a longer one more likely counts people
BLOCK_VALUES = 1 << 18  # numbers handled at a time


def check_limit(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise DataError(
            f"it has over {limit:,} {what}, which is the limit. Save it in smaller parts"
        )


def check_frames(count: float) -> None:
    check_limit(count, MAX_FRAMES, "frames in one video")


def check_expansion(unpacked_bytes: int, file_bytes: int) -> None:
    if unpacked_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file_bytes):
        raise DataError(
            f"it unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
            "If it really holds poses, save it as plain JSONL or .npy"
        )
