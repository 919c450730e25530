"""What the user declares about the input tracks. What each known tool fixes is in tools.toml."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator

from posetok.body.mapping import JointRule
from posetok.body.names import Skeleton
from posetok.errors import DataError
from posetok.pose.track import MAX_SOURCE_FPS, MIN_SOURCE_FPS, Axis, Units
from posetok.section import AbsolutePath, Section

TOOLS = tomllib.loads(Path(__file__).with_name("tools.toml").read_text("utf-8"))
PRESETS: dict[str, dict[str, Any]] = TOOLS["presets"]
if TYPE_CHECKING:
    Preset = str
    ScoreOrder = str
else:
    Preset = Literal[tuple(PRESETS)]
    ScoreOrder = Literal[Skeleton, "track"]


def preset_keys(preset: object) -> dict[str, Any]:
    """The keys of `[source]` that a preset fills in. The user's own override them."""
    return dict(PRESETS.get(str(preset), {}).get("source", {}))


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
    fps_json: AbsolutePath | None = Field(None, description='JSON file of {"video id": frame rate}')
    presence_dir: AbsolutePath | None = Field(
        None, description="folder of person-detector scores, one file per video"
    )
    require_presence: bool = Field(
        True, description="fail a video that has no presence scores; false counts it as present"
    )
    confidence_dir: AbsolutePath | None = Field(
        None, description="folder of per-joint confidence, one file per video"
    )
    confidence_skeleton: ScoreOrder | None = Field(
        None, description="order of the joints in confidence files that do not show it"
    )
    key: str | None = Field(None, description="the array or column that holds joint positions")
    axes: str | None = Field(
        None, description="order of an array's axes, such as batch,joint,xyz,time"
    )
    translation_key: str | None = Field(
        None, description='the array that holds the path of SMPL parameters; "" for none'
    )
    orientation_key: str | None = Field(
        None, description="the array that holds the root's rotation, if it is kept apart"
    )
    flat_hand_mean: bool | None = Field(
        None, description="SMPL's fingers turn away from a flat hand; false means a relaxed one"
    )
    rotation_6d: Literal["rows", "columns", "interleaved"] | None = Field(
        None, description="which part of its matrix a 6D rotation holds, if the motion leaves doubt"
    )
    quaternion: Literal["xyzw", "wxyz"] | None = Field(
        None, description="order of the root's quaternion in qpos rows"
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
    animation: bool | None = Field(
        None, description="a pose may be held on purpose; true for BVH, glTF, FBX and qpos if unset"
    )
    checks: bool = Field(
        True, description="test the declared skeleton, units and axes against the body's shape"
    )
    _overruling: frozenset[str] = PrivateAttr(frozenset())

    def overrules(self, key: str) -> bool:
        """Whether this setting wins over what a file states, as those of `[[sources]]` do."""
        return key in self._overruling

    def tool_has(self, trait: str) -> bool:
        return bool(PRESETS.get(self.preset or "", {}).get(trait))

    def for_tool(self, preset: str | None) -> "SourceSettings":
        """These settings with what another tool fixes in place of what their own preset does."""
        old, new = preset_keys(self.preset), preset_keys(preset)
        unset = {
            key: SourceSettings.model_fields[key].default
            for key, value in old.items()
            if getattr(self, key) == value and not self.overrules(key)
        }
        return self.model_copy(update=unset | new | {"preset": preset})

    @field_validator("up", mode="before")
    @classmethod
    def _sign_up(cls, value: object) -> object:
        return value.lower().rjust(2, "+") if isinstance(value, str) else value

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
        for joint, rule in rules.items():
            if rule == [] or (isinstance(rule, dict) and abs(sum(rule.values()) - 1) > 1e-6):
                raise ValueError(f"{joint} needs source joints whose weights add up to 1")
        return rules


def matched_source(common: SourceSettings, table: Mapping[str, Any]) -> SourceSettings:
    """The settings of the files that a `[[sources]]` table matches. `common` is `[source]`."""
    own = SourceSettings.model_validate(table)
    base = common.for_tool(own.preset) if own.preset else common
    settings = base.model_copy(update={key: getattr(own, key) for key in table})
    settings._overruling = frozenset(table)
    return settings


def stated_rate(value: object, where: str, settings: SourceSettings) -> float | None:
    """The rate that a file states, if any. A senseless one is an error, unless it is overruled."""
    try:
        return None if value is None else parse_rate(value)
    except ValueError as error:
        if settings.overrules("fps"):
            return None
        raise DataError(f"{where}: {error}") from error
