"""Which of a file's arrays or columns holds the poses, and what the arrays beside them say."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.containers import Arrays
from posetok.readers.settings import SourceSettings, stated_rate
from posetok.readers.tables.columns import (
    Marks,
    column_choices,
    hint_columns,
    ticks_per_second,
    with_marks,
)

Shapes = Mapping[str, tuple[int, ...]]

# Rotations and shape coefficients of SMPL and its kin. Some have the shape of joint positions.
_BODY_MODEL_KEYS = {
    *("betas", "pred_betas", "global_orient", "root_orient", "body_pose", "pose_body"),
    *("smpl_poses", "smpl_pose", "thetas", "pose_aa", "rotmat", "pred_rotmat", "dmpls"),
}
_ROTATIONS_BESIDE_THEM = ("pose", "orient", "rot", "theta")
# The shapes that the rotations under those names have, and joint positions do not.
_ROTATION_SHAPES = ((21, 3), (23, 3), (3, 3), (63,), (69,))
_ALWAYS_ROTATIONS = {"smpl_poses", "smpl_thetas", "thetas", "pose_aa", "rotmat", "pred_rotmat"}
_HOW_TO_SAVE = (
    "SMPL's parameters are read from .npz, .npy, .pkl and .pt files that have a row for each frame "
    "under poses and trans, or under global_orient, body_pose and transl"
)
FEWEST_POINTS = 12  # the limbs' joints; the rest can be derived


def pose_like(shape: tuple[int, ...]) -> bool:
    enough_points = any(FEWEST_POINTS <= size <= limits.MAX_POINTS for size in shape)
    return enough_points and (3 in shape or 4 in shape) and shape[-1] != 2


def refuse_rotations(key: str, shape: tuple[int, ...]) -> None:
    """Stop a key that the user chose from passing a body model's rotations off as positions."""
    name = re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2].lower()
    is_shaped_so = any(shape[-len(tail) :] == tail for tail in _ROTATION_SHAPES)
    if name in _ALWAYS_ROTATIONS or (name in _BODY_MODEL_KEYS and is_shaped_so):
        raise DataError(f"{key} {shape} holds rotations, not joint positions. {_HOW_TO_SAVE}")


def flat_width(settings: SourceSettings) -> int:
    """The length of a pose that is saved as one list: x, y, z of each joint in turn."""
    return 3 * len(SKELETONS[settings.skeleton or "h36m17"])


def listing(shapes: Shapes) -> str:
    shown = ", ".join(
        f"{key or 'array'} {shape or ''}".strip() for key, shape in islice(shapes.items(), 30)
    )
    return (shown or "no numbers") + (f" and {len(shapes) - 30} more" if len(shapes) > 30 else "")


def find_key(shapes: Shapes, key: str) -> str:
    """Look up a path such as `a.b` or `a/b`, with or without a `state_dict` level."""
    if key in shapes:
        return key
    paths = {name.replace("/", "."): name for name in shapes}
    path = key.replace("/", ".")
    for spelling in (path, f"state_dict.{path}", path.removeprefix("state_dict.")):
        if spelling in paths:
            return paths[spelling]
    raise DataError(f"there is no {key!r}; the file holds {listing(shapes)}. Choose with --key")


def choose_pose_key(shapes: Shapes, key: str | None, dimensions: int) -> str:
    """The chosen key, or else the only one that could hold 3D joint positions."""
    if list(shapes) == [""]:
        return ""
    if key is not None:
        key = find_key(shapes, key)
        refuse_rotations(key, shapes[key])
        return key
    leaves = {name: name.rpartition(".")[2].lower() for name in shapes}
    body_model = not _BODY_MODEL_KEYS.isdisjoint(leaves.values())
    candidates = [
        name
        for name, shape in shapes.items()
        if len(shape) >= dimensions
        and not (body_model and any(part in leaves[name] for part in _ROTATIONS_BESIDE_THEM))
    ]
    likely = [name for name in candidates if pose_like(shapes[name]) and "vert" not in leaves[name]]
    in_space = [name for name in likely if "3d" in leaves[name] or "world" in leaves[name]]
    if body_model and not likely:
        raise DataError(
            f"it holds body-model parameters and no joint positions: {listing(shapes)}. "
            f"{_HOW_TO_SAVE}"
        )
    for choices in (likely, in_space, candidates, list(shapes)):
        if len(choices) == 1:
            return choices[0]
    if sum(len(shape) == 2 and pose_like(shape) for shape in shapes.values()) > 2 and not likely:
        raise DataError(
            f"it holds an array for each frame: {listing(shapes)}. Stack them into one of "
            "(time, joint, xyz), with NaN where nobody was seen"
        )
    is_motion = any(len(shape) > 1 and max(shape) >= FEWEST_POINTS for shape in shapes.values())
    problem = "several arrays could hold" if likely else "found nothing shaped like"
    kind = DataError if is_motion else NoMotionError
    advice = "".join(rotation_advice(shape) for shape in set(shapes.values()))
    raise kind(f"{problem} joint positions among {listing(shapes)}. Choose with --key{advice}")


