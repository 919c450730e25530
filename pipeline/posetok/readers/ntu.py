"""NTU RGB+D's .skeleton files: for each frame, the bodies that a Kinect v2 tracked."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.readers.clip import Clip, parsing
from posetok.readers.settings import SourceSettings
from posetok.readers.text import text_lines
from posetok.store.blocks import damaged

_FPS = 30
_JOINTS = 25
_BODY_VALUES = 10  # its id first
_JOINT_VALUES = 12  # x, y, z, two positions in the images, a quaternion, the tracking state
_TRACKED = 2  # 1 is inferred, and 0 not tracked


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    fps = None if settings.fps or settings.fps_json else _FPS
    nobody = Clip((0, _JOINTS, 3), [], skeleton="kinect25", units="m", up="+y", fps=fps)
    for body_id, seen in (people := _people(path) or {0: {}}).items():
        poses = np.reshape([*seen.values()], (-1, _JOINTS, 4))
        clip = replace(nobody, shape=poses.shape, blocks=[poses], frames=np.array([*seen]))
        yield replace(clip, suffix=f"_{body_id}" if len(people) > 1 else "")


@parsing()
@np.errstate(over="ignore")
def _people(path: Path) -> dict[int, dict[int, NDArray]]:
    """By body id and frame, each joint's place and confidence."""
    lines = ((n, cells) for n, line in enumerate(text_lines(path), 1) if (cells := line.split()))

    def line(values: int) -> list[str]:
        number, cells = next(lines, (0, []))
        if len(cells) != values:
            wrong = f"line {number} has {len(cells)} values, and not {values}"
            raise damaged(wrong if cells else "it ends before its last frame")
        return cells

    people: dict[int, dict[int, NDArray]] = defaultdict(dict)
    for frame in range(frames := int(*line(1))):
        for _ in range(int(*line(1))):
            seen = people[int(line(_BODY_VALUES)[0])]
            if int(*line(1)) != _JOINTS or frame in seen:
                raise damaged(f"frame {frame + 1} has a body twice, or not with {_JOINTS} joints")
            joints = (line(_JOINT_VALUES) for _ in range(_JOINTS))
            pose = np.array([[*cells[:3], cells[-1]] for cells in joints], float).astype(np.float32)
            pose[~pose[:, :3].any(axis=1), :3] = np.nan
            if np.isfinite(pose[:, :3]).any():
                seen[frame] = pose / np.array([1, 1, 1, _TRACKED], np.float32)
    if more := next(lines, None):
        raise damaged(f"line {more[0]} follows the {frames} frames that its first line states")
    return people
