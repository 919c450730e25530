"""The `Tokenizer`: a body, a method and their settings, as one value."""

import difflib
import json
import os
import pkgutil
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike
from pydantic import ValidationError

from posetok.body.body import Body, find_body
from posetok.codec.decoder import Decoded, Sources
from posetok.codec.grammar import LEVELS
from posetok.codec.registry import Encoded, Encoder, TokenSettings, grammar
from posetok.errors import DataError, PosetokError, UsageError
from posetok.pose.track import Axis, CleanSettings, Frames, Tally, Track, Windows, WindowSettings
from posetok.pose.windows import Holds, Preparation, codec_windows
from posetok.readers.read import array_track
from posetok.readers.settings import SourceSettings, preset_keys
from posetok.store.blocks import Tokens, columns_of, records_of
from posetok.store.output import writing

Record = dict[str, Any]

FORMAT_VERSION = 1
_TABLES: dict[str, Any] = {
    "tokens": TokenSettings,
    "window": WindowSettings,
    "clean": CleanSettings,
}
# The up axis of an input is no setting of a tokenizer. That of its output is `clean={"up": ...}`.
_KEYWORDS = {key: f"{name}.{key}" for name in _TABLES for key in _TABLES[name].model_fields}
_KEYWORDS["window_frames"] = "window.frames"
del _KEYWORDS["up"]
# What opens runs lies above this module, so it is found by name.
_DECODE = "posetok.api:decode"
_RUN_TOKENIZER = "posetok.run.state:run_tokenizer"
_RUN_HOLDING = "posetok.run.state:run_holding"


