"""All the settings of a run, and how a preset, a stored run, a file and flags combine into them."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator

from posetok.body.body import BODIES, Body, find_body
from posetok.codec.grammar import LEVELS
from posetok.codec.registry import TokenSettings
from posetok.errors import UsageError
from posetok.pose.track import CleanSettings, WindowSettings
from posetok.readers.settings import SourceSettings, matched_source, preset_keys
from posetok.section import AbsolutePath, Section
from posetok.tokenizer import Tokenizer

Tables = dict[str, Any]


def _one_line(value: object) -> object:
    if isinstance(value, str) and not value.isprintable():
        raise ValueError("a line break or control character cannot go in a batch script")
    return str(value) if type(value) is int else value


SbatchValue = Annotated[str, BeforeValidator(_one_line)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if type(v) is str else v)]


class InputSettings(Section):
    dir: AbsolutePath | None = Field(None, description="folder of inputs")
    file_list: AbsolutePath | None = Field(None, description="text file with an input on each line")
    files: tuple[AbsolutePath, ...] = Field((), description="inputs, as when named as arguments")
    pattern: str = Field("*", description="take only the folder's files whose path matches this")
    exclude: Patterns = Field(
        (), description="leave out the files and videos whose path or id matches one of these"
    )
    recursive: bool | None = Field(
        None, description="look in subfolders; on, but for `tokenize` only in posetok's own output"
    )

    def excludes(self, *names: str) -> bool:
        return any(matches(name, pattern) for pattern in self.exclude for name in names)


def matches(name: str, pattern: str) -> bool:
    """A name matches itself, even with brackets in it, and a folder matches all that it holds."""
    pattern = pattern.removeprefix("./")
    if name.startswith("/") != pattern.startswith("/"):
        return False
    is_inside = name.startswith(f"{pattern.removesuffix('/')}/")
    return name == pattern or is_inside or fnmatchcase(name, pattern)


class OutputSettings(Section):
    dir: AbsolutePath | None = Field(None, description="folder for the output and the run's state")
    format: Literal["jsonl", "parquet"] = Field(
        "jsonl", description="jsonl is a file per video, parquet a file per shard"
    )
    shard_mb: float | None = Field(
        None, gt=0, description="MiB of input in a shard; 32, or up to 1024 for Parquet"
    )


class RunSettings(Section):
    executor: Literal["local", "slurm"] = Field("local", description="where shards run")
    workers: int | None = Field(
        None, ge=1, le=4096, description="worker processes; one per CPU that the process may use"
    )
    wait: bool = Field(False, description="with slurm, stay until the run ends")
    array_share: bool = Field(
        True, description="inside a SLURM array task, process only that task's share of the inputs"
    )
    error_sample: int = Field(
        13, ge=1, description="with curvature, measure the error of one window in this many"
    )


class SlurmSettings(Section):
    partition: SbatchValue | None = Field(None, description="partition")
    account: SbatchValue | None = Field(None, description="account")
    qos: SbatchValue | None = Field(None, description="quality of service")
    time: int = Field(60, ge=1, description='limit per task: minutes, or as sbatch, "1-12:00:00"')
    cpus_per_task: int = Field(4, ge=1, description="CPUs, and so workers, of a task")
    mem: SbatchValue | None = Field(None, description='memory of a task, "8G"; 1 GB per CPU')
    tasks: int | None = Field(
        None, ge=1, description="tasks in the array; enough for a shard per CPU, at most 64"
    )
    throttle: int | None = Field(None, ge=1, description="most tasks running at once")
    setup: tuple[str, ...] = Field((), description="shell lines to run first, like `module load`")
    sbatch: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], bool | SbatchValue] = Field(
        {}, description='more sbatch options: {constraint = "zen4", exclusive = true}'
    )
    srun: bool = Field(True, description="start the task through srun")
    log_dir: AbsolutePath | None = Field(None, description="folder for logs; in the run's state")
    max_requeues: int = Field(10, ge=0, description="times a task may requeue at its time limit")
    max_resubmits: int = Field(2, ge=0, description="times that --wait resubmits lost shards")

    @field_validator("time", mode="before")
    @classmethod
    def _minutes(cls, time: object) -> object:
        match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))
        if not match:
            return time
        days, parts = match[1], [int(part) for part in match[2].split(":")]
        # As sbatch reads it: the first number is minutes, unless there are days or three numbers.
        scales = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = int(days or 0) * 86400 + sum(map(int.__mul__, parts, scales))
        return -(-seconds // 60)


_LABELS: Any = {"pattern": (str, Field(min_length=1)), "name": (str, "")}
_SourceTable = pydantic.create_model("SourceTable", __base__=SourceSettings, **_LABELS)


def _only_said(table: Tables) -> Tables:
    """A `[[sources]]` table overrules what a file states, so it must not gain any default."""
    return _SourceTable.model_validate(table).model_dump(mode="json", include=set(table))


class Source(NamedTuple):
    """How some of a run's inputs are read."""

    settings: SourceSettings
    table: Tables  # its [[sources]] table; empty for the inputs that none matches


