"""Scores beside a track."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, Body
from posetok.body.mapping import JointMap, map_joints
from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.pose.track import Tally, TrackId
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.delimited.bare import counts_columns, number_rows
from posetok.readers.delimited.body import csv_tables
from posetok.readers.delimited.header import (
    INDEX,
    Header,
    first_lines,
    named_header,
    no_header,
    numbered_lines,
)
from posetok.readers.keys import FEWEST_POINTS, listing
from posetok.readers.readers import npy, npz
from posetok.readers.readers.npy import open_arrays
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import SideFolder
from posetok.readers.tables.columns import (
    COLUMNS,
    CONFIDENCE_NAMES,
    column_choices,
    marks_frames,
    ticks_per_second,
)
from posetok.readers.tables.points import body_points, numbered_order
from posetok.readers.tables.table import Table
from posetok.readers.tables.wide import point_and_part
from posetok.readers.text import is_text, parse_numbers, read_json, simple_name, text_lines
from posetok.readers.timing import Timing

SLACK_FRAMES = 2


_SCORE_NAMES = ("presence", "score", "scores", "confidence", "conf")
_HIGHEST_SCORE = 10  # leaves room for a count of people


def track_presence(
    clip: Clip, track: TrackId, timing: Timing, settings: SourceSettings, tally: Tally
) -> NDArray[np.float32] | None:
    """A score for each frame of the video: from its side file, or else from the track's own."""
    folder = settings.presence_dir and SideFolder("presence", settings.presence_dir)
    frames = timing.frame_numbers(clip.shape[0])
    if folder and (path := folder.file(track)):
        span = int(frames[-1]) + 1 if len(frames) else 0
        scores = _read_presence(path, span, timing.fps, settings, tally)
    elif clip.presence is not None:
        in_row_order = frames if timing.places is None else frames[timing.places]
        scores = scores_by_frame(in_row_order, clip.presence)
    elif folder:
        if settings.require_presence and len(frames):
            raise DataError(
                f"{folder.lacks(track)}. Add it, or give --set source.require_presence=false to "
                "count the person as present in such videos"
            )
        tally.counts["videos.without_presence"] += 1
        tally.warnings.append(f"{folder.lacks(track)}, so the person counts as present")
        return None
    else:
        return None
    if (highest := scores.max(initial=0)) > _HIGHEST_SCORE:
        tally.warnings.append(
            f"presence scores reach {highest:g}, where 0 to 1 is usual. "
            "If they are percentages, check that window.min_presence is one too"
        )
    return scores


def scores_by_frame(frames: NDArray, scores: NDArray) -> NDArray[np.float32]:
    """Spread scores over the video's frames: the best of each frame's, and 0 where it has none."""
    if not ((frames >= 0) & (frames == np.floor(frames))).all():
        raise DataError("frame numbers must be whole, and no lower than source.first_frame")
    limits.check_limit(frames.max(initial=0), 10 * limits.MAX_FRAMES, "frames")
    spread = np.zeros(int(frames.max(initial=-1)) + 1, np.float32)
    np.fmax.at(spread, frames.astype(np.intp), np.clip(scores, -1, 1e30))
    return spread


def _read_presence(
    path: Path, frames: int, fps: float, settings: SourceSettings, tally: Tally
) -> NDArray[np.float32]:
    """The scores in a presence file, for a track that spans `frames`."""
    try:
        numbers, scores = _load(path, frames, fps, settings)
        dense = numbers is None
        scores = scores_by_frame(np.arange(len(scores)) if numbers is None else numbers, scores)
    except DataError as error:
        raise DataError(f"presence file {path}: {error}") from error
    if dense and abs(len(scores) - frames) > SLACK_FRAMES:
        tally.warnings.append(
            f"{path.name} has {len(scores)} presence scores for {frames} frames. They are "
            "taken to be at the video's frame rate, and frames past the last count as absent"
        )
    return np.pad(scores, (0, max(0, frames - len(scores))))


