"""What the user declares about the input tracks."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from posetok.body.body import BODIES
from posetok.body.mapping.rules import JointRule
from posetok.body.mapping.skeletons import Skeleton
from posetok.pose.track import MAX_SOURCE_FPS, MIN_SOURCE_FPS, Axis, Units
from posetok.section import Section

Preset = Literal[
    "motionbert",
    "videopose3d",
    "mhformer",
    "mmpose",
    "mediapipe",
    "pose2sim",
    "opencap",
    "mdm",
    "humanml3d",
    "bvh",
    "c3d",
    "amass",
    "aist",
    "gvhmr",
    "wham",
    "freemocap",
    "ntu",
]


def parse_rate(value: object) -> float:
    """A frame rate from a number, or from text such as "29.97" or ffprobe's "30000/1001"."""
    top, slash, bottom = str(value).partition("/")
    try:
        rate = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        rate = 0
    if not MIN_SOURCE_FPS <= rate <= MAX_SOURCE_FPS:
        raise ValueError(
            f"{value!r} is not a frame rate: "
            f"expected {MIN_SOURCE_FPS} to {MAX_SOURCE_FPS}, written as in 25, 29.97 or 30000/1001"
        )
    return rate


class SourceSettings(Section):
    preset: Preset | None = Field(None, description="the tool that wrote the tracks")
    skeleton: Skeleton | None = Field(
        None, description="order of the joints where the file does not name them; h36m17 if unset"
    )
    joints: dict[str, JointRule] = Field(
        {},
        description="own mapping: for one of the body's joints, a source joint's index or name, "
        "a list of them to average, or a table of weights",
    )
    units: Units | None = Field(None, description="unit of the coordinates")
    up: Axis | None = Field(None, description="the axis that points up in the input")
    mirrored: bool = Field(False, description="the input's axes are left-handed; undo that")
    travel: bool = Field(
        True, description="the pelvis's path is the person's own, not fixed or tied to the camera"
    )
    fps: Annotated[float, BeforeValidator(parse_rate)] | None = Field(
        None, description="frame rate of the input, such as 25, 29.97 or 30000/1001"
    )
    fps_json: Path | None = Field(None, description='JSON file of {"video id": frame rate}')
    presence_dir: Path | None = Field(
        None, description="folder of person-detector scores, one file per video"
    )
    require_presence: bool = Field(
        False, description="with a presence folder, fail a video that has no scores; else warn"
    )
    confidence_dir: Path | None = Field(
        None, description="folder of per-joint confidence, one file per video"
    )
    confidence_skeleton: Skeleton | None = Field(
        None, description="order of the joints in confidence files that do not show it"
    )
    key: str | None = Field(None, description="the array or column that holds joint positions")
    axes: str | None = Field(
        None, description="order of an array's axes, such as batch,joint,xyz,time"
    )
    video_key: str | None = Field(None, description='the column of video ids; "" for none')
    person_key: str | None = Field(None, description='the column of person ids; "" for none')
    frame_key: str | None = Field(None, description='the column of frame numbers; "" for none')
    time_key: str | None = Field(None, description='the column of timestamps; "" for none')
    confidence_key: str | None = Field(
        None, description='the column of per-joint confidence; "" for none'
    )
    first_frame: int = Field(
        0, ge=0, le=2**53, description="the number that a frame column gives a video's first frame"
    )
    time_units: Literal["s", "ms", "us", "ns"] | None = Field(
        None, description="unit of timestamps; s, unless the column's name ends in ms, us or ns"
    )
    checks: bool = Field(
        True, description="test the declared skeleton, units and axes against the body's shape"
    )

    @field_validator("up", mode="before")
    @classmethod
    def _sign_up(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return f"+{value}".lower() if len(value) == 1 else value.lower()

    @field_validator("axes", mode="before")
    @classmethod
    def _check_axes(cls, value: object) -> str | None:
        if value is None:
            return None
        given = value if isinstance(value, list | tuple) else str(value).split(",")
        names = [str(name).strip().lower() for name in given]
        if sorted(n for n in names if n not in ("batch", "person")) != ["joint", "time", "xyz"]:
            raise ValueError(
                "expected time, joint and xyz once each, and any batch or person axes, "
                "as in batch,joint,xyz,time"
            )
        return ",".join(names)

    @field_validator("joints")
    @classmethod
    def _check_joints(cls, rules: dict[str, JointRule]) -> dict[str, JointRule]:
        known = dict.fromkeys(joint for body in BODIES.values() for joint in body.joints)
        for joint, rule in rules.items():
            if joint not in known:
                raise ValueError(f"{joint!r} is not one of {', '.join(known)}")
            if rule == [] or (isinstance(rule, dict) and abs(sum(rule.values()) - 1) > 1e-6):
                raise ValueError(f"{joint} needs source joints whose weights add up to 1")
        return rules