def rotation_advice(shape: tuple[int, ...]) -> str:
    """For rows as wide as SMPL's whole pose, which nothing else in their file shows to be that."""
    advice = (
        f". If {shape} holds SMPL's rotations, name the array of their path with "
        "--set source.translation_key=NAME, or leave NAME out if there is none"
    )
    return advice if shape[1:] in ((66,), (72,), (156,), (165,)) else ""


def check_pose_shape(shape: Sequence[int], seen: str, settings: SourceSettings) -> None:
    """Refuse a (frames, points, coordinates) that cannot be 3D poses. `seen` describes it."""
    frames, points, width = shape
    if width == 2:
        raise DataError(
            f"{seen}: these are 2D keypoints, and posetok needs 3D joint positions. "
            "Give it the output of the 3D step, or choose another array with --key"
        )
    if width not in (3, 4) or not 0 < points <= limits.MAX_POINTS:
        raise DataError(
            f"{seen}, but expected ({settings.axes or 'time,joint,xyz'}) with up to "
            f"{limits.MAX_POINTS} joints, and x, y, z and perhaps confidence for each. Declare "
            "another order with --set source.axes=…, such as batch,joint,xyz,time (--source mdm)"
        )
    limits.check_frames(frames)


def entry_lengths(near: Arrays, counts: Sequence[int], frames: int) -> NDArray | None:
    """How many frames of each batch entry are real."""
    if not counts or "lengths" not in near:
        return None
    if near["lengths"].shape == (counts[0],):
        lengths = near["lengths"].read()
        if ((lengths >= 0) & (lengths <= frames) & (lengths == np.floor(lengths))).all():
            return lengths
    raise DataError(
        f"expected lengths to hold {counts[0]} numbers from 0 to {frames}, got {near['lengths']}"
    )


def values_beside(
    near: Arrays, counts: list[int], shape: list[int], settings: SourceSettings
) -> Marks:
    """What the arrays `near` the poses say, for each batch entry."""
    found: Marks = {}
    per_frame = dict.fromkeys(("frame", "time", "presence", "video", "person"), shape[:1])
    for role, own in (per_frame | {"confidence": shape[:2], "fps": shape[:0]}).items():
        is_chosen = getattr(settings, f"{role}_key", None)
        # A key for ids is meant for the tables of a mixed corpus.
        if not near or (is_chosen and role in ("video", "person")):
            continue
        for name in column_choices(near, role, settings):
            fits = (s for s in (own, counts + own) if _squeezed(s) == _squeezed(near[name].shape))
            if (fit := next(fits, None)) is not None and near[name].dtype.kind not in "SU":
                values = near[name].read("f4" if role == "confidence" else "f8").reshape(fit)
                if role == "frame":
                    values = values - settings.first_frame
                elif role == "time":
                    values = values / ticks_per_second(name, settings)
                found[role] = name, np.broadcast_to(values, counts + own)
                break
            if is_chosen:
                raise DataError(f"expected {name} of shape {(*counts, *own)}, got {near[name]}")
    columns = [n for n, a in near.items() if a.shape == (shape[0],) and a.dtype.kind in "fiu"]
    for name in hint_columns(columns, settings):
        found[f"hint {name}"] = name, np.broadcast_to(near[name].read("f8"), counts + shape[:1])
    return found


def marked(clip: Clip, beside: Marks, index: tuple[int, ...], settings: SourceSettings) -> Clip:
    """The clip of one batch entry, with what is said of it."""
    rate = beside["fps"][1][index] if "fps" in beside else None
    marks = {r: (n, v[index][: clip.shape[0]]) for r, (n, v) in beside.items() if r != "fps"}
    try:
        for role in ("video", "person"):
            if role in marks and len(np.unique(marks[role][1])) > 1:
                raise DataError(
                    f"the {role} id changes from frame to frame. Save an array for each {role}, "
                    f"or ignore the ids with --set source.{role}_key="
                )
        fps = stated_rate(rate, "its own fps", settings)
        scores = marks["confidence"][1] if "confidence" in marks else None
        return with_marks(replace(clip, fps=clip.fps or fps, confidence=scores), marks, settings)
    except DataError as error:
        return replace(clip, error=error)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
