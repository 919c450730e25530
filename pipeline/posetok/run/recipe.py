"""The recipe: everything that decides the output's bytes, and nothing else.

Receipts hold its digest, so adding a setting must not change the recipe of a run that does not use
it. A setting that the first release lacked is therefore written only when it is off its default,
and its default must give that release's behaviour.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash
from pydantic_core import to_jsonable_python

from posetok.pose.cleaning import CLEAN_VERSION
from posetok.pose.windows import WINDOW_VERSION
from posetok.run.config import SETTINGS, Config
from posetok.run.stages import Stage

Recipe = dict[str, Any]

# The first release's settings, and those of methods that it lacked. Nothing else may join them.
_ALWAYS_WRITTEN = {
    "source": "preset skeleton joints units up mirrored fps key axes video_key person_key "
    "frame_key time_key confidence_key first_frame time_units checks",
    "clean": "up drop_zero_frames min_confidence max_bone_error max_jump max_joint_jump "
    "max_resize max_speed max_gap_frames resample smooth_frames center canonical_bones",
    "window": "frames stride min_presence absent_share",
    "tokens": "method tau_low tau_high tolerance_mm max_cps keyframe_every",
}


def make_recipe(stage: Stage, config: Config) -> Recipe:
    recipe: Recipe = {"stage": stage.name, "format": config.output.format}
    wanted = stage.settings + (stage.travel_settings if config.writes_travel else ())
    for table, key, value in _in_effect(config):
        used = table in wanted or f"{table}.{key}" in wanted
        if used and (key in _ALWAYS_WRITTEN[table].split() or value != _unwritten(table, key)):
            recipe.setdefault(table, {})[key] = value
    versions = {
        # A reader's version is in the receipt of each input, which can then be redone alone.
        "source": ("read", 1),
        "clean": ("clean", CLEAN_VERSION),
        "window": ("window", WINDOW_VERSION),
        "tokens": ("tokens", config.tokens.chosen.version),
    }
    return recipe | {"versions": dict(versions[t] for t in versions if t in stage.settings)}


def _in_effect(config: Config) -> Iterator[tuple[str, str, object]]:
    travels = config.cleaning.travel
    # What side files say about a video is in that input's receipt instead.
    idle = {*config.side_paths, "require_presence", *(() if travels else ["travel"])}
    tables = {
        "source": config.source.model_dump(mode="json", exclude=idle),
        "clean": config.cleaning.model_dump(mode="json", exclude=None if travels else {"travel"}),
        "window": config.window.model_dump(mode="json"),
        "tokens": config.tokens.in_effect() | {"body": config.tokens.body},
    }
    return ((table, key, value) for table in tables for key, value in tables[table].items())


def _unwritten(table: str, key: str) -> object:
    """What a setting is in a recipe that lacks it."""
    field = SETTINGS.get(f"{table}.{key}")
    if field is None or key in _ALWAYS_WRITTEN.get(table, "").split():
        return "unused"
    return to_jsonable_python(field.get_default(call_default_factory=True))


def digest(recipe: Recipe) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(recipe, order="sorted"))


def differences(stored: Recipe, asked: Recipe) -> list[str]:
    if stored["stage"] != asked["stage"]:
        return [f"command: {stored['stage']} -> {asked['stage']}"]
    before, after = _flat(stored), _flat(asked)
    pairs = {
        key: [each.get(key, _unwritten(*key)) for each in (before, after)] for key in before | after
    }
    return [f"{'.'.join(key)}: {old} -> {new}" for key, (old, new) in pairs.items() if old != new]


def _flat(recipe: Recipe) -> dict[tuple[str, str], object]:
    return {("output", "format"): recipe["format"]} | {
        (name, key): value
        for name, table in recipe.items()
        if isinstance(table, dict)
        for key, value in table.items()
    }
