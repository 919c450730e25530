"""From a file's named arrays to clips: of joint positions, SMPL's parameters, or features."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body import rotations
from posetok.body.body import BODY_JOINTS, METRES_PER_UNIT, RELAXED_HANDS, Rig, smpl_rig
from posetok.body.kinematics import joint_places, to_world
from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.pose import physique
from posetok.pose.track import Axis
from posetok.readers import keys, limits
from posetok.readers.clip import WITH_ROTATION, Clip, NoMotionError
from posetok.readers.containers import Arrays, Stored, open_arrays
from posetok.readers.settings import TOOLS, SourceSettings, stated_rate

_POSE_AXES = ["time", "joint", "xyz"]
_FEATURES, _FEATURE_FPS = 263, 20  # HumanML3D's
_NO_POSES = ("mocap_framerate", "mocap_frame_rate", "smpl_scaling", "flat_hand_mean")
_NAMES = TOOLS["smpl"]
# People also give these names to joint positions, so it takes one of the signs to make rotations.
_VAGUE_NAMES = ("", "pose", "poses")
_SIGNS = (*_NAMES["translations"], *_NAMES["betas"], "dmpls", "mocap_framerate", "mocap_frame_rate")
_NEVER_THE_ROOT = re.compile(r"(?i)cam|jaw|eye|vel|hand|beta|box")
_WHOLE_POSE_JOINTS = (22, 24, 52, 55)  # the body alone, SMPL, SMPL-H and SMPL-X
_BODY_POSE_JOINTS = (21, 23)
# A joint's rotation as a matrix, an axis-angle, or 6D, which is two thirds of a matrix.
_SPELLINGS = ((3, 3), (3,), (6,), (3, 2), (2, 3), (9,))
HAND_JOINTS = 15
_WIDTHS = (3, 6, 9)
_TRACKED = ("global_orient", "body_pose", "betas")  # by 4D-Humans
_MOST_BETAS = 300
_BLOCK_FRAMES = 2048
_FAR_METRES = 20  # few captures go further, and nearly all do in centimetres
_CLEAR_FLEXION = 0.02  # radians


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    with open_arrays(path) as arrays:
        # The text and the lone numbers are only for a body model.
        numbers = {
            key: array
            for key, array in arrays.items()
            if array.dtype.kind not in "SU" and key.rpartition(".")[2] not in _NO_POSES
        }
        if people := _wanted(_find_people(arrays, settings), numbers, settings):
            yield from _parameter_clips(people)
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


def _wanted(found: list["Person"], arrays: Arrays, settings: SourceSettings) -> list["Person"]:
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
    if settings.checks and physique.are_joint_positions(joints[:1024]) is False:
        raise DataError(
            "it has the shape of HumanML3D's features, but their joints make no body. If they "
            "are normalised, as a model's output is, multiply by Std.npy and add Mean.npy"
        )
    before = np.vstack([np.zeros(3), features[:, :3]])[:-1]
    heading = rotations.about((0, -1, 0), 2 * np.cumsum(before[:, :1], axis=0))
    places = np.cumsum(rotations.rotate(heading, before[:, None, [1, 0, 2]] * (1, 0, 1)), axis=0)
    return Clip(
        joints.shape,
        [(rotations.rotate(heading, joints) + places).astype(np.float32)],
        skeleton="smpl22",
        units="m",
        up="+y",
        # Other data sets borrow the features at their own rates.
        fps=None if settings.fps or settings.fps_json else _FEATURE_FPS,
        facts={"source": "humanml3d", "smooth": True},
        notes=("joints and travel recovered from HumanML3D's 263 features",),
    )


@dataclass(frozen=True)
class Layout:
    tool: str
    rotations: Sequence[str]  # the whole pose; or the root's rotation, then the body's
    translations: Sequence[str] = tuple(_NAMES["translations"])
    up: Axis | None = None  # -y is a camera's
    fps: float | None = None
    moves_root: bool = False  # the translation is the root's place, not the model's origin
    # If either is given, the layout holds only in a dict of that name, or beside one of those keys.
    folder: str = ""
    beside: Sequence[str] = ()
    preset: str = ""  # does for those keys

    def holds(self, folder: str, near: Arrays, preset: str | None) -> bool:
        if self.rotations[0] not in near or self.rotations[-1] not in near:
            return False
        if self.folder:
            return f".{folder}".endswith(f".{self.folder}.")
        return not self.beside or self.preset == preset or any(name in near for name in self.beside)


_LAYOUTS = [Layout(**row) for row in _NAMES["layouts"]]
_LAYOUTS += [Layout("", [name]) for name in _NAMES["whole_poses"]]


def _find_people(arrays: Arrays, settings: SourceSettings) -> list["Person"]:
    """Every set of parameters in the file, best first."""
    folders: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, array in (_tracked_people(arrays) or arrays).items():
        *path, name = key.split(".")
        if path and name.isdecimal():  # lists with an entry for each person become a dict for each
            path[-1], name = name, path[-1]
        folders["".join(f"{part}." for part in path)][name] = array
    found, top = [], folders.get("", {})
    for layout, (folder, near) in product(_LAYOUTS, folders.items()):
        if layout.holds(folder, near, settings.preset) and (shape := _pose_shape(layout, near)):
            joints, head = shape
            if Person(layout, folder, near, top, math.prod(head), joints, settings).rotates():
                for entry, own, frames in _entries(near, head, layout.tool == "ROMP"):
                    found.append(Person(layout, folder + entry, own, top, frames, joints, settings))
    return found


def _tracked_people(arrays: Arrays) -> Arrays:
    """The arrays of each person, from 4D-Humans' dict of lists for each frame."""
    rows: dict[str, list] = defaultdict(list)
    for frame in (key[:-3] for key in arrays if key.endswith(".tid")):
        if f"{frame}time" not in arrays or f"{frame}smpl.0.body_pose" not in arrays:
            continue
        ages = arrays.get(f"{frame}tracked_time")
        for index, person in enumerate(arrays[f"{frame}tid"].view().ravel().tolist()):
            if not (ages and ages.view()[index]):  # else it repeats one who is out of sight
                own = {n: arrays.get(f"{frame}smpl.{index}.{n}") for n in _TRACKED}
                own |= {"frame_ids": arrays[f"{frame}time"], "tid": Stored.of(person)}
                for name, array in own.items():
                    rows[f"{person}.{name}"] += [array.read()] if array else []
    return {key: Stored.of(row) for key, row in rows.items() if len(set(map(np.shape, row))) == 1}


