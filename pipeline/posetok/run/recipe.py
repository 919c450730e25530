"""The recipe: everything that decides the output's bytes, and nothing else."""

from typing import Any

import msgspec
import xxhash

from posetok.codec.settings import METHOD_VERSIONS
from posetok.formats.records.blocks import Kind
from posetok.formats.tracks.read import READER_VERSION
from posetok.pose.cleaning.clean import CLEAN_VERSION
from posetok.pose.window import WINDOW_VERSION
from posetok.run.config import Config, Stage

Recipe = dict[str, Any]

OUTPUT_KINDS: dict[Stage, Kind] = {
    "run": "tokens",
    "clean": "frames",
    "window": "windows",
    "tokenize": "tokens",
}
# Stages that are not here read tracks.
INPUT_KINDS: dict[Stage, Kind] = {"window": "frames", "tokenize": "windows"}

_SIDE_FILES = {"fps_json", "presence_dir", "require_presence"}


def make_recipe(stage: Stage, config: Config) -> Recipe:
    recipe: Recipe = {"stage": stage, "format": config.output.format}
    versions: dict[str, int] = {}
    if stage in ("run", "clean"):
        # What side files say about a video is in that input's receipt instead.
        recipe["source"] = config.source.model_dump(mode="json", exclude=_SIDE_FILES)
        recipe["clean"] = config.cleaning.model_dump(mode="json", exclude={"travel"})
        recipe["clean"] |= {"travel": True} if config.cleaning.travel else {}
        versions |= {"read": READER_VERSION, "clean": CLEAN_VERSION}
    if stage in ("run", "window"):
        recipe["window"] = config.window.model_dump(mode="json")
        versions["window"] = WINDOW_VERSION
    if stage == "tokenize":
        recipe["window"] = config.window.model_dump(mode="json", include={"frames", "stride"})
    if stage in ("run", "tokenize"):
        recipe["tokens"] = config.tokens.in_effect()
        versions["tokens"] = METHOD_VERSIONS[config.tokens.method]
    return recipe | {"versions": versions}


def digest(recipe: Recipe) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(recipe, order="sorted"))


def differences(stored: Recipe, asked: Recipe) -> list[str]:
    if stored["stage"] != asked["stage"]:
        return [f"command: {stored['stage']} -> {asked['stage']}"]
    before, after = _flat(stored), _flat(asked)
    return [
        f"{key}: {before.get(key, 'unused')} -> {after.get(key, 'unused')}"
        for key in before | after
        if before.get(key, "unused") != after.get(key, "unused")
    ]


def _flat(recipe: Recipe) -> dict[str, object]:
    return {"output.format": recipe["format"]} | {
        f"{name}.{key}": value
        for name, table in recipe.items()
        if isinstance(table, dict)
        for key, value in table.items()
    }
