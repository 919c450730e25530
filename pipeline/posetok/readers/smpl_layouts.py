"""Under which names each tool saves SMPL's parameters, and finding them among a file's arrays."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from posetok.body.smpl import BODY_JOINTS, are_joint_positions
from posetok.pose.track import Axis
from posetok.readers import limits
from posetok.readers.containers import Arrays, Stored
from posetok.readers.keys import entry_lengths
from posetok.readers.settings import SourceSettings

SMPL_PRESETS = ("amass", "aist", "gvhmr", "wham")
TRANSLATIONS = (
    *("trans", "transl", "translation", "Th", "smpl_trans", "root_trans", "root_transl"),
    *("root_translation", "global_trans", "global_transl", "global_translation"),
)
_WHOLE_POSE_JOINTS = (22, 24, 52, 55)  # the body alone, SMPL, SMPL-H and SMPL-X
_BODY_POSE_JOINTS = (21, 23)
# A joint's rotation as a matrix, an axis-angle, or 6D, which is two thirds of a matrix.
_SPELLINGS = ((3, 3), (3,), (6,), (3, 2), (2, 3), (9,))
# People also give these names to joint positions, so it takes one of the signs to make rotations.
_VAGUE_NAMES = ("", "pose", "poses")
_SIGNS = (*TRANSLATIONS, "betas", "beta", "shapes", "dmpls", "mocap_framerate", "mocap_frame_rate")
_WHOLE_POSES = (
    *("pose", "pose_aa", "fullpose", "smpl_poses", "thetas", "rotmat"),
    *("rot6d", "pose_6d", "poses_6d", "pose_rot6d", "rotation_6d", "rotations_6d", ""),
)


@dataclass(frozen=True)
class Layout:
    tool: str
    rotations: tuple[str, ...]  # the whole pose; or the root's rotation, then the body's
    translations: tuple[str, ...] = TRANSLATIONS
    up: Axis | None = None
    fps: float | None = None
    model: str | None = None  # where the arrays do not show it
    in_camera: bool = False
    moves_root: bool = False  # the translation is the root's place, not the model's origin
    rows_are_people: bool = False  # of one picture
    # If any of these is given, the layout holds only where one of them is met.
    folder: str | None = None
    beside: tuple[str, ...] = ()
    preset: str | None = None


_SPLIT = ("global_orient", "body_pose")
_IN_CAMERA: dict = {"up": "-y", "in_camera": True}
_WHAM_WORLD: dict = {"translations": ("trans_world",), "up": "+y", "moves_root": True}
_GLAMR_WORLD: dict = {"translations": ("root_trans_world",), "up": "+z", "moves_root": True}
_AMASS: dict = {"up": "+z", "beside": ("dmpls", "surface_model_type", "markers_latent")}
# Best first, so world coordinates come before a camera's.
LAYOUTS = (
    Layout("GVHMR", _SPLIT, up="+y", model="smplx", folder="smpl_params_global"),
    Layout("GVHMR", _SPLIT, up="+y", model="smplx", folder="pred_smpl_params_global"),
    Layout("WHAM", ("pose_world",), **_WHAM_WORLD),
    Layout("WHAM", ("poses_root_world", "poses_body"), **_WHAM_WORLD),
    Layout("GLAMR", ("smpl_orient_world", "smpl_pose"), **_GLAMR_WORLD),
    Layout("GVHMR", _SPLIT, **_IN_CAMERA, model="smplx", folder="smpl_params_incam"),
    Layout("GVHMR", _SPLIT, **_IN_CAMERA, model="smplx", folder="pred_smpl_params_incam"),
    Layout("GVHMR", _SPLIT, **_IN_CAMERA, model="smplx", folder="decode_dict"),
    Layout("WHAM", ("pose",), **_IN_CAMERA, beside=("frame_ids", "verts"), preset="wham"),
    Layout("WHAM", ("poses_root_cam", "poses_body"), ("trans_cam",), **_IN_CAMERA),
    Layout("GLAMR", ("smpl_orient_cam", "smpl_pose"), ("root_trans_cam",), **_IN_CAMERA),
    Layout("ROMP", ("smpl_thetas",), (), **_IN_CAMERA, rows_are_people=True, beside=("cam",)),
    Layout("4D-Humans", _SPLIT, (), **_IN_CAMERA, beside=("tid",)),
    Layout("AIST++", ("smpl_poses",), up="+y", fps=60, beside=("smpl_scaling",), preset="aist"),
    Layout("AMASS", ("poses",), **_AMASS),
    Layout("AMASS", ("root_orient", "pose_body"), **_AMASS),
    Layout("EasyMocap", ("poses",), beside=("Rh",)),
    Layout("AMASS", ("poses",)),
    Layout("AMASS", ("root_orient", "pose_body")),
    Layout("the smplx package", _SPLIT),
    *(Layout("", (name,)) for name in _WHOLE_POSES),
)


@dataclass(frozen=True)
class Parameters:
    """One person's."""

    layout: Layout
    folder: str  # the path of the dict that holds them, with its last dot
    near: Arrays  # what that dict holds, by name
    shared: Arrays  # what the top of the file holds
    frames: int
    joints: int  # in the last of the layout's rotations


def find_parameters(arrays: Arrays, settings: SourceSettings) -> list[Parameters]:
    """Every set of parameters in the file, best first."""
    folders, found = _folders(arrays), list[Parameters]()
    for layout in LAYOUTS:
        for folder, near in folders.items():
            if layout.rotations[-1] in near and _holds(layout, folder, near, settings):
                found += _people(layout, folder, near, folders.get("", {}), settings)
    return found