def _pose_shape(layout: Layout, near: Arrays) -> tuple[int, list[int]] | None:
    """How many joints turn, and the axes before them, if the array is shaped like rotations."""
    *root, name = layout.rotations
    shape = near[name].shape
    for joints, spelling in product(_BODY_POSE_JOINTS if root else _WHOLE_POSE_JOINTS, _SPELLINGS):
        for tail in ((joints, *spelling), (joints * math.prod(spelling),)):
            head = [size for size in shape[: -len(tail)] if size != 1]
            if shape[-len(tail) :] == tail and shape != tail and len(head) <= 2:
                return joints, head
    return None


def _entries(near: Arrays, head: list[int], is_picture: bool) -> Iterator[tuple[str, Arrays, int]]:
    """The one person, or each of a batch: what their path gains, their arrays and their frames."""
    if len(head) < (1 if is_picture else 2):
        yield "", near, math.prod(head)
        return
    limits.check_limit(head[0], limits.MAX_VIDEOS, "videos")
    whole = {name: array.view().squeeze() for name, array in near.items() if head[0] in array.shape}
    whole = {name: each for name, each in whole.items() if len(each) == head[0]}
    if not head[1:]:  # each row of a picture is a person
        whole, head = {name: each[:, None] for name, each in whole.items()}, [head[0], 1]
    elif head[1] < limits.FEWEST_FRAMES <= head[0]:  # time comes first, and then the people
        whole = {n: each.swapaxes(0, 1) for n, each in whole.items() if [*each.shape[:2]] == head}
        head = head[::-1]
    lengths = keys.entry_lengths(near, head[:1], head[1])
    for index in range(head[0]):
        frames, own = head[1] if lengths is None else int(lengths[index]), dict(near)
        for name, each in whole.items():
            has_frames = [*each.shape[:2]] == head
            own[name] = Stored.of(each[index, :frames] if has_frames else each[index])
        yield f"{index}.", own, frames


