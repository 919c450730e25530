"""All the settings of a run, and how presets, a file and flags combine into them."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import Field, ValidationError

from posetok.body.body import BODIES, Body
from posetok.codec.registry import TokenSettings
from posetok.errors import UsageError
from posetok.pose.settings import CleanSettings, WindowSettings
from posetok.readers.settings import PRESETS, SourceSettings
from posetok.run.settings import InputSettings, OutputSettings, RunSettings, SlurmSettings
from posetok.section import Section


class Config(Section):
    input: InputSettings = Field(default_factory=InputSettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    source: SourceSettings = Field(default_factory=SourceSettings)
    clean: CleanSettings = Field(default_factory=CleanSettings)
    window: WindowSettings = Field(default_factory=WindowSettings)
    tokens: TokenSettings = Field(default_factory=TokenSettings)
    run: RunSettings = Field(default_factory=RunSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)

    @property
    def body(self) -> Body:
        return BODIES[self.tokens.body]

    @property
    def cleaning(self) -> CleanSettings:
        """The [clean] table, with `travel` decided."""
        travel = self.writes_travel if self.clean.travel is None else self.clean.travel
        return self.clean.model_copy(update={"travel": travel})

    @property
    def writes_travel(self) -> bool:
        return self.tokens.chosen.grammar.continues

    @property
    def side_paths(self) -> dict[str, Path]:
        """The [source] settings that name a side file or a folder of them."""
        return {key: value for key, value in self.source if isinstance(value, Path)}

    def changed(self, overrides: Mapping[str, object]) -> "Config":
        """A copy with these `table.key` settings replaced."""
        return _validated(_merged(self.model_dump(), _nested(overrides)))


SETTINGS = {
    f"{name}.{key}": field
    for name, table in Config.__annotations__.items()
    for key, field in table.model_fields.items()
}


def load_config(file: Path | None, overrides: Mapping[str, object]) -> Config:
    """Overrides (`table.key`) win over the file, and the file over the preset that either names."""
    written = _read_toml(file) if file else {}
    ways_in = ("dir", "file_list", "files")
    if any(f"input.{way}" in overrides for way in ways_in) and type(written.get("input")) is dict:
        written["input"] = {key: v for key, v in written["input"].items() if key not in ways_in}
    tables = _merged(written, _nested(overrides))
    source = tables.get("source")
    preset = PRESETS.get(str(source.get("preset")), {}) if isinstance(source, dict) else {}
    return _validated(_merged(preset, tables), file)


def parse_assignment(text: str) -> tuple[str, object]:
    """Read `table.key=value`. Lists, tables, quoted text, true and false are TOML."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or "." not in key:
        raise UsageError(f"--set {text}: expected table.key=value, such as clean.smooth_frames=0")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    if not value.startswith(("[", "{", '"', "'")):
        return key, value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'--set {text}: not TOML ({error}). Quote text: ["a", "b"]') from error


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}. Check --config") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{file}: not UTF-8 text. Save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{file}: not TOML: {error}. The file must be UTF-8, with plain spaces, text in "
            'straight "quotes", and / in paths'
        ) from error


def _nested(overrides: Mapping[str, object]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for dotted, value in overrides.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        tables = _merged(tables, value)  # type: ignore[arg-type]
    return tables


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(under.get(key), dict)
        merged[key] = _merged(under[key], value) if both_tables else value
    return merged


def _validated(tables: Mapping[str, Any], file: Path | None = None) -> Config:
    try:
        return Config.model_validate(tables)
    except ValidationError as error:
        lines = dict.fromkeys(_explain(problem) for problem in error.errors())
        where = f" in {file} or the flags" if file else ""
        raise UsageError("\n  ".join([f"wrong settings{where}:", *lines])) from None


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"][:2]))
    if problem["type"] == "extra_forbidden":
        key = ".".join(map(str, problem["loc"]))
        close = difflib.get_close_matches(key, [*SETTINGS, *Config.model_fields], n=1, cutoff=0.5)
        return f"{key}: no such setting" + (f". Did you mean {close[0]}?" if close else "")
    given = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
    return f"{key}{given}: {problem['msg'].removeprefix('Value error, ')}"


def describe_setting(key: str) -> str:
    """A line of help, with the choices."""
    field = SETTINGS[key]
    kinds = (field.annotation, *get_args(field.annotation))
    literals = [kind for kind in kinds if get_origin(kind) is Literal]
    choices = ", ".join(str(choice).lower() for kind in literals for choice in get_args(kind))
    return f"{field.description} ({choices})" if choices else str(field.description)
