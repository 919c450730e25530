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
MAX_METADATA_BYTES = 32 << 20  # of a pickle, without its arrays' data
MAX_PICKLE_STEPS = 5_000_000
MAX_JSON_BYTES = 512 << 20  # of a JSON file, or of one line of JSONL
MAX_TABLE_LINE = 1 << 20  # characters in a line of CSV or TRC
MAX_EXPANSION = 500  # of compressed rows, once they pass the size below
FREE_EXPANSION_BYTES = 64 << 20

BLOCK_VALUES = 1 << 18  # numbers handled at a time


def check_limit(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise DataError(
            f"it has over {limit:,} {what}, which is the limit. Save it in smaller parts"
        )


def check_expansion(unpacked_bytes: int, file_bytes: int) -> None:
    if unpacked_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file_bytes):
        raise DataError(
            f"it unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
            "If it really holds poses, save it as plain JSONL or .npy"
        )