def _load(
    path: Path, frames: int, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    """Frame numbers, if the file has them, and scores."""
    if path.suffix == ".npy":
        arrays = list(open_arrays(path).values())
        if len(arrays) != 1 or arrays[0].shape[1:] not in ((), (1,)) or not arrays[0].shape:
            raise DataError(f"expected one score a frame, got {', '.join(map(str, arrays))}")
        return None, arrays[0].read(np.float32).ravel()
    if path.suffix == ".json":
        document = read_json(path)
        if isinstance(document, dict):
            document = next((document[n] for n in _SCORE_NAMES if n in document), document)
        if not isinstance(document, list):
            raise DataError("expected a list of scores, one a frame")
        return None, parse_numbers(document, lambda index: f"item {index + 1}")
    lines = [line.strip() for line in "".join(text_lines(path)).rstrip().splitlines()]
    if any(mark in line for line in lines[:50] for mark in ",;\t"):
        return _load_columns(path, fps, settings)
    if "" in lines:
        raise DataError(f"line {lines.index('') + 1} is blank. Remove it, or write 0 for nobody")
    header = bool(lines) and simple_name(lines[0]) in _SCORE_NAMES
    # pandas heads a column that has no name with 0, which would delay every score by a frame.
    header |= len(lines) == frames + 1 and lines[0] == "0" and "0" not in lines[1:]
    return None, parse_numbers(lines[header:], lambda index: f"line {index + header + 1}")


def _load_columns(
    path: Path, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    from posetok.readers.delimited.body import csv_tables
    from posetok.readers.delimited.header import named_header, no_header
    from posetok.readers.tables.lookalikes import COUNTERS

    def find(header: tuple[str, ...], names: tuple[str, ...] = _SCORE_NAMES) -> str:
        return next((column for column in header if simple_name(column) in names), "")

    numbers, scores, counted = [], [np.empty(0)], [np.empty(0)]
    if not (header := named_header(path, find)):
        raise no_header(path, "a column named score, and perhaps frame")
    loose = column_choices(header.names, "frame", SourceSettings())
    counter = next(iter(loose), "") or find(header.names, tuple(COUNTERS))
    for table in csv_tables(path, header):
        scores.append(table.numbers(find(tuple(table.columns))))
        if frame := find(tuple(table.columns), COLUMNS["frame"]):
            numbers.append(table.numbers(frame) - settings.first_frame)
        elif time := find(tuple(table.columns), COLUMNS["time"]):
            numbers.append(np.round(table.seconds(time, ticks_per_second(time, settings)) * fps))
        elif counter:
            counted.append(table.numbers(counter))
    if (np.diff(np.concatenate(counted)) != 1).any():
        raise DataError(
            f"its index skips or repeats numbers. If {counter!r} holds frames, name it frame"
        )
    return np.concatenate(numbers) if numbers else None, np.concatenate(scores)


_COCO = SKELETONS["coco17"]
_BEGIN_AS_COCO = (17, 23, 26, 133, 136)  # COCO, with feet, Halpe, COCO-WholeBody, Halpe's full set
_FACE_SHARE = 0.35  # of the body's size, which COCO's first five points stay within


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
    try:
        found = read_joint_scores(path, settings)
        names = found.names or _order(found.scores.shape[1], found.pixels, clip, settings, tally)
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
    count: int, pixels: NDArray | None, clip: Clip, settings: SourceSettings, tally: Tally
) -> tuple[str, ...] | None:
    """The names of the file's first points, or None if they are the track's own points."""
    if declared := settings.confidence_skeleton:
        names = SKELETONS[declared]
        if count != len(names) and not (names is _COCO and count in _BEGIN_AS_COCO):
            raise DataError(f"expected the {len(names)} joints of {declared}, got {count}")
        return names
    is_coco = _begins_with_a_face(pixels) if count == len(_COCO) else None
    if is_coco is not None:
        return _COCO if is_coco else H36M17.joints
    if count == clip.shape[1]:
        if count == len(_COCO) and (clip.skeleton or settings.skeleton) != "coco17":
            tally.warnings.append(
                "its 17 confidence scores are taken to be in the track's own order. Say so with "
                "--set source.confidence_skeleton=h36m17, or give coco17 for a COCO detector's"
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
        in_step = timing.times is None
        if len(scores) == rows and not in_step:  # a row for each of the track's rows
            return scores if timing.places is None else scores[np.argsort(timing.places)]
        span = int(frames[-1]) + 1
        if len(scores) < span - SLACK_FRAMES or (in_step and len(scores) > span + SLACK_FRAMES):
            raise DataError(
                f"it has {len(scores):,} rows, and the track {rows:,} in {span:,} frames. "
                "Save a row for each frame of the video, or add frame numbers"
            )
        numbers = np.arange(len(scores))
    if not ((numbers >= 0) & (numbers <= 10 * limits.MAX_FRAMES) & (numbers % 1 == 0)).all():
        raise DataError("frame numbers must be whole, and no lower than source.first_frame")
    listed, first = np.unique(numbers, return_index=True)
    if len(listed) < len(numbers):
        raise DataError("a frame has several rows. Save a file for each person")
    aligned = np.zeros((rows, scores.shape[1]), np.float32)
    has_row = np.isin(frames, listed)
    aligned[has_row] = scores[first[np.searchsorted(listed, frames[has_row])]]
    return aligned


_SCORE_KEYS = (*COLUMNS["confidence"], "keypointscore")
_KEYPOINT_KEYS = ("keypoints", "keypoints2d", "posekeypoints2d", "landmarks")


@dataclass(frozen=True)
class JointScores:
    scores: NDArray  # (rows, points)
    pixels: NDArray | None = None  # (rows, points, 2), which show the points' order
    names: tuple[str, ...] | None = None
    frames: NDArray | None = None  # (rows,) numbers, counted from 0


def read_joint_scores(path: Path, settings: SourceSettings) -> JointScores:
    if path.suffix == ".json":
        found = _of_json(read_json(path), settings)
    elif path.suffix == ".npy":
        found = _of_arrays(npy.open_arrays(path), settings)
    elif path.suffix == ".npz":
        with npz.open_arrays(path) as arrays:
            found = _of_arrays(arrays, settings)
    else:
        found = _of_csv(path, settings)
    if found.frames is not None and found.frames.shape != found.scores.shape[:1]:
        raise DataError(f"it has {found.frames.size} frame numbers for {len(found.scores)} rows")
    if ((found.scores < -0.05) & (found.scores != -1)).any():  # -1 is a usual "not found"
        raise DataError(
            "it has negative values where the scores should be, as 3D positions do. "
            "Give the 2D detector's output"
        )
    return found


def _of_grid(values: NDArray, is_flat: bool = False) -> JointScores:
    shape = values.shape
    if values.ndim == 4 or (values.ndim == 3 and shape[2] >= FEWEST_POINTS):
        if 1 not in shape[:2]:
            raise DataError(
                f"shape {shape} seems to hold several people. Save a file for each, named as "
                "their tracks are"
            )
        values = values[0] if shape[0] == 1 else values[:, 0]
    if is_flat and values.ndim == 2 and values.shape[1] % 3 == 0:
        values = values.reshape(len(values), -1, 3)
    if values.ndim == 2:
        return JointScores(values)
    if values.ndim == 3 and values.shape[2] in (1, 3, 4):
        return JointScores(values[..., -1], values[..., :2] if values.shape[2] > 1 else None)
    raise DataError(
        f"expected scores of shape (time, joint), or (time, joint, 3) with x, y and score, "
        f"got {shape}"
    )


def _of_arrays(arrays: Any, settings: SourceSettings) -> JointScores:
    grids = {key: array for key, array in arrays.items() if len(array.shape) >= 2}
    scores, points = (_key(grids, names) for names in (_SCORE_KEYS, _KEYPOINT_KEYS))
    if (key := scores or points or (next(iter(grids)) if len(grids) == 1 else None)) is None:
        shapes = listing({key: array.shape for key, array in arrays.items()})
        raise DataError(f"expected one array, or one named scores or keypoints, got {shapes}")
    found = _of_grid(grids[key].read(np.float32))
    if scores and points:
        found = _with_pixels(found, grids[points].read(np.float32))
    if frame := _key(arrays, COLUMNS["frame"]):
        found = replace(found, frames=arrays[frame].read().ravel() - settings.first_frame)
    return found


def _of_json(document: Any, settings: SourceSettings) -> JointScores:
    """A nested list, an object of such lists, or a record for each frame."""
    by_frame = isinstance(document, list) and any(isinstance(row, dict) for row in document[:1])
    whole = document if isinstance(document, dict) else {"scores": document}
    records = document if by_frame else [whole]
    table = Table.of_records(records, range(1, len(records) + 1), "record")

    def values(name: str, dtype: type = np.float32) -> NDArray:
        grid = table.dense(name, dtype).values
        return grid if by_frame else grid[0]

    nested = [name for name in table.columns if table.shape(name)]
    scores, points = (_key(nested, names) for names in (_SCORE_KEYS, _KEYPOINT_KEYS))
    if (key := scores or points) is None:
        raise DataError(
            f"expected a list named scores or keypoints, got {list(table.columns)[:30]}"
        )
    found = replace(_of_grid(values(key), is_flat=not scores), names=table.dense(key).names)
    if scores and points:
        found = _with_pixels(found, values(points))
    if frame := _key(table.columns, COLUMNS["frame"]):
        found = replace(found, frames=values(frame, np.float64) - settings.first_frame)
    return found


def _of_csv(path: Path, settings: SourceSettings) -> JointScores:
    """A column for each joint: under its name, beside its x and y, or under no header."""
    header = named_header(path, lambda cells: sum(map(is_text, cells)) >= FEWEST_POINTS)
    if header is None:
        if not (rows := number_rows(first_lines(numbered_lines(path)), FEWEST_POINTS)):
            raise no_header(path, "a column for each joint")
        first, counted = rows[0], counts_columns(rows[0])
        names = [f"joint_{n}" if c or not counted else "" for n, c in enumerate(first.cells)]
        header = Header(first.number - 1 + counted, first.delimiter, tuple(names))
    spelled = {name: point_and_part(name) for name in header.names}
    columns = {s[0]: name for name, s in spelled.items() if s and s[1] in CONFIDENCE_NAMES}
    if len(columns) < FEWEST_POINTS:
        if sum(bool(s and s[1] == "y") for s in spelled.values()) >= FEWEST_POINTS:
            raise DataError("it has positions but no scores, in columns such as nose_score")
        columns = {n: n for n in header.names if n not in ("", INDEX) and not marks_frames(n)}
    points = body_points(list(columns))
    order = numbered_order(list(points))
    frame = _key(header.names, COLUMNS["frame"]) or (INDEX if INDEX in header.names else None)
    wanted = list(chain((columns[point] for point in order or points), [frame] if frame else []))
    blocks = [np.empty((0, len(wanted)))]
    for table in csv_tables(path, header):
        blocks.append(np.stack([table.numbers(name) for name in wanted], axis=1))
        limits.check_limit(table.places[-1], limits.MAX_FRAMES, "frames")
    values = np.concatenate(blocks)
    first_frame = 0 if frame == INDEX else settings.first_frame
    return JointScores(
        values[:, :-1] if frame else values,
        names=None if order else tuple(points.values()),
        frames=values[:, -1] - first_frame if frame else None,
    )


def _with_pixels(found: JointScores, points: NDArray) -> JointScores:
    if points.shape[-1] not in (2, 3) or points.size != found.scores.size * points.shape[-1]:
        return found
    return replace(found, pixels=points.reshape(*found.scores.shape, -1)[..., :2])


def _key(keys: Any, names: tuple[str, ...]) -> str | None:
    simple = {simple_name(key.rpartition(".")[2]): key for key in keys}
    return next((simple[name] for name in names if name in simple), None)