def _parameter_clips(found: list["Person"]) -> Iterator[Clip]:
    """A clip for each person, from the best parameters that the file has of them."""
    best, people = found[0].layout, dict[str, Person]()
    # A layout that is known by its dict's name has the same person in the dicts beside it.
    groups = {each.group for each in found if each.layout is best and not best.folder}
    for each in found:
        if each.layout is best or each.group in groups:
            people.setdefault(each.folder, each)
    limits.check_limit(len(people), limits.MAX_VIDEOS, "videos")
    pictures = {each.group if best.tool == "ROMP" else folder for folder, each in people.items()}
    if len(pictures) > 2 and all(each.frames == 1 for each in people.values()):
        raise DataError(
            f"it holds parameters for each frame apart, such as {found[0].folder}"
            f"{best.rotations[-1]}. Stack each person's into arrays whose first axis is time"
        )
    # What tells people apart is the parts of each path that not all paths share.
    paths = [folder.split(".") for folder in people]
    shared = {p for p in set(paths[0]).intersection(*paths) if not (p.isdecimal() and paths[1:])}
    for path, person in zip(paths, people.values(), strict=True):
        suffix = re.sub(r"[^\w-]", "_", "".join(f"_{p}" for p in path if p not in shared))
        try:
            clip = person.clip()
        except DataError as error:
            clip = Clip.failed(error)
        yield replace(clip, suffix=suffix)


