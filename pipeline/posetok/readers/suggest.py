"""Flags that would read a file, judged by its layout and the body in it. Only ever shown."""

import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, Body
from posetok.body.mapping.declarations import (
    Physique,
    best_skeleton,
    check_not_in_image,
    check_three_dimensional,
)
from posetok.body.mapping.joint_map import JointMap
from posetok.body.mapping.names import plain_name
from posetok.body.mapping.rules import map_joints
from posetok.body.mapping.skeletons import SKELETONS, skeletons_of
from posetok.errors import DataError
from posetok.readers.assemble import mapped, sample_of, small_blocks
from posetok.readers.clip import Clip
from posetok.readers.registry import Reader, reader_for
from posetok.readers.settings import PRESETS, STATED_BY_FILES, SourceSettings

_FREEMOCAP = re.compile(r"body_3d_xyz\.|skeleton_3d\.npy|mediaPipeSkel_3d")
# Whether a file is this tool's, from its name and the lines of its contents.
_SIGNS: dict[str, Callable[[str, str], bool]] = {
    "bvh": lambda _, text: text.startswith("BVH"),
    "c3d": lambda _, text: text.startswith("C3D"),
    "ntu": lambda name, _: name.lower().endswith(".skeleton"),
    "mmpose": lambda _, text: text.startswith("MMPose"),
    "opencap": lambda _, text: text.startswith("TRC") and "_study" in text and "midHip" in text,
    "pose2sim": lambda _, text: text.startswith("TRC") and "RKnee" in text,
    "mdm": lambda _, text: "motion: " in text and "lengths: " in text and ", 22, 3, " in text,
    "mhformer": lambda _, text: text.startswith("reconstruction: "),
    "motionbert": lambda name, _: name == "X3D.npy",
    "gvhmr": lambda _, text: text.startswith("SMPL parameters, as GVHMR"),
    "wham": lambda _, text: text.startswith("SMPL parameters, as WHAM"),
    "aist": lambda _, text: text.startswith("SMPL parameters, as AIST"),
    "amass": lambda _, text: text.startswith("SMPL parameters, as AMASS"),
    "humanml3d": lambda _, text: text.startswith("HumanML3D"),
    "freemocap": lambda name, _: bool(_FREEMOCAP.search(name)),
}
_PRESET_BY_BODY: dict[tuple, str] = {
    ("h36m17", "m", "-y"): "motionbert",  # claims no unit, so it fits any lifter's output
    ("smpl22", "m", "+y"): "humanml3d",
    ("mediapipe33", "m", "-y"): "mediapipe",
    ("mediapipe33", "mm", "+z"): "freemocap",
}
_USUAL_RATE = 30
_CLEAR_TRAVEL = 1.0  # metres, for a body of an adult's size


def suggest(path: Path, contents: list[str], given: SourceSettings, body: Body) -> Iterator[str]:
    text, reader = "\n".join(contents), reader_for(path.name)
    preset = next((name for name, fits in _SIGNS.items() if fits(path.name, text)), None)
    own = given.model_dump(exclude_defaults=True)
    fixed = PRESETS[preset]["source"] | {"preset": preset} if preset else {}
    if headerless := re.match(r"CSV with no header, which fits --skeleton (\w+)", text):
        fixed |= {"skeleton": headerless[1]}
    settings = SourceSettings.model_validate(fixed | own)
    clips = reader.clips(path, settings)
    if (clip := next(clips, None)) is None:
        raise DataError("it holds no track")
    frames, points, _ = clip.shape
    yield f"first track: {frames:,} frames of {points} points"

    is_told = clip.names or clip.skeleton or settings.joints or not skeletons_of(points)
    clip, joint_map = mapped(clip, settings, body) if is_told else (clip, None)
    blocks = [sample_of(block, joint_map) for block in small_blocks(clip)]
    sample = sample_of(np.concatenate(blocks or [np.empty((0, points, 3))]), joint_map)
    skeleton = None
    if joint_map is None:
        skeleton, _ = best_skeleton(sample) or (None, None)
        # 2D keypoints have human proportions in no joint order, and any order shows them as flat.
        joint_map = map_joints(SKELETONS[skeleton or skeletons_of(points)[0]], body=body)
    if physique := Physique.of(sample, joint_map):
        check_not_in_image(sample, joint_map, physique, has_unit=True)
        check_three_dimensional(sample, physique)
    if physique and (is_told or skeleton):
        yield from explanation(clip, joint_map)
        travels = _clearly_travels(sample, joint_map, physique)
        flags = _flags(clip, reader, preset, skeleton, physique, travels)
    else:
        unknown = {"--skeleton": "NAME", "--units": "UNIT", "--up": "AXIS"}
        flags = {"--source": preset} if preset else unknown

    rate = _rate(clip, reader, flags.get("--source"))
    shown = _joined(flags | ({"--fps": rate} if rate else {}))
    yield f"suggested flags (a guess, to check against the tool that wrote it): {shown}"
    if "UNIT" not in flags.values():
        if rate:
            flags["--fps"] = str(_USUAL_RATE) if rate == "RATE" else rate
        words = ["posetok", "run", str(path), "--output-dir", "out", *_joined(flags).split()]
        words += [] if body is H36M17 else ["--method", "motion", "--body", body.name]
        words += _as_flags("source", own)
        remark = "  # the file states no rate: correct --fps" if rate == "RATE" else ""
        yield f"suggested command: {shlex.join(words)}{remark}"


