"""Per-video files of person-detector scores, one score for each frame of the video."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.tracks import limits

SUFFIXES = (".npy", ".json", ".csv", ".txt")
_SCORE_COLUMNS = ("presence", "score", "confidence", "conf")


def presence_files(folder: Path, video_id: str) -> list[Path]:
    return [path for suffix in SUFFIXES if (path := folder / f"{video_id}{suffix}").is_file()]


def scores_by_frame(frames: NDArray, scores: NDArray) -> NDArray[np.float32]:
    """Spread scores over the video's frames. A frame without one had no detection."""
    if not ((frames >= 0) & (frames % 1 == 0)).all():
        raise DataError("frame numbers must be whole, and no lower than source.first_frame")
    limits.check_limit(frames.max(initial=0), 10 * limits.MAX_FRAMES, "frames")
    spread = np.zeros(int(frames.max(initial=-1)) + 1, np.float32)
    np.fmax.at(spread, frames.astype(np.intp), scores)
    return spread