@dataclass(frozen=True)
class Person:
    """One set of parameters, and what it means."""

    layout: Layout
    folder: str  # the path of the dict that holds them, with its last dot
    near: Arrays  # what that dict holds, by name
    shared: Arrays  # what the top of the file holds
    frames: int
    joints: int  # in the last of the layout's rotations
    settings: SourceSettings

    @property
    def group(self) -> str | None:
        return self.folder[:-1].rpartition(".")[0] if self.folder else None

    def rotates(self) -> bool:
        """Whether it holds rotations, and not joint positions under a vague name."""
        if self.layout.rotations[-1] not in _VAGUE_NAMES:
            return True
        settings, has_sign = self.settings, any(sign in self.near for sign in _SIGNS)
        is_declared = settings.tool_has("parameters") or settings.translation_key is not None
        if settings.joints or not (is_declared or has_sign):
            return False
        if (points := self.pose[:, :BODY_JOINTS]).shape[2] != 3:
            return True
        seen = np.flatnonzero(np.nan_to_num(points[..., 1]).any(axis=1))[:1024]
        verdict = physique.are_joint_positions(points[seen].astype(float))
        return settings.skeleton is None if verdict is None else not verdict

    def is_named(self, key: str) -> bool:
        """Whether the key names one of its rotations, or the dict or list that holds them."""
        key, (outer, _, last) = key.replace("/", "."), self.folder[:-1].rpartition(".")
        paths = [self.folder + name for name in self.layout.rotations]
        if last.isdecimal():
            listed = [f"{outer}.{name}".lstrip(".") for name in self.layout.rotations]
            paths += [*listed, *(f"{each}.{last}" for each in listed)]
        return self.folder.startswith(f"{key}.") or key in paths

    def clip(self) -> Clip:
        layout, settings = self.layout, self.settings
        limits.check_frames(self.frames)
        used = ", ".join(self.folder + name or "the array" for name in layout.rotations)
        used += f", as {layout.tool} saves them" if layout.tool else ""
        notes = [f"joints by forward kinematics on SMPL's neutral skeleton, from {used}"]
        if not (travels := self.moves is not None and layout.up != "-y"):
            notes.append(f"no travel: {'camera axes' if layout.up == '-y' else 'no translation'}")
        up, fps = layout.up, None if settings.fps or settings.fps_json else layout.fps
        if not (up or settings.up) and layout.tool == "AMASS" and self.frames:
            # Other data sets borrow AMASS's keys with y up, so the body must bear +z out.
            up = "+z" if physique.stands_on_floor(next(self.blocks([]))[..., :3], axis=2) else None
        if rates := [name for name in _NAMES["rates"] if self._setting(name) is not None]:
            fps = stated_rate(self._setting(rates[0]), f"its {rates[0]}", settings)
        shape, facts = (self.frames, len(self.rig.names), WITH_ROTATION), self._facts()
        clip = Clip(shape, self.blocks, rig=self.rig, units="m", up=up, fps=fps, travels=travels)
        others = {name: array for name, array in self.near.items() if name not in _NAMES["rates"]}
        beside = keys.values_beside(others, [], [self.frames, BODY_JOINTS], settings)
        beside.pop("confidence", None)  # of a detector's joints, which are not these
        return keys.marked(replace(clip, facts=facts, notes=tuple(notes)), beside, (), settings)

    def blocks(self, points: Collection[int]) -> Iterator[NDArray]:
        with_fingers = max(points, default=0) >= BODY_JOINTS
        rig = smpl_rig(self.model, with_fingers)
        parts = [self._rows(name, _WIDTHS)[:, None] for name in self.layout.rotations[:-1]]
        parts += [self.pose[:, : BODY_JOINTS - len(parts)]]
        parts += [self._fingers()] if with_fingers else []
        turns = self._rows(self.turn, _WIDTHS) if self.turn else None
        # GLAMR pads to the video's length.
        exists = self._rows("exist_frames", (1,)) if "exist_frames" in self.near else None
        for start in range(0, self.frames, _BLOCK_FRAMES):
            rows = slice(start, start + _BLOCK_FRAMES)
            with np.errstate(all="ignore"):
                local = np.concatenate([self._quaternions(part[rows]) for part in parts], axis=1)
                root = rig.rest[0] * (not self.layout.moves_root)
                if turns is not None:
                    turn = self._quaternions(turns[rows])
                    local[:, 0] = rotations.multiply(turn, local[:, 0])
                    # EasyMocap turns the model about its origin, and not about its root.
                    root = rotations.rotate(turn, root) if self.turn == "Rh" else root
                world = to_world(rig.parents, local)
                root = root if self.moves is None else root + self.moves[rows]
                places = joint_places(rig.parents, rig.offsets, world, root)
            block = np.zeros((len(local), len(self.rig.names), WITH_ROTATION), order="F")
            block[:, : len(rig.names), :3], block[:, : len(rig.names), 3:] = places, world
            if exists is not None:
                block[exists[rows, 0] == 0] = np.nan
            yield block

    @cached_property
    def rig(self) -> Rig:
        return smpl_rig(self.model, bool(self.hands) or self.joints > 2 * HAND_JOINTS)

    @property
    def pose(self) -> NDArray:
        values = self.near[self.layout.rotations[-1]].view()
        return values.reshape(self.frames, self.joints, -1 if self.frames else 3)

    def _quaternions(self, values: NDArray) -> NDArray:
        values = values.astype(np.float64)
        if values.shape[-1] == 3:
            return rotations.from_rotvec(values)
        if values.shape[-1] == 9:
            return rotations.from_matrix(values.reshape(*values.shape[:-1], 3, 3))
        return _from_6d(values, self.settings.rotation_6d or self._spelling_6d)

    @cached_property
    def _spelling_6d(self) -> str:
        """Rows taken for columns would bend every knee and elbow backwards."""
        if (values := self.pose.astype(np.float64)).shape[2] == 6:
            values = values[np.isfinite(values).all(axis=(1, 2)) & values.any(axis=(1, 2))]
            values = values[:: len(values) // 256 + 1]
            # Most joints are turned only a little, so the second 1 of an unturned matrix shows.
            if np.sum(values[..., 3]) > np.sum(values[..., 4]):
                return "interleaved"
            root = np.tile(rotations.UNTURNED, (len(values), len(self.layout.rotations) - 1, 1))
            bend = physique.flexion(np.concatenate([root, _from_6d(values, "columns")], axis=1))
            if abs(bend) > _CLEAR_FLEXION:
                return "columns" if bend > 0 else "rows"
        raise DataError(
            "its 6D rotations could be two rows of each matrix, as in PyTorch3D, or two columns. "
            "Say which with --set source.rotation_6d=rows, columns or interleaved"
        )

    @cached_property
    def hands(self) -> Sequence[str]:
        """The arrays that hold the fingers, if the pose itself does not."""
        kept_apart = (names for names in _NAMES["hands"] if self.near.keys() >= set(names))
        return () if self.joints > 2 * HAND_JOINTS else next(kept_apart, ())

    def _fingers(self) -> NDArray:
        """(frames, 30, 3, 6 or 9). Axis-angles are counted from a flat hand."""
        is_flat, stated = self.settings.flat_hand_mean, self._setting("flat_hand_mean")
        if stated is not None and not self.settings.overrules("flat_hand_mean"):
            is_flat = bool(stated)
        fingers = self.pose[:, -2 * HAND_JOINTS :]
        if self.hands and self.frames:
            widths = [width * 2 * HAND_JOINTS // len(self.hands) for width in _WIDTHS]
            if math.prod(self.near[self.hands[0]].shape) < widths[0] * self.frames:
                raise DataError(
                    f"{self.hands[0]} holds PCA coefficients, which need SMPL's licensed model "
                    "files. Save the hands with use_pca=False, or give --body smpl22"
                )
            fingers = np.stack([self._rows(name, widths) for name in self.hands], axis=1)
            fingers = fingers.reshape(self.frames, 2 * HAND_JOINTS, -1)
        if fingers.shape[2] == 3 and is_flat is None and len(self.hands) == 2:
            raise DataError(
                "it does not say whether its fingers turn away from a flat or a relaxed hand. Give "
                "--set source.flat_hand_mean=true, or false if the smplx package's default was used"
            )
        is_relaxed = fingers.shape[2] == 3 and is_flat is False
        return fingers + RELAXED_HANDS if is_relaxed else fingers

    @cached_property
    def model(self) -> str:
        said = (str(self._setting(name)) for name in ("surface_model_type", "model_type", "model"))
        is_said = self.layout.tool == "GVHMR" or any(re.match("(?i)smpl.?x", s) for s in said)
        if is_said or self.joints == 55 or any(name in self.near for name in _NAMES["smplx_alone"]):
            return "smplx"
        return "smplh" if self.joints == 52 or self.hands else "smpl"

    @cached_property
    def path(self) -> str | None:
        """The array that moves the body."""
        is_needed = self.settings.travel and self.layout.up != "-y"
        return self._chosen("translation", self.layout.translations, (3,) * is_needed)

    @cached_property
    def moves(self) -> NDArray | None:
        """That array in metres."""
        if not self.path:
            return None
        scale, units = self._setting("smpl_scaling"), self.settings.units
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise DataError(f"smpl_scaling is {scale}, but it must be a positive number")
        moves = self._rows(self.path, (3,)).astype(float) / (scale or 1)
        reach = np.abs(moves[np.isfinite(moves)]).max(initial=0)
        if units in ("cm", "mm") and reach > _FAR_METRES:
            raise DataError(
                f"{self.path} reaches {reach:g}, but SMPL's translation must be in metres, and "
                f"--units {units} does not scale it. If it is in {units}, divide it by "
                f"{1 / METRES_PER_UNIT[units]:g} and save it again. Then give --units m"
            )
        return moves

    @cached_property
    def turn(self) -> str | None:
        """The array that turns the whole body, where a whole pose leaves its root unturned."""
        if self.layout.rotations[1:] or not self.frames:
            return self._chosen("orientation", (), ())
        if np.isin(self.pose[:_BLOCK_FRAMES, 0], (0, 1)).all():
            return self._chosen("orientation", _NAMES["orientations"], (4, *_WIDTHS), self.path)
        return self._chosen("orientation", ("Rh",), ())

    def _chosen(self, role: str, known: Sequence, widths: tuple, *taken: object) -> str | None:
        """An array of these widths that we do not know may be the one, so it is asked about."""
        near, chosen = self.near, getattr(self.settings, f"{role}_key")
        if chosen and chosen not in near:
            raise DataError(f"source.{role}_key is {chosen!r}, but there is only {list(near)[:30]}")
        if chosen is not None or (chosen := next((name for name in known if name in near), None)):
            return chosen or None
        taken += (*self.layout.rotations, *_NAMES["orientations"], self.settings.orientation_key)
        for name in (name for name in near if name not in taken and self.frames > 1):
            if self._width(name, widths) and not _NEVER_THE_ROOT.search(name):
                raise DataError(
                    f"it has no {role} under a name that posetok knows, but {name} could be one. "
                    f"If it is, give --set source.{role}_key={name}; if not, give that key as ''"
                )
        return None

    def _width(self, name: str, widths: Collection[int]) -> int:
        """Which of these the array has for each frame, or 0."""
        shape = self.near[name].shape
        has_rows = self.frames in (1, next((size for size in shape if size != 1), 1))
        return next((w for w in widths if has_rows and w * self.frames == math.prod(shape)), 0)

    def _rows(self, name: str, widths: Collection[int]) -> NDArray:
        if not (width := self._width(name, widths)):
            raise DataError(
                f"expected {self.folder}{name} to hold {' or '.join(map(str, widths))} numbers for "
                f"each of the pose's {self.frames:,} frames, got shape {self.near[name].shape}. "
                "Save them with one length"
            )
        return self.near[name].view().reshape(self.frames, width)

    def _setting(self, name: str) -> Any:
        """A lone value that stands beside the parameters, or else at the top of the file."""
        if (array := self.near.get(name) or self.shared.get(name)) is None:
            return None
        values = np.unique(array.view()).tolist()
        if len(values) > 1 and array.dtype.kind not in "SU":
            raise DataError(f"expected {name} to be one number, got shape {array.shape}")
        value = values[0] if len(values) == 1 else None
        return value.decode("latin-1") if isinstance(value, bytes) else value

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"source": "smpl", "model": self.model, "smooth": True}
        for array in filter(None, map(self.near.get, _NAMES["betas"])):
            if array.shape and 0 not in array.shape:
                betas = array.read("f8").reshape(-1, array.shape[-1])[:, :_MOST_BETAS]
                if len(betas := betas[np.isfinite(betas).all(axis=1)]):
                    facts.setdefault("betas", np.median(betas, axis=0).round(6).tolist())
        gender = str(self._setting("gender") or self._setting("genders")).lower()
        if match := re.match(r"(?:b')?(m|f|ne)", gender):
            facts["gender"] = {"m": "male", "f": "female", "ne": "neutral"}[match[1]]
        is_apart = self.turn or self.path not in (None, "trans", "transl", "translation")
        is_listed = self.settings.key and self.folder[-2:-1].isdecimal()
        is_unusual = (is_apart or is_listed) and self.layout.up is None
        return facts | ({"form": "root_apart" if is_apart else "listed"} if is_unusual else {})


def _from_6d(values: NDArray, spelling: str) -> NDArray:
    interleaved = spelling == "interleaved"
    one, other = (values[..., ::2], values[..., 1::2]) if interleaved else np.split(values, 2, -1)
    x = rotations.normalized(one)
    y = rotations.normalized(other - x * rotations.dot(x, other)[..., None])
    axes = [x, y, rotations.cross(x, y)]
    return rotations.from_matrix(np.stack(axes, axis=-2 if spelling == "rows" else -1))