def explanation(clip: Clip, joint_map: JointMap) -> list[str]:
    """The reader's notes, and which of the source's points became which joint."""
    origins = joint_map.origins()
    width = max(map(len, origins))
    lines = [f"note: {note}" for note in clip.notes]
    if clip.names is None and all(joint == origin for joint, origin in origins.items()):
        return [*lines, f"joints: those of {joint_map.body.name}, in its order"]
    return [*lines, "joints:", *(f"  {j:{width}} <- {origin}" for j, origin in origins.items())]


def _clearly_travels(sample: NDArray, joint_map: JointMap, physique: Physique) -> bool:
    pelvis = joint_map.positions(sample)[:, 0]
    pelvis = pelvis[np.isfinite(pelvis).all(axis=1)]  # some are, or there would be no physique
    return bool(np.linalg.norm(np.ptp(pelvis, axis=0)) > _CLEAR_TRAVEL * physique.size)


def _flags(
    clip: Clip,
    reader: Reader,
    preset: str | None,
    skeleton: str | None,
    physique: Physique,
    travels: bool,
) -> dict[str, str]:
    upright = physique.uprightness()
    units, up = clip.units or physique.units() or "relative", max(upright, key=upright.__getitem__)
    is_mediapipe = "lfootindex" in map(plain_name, clip.names or ())
    alike = _PRESET_BY_BODY.get(("mediapipe33" if is_mediapipe else skeleton, units, up))
    if alike and (not travels or PRESETS[alike]["source"].get("travel", True)):
        preset = preset or alike
    fixed = PRESETS[preset]["source"] if preset else {}
    stated = (*reader.states, *STATED_BY_FILES.get(preset or "", ()))
    assumed_up = fixed.get("up") or (clip.up if "up" in stated else None)
    if clip.up and "up" not in reader.states:  # a model's world axes are no matter of doubt
        up, upright = clip.up, dict.fromkeys(upright, 0) | {clip.up: 1}
    has_units = clip.units and "units" in stated
    has_units = has_units or ("units" in fixed and physique.fits(fixed["units"]))
    flags = {
        "--source": preset,
        "--skeleton": None if fixed.get("skeleton") == skeleton else skeleton,
        "--units": None if has_units else units,
        # A tool's own axis is only doubted when the trunk hardly ever points along it.
        "--up": None if assumed_up and upright[assumed_up] >= min(0.1, upright[up]) else up,
    }
    return {flag: value for flag, value in flags.items() if value}


def _rate(clip: Clip, reader: Reader, preset: str | None) -> str | None:
    """What --fps must be given as, if at all."""
    stated = (*reader.states, *STATED_BY_FILES.get(preset or "", ()))
    if "fps" in stated and (clip.fps or clip.times is not None):
        return None
    if preset and "fps" in PRESETS[preset]["source"]:
        return None
    return f"{clip.fps:g}" if clip.fps else "RATE"


def _joined(flags: dict[str, str]) -> str:
    return " ".join(f"{flag} {value}" for flag, value in flags.items())


def _as_flags(name: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _as_flags(f"{name}.{key}", inner)
    else:
        yield from ("--set", f"{name}={value}")