def named_by(key: str, found: list[Parameters]) -> list[Parameters]:
    """The parameters that this key names one of, or the dict or list of."""

    def is_named(each: Parameters) -> bool:
        outer, _, last = each.folder[:-1].rpartition(".")
        places = [each.folder, f"{outer}.".lstrip(".")] if last.isdecimal() else [each.folder]
        keys = [place + name for place in places for name in each.layout.rotations]
        return each.folder.startswith(f"{path}.") or path in (*keys, *(f"{k}.{last}" for k in keys))

    path = key.replace("/", ".")
    return list(filter(is_named, found))


def _folders(arrays: Arrays) -> dict[str, dict[str, Stored]]:
    """The file's dicts by path. Lists with an entry for each person become a dict for each."""
    folders: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, array in (_tracked_people(arrays) or arrays).items():
        *path, name = key.split(".")
        if path and name.isdecimal():
            path[-1], name = name, path[-1]
        folders["".join(f"{part}." for part in path)][name] = array
    return folders


def _tracked_people(arrays: Arrays) -> Arrays:
    """The arrays of each person, from 4D-Humans' dict of lists for each frame."""
    rows: dict[str, list] = defaultdict(list)
    for frame in (key[:-3] for key in arrays if key.endswith(".tid")):
        if f"{frame}time" not in arrays or f"{frame}smpl.0.body_pose" not in arrays:
            continue
        ages = arrays[key].read() if (key := f"{frame}tracked_time") in arrays else None
        for index, person in enumerate(arrays[f"{frame}tid"].read().ravel().tolist()):
            own = {n: arrays.get(f"{frame}smpl.{index}.{n}") for n in (*_SPLIT, "betas")}
            if ages is None or not ages[index]:  # else it repeats one who is out of sight
                own |= {"frame_ids": arrays[f"{frame}time"], "tid": Stored.of(person)}
                for name, array in own.items():
                    rows[f"{person}.{name}"] += [array.read()] if array else []
    alike = {key: row for key, row in rows.items() if len({each.shape for each in row}) == 1}
    return {key: Stored.of(np.stack(row)) for key, row in alike.items()}


def _holds(layout: Layout, folder: str, near: Arrays, settings: SourceSettings) -> bool:
    if not all(name in near for name in layout.rotations):
        return False
    if layout.folder:
        return folder[:-1].rpartition(".")[2] == layout.folder
    is_declared = layout.preset is not None and layout.preset == settings.preset
    return not layout.beside or is_declared or any(name in near for name in layout.beside)


def _people(
    layout: Layout, folder: str, near: Arrays, shared: Arrays, settings: SourceSettings
) -> Iterator[Parameters]:
    """The one whose rotations these are, or each of a batch. None if they are no rotations."""
    *root, name = layout.rotations
    pose = near[name]
    for joints in _BODY_POSE_JOINTS if root else _WHOLE_POSE_JOINTS:
        for spelling in _SPELLINGS:
            for tail in ((joints, *spelling), (joints * math.prod(spelling),)):
                head = [size for size in pose.shape[: -len(tail)] if size != 1]
                if pose.shape[-len(tail) :] != tail or len(pose.shape) == len(tail) or head[2:]:
                    continue
                if name in _VAGUE_NAMES and not _rotates(pose, joints, spelling, near, settings):
                    return
                if len(head) < 2:
                    yield Parameters(layout, folder, near, shared, math.prod(head), joints)
                    return
                for index, (own, frames) in enumerate(_batch_entries(near, head)):
                    yield Parameters(layout, f"{folder}{index}.", own, shared, frames, joints)
                return


def _batch_entries(near: Arrays, head: list[int]) -> Iterator[tuple[Arrays, int]]:
    limits.check_limit(head[0], limits.MAX_VIDEOS, "videos")
    if head[1] < limits.FEWEST_FRAMES <= head[0]:  # time comes first, and then the people
        whole = {n: a.read().swapaxes(0, 1) for n, a in near.items() if [*a.shape[:2]] == head}
        head = head[::-1]
    else:
        whole = {n: a.read() for n, a in near.items() if a.shape[:1] == (head[0],)}
    lengths = entry_lengths(near, head[:1], head[1])
    for index in range(head[0]):
        frames = head[1] if lengths is None else int(lengths[index])
        own = {
            name: Stored.of(each[index, :frames] if [*each.shape[:2]] == head else each[index])
            for name, each in whole.items()
        }
        yield {**near, **own}, frames


def _rotates(
    pose: Stored, joints: int, spelling: tuple[int, ...], near: Arrays, settings: SourceSettings
) -> bool:
    """Whether an array with a vague name holds rotations, and not joint positions."""
    is_declared = settings.preset in SMPL_PRESETS or settings.translation_key is not None
    if settings.joints or not (is_declared or any(s in near for s in _SIGNS)):
        return False
    if spelling != (3,):
        return True
    for block in pose.rows(math.prod(pose.shape) // (3 * joints)):
        points = block.reshape(len(block), joints, 3)[:, :BODY_JOINTS]
        if (verdict := are_joint_positions(points)) is not None:
            return not verdict
    return settings.skeleton is None


def suffixes(folders: list[str]) -> list[str]:
    """What tells people apart: the parts of each path that not all paths share."""
    paths = [folder.split(".") for folder in folders]
    shared = set(paths[0]).intersection(*paths)
    own = ([p for p in path if p not in shared or (p.isdecimal() and paths[1:])] for path in paths)
    return [re.sub(r"[^\w-]", "_", "".join(f"_{part}" for part in parts)) for parts in own]
