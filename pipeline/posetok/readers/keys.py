"""What a file's arrays or columns hold, by their names and shapes: poses, ids, frames, times."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import NoMotionError
from posetok.readers.containers import Arrays
from posetok.readers.settings import SourceSettings
from posetok.readers.text import simple_name

Shapes = Mapping[str, tuple[int, ...]]
# What is said of each row, by role: the column's name and its values. The roles are frame,
# time (in seconds), presence, and "hint NAME" for each of the `hint_columns`.
Marks = dict[str, tuple[str, NDArray]]

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPELLED_UNITS = {"milli": "ms", "micro": "us", "nano": "ns"}
NAMES = tomllib.loads(Path(__file__).with_name("column_names.toml").read_text())
_ROLES = ("video", "row", "person", "frame", "time", "confidence", "presence", "fps")
_KNOWN = {name for role in (*_ROLES, "owner", "counter") for name in NAMES[role]}
# Names that only suggest a role. They come after the listed ones, and their values are tested.
_SOURCE = "(?:video|source|src|orig|original|abs|absolute|rel|relative|current|camera|cam|device)"
_LOOSE = {
    "frame": re.compile(
        rf"{_SOURCE}?(?:frame|frm)(?:n|num|number|no|nr|id|idx|ind|index|counter)?"
        r"|(?:f|img|image)(?:num|number|no|nr|idx|index)|nframe|syncindex"
    ),
    "time": re.compile(
        rf"(?:{_SOURCE}|elapsed|system|sensor|frame|capture|unix|epoch|utc|playback|pts|date)?"
        r"(?:time|timestamp|stamp|ts|elapsed|epoch|timeelapsed|(?<=elapsed))"
        r"(?:in)?(?:(?:[muµn]|milli|micro|nano)?(?:s|secs?|seconds?))?"
        r"|posmsec|millis|(?:milli|micro|nano)seconds"
    ),
}
# Names that may mean anything. Such a column is heeded only where it casts doubt on the rows
# being one video's consecutive frames.
CLOCK = re.compile(
    r"(?:pkt|frame|video)?[pd]ts(?:[mun]?s)?|secs?|second|[mu]s(?:ecs?)?|timecode"
    r"|(?:time)?(?:step|sample|tick)s?"
)
_MOST_UNKNOWN = 4  # columns that are looked at; a clock is among the first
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


def named(names: Iterable[str], *kinds: str) -> list[str]:
    """Those that NAMES lists under these kinds, best first."""
    simple = {simple_name(name): name for name in names}
    return [simple[name] for kind in kinds for name in NAMES[kind] if name in simple]


def column_choices(names: Collection[str], role: str, settings: SourceSettings) -> list[str]:
    """The names that may have this role, best first. One that the user chose must be there."""
    if (chosen := _chosen(settings))[role] is None:
        free = [name for name in names if name not in chosen.values()]
        return named(free, role) + sorted(name for name in free if _loose_role(name) == role)
    if (key := chosen[role]) and key not in names:
        raise DataError(f"source.{role}_key is {key!r}, but there is only {list(names)[:30]}")
    return [key] if key else []


def is_loose(name: str, settings: SourceSettings) -> bool:
    """Whether a column was taken for frames or times on a name that only suggests it."""
    return bool(_loose_role(name)) and name not in (settings.frame_key, settings.time_key)


def marks_frames(name: str) -> bool:
    return bool(named([name], "frame", "time") or _loose_role(name))


def has_role(name: str, settings: SourceSettings) -> bool:
    is_known = simple_name(name) in _KNOWN or CLOCK.fullmatch(simple_name(name))
    return bool(is_known or _loose_role(name) or name in _chosen(settings).values())


def hint_columns(names: Collection[str], settings: SourceSettings) -> list[str]:
    """Of the columns that hold no pose, those that may say what the user has not settled."""
    hints = named(names, "counter") if settings.frame_key is None else []
    if settings.video_key is None and settings.person_key is None:
        hints += named(names, "owner")
    if settings.frame_key is None and settings.time_key is None:  # a clock may have any name
        hints += [name for name in names if CLOCK.fullmatch(simple_name(name))]
        hints += [name for name in names if not has_role(name, settings)][:_MOST_UNKNOWN]
    return hints


def ticks_per_second(time_column: str, settings: SourceSettings) -> float:
    name = time_column.lower().replace("µ", "u")
    stated = re.search(r"(?:^t|times?|stamps?|elapsed|epoch|ts|[\W_])(ms|us|ns)(?:ecs?)?\W*$", name)
    spelled = next((unit for word, unit in _SPELLED_UNITS.items() if f"{word}s" in name), "s")
    return _PER_SECOND[settings.time_units or (stated[1] if stated else spelled)]


@lru_cache(maxsize=1 << 14)
def _loose_role(name: str) -> str | None:
    simple = simple_name(name)
    roles = (role for role, pattern in _LOOSE.items() if pattern.fullmatch(simple))
    return None if simple in _KNOWN else next(roles, None)


def _chosen(settings: SourceSettings) -> dict[str, str | None]:
    return {role: vars(settings).get(f"{role}_key") for role in _ROLES}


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


def choose_pose_key(shapes: Shapes, key: str | None, dimensions: int) -> str:
    """The chosen key, or else the only one that could hold 3D joint positions."""
    if list(shapes) == [""]:
        return ""
    if key is not None:
        # A path such as `a.b` or `a/b`, with or without a `state_dict` level.
        paths, path = {name.replace("/", "."): name for name in shapes}, key.replace("/", ".")
        spellings = (path, f"state_dict.{path}", path.removeprefix("state_dict."))
        if not (found := [key] if key in shapes else [paths[s] for s in spellings if s in paths]):
            raise DataError(f"there is no {key!r} among {listing(shapes)}. Choose with --key")
        refuse_rotations(found[0], shapes[found[0]])
        return found[0]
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
        raise DataError(f"it holds only body-model parameters: {listing(shapes)}. {_HOW_TO_SAVE}")
    for choices in (likely, in_space, candidates, list(shapes)):
        if len(choices) == 1:
            return choices[0]
    is_motion = any(len(shape) > 1 and max(shape) >= FEWEST_POINTS for shape in shapes.values())
    problem = "several arrays could hold" if likely else "found nothing shaped like"
    kind = DataError if is_motion else NoMotionError
    advice = "".join(rotation_advice(shape) for shape in set(shapes.values()))
    if sum(len(shape) == 2 and pose_like(shape) for shape in shapes.values()) > 2 and not likely:
        advice = ". If each is a frame, stack them into one array, with NaN where nobody was seen"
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


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
