"""NTU RGB+D's .skeleton files: for each frame, the bodies that a Kinect v2 tracked."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.rows import Rows, gather
from posetok.readers.text import parse_numbers, text_lines
from posetok.store.blocks import damaged

_FPS = 30
_JOINTS = 25
_MOST_BODIES = 6  # that the sensor tracks at once
_BODY_VALUES = 10  # its id first
_JOINT_VALUES = 12  # x, y, z, two positions in the images, a quaternion, the tracking state
_TRACKED = 2  # 1 is inferred, and 0 not tracked

Lines = Iterator[tuple[int, list[str]]]
Body = tuple[int, str, list[tuple[int, list[str]]]]  # frame, id, a line for each joint


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    fps = None if settings.fps or settings.fps_json else _FPS
    bodies, step = _bodies(path), limits.BLOCK_VALUES // (_JOINTS * _JOINT_VALUES) + 1
    for clip in gather(map(_rows, iter(lambda: list(islice(bodies, step)), [])), settings):
        if clip.shape[1] != _JOINTS:  # nobody was seen
            clip = Clip((0, _JOINTS, 3), [], suffix=clip.suffix)
        yield replace(clip, skeleton="kinect25", units="m", up="+y", fps=fps)


def contents(path: Path) -> list[str]:
    frames = Counter(body_id for _, body_id, _ in _bodies(path))
    return [
        f"NTU RGB+D skeleton: {_JOINTS} Kinect v2 joints",
        *(f"body {body_id}: {count:,} frames" for body_id, count in frames.items()),
    ]


def _bodies(path: Path) -> Iterator[Body]:
    numbered = enumerate(map(str.split, text_lines(path)), 1)
    lines = ((number, cells) for number, cells in numbered if cells)
    frames = _count(lines, "the number of frames", limits.MAX_FRAMES)
    for frame in range(frames):
        place = f"frame {frame + 1} of {frames}"
        for _ in range(_count(lines, f"the number of bodies in {place}", _MOST_BODIES)):
            number, body = _line(lines, _BODY_VALUES, f"a body's id and state in {place}")
            if not body[0].isdecimal():
                raise DataError(f"line {number}: the body id {body[0][:40]!r} is not a number")
            if (joints := _count(lines, f"the number of joints in {place}", 99)) != _JOINTS:
                raise DataError(f"{place} has a body of {joints} joints, and Kinect v2 {_JOINTS}")
            what = f"a joint in {place}"
            yield frame, body[0], [_line(lines, _JOINT_VALUES, what) for _ in range(_JOINTS)]
    if more := next(lines, None):
        raise DataError(f"line {more[0]} follows the {frames} frames that its first line states")


def _line(lines: Lines, values: int, what: str) -> tuple[int, list[str]]:
    if (line := next(lines, None)) is None:
        raise damaged(f"it ends before {what}")
    if len(line[1]) != values:
        raise damaged(f"line {line[0]} has {len(line[1])} values, and {what} has {values}")
    return line


def _count(lines: Lines, what: str, most: int) -> int:
    number, (cell,) = _line(lines, 1, what)
    if not (cell.isdecimal() and len(cell) < 20 and int(cell) <= most):
        raise DataError(f"line {number}: expected {what}, at most {most:,}, got {cell[:40]!r}")
    return int(cell)


def _rows(bodies: list[Body]) -> Rows:
    joints = [line for _, _, lines in bodies for line in lines]
    cells = [cell for _, line in joints for cell in (*line[:3], line[-1])]
    values = parse_numbers(cells, lambda index: f"line {joints[index // 4][0]}")
    with np.errstate(over="ignore"):
        poses = values.astype(np.float32).reshape(len(bodies), _JOINTS, 4)
    poses[..., 3] /= _TRACKED
    poses[~poses[..., :3].any(axis=2), :3] = np.nan
    marks = {"frame": ("frame", np.array([frame for frame, _, _ in bodies], float))}
    return Rows([(None, body_id, None) for _, body_id, _ in bodies], marks, poses)
