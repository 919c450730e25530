"""A track's presence and confidence, from the side files that hold a detector's scores."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, Body
from posetok.body.mapping import JointMap, map_joints
from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.pose.track import Tally, TrackId
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import SideFolder
from posetok.readers.timing import Timing

_SLACK_FRAMES = 2  # decoders disagree about a video's last frames
_COCO = SKELETONS["coco17"]
_BEGIN_AS_COCO = (17, 23, 26, 133, 136)  # COCO, with feet, Halpe, COCO-WholeBody, Halpe's full set
_FACE_SHARE = 0.35  # of the body's size, which COCO's first five points stay within


def track_presence(
    clip: Clip, track: TrackId, timing: Timing, settings: SourceSettings, tally: Tally
) -> NDArray[np.float32] | None:
    """A score for each frame of the video: from its side file, or else from the track's own."""
    folder = settings.presence_dir and SideFolder("presence", settings.presence_dir)
    frames = timing.frame_numbers(clip.shape[0])
    if not len(frames):
        return None
    if folder and (path := folder.file(track)):
        try:
            return _file_presence(path, int(frames[-1]) + 1, timing, settings)
        except DataError as error:
            raise DataError(f"presence file {path}: {error}") from error
    if clip.presence is not None:
        return _by_frame(frames if timing.places is None else frames[timing.places], clip.presence)
    if folder and settings.require_presence:
        raise DataError(
            f"{folder.lacks(track)}. Add it, or give --set source.require_presence=false to "
            "count the person as present in such videos"
        )
    if folder:
        tally.counts["videos.without_presence"] += 1
        tally.warnings.append(f"{folder.lacks(track)}, so the person counts as present")
    return None


def _file_presence(
    path: Path, span: int, timing: Timing, settings: SourceSettings
) -> NDArray[np.float32]:
    from posetok.readers.tables.score_files import read_presence

    numbers, scores = read_presence(path, span, timing.fps, settings)
    if numbers is None:
        _check_length(len(scores), span, timing)
        # The frames that one decoder has over another are as the last before them.
        scores = np.pad(
            scores, (0, max(0, span - len(scores))), "edge" if len(scores) else "constant"
        )
    scores = _by_frame(np.arange(len(scores)) if numbers is None else numbers, scores)
    return np.pad(scores, (0, max(0, span - len(scores))))


def _by_frame(frames: NDArray, scores: NDArray) -> NDArray[np.float32]:
    """Spread scores over the video's frames: the best of each frame's, and 0 where it has none."""
    _check_numbers(frames)
    spread = np.zeros(int(frames.max(initial=-1)) + 1, np.float32)
    np.fmax.at(spread, frames.astype(np.intp), np.clip(scores, -1, 1e30))
    return spread


def _check_numbers(frames: NDArray) -> None:
    if not ((frames >= 0) & (frames == np.floor(frames))).all():
        raise DataError("frame numbers must be whole, and no lower than source.first_frame")
    limits.check_limit(frames.max(initial=0), 10 * limits.MAX_FRAMES, "frames")


def _check_length(rows: int, span: int, timing: Timing) -> None:
    """A video may go on after a track that has frame numbers of its own."""
    if rows < span - _SLACK_FRAMES or (timing.times is None and rows > span + _SLACK_FRAMES):
        raise DataError(
            f"it has {rows:,} rows, and the track {span:,} frames. "
            "Save a row for each frame of the video, or add a column of frame numbers"
        )


