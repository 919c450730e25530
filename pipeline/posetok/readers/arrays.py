"""From a file's named arrays to clips: of joint positions, SMPL's parameters, or features."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS
from posetok.body.rotations import about, rotate
from posetok.body.smpl import BODY_JOINTS, are_joint_positions
from posetok.errors import DataError
from posetok.readers import keys, limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.containers import Arrays, open_arrays
from posetok.readers.settings import SourceSettings
from posetok.readers.smpl import Person, find_people, parameter_clips

_POSE_AXES = ["time", "joint", "xyz"]
_FEATURES, _FEATURE_FPS = 263, 20  # HumanML3D's
_NO_POSES = ("mocap_framerate", "mocap_frame_rate", "smpl_scaling", "flat_hand_mean")


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    with open_arrays(path) as arrays:
        # The text and the lone numbers are only for a body model.
        numbers = {
            key: array
            for key, array in arrays.items()
            if array.dtype.kind not in "SU" and key.rpartition(".")[2] not in _NO_POSES
        }
        if people := _wanted(find_people(arrays, settings), numbers, settings):
            yield from parameter_clips(people)
        elif not arrays and settings.preset == "wham":  # it saves an empty dict if it saw nobody
            yield Clip((0, BODY_JOINTS, 3), [], skeleton="smpl22", up="+y")
        else:
            for suffix, key in _chosen(numbers, settings).items():
                if _is_features(numbers[key].shape) and not settings.axes:
                    yield _feature_clip(numbers[key].view().reshape(-1, _FEATURES), settings)
                else:
                    yield from _position_clips(numbers, key, suffix, settings)


def contents(path: Path) -> list[str]:
    with open_arrays(path) as arrays:
        return [f"{key or 'array'}: {array}" for key, array in arrays.items()]


def _wanted(found: list[Person], arrays: Arrays, settings: SourceSettings) -> list[Person]:
    """The parameters to read: none where the user or the file has joint positions to offer."""
    if settings.key is not None and list(arrays) != [""]:
        return [person for person in found if person.is_named(settings.key)]
    if not found or settings.tool_has("parameters"):
        return found
    try:
        key = keys.choose_pose_key({name: a.shape for name, a in arrays.items()}, None, 3)
    except DataError:
        return found
    known = [(len(joints), width) for joints in SKELETONS.values() for width in (3, 4)]
    has_skeleton = "marker" not in key and arrays[key].shape[-2:] in known
    is_mapped = settings.joints or settings.axes or has_skeleton
    return [] if is_mapped and not any(person.is_named(key) for person in found) else found


def _chosen(arrays: Arrays, settings: SourceSettings) -> dict[str, str]:
    """The key of the array that holds the motion; or, by their suffixes, those of a list."""
    shapes = {key: array.shape for key, array in arrays.items()}
    grids = [key for key, shape in shapes.items() if len(shape) > 1]
    if settings.key is None and len(grids) == 1 and _is_features(shapes[grids[0]]):
        return {"": grids[0]}
    lists: dict[str, dict[str, str]] = defaultdict(dict)
    for key in (key for key in grids if len(shapes[key]) == 3):
        numbers = re.findall(r"(?<![^.])\d+(?![^.])", key)
        if numbers and shapes[key][0] >= limits.FEWEST_FRAMES:
            name = ".".join(part for part in key.split(".") if not part.isdecimal())
            lists[name]["".join(f"_{number}" for number in numbers)] = key
    for name, listed in lists.items():
        if len(listed) > 1 and (settings.key is None or settings.key in lists):
            shapes[name] = max(map(shapes.pop, listed.values()))
    key = keys.choose_pose_key(shapes, settings.key, 3)
    return {"": key} if key in arrays else lists[key]


def _position_clips(
    arrays: Arrays, key: str, suffix: str, settings: SourceSettings
) -> Iterator[Clip]:
    """One clip for each entry of the batch and person axes."""
    array, joints = arrays[key], keys.flat_width(settings) // 3
    if array.shape[1:] == (3 * joints,):
        array = array.reshaped(array.shape[0], joints, 3)
    elif array.shape == (joints, 3) and not settings.axes:  # a single frame
        array = array.reshaped(1, joints, 3)
    axes = _axes(array.shape, settings)
    order = [axis for axis, name in enumerate(axes) if name not in _POSE_AXES]
    order += map(axes.index, _POSE_AXES)
    counts, shape = ([array.shape[axis] for axis in part] for part in (order[:-3], order[-3:]))
    keys.check_pose_shape(shape, f"{key or 'the array'} has shape {array.shape}", settings)
    limits.check_limit(math.prod(counts), limits.MAX_VIDEOS, "videos")
    if not math.prod(counts):
        yield Clip((0, *shape[1:]), [])
        return
    folder = key[: key.rfind(".") + 1]
    near = {n.removeprefix(folder): arrays[n] for n in arrays if n.startswith(folder) and n != key}
    lengths = keys.entry_lengths(near, counts, shape[0])
    beside = keys.values_beside(near, counts, shape, settings)

    def blocks(index: tuple[int, ...], length: int) -> Iterator[NDArray]:
        step = limits.BLOCK_VALUES // math.prod(shape[1:]) + 1
        for start in range(0, length, step):
            block = array.view().transpose(order)[index][:length][start : start + step]
            # Map coordinates need all their digits until their origin is taken off.
            yield block.astype(np.result_type(block, np.float32))

    for index in np.ndindex(*counts):
        own = "".join(f"_{i}" for i, count in zip(index, counts, strict=True) if count > 1)
        length = shape[0] if lengths is None else int(lengths[index[0]])
        clip = Clip((length, *shape[1:]), blocks(index, length), suffix=suffix + own)
        yield keys.marked(clip, beside, index, settings)


def _axes(shape: tuple[int, ...], settings: SourceSettings) -> list[str]:
    if settings.axes is None and len(shape) in (3, 4):
        if len(shape) == 4 and 0 < shape[1] < limits.FEWEST_FRAMES <= shape[0]:
            raise DataError(
                f"shape {shape} would be {shape[0]:,} videos, each {shape[1]} long. If time comes "
                "first, give --set source.axes=time,person,joint,xyz; if not, batch,time,joint,xyz"
            )
        return ["batch", *_POSE_AXES][-len(shape) :]
    if settings.axes and len(axes := settings.axes.split(",")) == len(shape):
        return axes
    is_motion = len(shape) > 2 or keys.pose_like(shape) or shape[1:] >= (3 * keys.FEWEST_POINTS,)
    raise (DataError if is_motion else NoMotionError)(
        f"expected the axes ({settings.axes or 'time,joint,xyz'}), got shape {shape}. "
        f"Name its axes with --set source.axes=…. {keys.OTHER_FORMS}"
    )


def _is_features(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] == _FEATURES and shape[:-2] in ((), (1,))


@np.errstate(all="ignore")
def _feature_clip(features: NDArray, settings: SourceSettings) -> Clip:
    """A frame of HumanML3D begins with the root's turn about y to the next frame (half the angle),
    its step along x and z, and its height. Then come the other 21 joints, seen from the spot on the
    floor under the root with that turn undone. The rest is not needed.
    """
    limits.check_frames(len(features))
    joints = features[:, 1 : 1 + 3 * BODY_JOINTS].reshape(-1, BODY_JOINTS, 3).astype(float)
    joints[:, 0] = features[:, 3:4] * (0, 1, 0)
    if settings.checks and are_joint_positions(joints[:1024]) is False:
        raise DataError(
            "it has the shape of HumanML3D's features, but their joints make no body. If they "
            "are normalised, as a model's output is, multiply by Std.npy and add Mean.npy"
        )
    before = np.vstack([np.zeros(3), features[:, :3]])[:-1]
    heading = about((0, -1, 0), 2 * np.cumsum(before[:, :1], axis=0))
    places = np.cumsum(rotate(heading, before[:, None, [1, 0, 2]] * (1, 0, 1)), axis=0)
    return Clip(
        joints.shape,
        [(rotate(heading, joints) + places).astype(np.float32)],
        skeleton="smpl22",
        units="m",
        up="+y",
        # Other data sets borrow the features at their own rates.
        fps=None if settings.fps or settings.fps_json else _FEATURE_FPS,
        facts={"source": "humanml3d", "smooth": True},
        notes=("joints and travel recovered from HumanML3D's 263 features",),
    )
