"""A track's presence and confidence, from the side files that hold a detector's scores."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17
from posetok.body.mapping import JointMap, map_joints
from posetok.body.names import SKELETONS
from posetok.errors import DataError, named
from posetok.pose.track import Tally, TrackId
from posetok.readers import keys, limits
from posetok.readers.clip import Clip
from posetok.readers.containers import open_arrays
from posetok.readers.keys import FEWEST_POINTS, Timing
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import SideFolder
from posetok.readers.text import numbered_lines, parse_numbers, read_json, text_lines

_SLACK_FRAMES = 2  # decoders disagree about a video's last frames
_COCO = SKELETONS["coco17"]
_BEGIN_AS_COCO = (17, 23, 26, 133, 136)  # COCO, with feet, Halpe, COCO-WholeBody, Halpe's full set
_FACE_SHARE = 0.35  # of the body's size, which COCO's first five points stay within


class JointScores(NamedTuple):
    scores: NDArray  # (rows, points)
    names: tuple[str, ...] | None
    frames: NDArray | None  # (rows,) numbers, counted from 0
    pixels: NDArray | None = None  # (rows, points, 2), which show the points' order


def track_presence(
    clip: Clip, track: TrackId, timing: Timing, settings: SourceSettings, tally: Tally
) -> NDArray[np.float32] | None:
    """A score for each frame of the video: from its side file, or else from the track's own."""
    folder = settings.presence_dir and SideFolder("presence", settings.presence_dir)
    frames = timing.frame_numbers(clip.shape[0])
    if not len(frames):
        return None
    if folder and (path := folder.file(track)):
        with named(f"presence file {path}"):
            span = int(frames[-1]) + 1
            numbers, scores = _read_presence(path, span, timing.fps, settings)
            if numbers is None:
                _check_length(len(scores), span, timing)
                # The frames that one decoder has over another are as the last before them.
                scores = np.append(scores, np.repeat(scores[-1:], max(0, span - len(scores))))
            return _by_frame(np.arange(len(scores)) if numbers is None else numbers, scores, span)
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