def track_confidence(
    own: NDArray[np.float32] | None,
    clip: Clip,
    track: TrackId,
    joint_map: JointMap,
    timing: Timing,
    settings: SourceSettings,
    tally: Tally,
) -> NDArray[np.float32] | None:
    """(frames, joints): the lower of the track's own confidence and its side file's."""
    if settings.confidence_dir is None or not clip.shape[0]:
        return own
    from posetok.readers.tables.score_files import read_joint_scores

    folder = SideFolder("confidence", settings.confidence_dir)
    if (path := folder.file(track)) is None:
        tally.counts["videos.without_confidence"] += 1
        tally.warnings.append(f"{folder.lacks(track)}, so none of its joints is masked by one")
        return own
    try:
        found = read_joint_scores(path, settings)
        names = found.names or _order(found.scores.shape[1], found.pixels, clip, settings)
        if names is None:
            scores = joint_map.confidence(found.scores)
        else:
            scores = _on_body(found.scores, names, joint_map.body)
        with np.errstate(over="ignore"):
            scores = _aligned(scores.astype(np.float32), found.frames, clip.shape[0], timing)
    except DataError as error:
        raise DataError(f"confidence file {path}: {error}") from error
    return scores if own is None else np.minimum(own, scores)


def _order(
    count: int, pixels: NDArray | None, clip: Clip, settings: SourceSettings
) -> tuple[str, ...] | None:
    """The names of the file's first points, or None if they are the track's own points."""
    if (declared := settings.confidence_skeleton) not in (None, "track"):
        names = SKELETONS[declared]
        if count != len(names) and not (names is _COCO and count in _BEGIN_AS_COCO):
            raise DataError(f"expected the {len(names)} joints of {declared}, got {count}")
        return names
    is_coco = _begins_with_a_face(pixels) if count == len(_COCO) else None
    if is_coco is not None:
        return _COCO if is_coco else H36M17.joints
    if count == clip.shape[1]:
        if (
            count == len(_COCO)
            and not declared
            and (clip.skeleton or settings.skeleton) != "coco17"
        ):
            raise DataError(
                "its 17 scores could be in COCO's order, as most 2D detectors save them, or in "
                "the track's own. Give --set source.confidence_skeleton=coco17, or "
                "--set source.confidence_skeleton=track"
            )
        return None
    if count in _BEGIN_AS_COCO[1:]:
        return _COCO
    fits = " or ".join(name for name, points in SKELETONS.items() if len(points) == count)
    raise DataError(
        f"it has {count} joints and the track {clip.shape[1]}. "
        + (f"Give --set source.confidence_skeleton={fits}" if fits else "Save them in its order")
    )


def _begins_with_a_face(pixels: NDArray | None) -> bool | None:
    """COCO's first five points are of the face; H36M's span the pelvis and a whole leg."""
    if pixels is None:
        return None
    seen = pixels[np.all(np.isfinite(pixels).all(axis=2) & pixels.any(axis=2), axis=1)]
    with np.errstate(over="ignore", invalid="ignore"):
        first, whole = (np.ptp(seen[:, :count], axis=1).max(axis=1) for count in (5, None))
        shares = first[whole > 0] / whole[whole > 0]
    return bool(np.median(shares) < _FACE_SHARE) if len(shares) else None


def _on_body(scores: NDArray, names: tuple[str, ...], body: Body) -> NDArray:
    """Scores of the body's joints. One that a detector has no word for, as a collar, gets 1."""
    of_h36m = map_joints(names).confidence(scores)
    known = dict(zip(H36M17.joints, of_h36m.T, strict=True))
    known |= {name: scores[:, index] for index, name in enumerate(names) if name not in known}
    return np.stack([known.get(joint, np.ones(len(scores))) for joint in body.joints], axis=1)


def _aligned(scores: NDArray, numbers: NDArray | None, rows: int, timing: Timing) -> NDArray:
    """A row for each of the track's frames. One that the file lacks has no confidence."""
    frames = timing.frame_numbers(rows)
    if numbers is None:
        if len(scores) == rows and timing.times is not None:  # a row for each of the track's rows
            return scores if timing.places is None else scores[np.argsort(timing.places)]
        _check_length(len(scores), int(frames[-1]) + 1, timing)
        numbers = np.arange(len(scores))
    _check_numbers(numbers)
    listed, first = np.unique(numbers, return_index=True)
    if len(listed) < len(numbers):
        raise DataError("a frame has several rows. Save a file for each person")
    aligned = np.zeros((rows, scores.shape[1]), np.float32)
    has_row = np.isin(frames, listed)
    aligned[has_row] = scores[first[np.searchsorted(listed, frames[has_row])]]
    return aligned
