"""Which of a file's arrays or columns holds joint positions, and whether its shape can."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice

from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import NoMotionError
from posetok.readers.settings import SourceSettings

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
    raise kind(f"{problem} joint positions among {listing(shapes)}. Choose with --key")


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
    limits.check_limit(frames, limits.MAX_FRAMES, "frames in one video")
