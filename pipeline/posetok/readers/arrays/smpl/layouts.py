"""Under which names each tool saves SMPL's parameters, and finding them among a file's arrays."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from posetok.pose.track import Axis
from posetok.readers.arrays.smpl.kinematics import JOINTS, are_joint_positions
from posetok.readers.arrays.stored import Stored
from posetok.readers.settings import SourceSettings

SMPL_PRESETS = ("amass", "aist", "gvhmr", "wham")
_WHOLE_POSE_JOINTS = (22, 24, 52, 55)  # the body alone, SMPL, SMPL-H and SMPL-X
_BODY_POSE_JOINTS = (21, 23)
# People also give these names to joint positions, so it takes one of the signs to make rotations.
_VAGUE_NAMES = ("", "pose", "poses")
_SIGNS = ("betas", "beta", "trans", "transl", "dmpls", "mocap_framerate", "mocap_frame_rate")


@dataclass(frozen=True)
class Layout:
    tool: str
    rotations: tuple[str, ...]  # the whole pose; or the pelvis's rotation, then the body's
    translations: tuple[str, ...] = ("trans", "transl", "translation")
    up: Axis | None = None
    in_camera: bool = False
    moves_pelvis: bool = False  # the translation is the pelvis's place, not the model's origin
    rows_are_people: bool = False  # of one picture
    # If any of these is given, the layout holds only where one of them is met.
    folder: str | None = None
    beside: tuple[str, ...] = ()
    preset: str | None = None


_SPLIT = ("global_orient", "body_pose")
_IN_CAMERA: dict = {"up": "-y", "in_camera": True}
_WHAM_WORLD: dict = {"translations": ("trans_world",), "up": "+y", "moves_pelvis": True}
_GLAMR_WORLD: dict = {"translations": ("root_trans_world",), "up": "+z", "moves_pelvis": True}
# Best first, so world coordinates come before a camera's.
LAYOUTS = (
    Layout("GVHMR", _SPLIT, up="+y", folder="smpl_params_global"),
    Layout("GVHMR", _SPLIT, up="+y", folder="pred_smpl_params_global"),
    Layout("WHAM", ("pose_world",), **_WHAM_WORLD),
    Layout("WHAM", ("poses_root_world", "poses_body"), **_WHAM_WORLD),
    Layout("GLAMR", ("smpl_orient_world", "smpl_pose"), **_GLAMR_WORLD),
    Layout("GVHMR", _SPLIT, **_IN_CAMERA, folder="smpl_params_incam"),
    Layout("GVHMR", _SPLIT, **_IN_CAMERA, folder="pred_smpl_params_incam"),
    Layout("GVHMR", _SPLIT, **_IN_CAMERA, folder="decode_dict"),
    Layout("WHAM", ("pose",), **_IN_CAMERA, beside=("frame_ids", "verts"), preset="wham"),
    Layout("WHAM", ("poses_root_cam", "poses_body"), ("trans_cam",), **_IN_CAMERA),
    Layout("GLAMR", ("smpl_orient_cam", "smpl_pose"), ("root_trans_cam",), **_IN_CAMERA),
    Layout("ROMP", ("smpl_thetas",), (), **_IN_CAMERA, rows_are_people=True, beside=("cam",)),
    Layout("AIST++", ("smpl_poses",), ("smpl_trans",), beside=("smpl_trans",), preset="aist"),
    Layout("AMASS", ("poses",)),
    Layout("AMASS", ("root_orient", "pose_body")),
    Layout("the smplx package", _SPLIT),
    *(Layout("", (name,)) for name in ("pose", "pose_aa", "fullpose", "smpl_poses", "thetas", "")),
)


@dataclass(frozen=True)
class Rotations:
    key: str
    array: Stored
    frames: int
    joints: int


@dataclass(frozen=True)
class Parameters:
    """One person's."""

    layout: Layout
    folder: str  # the path of the dict that holds them, with its last dot
    rotations: tuple[Rotations, ...]


def find_parameters(arrays: Mapping[str, Stored], settings: SourceSettings) -> list[Parameters]:
    """Every set of parameters in the file, best first."""
    folders: dict[str, dict[str, Stored]] = {}
    for key, array in arrays.items():
        folder, dot, name = key.rpartition(".")
        folders.setdefault(folder + dot, {})[name] = array
    return [
        Parameters(layout, folder, rotations)
        for layout in LAYOUTS
        for folder, near in folders.items()
        if layout.rotations[-1] in near
        and _holds(layout, folder, near, settings)
        and (rotations := _rotations(layout, folder, near))
        and (layout.rotations[0] not in _VAGUE_NAMES or _rotates(rotations[0], near, settings))
    ]


def _holds(layout: Layout, folder: str, near: Mapping, settings: SourceSettings) -> bool:
    if layout.folder:
        return folder[:-1].rpartition(".")[2] == layout.folder
    is_declared = layout.preset is not None and layout.preset == settings.preset
    return not layout.beside or is_declared or any(name in near for name in layout.beside)


def _rotations(layout: Layout, folder: str, near: Mapping[str, Stored]) -> tuple[Rotations, ...]:
    *root, name = layout.rotations
    for frames, joints in _readings(near[name], _BODY_POSE_JOINTS if root else _WHOLE_POSE_JOINTS):
        if all(part in near for part in root):
            pelvis = (Rotations(folder + part, near[part], frames, 1) for part in root)
            return (*pelvis, Rotations(folder + name, near[name], frames, joints))
    return ()


def _readings(array: Stored, counts: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Frames and joints, if the shape is that of axis-angles or matrices, flat or not."""
    for joints in counts:
        for tail in ((joints, 3, 3), (joints, 3), (joints * 3,)):
            head = array.shape[: -len(tail)]
            if array.shape[-len(tail) :] == tail and head and sum(n != 1 for n in head) <= 1:
                yield math.prod(head), joints


def _rotates(pose: Rotations, near: Mapping[str, Stored], settings: SourceSettings) -> bool:
    """Whether an array with a vague name holds rotations, and not joint positions."""
    if settings.joints or not (settings.preset in SMPL_PRESETS or any(s in near for s in _SIGNS)):
        return False
    if pose.array.shape[-2:] == (3, 3):
        return True
    for block in pose.array.rows(pose.frames):
        points = block.reshape(len(block), pose.joints, 3)[:, :JOINTS]
        if (verdict := are_joint_positions(points)) is not None:
            return not verdict
    return settings.skeleton is None