def _read_presence(
    path: Path, frames: int, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    """Frame numbers, if the file has them, and scores."""
    if path.suffix == ".npy":
        with open_arrays(path) as found:
            arrays = list(found.values())
            if len(arrays) != 1 or arrays[0].shape[1:] not in ((), (1,)) or not arrays[0].shape:
                raise DataError(f"expected one score a frame, got {', '.join(map(str, arrays))}")
            return None, arrays[0].read(np.float32).ravel()
    if path.suffix == ".json":
        if isinstance(document := read_json(path), dict):
            document = document.get(_key(document, "detector_presence"))
        if not isinstance(document, list):
            raise DataError("expected a list of scores, one a frame")
        return None, parse_numbers(document, lambda index: f"item {index + 1}")
    lines = [line.strip() for line in "".join(text_lines(path)).rstrip().splitlines()]
    if any(mark in line for line in lines[:50] for mark in ",;\t"):
        return _presence_columns(path, fps, settings)
    if "" in lines:
        raise DataError(f"line {lines.index('') + 1} is blank. Remove it, or write 0 for nobody")
    header = bool(_key(lines[:1], "detector_presence"))
    # pandas heads a column that has no name with 0, which would delay every score by a frame.
    header |= len(lines) == frames + 1 and lines[0] == "0" and "0" not in lines[1:]
    return None, parse_numbers(lines[header:], lambda index: f"line {index + header + 1}")


def _presence_columns(
    path: Path, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    from posetok.readers.tables.csv import csv_tables, first_lines, no_header

    lines = first_lines(numbered_lines(path))
    if not (headers := [line for line in lines if _key(line.cells, "detector_presence")]):
        raise DataError(no_header(lines, "a column named score, and perhaps frame"))
    header = headers[0].as_header()
    score, frame, time = (_key(header.names, k) for k in ("detector_presence", "frame", "time"))
    loose = keys.column_choices(header.names, "frame", SourceSettings())
    counter = next(iter(loose), _key(header.names, "counter"))
    parts = [np.empty((2, 0))]
    for table in csv_tables(numbered_lines(path), header):
        if time and not frame:
            marks = np.round(table.seconds(time, keys.ticks_per_second(time, settings)) * fps)
        else:
            marks = table.numbers(frame or counter) - settings.first_frame
        parts.append(np.stack([marks, table.numbers(score)]))
    marks, scores = np.concatenate(parts, axis=1)
    if counter and not (frame or time) and (np.diff(marks) != 1).any():
        raise DataError(f"its index skips or repeats. If {counter!r} holds frames, name it frame")
    return marks if frame or time else None, scores


def _by_frame(frames: NDArray, scores: NDArray, span: int = 0) -> NDArray[np.float32]:
    """Spread scores over the video's frames: the best of each frame's, and 0 where it has none."""
    _check_numbers(frames)
    spread = np.zeros(int(frames.max(initial=span - 1)) + 1, np.float32)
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
    folder = SideFolder("confidence", settings.confidence_dir)
    if (path := folder.file(track)) is None:
        tally.counts["videos.without_confidence"] += 1
        tally.warnings.append(f"{folder.lacks(track)}, so none of its joints is masked by one")
        return own
    with named(f"confidence file {path}"):
        found = _read_joint_scores(path, settings)
        if ((found.scores < -0.05) & (found.scores != -1)).any():  # -1 is a usual "not found"
            raise DataError(
                "it has negative values where the scores should be, as 3D positions do. "
                "Give the 2D detector's output"
            )
        names = found.names or _order(found.scores.shape[1], found.pixels, clip, settings)
        scores = (map_joints(names) if names else joint_map).confidence(found.scores)
        if names:  # a joint that a detector has no word for, such as a collar, gets 1
            known = dict(zip(names, found.scores.T, strict=False))
            known |= zip(H36M17.joints, scores.T, strict=True)
            sure = np.ones(len(scores))
            scores = np.stack([known.get(joint, sure) for joint in joint_map.body.joints], axis=1)
        with np.errstate(over="ignore"):
            scores = _aligned(scores.astype(np.float32), found.frames, clip.shape[0], timing)
    return scores if own is None else np.minimum(own, scores)


def _read_joint_scores(path: Path, settings: SourceSettings) -> JointScores:
    if path.suffix in (".npy", ".npz"):
        with open_arrays(path) as arrays:
            shapes = {name: array.shape for name, array in arrays.items()}
            return _of_arrays(shapes, lambda name: (arrays[name].read("f8"), None), settings)
    if path.suffix != ".json":
        return _of_csv(path, settings)
    from posetok.readers.tables.columns import Table

    # A record for each frame, or else a nested list or an object of such lists.
    if isinstance(document := read_json(path), list) and dict in map(type, document[:1]):
        table = Table.of_records(document, range(1, len(document) + 1), "record")
    else:
        whole = document if isinstance(document, dict) else {"scores": document}
        lists = {name: items for name, items in whole.items() if isinstance(items, list)}
        table = Table(lists, range(1, max(map(len, lists.values()), default=0) + 1), "item")
    shapes = {name: (len(items), *table.shape(name)) for name, items in table.columns.items()}
    return _of_arrays(shapes, table.dense, settings)


def _of_arrays(shapes: keys.Shapes, read: Callable, settings: SourceSettings) -> JointScores:
    """`read` gives the array of a name, and the names of its points."""
    grids = [name for name, shape in shapes.items() if len(shape) >= 2]
    scores, points = _key(grids, "detector_scores"), _key(grids, "detector_points")
    if not (scores or points or len(grids) == 1):
        raise DataError(f"expected one array, or scores or keypoints, got {keys.listing(shapes)}")
    values, names = read(scores or points or grids[0])
    has_people = values.ndim == 4 or (values.ndim == 3 and values.shape[2] >= FEWEST_POINTS)
    if has_people and 1 in values.shape[:2]:
        values = values[0] if len(values) == 1 else values[:, 0]
    if points and not scores and values.ndim == 2 and values.shape[1] % 3 == 0:  # as in AlphaPose
        values = values.reshape(len(values), values.shape[1] // 3, 3)
    pixels = None
    if values.ndim == 3 and values.shape[2] in (1, 3, 4):
        values, pixels = values[..., -1], values[..., :2] if values.shape[2] > 1 else None
    if values.ndim != 2:
        raise DataError(
            "expected scores of shape (time, joint), or (time, joint, 3) with x, y and score, "
            f"got {values.shape}. For several people, save a file each, named as their tracks are"
        )
    if scores and points and (xy := read(points)[0]).shape[-1] in (2, 3):
        fits = xy.size == values.size * xy.shape[-1]
        pixels = xy.reshape(*values.shape, xy.shape[-1])[..., :2] if fits else pixels
    frame = _key(shapes, "frame")
    frames = read(frame)[0].ravel() - settings.first_frame if frame else None
    if frames is not None and len(frames) != len(values):
        raise DataError(f"it has {len(frames)} frame numbers for {len(values)} rows")
    return JointScores(values, names, frames, pixels)


def _of_csv(path: Path, settings: SourceSettings) -> JointScores:
    """A column for each joint: under its name, beside its x and y, or under no header."""
    from posetok.readers.tables.columns import arranged, point_and_part
    from posetok.readers.tables.csv import INDEX, csv_numbers, numeric_header

    header = numeric_header(path, FEWEST_POINTS)
    spelled = {name: own for name in header.names if (own := point_and_part(name))}
    found = {point: n for n, (point, part) in spelled.items() if part in keys.NAMES["score"]}
    if len(found) < FEWEST_POINTS:
        if sum(part == "y" for _, part in spelled.values()) >= FEWEST_POINTS:
            raise DataError("it has positions but no scores, in columns such as nose_score")
        found = {n: n for n in header.names if n not in ("", INDEX) and not keys.marks_frames(n)}
    labels, names, _ = arranged(list(found), with_hands=False)
    frame = _key(header.names, "frame") or INDEX * (INDEX in header.names)
    values = csv_numbers(path, header, [*map(found.__getitem__, labels), frame])
    frames = values[:, -1] - settings.first_frame * (frame != INDEX)
    return JointScores(values[:, :-1], names, frames if frame else None)


def _key(names: Iterable[str], kind: str) -> str:
    """The best name of this kind, wherever it lies in a nest of dicts; "" if there is none."""
    leaves = {name.rpartition(".")[2]: name for name in names}
    return next((leaves[leaf] for leaf in keys.named(leaves, kind)), "")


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
    is_own_order = declared or (clip.skeleton or settings.skeleton) == "coco17"
    if count == clip.shape[1] and (is_own_order or count != len(_COCO)):
        return None
    if count in _BEGIN_AS_COCO[1:]:
        return _COCO
    fits: list[str] = [name for name, points in SKELETONS.items() if len(points) == count]
    fits += ["track"] * (count == clip.shape[1])
    advice = " or ".join(f"--set source.confidence_skeleton={name}" for name in fits)
    raise DataError(
        f"the order of its {count} joints is unknown, and need not be that of the track's "
        f"{clip.shape[1]}. " + (f"Give {advice}" if fits else "Save a score for each of those")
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