class Tokenizer:
    """Turns tracks into token records and back.

    `body` is a built-in body's name, or the path of a body's TOML file. `settings` are keys of the
    config's [tokens], [window] and [clean] tables, such as `rotations=True`, `tolerance_mm=30`,
    `window_frames=16` and `smooth_frames=0`.
    """

    def __init__(
        self, method: str = "curvature", body: str | Path | Body = "h36m17", **settings: Any
    ) -> None:
        tables: dict[str, dict[str, Any]] = {name: {} for name in _TABLES}
        for name, value in dotted({"method": method, **settings}, _KEYWORDS).items():
            table, _, key = name.partition(".")
            tables[table][key] = value
        with naming_arguments():
            tokens, window, clean = (validated(_TABLES[name], tables[name]) for name in _TABLES)
            self._set(tokens, window, clean, find_body(body))

    @classmethod
    def of(
        cls,
        tokens: TokenSettings,
        window: WindowSettings,
        clean: CleanSettings,
        body: Body | None = None,
    ) -> Self:
        """From the tables of a config. `body` stands in for the one that `tokens` names."""
        tokenizer = cls.__new__(cls)
        tokenizer._set(tokens, window, clean, body or tokens.body)
        return tokenizer

    def _set(
        self, tokens: TokenSettings, window: WindowSettings, clean: CleanSettings, body: str | Body
    ) -> None:
        if "frames" not in window.model_fields_set:
            window = window.model_copy(update={"frames": LEVELS[tokens.detail].window_frames})
        self.grammar = grammar(tokens.method, window.frames, body, tokens.rotations, tokens.detail)
        self.body, self.window, self.clean = self.grammar.body, window, clean
        self.tokens = tokens.model_copy(update={"body": self.body.name})
        if self.grammar.continues and window.stride not in (None, window.frames):
            raise UsageError(
                f"{tokens.method} windows continue each other, so the stride must equal the "
                f"window's {window.frames} frames. Leave out --stride"
            )

    @property
    def vocabulary(self) -> list[str]:
        """Every token; a token's id is its index."""
        return self.grammar.vocabulary

    def encode(
        self, track: Track | ArrayLike, *, video_id: str = "track", **source: Any
    ) -> list[Record]:
        """The token records that `posetok run` would write, one for each window.

        `track` comes from `posetok.read`. Or it is an array (T, joints, 3), which is then called
        `video_id`, and needs `units`, `up` and `fps`, or a `source`.
        """
        with naming_arguments():
            track = self._track(track, video_id, source, tally := Tally())
            blocks = self.tokens_of([track], tally)
        warn(track.video_id, tally.warnings)
        return [record for block in blocks for record in records_of(columns_of(block))]

    def tokens_of(self, items: Iterable[Any], tally: Tally, up: Axis = "+y") -> list[Tokens]:
        """Of one input's items, as for `windows`. What is lost becomes a warning in `tally`."""
        encoder, blocks, clipped, misses = self.encoder(), list[Tokens](), 0, 0
        for batch in encoder.prepared(self.windows(items, tally, up)):
            encoded = encoder.encode([batch])
            clipped, misses = clipped + encoded.clipped.sum(), misses + encoded.misses
            blocks += self.token_blocks([batch], encoded)
        for name, count in tally.counts.items():
            if count and name.startswith("windows.dropped"):
                tally.warnings.append(f"{name.replace('.', ' ')}: {count:,}")
        if clipped:
            reach = self.grammar.reach_m
            tally.warnings.append(f"{clipped:,} coordinates beyond ±{reach:g} m were clipped")
        if misses:
            tally.warnings.append(f"{misses:,} windows miss the tolerance")
        return blocks

    def _track(self, track: Any, video_id: str, source: dict[str, Any], tally: Tally) -> Track:
        if isinstance(track, list) and track and isinstance(track[0], Track):
            raise UsageError("posetok.read gives a list of tracks. Tokenize each of them")
        if not isinstance(track, Track):
            preset = source.pop("source", None) or source.get("preset")
            declared = {**preset_keys(preset), **source, "preset": preset}
            settings = validated(SourceSettings, declared)
            return array_track(track, video_id, settings, tally, self.body)
        if source:
            raise UsageError(f"{min(source)} decides how a file is read. Give it to posetok.read")
        if track.body != self.body:
            raise UsageError(
                f"the track has the body {track.body.name}, not {self.body.name}. "
                "Give the same body to posetok.read"
            )
        return track

    def decode(
        self, tokens: Sources | os.PathLike[str], *, strict: bool = True, restore: bool = False
    ) -> Decoded:
        """What `posetok.decode` gives for these tokens, which must be of this body."""
        decoded = pkgutil.resolve_name(_DECODE)(
            tokens, strict=strict, window_frames=self.window.frames, restore=restore, body=self.body
        )
        if decoded.body != self.body:
            raise DataError(
                f"the tokens are of the body {decoded.body.name}, and this tokenizer is of "
                f"{self.body.name}. Load the tokenizer of the run that made them"
            )
        return decoded

    def crop(self, records: Sequence[Record], start: int, stop: int | None = None) -> list[Record]:
        """`records[start:stop]` of one track, rewritten so that they decode without the others."""
        if len({record.get("video_id") for record in records}) > 1:
            raise UsageError("the records are of several videos. Crop each video's records alone")
        with naming_arguments():
            return self.grammar.cropped(records, start, len(records) if stop is None else stop)

    def mirror(self, records: Sequence[Record]) -> list[Record]:
        """The records with left and right swapped."""
        with naming_arguments():
            self.require_mirror()
            return self.grammar.mirrored_records(records)

    def require_mirror(self) -> None:
        self.grammar.mirrored([])
        if not self.grammar.continues and self.clean.up in ("+x", "-x"):
            raise UsageError(
                "mirroring reflects x, which is up here. Tokenize with another clean.up"
            )

    def windows(
        self,
        items: Iterable[Track | Frames | Windows],
        tally: Tally,
        up: Axis = "+y",
        travels: bool = True,
        checks: bool = True,
    ) -> Iterator[Windows]:
        """One input's items, ready to encode. The last three are about other tools' files."""
        kind = self.grammar
        unseen = kind.holds_unseen and self.tokens.grammar_version > 1
        holds = Holds(kind.needs_canonical_bones, kind.continues, unseen, kind.rotations)
        preparation = Preparation(self.body, self.clean, self.window, holds, up, travels, checks)
        return codec_windows(items, preparation, tally)

    def encoder(self) -> Encoder:
        """Encodes a stream of windows, batch by batch."""
        return Encoder(self.tokens, self.grammar)

    def token_blocks(self, batches: list[Windows], encoded: Encoded) -> Iterator[Tokens]:
        """The records of each batch."""
        columns, knot_counts, start = encoded.side_columns, encoded.is_knot.sum(axis=2), 0
        if self.tokens.bound_mm and encoded.errors_mm is not None:
            worst = np.fmax.reduce(encoded.errors_mm, axis=(1, 2), initial=0).astype(np.float64)
            columns = {"max_error_mm": (np.ceil(worst * 100) / 100).tolist(), **columns}
        for batch in batches:
            rows = slice(start, start := start + len(batch.poses))
            sides = {name: values[rows] for name, values in columns.items()}
            texts, counts = encoded.texts[rows], knot_counts[rows]
            yield Tokens(batch.video_id, batch.window_ids, texts, counts, self.body, sides)

    def table(self) -> dict[str, Any]:
        """All that it holds, as JSON's values."""
        stride = self.window.stride or self.window.frames
        return {
            "posetok_tokenizer": FORMAT_VERSION,
            "tokens": self.tokens.in_effect(),
            "window": self.window.model_dump() | {"stride": stride},
            "clean": self.clean.model_dump(mode="json"),
            "body": self.body.name if self.body.is_built_in else self.body.table(),
        }

    @classmethod
    def from_table(cls, table: Any) -> Self:
        match table:
            case {"posetok_tokenizer": int(version)} if version > FORMAT_VERSION:
                raise DataError("a newer posetok wrote this tokenizer. Upgrade posetok")
            case {"posetok_export": _, "pose_tokenizer": inner}:
                return cls.from_table(inner)
            case {"posetok_tokenizer": _, "body": str() | dict() as body}:
                tokens, window, clean = (validated(_TABLES[n], table.get(n)) for n in _TABLES)
                own = find_body(body) if isinstance(body, str) else Body.from_table(body)
                return cls.of(tokens, window, clean, own)
        raise DataError("it is no posetok tokenizer. Give a run's folder, or what `save` wrote")

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one small JSON file, which holds the body too."""
        with writing(Path(path), "tokenizer", overwrite) as temporary:
            temporary.write_text(json.dumps(self.table(), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tokenizer":
        """From a run's folder, a file that `save` wrote, or an export's sidecar."""
        if (path := Path(path)).is_dir():
            return pkgutil.resolve_name(_RUN_TOKENIZER)(path)
        try:
            return cls.from_table(json.loads(path.read_bytes()))
        except OSError as error:
            raise DataError(f"{path}: cannot be read ({error.strerror})") from error
        except PosetokError as error:
            raise DataError(f"{path}: {error}") from error
        except ValueError as error:
            raise DataError(f"{path}: not a saved tokenizer, which is JSON ({error})") from error

    @classmethod
    def near(cls, path: Path) -> "Tokenizer | None":
        """That of the run in which a file or folder lies, if it lies in one."""
        run = pkgutil.resolve_name(_RUN_HOLDING)(path)
        return run and cls.load(run)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(self.table(), sort_keys=True).encode())

    def disagreements(self, other: "Tokenizer") -> list[str]:
        """What keeps the two's tokens from making one corpus. Cleaning may suit each source."""
        ours, theirs = self._meaning(), other._meaning()
        keys = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
        return [f"{key}: {ours[key]} and {theirs[key]}" for key in keys]

    def _meaning(self) -> dict[str, object]:
        meaning = self.tokens.in_effect() | {"window": self.window.frames}
        meaning["body"] = f"{self.body.name} ({self.body.digest})"
        meaning.pop("grammar_version", None)  # a later version holds the earlier ones
        if not self.grammar.continues:
            meaning |= self.clean.model_dump(include={"up", "center", "canonical_bones"})
        return meaning

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.table() == other.table()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        settings = self.tokens.in_effect() | {"window_frames": self.window.frames}
        listed = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        return f"Tokenizer({listed}, body={self.body.name!r})"


