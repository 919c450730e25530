"""Clips from SMPL's parameters, and from HumanML3D's features, which lie on the same skeleton."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.rig import METRES_PER_UNIT, Rig
from posetok.body.rotations import (
    UNTURNED,
    cross,
    dot,
    from_matrix,
    from_rotvec,
    multiply,
    normalized,
    rotate,
    sine_cosine,
)
from posetok.body.smpl import (
    BODY_JOINTS,
    HAND_JOINTS,
    RELAXED_HANDS,
    are_joint_positions,
    flexion,
    smpl_rig,
    stands_on_floor,
)
from posetok.errors import DataError
from posetok.pose.track import Axis
from posetok.readers import limits
from posetok.readers.clip import WITH_ROTATION, Clip
from posetok.readers.containers import Stored
from posetok.readers.keys import marked, values_beside
from posetok.readers.settings import SourceSettings, stated_rate
from posetok.readers.smpl_layouts import Parameters, suffixes

_RATES = ("mocap_framerate", "mocap_frame_rate", "fps", "framerate", "frame_rate")
_ORIENTATIONS = ("global_orient", "root_orient", "global_orientation", "root_rot", "root_rotation")
_HANDS = (("pose_hand",), ("left_hand_pose", "right_hand_pose"), ("lhand_pose", "rhand_pose"))
_SMPLX_SIGNS = ("jaw_pose", "pose_jaw", "expression", "expressions", "leye_pose")
_NEVER_THE_ROOT = re.compile(r"cam|jaw|eye|vel|hand|beta|box")
_MOST_BETAS = 300
_BLOCK_FRAMES = 2048
_FAR_METRES = 20  # few captures go further, and nearly all do in centimetres
_CLEAR_FLEXION = 0.02  # radians
_FEATURE_FPS = 20


def parameter_clips(found: list[Parameters], settings: SourceSettings) -> Iterator[Clip]:
    """A clip for each person, from the best parameters that the file has of them."""

    def parent(each: Parameters) -> str | None:
        return each.folder[:-1].rpartition(".")[0] if each.folder else None

    people: dict[str, Parameters] = {}
    best = found[0].layout
    # A layout that is known by its dict's name has the same person in the dicts beside it.
    groups = {parent(each) for each in found if each.layout is best and not best.folder}
    for each in found:
        if each.layout is best or parent(each) in groups:
            people.setdefault(each.folder, each)
    limits.check_limit(len(people), limits.MAX_VIDEOS, "videos")
    if len(people) > 2 and all(p.layout.rows_are_people or p.frames == 1 for p in people.values()):
        raise DataError(
            f"it holds parameters for each frame apart, such as {found[0].folder}"
            f"{best.rotations[-1]}. Stack each person's into arrays whose first axis is time"
        )
    for each, suffix in zip(people.values(), suffixes(list(people)), strict=True):
        try:
            clip = _Person(each, settings).clip(suffix)
        except DataError as error:
            clip = Clip.failed(error, suffix=suffix)
        if not each.layout.rows_are_people or clip.error:
            yield clip
            continue
        for index, pose in enumerate(pose for block in clip.read() for pose in block):
            own = f"{suffix}_{index}" if each.frames > 1 else suffix
            yield replace(clip, shape=(1, *pose.shape), blocks=[pose[None]], suffix=own)


@dataclass(frozen=True)
class _Person:
    """What one set of parameters means."""

    found: Parameters
    settings: SourceSettings

    def clip(self, suffix: str) -> Clip:
        layout, near, frames = self.found.layout, self.found.near, self.found.frames
        limits.check_frames(frames)
        for name in (*layout.rotations[:-1], *filter(None, [self.turn])):
            self._check_rows(name, (3, 6, 9))
        if "exist_frames" in near:  # GLAMR pads to the video's length
            self._check_rows("exist_frames", (1,))
        if self.path:
            self._check_path(self.path)
        used = ", ".join(self.found.folder + name or "the array" for name in layout.rotations)
        notes = [f"joints by forward kinematics on SMPL's neutral skeleton, from {used}"]
        if layout.in_camera or not self.path:
            notes.append(f"no travel: {'camera axes' if layout.in_camera else 'no translation'}")
        rig = self.rig
        clip = Clip(
            (frames, len(rig.names), WITH_ROTATION),
            self.blocks,
            suffix=suffix,
            rig=rig,
            units="m",
            up=layout.up or self._amass_up(),
            fps=self._rate(),
            travels=bool(self.path) and not layout.in_camera,
            facts=self._facts(),
            notes=tuple(notes),
        )
        if layout.rows_are_people:
            return clip
        others = {name: array for name, array in near.items() if name not in _RATES}
        beside = values_beside(others, [], [frames, BODY_JOINTS], self.settings)
        beside.pop("confidence", None)  # of a detector's joints, which are not these
        return marked(clip, beside, (), self.settings)

    def blocks(self, points: Collection[int], with_rotations: bool) -> Iterator[NDArray]:
        layout, near, frames = self.found.layout, self.found.near, self.found.frames
        with_fingers = max(points, default=0) >= BODY_JOINTS
        rig = smpl_rig(self.model, with_fingers)
        hands_mean = self._hands_mean() if with_fingers else 0
        names = [*layout.rotations, *(self.hands if with_fingers else ())]
        more = [self.turn, self.path, "exist_frames" if "exist_frames" in near else None]
        turns, moves, exists = (
            near[n].rows(frames, _BLOCK_FRAMES) if n else repeat(None) for n in more
        )
        scale = self._setting("smpl_scaling") or 1.0
        # Each array is read to its end, where an archive tests its checksum.
        for rows in zip(*(near[name].rows(frames, _BLOCK_FRAMES) for name in names), strict=True):
            with np.errstate(all="ignore"):
                local = self._local(dict(zip(names, rows, strict=True)), with_fingers, hands_mean)
                root = 0 * rig.rest[0] if layout.moves_root else rig.rest[0]
                if (turn := next(turns)) is not None:
                    turn = self._quaternions(turn)
                    local[:, 0] = multiply(turn, local[:, 0])
                    # EasyMocap turns the model about its origin, and not about its root.
                    root = rotate(turn, root) if self.turn == "Rh" else root
                if (move := next(moves)) is not None:
                    root = root + move / scale
                # Each coordinate's frames lie together, which is faster.
                block = np.zeros((len(local), len(self.rig.names), WITH_ROTATION), order="F")
                places, world, local = block[..., :3], block[..., 3:], np.asfortranarray(local)
                places[:, 0], world[:, 0] = root, local[:, 0]
                for joint, parent in list(enumerate(rig.parents))[1:]:
                    places[:, joint] = places[:, parent] + rotate(
                        world[:, parent], rig.offsets[joint]
                    )
                    world[:, joint] = multiply(world[:, parent], local[:, joint])
            if (is_there := next(exists)) is not None:
                block[is_there[:, 0] == 0] = np.nan
            yield block if with_rotations else places
        for stream in (turns, moves, exists):
            next(stream, None)

    def _local(self, rows: dict[str, NDArray], with_fingers: bool, mean: NDArray | int) -> NDArray:
        """(frames, 22 or 52, 4), each joint against its parent."""
        *root, name = self.found.layout.rotations
        pose = rows[name].reshape(len(rows[name]), self.found.joints, -1)
        parts = [rows[part][:, None] for part in root] + [pose[:, : BODY_JOINTS - len(root)]]
        turns = [self._quaternions(part) for part in parts]
        if with_fingers:
            hands = np.hstack([rows[h] for h in self.hands] or [pose[:, -2 * HAND_JOINTS :]])
            hands = hands.reshape(len(pose), 2 * HAND_JOINTS, -1)
            turns.append(self._quaternions(hands + mean if hands.shape[2] == 3 else hands))
        return np.concatenate(turns, axis=1)

    def _quaternions(self, values: NDArray) -> NDArray:
        if values.shape[-1] == 3:
            return from_rotvec(values)
        if values.shape[-1] == 9:
            return from_matrix(values.reshape(*values.shape[:-1], 3, 3))
        return _from_6d(values, self._spelling_6d)

    @cached_property
    def _spelling_6d(self) -> str:
        """Rows taken for columns would bend every knee and elbow backwards."""
        if self.settings.rotation_6d:
            return self.settings.rotation_6d
        *root, name = self.found.layout.rotations
        values = self.found.near[name].read("f8").reshape(self.found.frames, self.found.joints, -1)
        if values.shape[2] == 6:
            values = values[np.isfinite(values).all(axis=(1, 2)) & values.any(axis=(1, 2))]
            values = values[:: len(values) // 256 + 1]
            # Most joints are turned only a little, so the second 1 of an unturned matrix shows.
            if np.sum(values[..., 3]) > np.sum(values[..., 4]):
                return "interleaved"
            unturned = np.tile(UNTURNED, (len(values), len(root), 1))
            bend = flexion(np.concatenate([unturned, _from_6d(values, "columns")], axis=1))
            if abs(bend) > _CLEAR_FLEXION:
                return "columns" if bend > 0 else "rows"
        raise DataError(
            "its 6D rotations could be two rows of each matrix, as in PyTorch3D, or two columns. "
            "Say which with --set source.rotation_6d=rows, columns or interleaved"
        )

    @cached_property
    def rig(self) -> Rig:
        return smpl_rig(self.model, bool(self.hands) or self.found.joints > 2 * HAND_JOINTS)

    @cached_property
    def hands(self) -> tuple[str, ...]:
        """The arrays that hold the fingers, if the pose itself does not."""
        kept_apart = (names for names in _HANDS if all(name in self.found.near for name in names))
        return () if self.found.joints > 2 * HAND_JOINTS else next(kept_apart, ())

    def _hands_mean(self) -> NDArray | int:
        """What must be added to the fingers' axis-angles to count them from a flat hand."""
        is_flat, stated = self.settings.flat_hand_mean, self._setting("flat_hand_mean")
        if stated is not None and not self.settings.overrules("flat_hand_mean"):
            is_flat = bool(stated)
        width = math.prod(self.found.near[self.hands[0]].shape) if self.hands else 0
        if self.hands and width < 6 * HAND_JOINTS * self.found.frames / len(self.hands):
            raise DataError(
                f"{self.hands[0]} holds PCA coefficients, and only SMPL's licensed model files can "
                "turn those into fingers. Save the hands with use_pca=False, or give --body smpl22"
            )
        for name in self.hands:
            self._check_rows(name, [n * 2 * HAND_JOINTS // len(self.hands) for n in (3, 6, 9)])
        if (
            is_flat is None
            and len(self.hands) == 2
            and width == 3 * HAND_JOINTS * self.found.frames
        ):
            raise DataError(
                "it does not say whether its fingers turn away from a flat or a relaxed hand. Give "
                "--set source.flat_hand_mean=true, or false if the smplx package's default was used"
            )
        return RELAXED_HANDS if is_flat is False else 0

    @cached_property
    def model(self) -> str:
        near, joints = self.found.near, self.found.joints
        said = (self._setting(name) for name in ("surface_model_type", "model_type", "model"))
        is_said = any(re.match("smpl.?x", str(text).lower()) for text in said)
        if joints == 55 or is_said or any(name in near for name in _SMPLX_SIGNS):
            return "smplx"
        return self.found.layout.model or ("smplh" if joints == 52 or self.hands else "smpl")

    @cached_property
    def path(self) -> str | None:
        """The array that moves the body."""
        layout = self.found.layout
        known = next((name for name in layout.translations if name in self.found.near), None)
        is_needed = self.settings.travel and not layout.in_camera
        return self._chosen("translation", known, (3,) if is_needed else ())

    @cached_property
    def turn(self) -> str | None:
        """The array that turns the whole body, where a whole pose leaves its root unturned."""
        near, (name, *more) = self.found.near, self.found.layout.rotations
        if more or not self.found.frames or self.settings.orientation_key is not None:
            return self._chosen("orientation", None, ())
        first = next(near[name].rows(self.found.frames, _BLOCK_FRAMES))
        roots = first.reshape(len(first), self.found.joints, -1)[:, 0]
        is_unturned = np.isin(roots, (0, 1)).all()
        known = (n for n in ("Rh", *(_ORIENTATIONS if is_unturned else ())) if n in near)
        return self._chosen("orientation", next(known, None), (3, 4, 6, 9) if is_unturned else ())

    def _chosen(self, role: str, known: str | None, widths: tuple[int, ...]) -> str | None:
        """An array of these widths that we do not know may be the one, so it is asked about."""
        near, chosen = self.found.near, getattr(self.settings, f"{role}_key")
        if chosen and chosen not in near:
            raise DataError(f"source.{role}_key is {chosen!r}, but there is only {list(near)[:30]}")
        if chosen is not None or known:
            return known if chosen is None else chosen or None
        taken = {*self.found.layout.rotations, "Rh", *_ORIENTATIONS, self.settings.orientation_key}
        taken |= {self.path} if role == "orientation" else set()
        for name, array in near.items():
            is_free = name not in taken and not _NEVER_THE_ROOT.search(name.lower())
            if is_free and self.found.frames > 1 and self._fits(array, widths):
                raise DataError(
                    f"it has no {role} under a name that posetok knows, but {name} {array.shape} "
                    f"could be one. If it is, give --set source.{role}_key={name}; "
                    f"if not, --set source.{role}_key="
                )
        return None

    def _fits(self, array: Stored, widths: Collection[int]) -> bool:
        frames, leading = self.found.frames, next((size for size in array.shape if size != 1), 1)
        return math.prod(array.shape) in [frames * w for w in widths] and frames in (1, leading)

    def _check_rows(self, name: str, widths: Collection[int]) -> None:
        if not self._fits(array := self.found.near[name], widths):
            raise DataError(
                f"expected {self.found.folder}{name} to hold {' or '.join(map(str, widths))} "
                f"numbers for each of the pose's {self.found.frames:,} frames, got shape "
                f"{array.shape}. Save them with one length"
            )

    def _check_path(self, name: str) -> None:
        self._check_rows(name, (3,))
        scale, units = self._setting("smpl_scaling"), self.settings.units
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise DataError(f"smpl_scaling is {scale}, but it must be a positive number")
        if units in ("cm", "mm"):
            path = self.found.near[name].read(np.float64) / (scale or 1)
            if (reach := np.abs(path[np.isfinite(path)]).max(initial=0)) > _FAR_METRES:
                raise DataError(
                    f"{name} reaches {reach:g}, but SMPL's translation must be in metres, and "
                    f"--units {units} does not scale it. If it is in {units}, divide it by "
                    f"{1 / METRES_PER_UNIT[units]:g} and save it again. Then give --units m"
                )

    def _setting(self, name: str) -> Any:
        """A lone value that stands beside the parameters, or else at the top of the file."""
        if (array := self.found.near.get(name) or self.found.shared.get(name)) is None:
            return None
        values = np.unique(array.read()).tolist()
        if len(values) > 1 and array.dtype.kind not in "SU":
            raise DataError(f"expected {name} to be one number, got shape {array.shape}")
        value = values[0] if len(values) == 1 else None
        return value.decode("latin-1") if isinstance(value, bytes) else value

    def _rate(self) -> float | None:
        for name in _RATES:
            if (rate := self._setting(name)) is not None:
                return stated_rate(rate, f"its {name}", self.settings)
        return None if self.settings.fps or self.settings.fps_json else self.found.layout.fps

    def _amass_up(self) -> Axis | None:
        """Other data sets borrow AMASS's keys with y up, so the body must bear AMASS's +z out."""
        if self.settings.up or self.found.layout.tool != "AMASS" or not self.found.frames:
            return None
        return "+z" if stands_on_floor(next(self.blocks([], False)), axis=2) else None

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"source": "smpl", "model": self.model, "smooth": True}
        near = self.found.near
        for name in ("betas", "beta", "smpl_beta", "smpl_betas", "shapes"):
            if name in near and near[name].shape and 0 not in near[name].shape:
                betas = near[name].read("f8").reshape(-1, near[name].shape[-1])[:, :_MOST_BETAS]
                if len(betas := betas[np.isfinite(betas).all(axis=1)]):
                    facts.setdefault("betas", np.median(betas, axis=0).round(6).tolist())
        gender = str(self._setting("gender") or self._setting("genders")).lower()
        if match := re.match(r"(?:b')?(m|f|ne)", gender):
            facts["gender"] = {"m": "male", "f": "female", "ne": "neutral"}[match[1]]
        is_apart = self.turn or self.path not in (None, "trans", "transl", "translation")
        is_listed = self.settings.key and self.found.folder[-2:-1].isdecimal()
        is_unusual = (is_apart or is_listed) and self.found.layout.up is None
        return facts | ({"form": "root_apart" if is_apart else "listed"} if is_unusual else {})


def _from_6d(values: NDArray, spelling: str) -> NDArray:
    interleaved = spelling == "interleaved"
    one, other = (values[..., ::2], values[..., 1::2]) if interleaved else np.split(values, 2, -1)
    x = normalized(one)
    y = normalized(other - x * dot(x, other)[..., None])
    return from_matrix(np.stack([x, y, cross(x, y)], axis=-2 if spelling == "rows" else -1))


def feature_clip(array: Stored, settings: SourceSettings) -> Clip:
    frames = array.shape[-2]
    limits.check_frames(frames)
    return Clip(
        (frames, BODY_JOINTS, 3),
        _feature_blocks(array, frames, settings.checks),
        skeleton="smpl22",
        units="m",
        up="+y",
        # Other data sets borrow the features at their own rates.
        fps=None if settings.fps or settings.fps_json else _FEATURE_FPS,
        facts={"source": "humanml3d", "smooth": True},
        notes=("joints and travel recovered from HumanML3D's 263 features",),
    )


def _feature_blocks(array: Stored, frames: int, checks: bool) -> Iterator[NDArray]:
    """A frame begins with the root's turn about y to the next frame (half the angle), its step
    along x and z, and its height. Then come the other 21 joints, seen from the spot on the floor
    under the root with that turn undone. The rest is not needed.
    """
    before, heading, place = np.zeros((1, 3)), np.zeros(1), np.zeros((1, 3))
    for index, features in enumerate(array.rows(frames)):
        joints = features[:, 1 : 1 + 3 * BODY_JOINTS].reshape(-1, BODY_JOINTS, 3).copy()
        joints[:, 0] = 0
        joints[:, 0, 1] = features[:, 3]
        if checks and index == 0 and are_joint_positions(joints) is False:
            raise DataError(
                "it has the shape of HumanML3D's features, but their joints make no body. If they "
                "are normalised, as a model's output is, multiply by Std.npy and add Mean.npy"
            )
        turn, across, ahead = np.concatenate([before, features[:-1, :3]]).T
        with np.errstate(all="ignore"):
            heading = np.cumsum(np.append(heading[-1], turn))[1:]
            sin, cos = sine_cosine(2 * heading)
            steps = _turned(np.stack([across, np.zeros_like(turn), ahead], axis=1), sin, cos)
            place = np.cumsum(np.concatenate([place[-1:], steps]), axis=0)[1:]
            block = (_turned(joints, sin[:, None], cos[:, None]) + place[:, None]).astype("f4")
        before = features[-1:, :3]
        yield block


def _turned(points: NDArray, sin: NDArray, cos: NDArray) -> NDArray:
    x, y, z = np.moveaxis(points, -1, 0)
    return np.stack([x * cos - z * sin, y, x * sin + z * cos], axis=-1)
