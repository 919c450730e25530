"""Flags that would read a file, judged by its layout and the body in it. Only ever shown."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from posetok.formats.tracks.assemble import joint_map_for, sample_of, small_blocks
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.presets import PRESETS
from posetok.formats.tracks.settings import SourceSettings
from posetok.pose.mapping.declarations import Physique, best_skeleton, check_three_dimensional
from posetok.pose.mapping.skeletons import SKELETONS, map_joints

Reader = Callable[[Path, SourceSettings], Iterator[Clip]]
_NONE = np.empty((0, 1, 3))
_PRESET_BY_BODY: dict[tuple, str] = {
    ("h36m17", "m", "-y"): "motionbert",  # claims no unit, so it fits any lifter's output
    ("smpl22", "m", "+y"): "humanml3d",
    ("mediapipe33", "m", "-y"): "mediapipe",
}


def suggest(
    path: Path, contents: list[str], read_clips: Reader, given: SourceSettings, needs_rate: bool
) -> list[str]:
    preset = _preset_by_layout(path, "\n".join(contents))
    settings = SourceSettings.model_validate(
        (PRESETS[preset]["source"] if preset else {}) | given.model_dump(exclude_defaults=True)
    )
    clips = read_clips(path, settings)
    clip = next(clips)
    flags = _flags(clip, preset, settings)
    has_rate = not needs_rate and (clip.fps or clip.times is not None)
    if not (has_rate or "--source mdm" in flags or "humanml" in flags):
        flags += f" --fps {clip.fps:g}" if clip.fps else " --fps RATE"
    frames, points, _ = clip.shape
    return [
        f"first track: {frames:,} frames of {points} points",
        f"suggested flags (a guess, to check against the tool that wrote it): {flags.strip()}",
    ]


def _preset_by_layout(path: Path, contents: str) -> str | None:
    signs = {
        "mmpose": contents.startswith("MMPose"),
        "opencap": contents.startswith("TRC") and "_study" in contents and "midHip" in contents,
        "pose2sim": contents.startswith("TRC") and "RKnee" in contents,
        "mdm": "motion: " in contents and "lengths: " in contents and ", 22, 3, " in contents,
        "mhformer": contents.startswith("reconstruction: "),
        "motionbert": path.name == "X3D.npy",
    }
    return next((preset for preset, seen in signs.items() if seen), None)


def _flags(clip: Clip, preset: str | None, settings: SourceSettings) -> str:
    sample = sample_of(
        np.concatenate([sample_of(block) for block in small_blocks(clip)] or [_NONE])
    )
    skeleton, body = (clip.names is None and best_skeleton(sample)) or (None, None)
    if body is None and (clip.names or clip.shape[1] not in map(len, SKELETONS.values())):
        body = Physique.of(sample, joint_map_for(clip, settings))
    if body is None:
        # 2D keypoints have human proportions in no joint order, and any order shows them as flat.
        for names in SKELETONS.values():
            if len(names) == clip.shape[1] and (shape := Physique.of(sample, map_joints(names))):
                check_three_dimensional(sample, shape)
                break
        return f"--source {preset}" if preset else "--skeleton NAME --units UNIT --up AXIS"
    check_three_dimensional(sample, body)
    upright = body.uprightness()
    units, up = clip.units or body.units() or "relative", max(upright, key=upright.__getitem__)
    if preset is None:
        preset = _PRESET_BY_BODY.get((skeleton, units, up))
    if preset:
        return f"--source {preset}"
    flags = {"--skeleton": skeleton, "--units": None if clip.units else units, "--up": up}
    return " ".join(f"{flag} {value}" for flag, value in flags.items() if value)