def dotted(settings: Mapping[str, Any], keywords: Mapping[str, str]) -> dict[str, Any]:
    """Keyword arguments under their keys, such as `window.frames`. A table may come as a dict."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping) and any(k.startswith(f"{name}.") for k in keywords.values()):
            found |= {f"{name}.{key}": each for key, each in value.items()}
        elif name in keywords:
            found[keywords[name]] = value
        else:
            close = difflib.get_close_matches(name, keywords, n=1)
            hint = f". Did you mean {close[0]}?" if close else ""
            raise UsageError(f"{name}: no such setting{hint}")
    return found


def validated(section: Any, values: object) -> Any:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        faults = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        raise UsageError("; ".join(faults).replace("Value error, ", "")) from None


_VALUE = r"[\w+|/-]+(?:\.\w+)*"
_FLAG = re.compile(
    rf"`posetok [^`]*`|--set \w+\.(?P<key>\w+)=(?P<set>{_VALUE})?"
    rf"|(?<![\w/.-])--(?P<word>method|body|source|units|up|skeleton|fps|key)"
    rf" (?P<value>(?!(?:or|and|is|if|to|for|with|sets)\b|--){_VALUE})"
    r"|(?<![\w/.-])--(?P<flag>[a-z][a-z-]*)"
)


def as_arguments(message: str) -> str:
    """A message for the command line, with each flag written as Python's keyword argument."""

    def rewritten(match: re.Match[str]) -> str:
        if not (name := match["key"] or match["word"] or match["flag"]):
            return match[0]  # a whole command
        name, value = name.replace("-", "_"), match["set"] or match["value"]
        if value is None:
            return "strict=False" if name == "lenient" else f"{name}="
        is_plain = value in ("true", "false") or value.replace(".", "").isdigit()
        return f"{name}={value.title()}" if is_plain else f'{name}="{value}"'

    return _FLAG.sub(rewritten, message.replace("--lenient or strict=False", "--lenient"))


@contextmanager
def naming_arguments() -> Iterator[None]:
    try:
        yield
    except PosetokError as error:
        error.args = (as_arguments(str(error)),)
        raise


def warn(subject: object, messages: Iterable[str]) -> None:
    """Warn the caller of a public function."""
    for message in messages:
        warnings.warn(f"{subject}: {as_arguments(message)}", stacklevel=3)
