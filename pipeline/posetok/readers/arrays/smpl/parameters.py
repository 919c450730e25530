"""Clips from SMPL's parameters: whose to read, and how they move the neutral skeleton."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.track import METRES_PER_UNIT, Units
from posetok.readers import limits
from posetok.readers.arrays.keys import PARAMETER_RATES, PARAMETER_SCALE
from posetok.readers.arrays.positions import facts_beside
from posetok.readers.arrays.smpl import kinematics
from posetok.readers.arrays.smpl.kinematics import JOINTS
from posetok.readers.arrays.smpl.layouts import Parameters
from posetok.readers.arrays.stored import Stored
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.tables.marks import settle_marks

Arrays = Mapping[str, Stored]

_RATES = (*PARAMETER_RATES, "fps", "framerate", "frame_rate")
_BLOCK_FRAMES = 1024
_FAR_METRES = 20  # few captures go further, and nearly all do in centimetres


def named_by(key: str, found: list[Parameters]) -> list[Parameters]:
    """The parameters that this key names one of, or the dict of."""
    path = key.replace("/", ".")
    return [
        each
        for each in found
        if each.folder.startswith(f"{path}.") or any(part.key == path for part in each.rotations)
    ]


def parameter_clips(
    found: list[Parameters], arrays: Arrays, settings: SourceSettings
) -> Iterator[Clip]:
    """A clip for each person, from the best parameters that the file has of them."""
    people: dict[str, Parameters] = {}
    best = found[0].layout
    # A layout that is known by its dict's name has the same person in the dicts beside it.
    groups = {_parent(each) for each in found if each.layout is best and not best.folder}
    for each in found:
        if each.layout is best or _parent(each) in groups:
            people.setdefault(each.folder, each)
    limits.check_limit(len(people), limits.MAX_VIDEOS, "videos")
    if len(people) > 2 and all(
        each.layout.rows_are_people or each.rotations[0].frames == 1 for each in people.values()
    ):
        raise DataError(
            f"it holds parameters for each frame apart, such as {found[0].rotations[-1].key}. "
            "Stack each person's into arrays whose first axis is time"
        )
    near: dict[str, dict[str, Stored]] = {folder: {} for folder in people}
    for key, array in arrays.items():
        near.get(key[: key.rfind(".") + 1], {})[key] = array
    for (folder, each), suffix in zip(people.items(), _suffixes(list(people)), strict=True):
        yield from _clips(each, near[folder], _own_rate(arrays, folder), suffix, settings)


def _parent(found: Parameters) -> str | None:
    return found.folder[:-1].rpartition(".")[0] if found.folder else None


def _suffixes(folders: list[str]) -> list[str]:
    """The parts of each path that not all paths share."""
    paths = [folder.split(".") for folder in folders]
    shared = set(paths[0]).intersection(*paths)
    own = ([p for p in path if p not in shared or (p.isdecimal() and paths[1:])] for path in paths)
    return [re.sub(r"[^\w-]", "_", "".join(f"_{part}" for part in parts)) for parts in own]


def _clips(
    found: Parameters, near: Arrays, fps: float | None, suffix: str, settings: SourceSettings
) -> Iterator[Clip]:
    layout, folder, body = found.layout, found.folder, found.rotations[-1]
    frames = body.frames
    limits.check_limit(frames, limits.MAX_FRAMES, "frames in one video")
    for part in found.rotations:
        _check_rows(part.key, part.array, frames, (3 * part.joints, 9 * part.joints))
    path = next((folder + name for name in layout.translations if folder + name in near), None)
    if path:
        _check_rows(path, near[path], frames, (3,))
    scale = _number(near, folder + PARAMETER_SCALE)
    if scale is not None and not 0 < scale < math.inf:
        raise DataError(f"{PARAMETER_SCALE} is {scale:g}, but it must be a positive number")
    if path and settings.units in ("cm", "mm"):
        _check_metres(path, near[path].read(np.float64) / (scale or 1.0), settings.units)
    blocks = _blocks(found, near[path] if path else None, scale or 1.0)
    if (
        exists := near.get(folder + "exist_frames")
    ) is not None:  # GLAMR pads to the video's length
        _check_rows(folder + "exist_frames", exists, frames, (1,))
        pairs = zip(blocks, exists.rows(frames, _BLOCK_FRAMES), strict=True)
        blocks = (np.where(seen[..., None] != 0, block, np.nan) for block, seen in pairs)

    used = ", ".join(part.key or "the array" for part in found.rotations)
    notes = [f"joints by forward kinematics on SMPL's neutral skeleton, from {used}"]
    if layout.in_camera or not path:
        notes.append(f"no travel: {'camera coordinates' if layout.in_camera else 'no translation'}")
    common: dict = {
        **{"skeleton": "smpl22", "units": "m", "up": layout.up, "fps": fps, "since": 2},
        **{"travels": bool(path) and not layout.in_camera, "notes": tuple(notes)},
    }
    if layout.rows_are_people:
        for index, pose in enumerate(pose for block in blocks for pose in block):
            own = f"{suffix}_{index}" if frames > 1 else suffix
            yield Clip((1, JOINTS, 3), [pose[None]], suffix=own, **common)
        return
    facts, names = facts_beside(near, body.key, [], [frames, JOINTS, 3], settings)
    marks = {"frames": "frame", "times": "time", "presence": "presence"}
    common |= {field: facts.get(role) for field, role in marks.items()}
    clip = Clip((frames, JOINTS, 3), blocks, suffix=suffix, **common)
    yield settle_marks(clip, names.get("frame"), names.get("time"), settings)


def _check_rows(key: str, array: Stored, frames: int, widths: tuple[int, ...]) -> None:
    leading = next((size for size in array.shape if size != 1), 1)
    if math.prod(array.shape) not in [frames * w for w in widths] or 1 != frames != leading:
        raise DataError(
            f"expected {key} to hold {' or '.join(map(str, widths))} numbers for each of the "
            f"pose's {frames:,} frames, got shape {array.shape}. Save them with one length"
        )


def _check_metres(key: str, translation: NDArray, declared: Units) -> None:
    reach = np.abs(translation[np.isfinite(translation)]).max(initial=0)
    if reach > _FAR_METRES:
        raise DataError(
            f"{key} reaches {reach:g}, but SMPL's translation must be in metres, and --units "
            f"{declared} does not scale it. If it is in {declared}, divide it by "
            f"{1 / METRES_PER_UNIT[declared]:g} and save it again. Then give --units m"
        )


def _blocks(found: Parameters, translation: Stored | None, scale: float) -> Iterator[NDArray]:
    frames = found.rotations[0].frames
    rest = 0 if found.layout.moves_pelvis else kinematics.OFFSETS[0]
    moves = translation.rows(frames, _BLOCK_FRAMES) if translation else repeat(np.zeros(3))
    parts = (part.array.rows(frames, _BLOCK_FRAMES) for part in found.rotations)
    # Each array is read to its end, where an archive tests its checksum.
    for values in zip(*parts, strict=True):
        with np.errstate(all="ignore"):
            each = (_matrices(v, p.joints) for v, p in zip(values, found.rotations, strict=True))
            rotations = np.concatenate(list(each), axis=1)
            pelvis = np.broadcast_to(next(moves) / scale + rest, (len(rotations), 3))
            block = kinematics.joint_positions(rotations, pelvis).astype(np.float32, order="C")
        yield block
    next(moves, None)


def _matrices(values: NDArray, joints: int) -> NDArray:
    values = values.reshape(len(values), joints, -1)[:, :JOINTS]
    if values.shape[2] == 3:
        return kinematics.rotation_matrices(values)
    return values.reshape(len(values), -1, 3, 3)


def _own_rate(arrays: Arrays, folder: str) -> float | None:
    """The rate that stands beside the parameters, or else at the top of the file."""
    for key in (place + name for place in (folder, "") for name in _RATES):
        if (rate := _number(arrays, key)) is not None:
            try:
                return parse_rate(rate)
            except ValueError as error:
                raise DataError(f"its {key}: {error}") from error
    return None


def _number(arrays: Arrays, key: str) -> float | None:
    if key not in arrays:
        return None
    if math.prod(arrays[key].shape) != 1:
        raise DataError(f"expected {key} to be one number, got shape {arrays[key].shape}")
    return float(arrays[key].read(np.float64).item())