class Config(Section):
    input: InputSettings = Field(default_factory=InputSettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    source: SourceSettings = Field(default_factory=SourceSettings)
    clean: CleanSettings = Field(default_factory=CleanSettings)
    window: WindowSettings = Field(default_factory=WindowSettings)
    tokens: TokenSettings = Field(default_factory=TokenSettings)
    run: RunSettings = Field(default_factory=RunSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)
    sources: tuple[Annotated[Tables, AfterValidator(_only_said)], ...] = ()
    body_table: Tables | None = None  # a run's own copy of the file that `tokens.body` names
    _said: Tables = PrivateAttr({})

    @property
    def said(self) -> Tables:
        """What the file and the flags gave, without any preset or default."""
        return self._said

    @cached_property
    def body(self) -> Body:
        return Body.from_table(self.body_table) if self.body_table else find_body(self.tokens.body)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.of(self.tokens, self.window, self.clean, self.body)

    @cached_property
    def all_sources(self) -> list[Source]:
        """In the order in which they are tried. The last is `[source]`, which takes the rest."""
        sources = []
        for table in self.sources:
            keys = {key: value for key, value in table.items() if key not in ("pattern", "name")}
            sources.append(Source(matched_source(self.source, keys), table))
        return [*sources, Source(self.source, {})]

    @property
    def side_paths(self) -> list[Path]:
        """The side files, and folders of them, that the settings name."""
        values = (value for source in self.all_sources for _, value in source.settings)
        return [value for value in values if isinstance(value, Path)]

    def source_for(self, *names: str) -> Source:
        """Of a file with these names: its path inside the input folder, and its whole path."""
        for source in self.all_sources[:-1]:
            if any(matches(name, source.table["pattern"]) for name in names):
                return source
        return self.all_sources[-1]

    def changed(self, overrides: Mapping[str, object]) -> "Config":
        """A copy with these `table.key` settings replaced."""
        return _validated(_merged(self.model_dump(), _nested(overrides)), self.said)

    def inheriting(self, stored: Tables) -> "Config":
        """These settings, with whatever they leave unsaid taken from the stored ones."""
        tables = _merged(stored, self.said)
        said_patterns = [table["pattern"] for table in self.sources]
        earlier = (t for t in stored.get("sources", ()) if t["pattern"] not in said_patterns)
        tables["sources"] = [*self.sources, *earlier]
        old, new = stored["tokens"], self.said.get("tokens", {})
        if any(new.get(key, old.get(key)) != old.get(key) for key in ("method", "detail")):
            tables["tokens"] = {"body": old["body"]} | new  # The other method's may not fit.
        body = new.get("body")
        if body and (Path(body).name != Path(old["body"]).name or os.path.exists(body)):
            tables["body_table"] = None
        return _validated(_with_presets(tables), self.said)

    def self_contained(self) -> "Config":
        """With the method's defaults and the body's table written in, as a run stores them."""
        filled = {f"tokens.{key}": value for key, value in self.tokens.in_effect().items()}
        table = None if self.tokens.body in BODIES else self.body.table()
        return self.changed({**filled, "body_table": table})


SETTINGS = {
    f"{name}.{key}": field
    for name, table in Config.__annotations__.items()
    for key, field in getattr(table, "model_fields", {}).items()
}


def load_config(file: Path | None, overrides: Mapping[str, object]) -> Config:
    """Overrides (`table.key`) win over the file, and the file over the preset that either names."""
    written = _read_toml(file) if file else {}
    ways_in = ("dir", "file_list", "files")
    if any(f"input.{way}" in overrides for way in ways_in) and type(written.get("input")) is dict:
        written["input"] = {key: v for key, v in written["input"].items() if key not in ways_in}
    said = _merged(written, _nested(overrides))
    return _validated(_with_presets(said), said, file)


def _with_presets(tables: Tables) -> Tables:
    """--source and --detail each stand for several settings, which the tables overrule."""
    named = dotted(tables)
    presets: Tables = {"source": preset_keys(str(named.get("source.preset")))}
    if level := LEVELS.get(str(named.get("tokens.detail"))):
        presets["window"] = {"frames": level.window_frames}
    return _merged(presets, tables)


def dotted(tables: Tables) -> dict[str, Any]:
    """Each setting as `table.key`, with its value."""
    named = ((name, table) for name, table in tables.items() if isinstance(table, dict))
    return {f"{name}.{key}": value for name, table in named for key, value in table.items()}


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
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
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


def _validated(tables: Tables, said: Tables, file: Path | None = None) -> Config:
    try:
        config = Config.model_validate(tables)
    except pydantic.ValidationError as error:
        lines = dict.fromkeys(_explain(problem) for problem in error.errors())
        where = f" in {file} or the flags" if file else ""
        raise UsageError("\n  ".join([f"wrong settings{where}:", *lines])) from None
    config._said = said
    return config


def _explain(problem: Mapping[str, Any]) -> str:
    place, label = problem["loc"], ""
    if place[0] == "sources" and place[1:]:
        place, label = ("source", *place[2:]), f"[[sources]] table {place[1] + 1}: "
    key = ".".join(map(str, place[:2]))
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, [*SETTINGS, *Config.model_fields], n=1, cutoff=0.5)
        return f"{label}{key}: no such setting" + (f". Did you mean {close[0]}?" if close else "")
    given = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
    return f"{label}{key}{given}: {problem['msg'].removeprefix('Value error, ')}"


def describe_setting(key: str) -> str:
    """A line of help, with the choices."""
    field = SETTINGS[key]
    kinds = (field.annotation, *get_args(field.annotation))
    literals = [kind for kind in kinds if get_origin(kind) is Literal]
    choices = ", ".join(str(choice).lower() for kind in literals for choice in get_args(kind))
    return f"{field.description} ({choices})" if choices else str(field.description)
