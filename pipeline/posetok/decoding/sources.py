"""From a path to the tokens in it: a file of records, any text, or a run's folder."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from posetok.codec.text import Source
from posetok.errors import DataError
from posetok.run.audit import outdated
from posetok.store.blocks import STATE_FOLDER, record_stem
from posetok.store.jsonl import json_lines, line_error, parse_record
from posetok.store.read import read_tokens, record_kind

log = logging.getLogger(__name__)

STANDARD_INPUT = Path("-")
_ADVICE = ". --lenient or strict=False decodes the rest"


@contextmanager
def token_sources(path: Path, strict: bool = True) -> Iterator[Source | Iterable[Source]]:
    """What the decoder takes. A DataError in the block gets the path's name.

    Unless `strict`, an unfinished, damaged or outdated run gives the records that can be read.
    """
    is_piped = path == STANDARD_INPUT
    with named("standard input" if is_piped else path):
        with _survived(path, strict):
            if not is_piped and (fault := outdated(path)):
                raise DataError(fault)
        if path.is_dir():
            yield _folder_records(path, strict)
        elif record_kind(path) or path.suffix == ".parquet":
            yield _records(path, strict)
        elif _has_documents(path):
            yield ({"token_str": row["text"], "text": True} for row in _rows(path, "text", strict))
        else:
            with nullcontext(sys.stdin.buffer) if is_piped else path.open("rb") as file:
                # Tags are ASCII, so a bad byte in the prose around them does no harm.
                yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")


@contextmanager
def named(name: object) -> Iterator[None]:
    """Say what a DataError is about, unless `name` is None."""
    try:
        yield
    except DataError as error:
        if name is None:
            raise
        raise DataError(f"{name}: {error}") from error


@contextmanager
def _survived(path: Path, strict: bool) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if strict:
            raise DataError(str(error).removesuffix(_ADVICE) + _ADVICE) from error
        log.warning("warning: %s: %s", path, error)


def _has_documents(path: Path) -> bool:
    """Whether its rows have a `text`, as those of `export text` do."""
    with suppress(DataError):
        for number, line in json_lines(path) if ".jsonl" in path.suffixes else ():
            return "text" in parse_record(line, number)
    return False


def _rows(file: Path, key: str, strict: bool) -> Iterator[dict[str, Any]]:
    with _survived(file, strict):
        for number, line in json_lines(file):
            with _survived(file, strict):
                if not isinstance((row := parse_record(line, number, key))[key], str):
                    raise line_error(number, f"`{key}` is {row[key]!r:.40}, not text")
                yield row


def _records(file: Path, strict: bool) -> Iterator[dict[str, Any]]:
    if (kind := record_kind(file)) not in ("tokens", None):
        raise DataError(f"it holds {kind}, not tokens")
    if file.suffix == ".parquet":
        return chain.from_iterable(read_tokens(file))
    return _rows(file, "token_str", strict)


def _folder_records(folder: Path, strict: bool) -> Iterator[dict[str, Any]]:
    names = []
    for path in sorted(path.relative_to(folder) for path in folder.rglob("*")):
        if path.name == STATE_FOLDER and path.parts[1:]:
            raise DataError(f"it holds a run in {path.parent}. Give one run's own folder")
        is_hidden = any(name.startswith(STATE_FOLDER) for name in path.parts[:-1])
        if not is_hidden and record_stem(path.name, "tokens") is not None:
            names.append(path.as_posix())
    if not names:
        raise DataError("it has no token files. Give the output of `posetok run` or `tokenize`")
    for name in names:
        with nullcontext() if strict else _survived(folder, strict), named(name):
            for record in _records(folder / name, strict):
                record.setdefault("video_id", record_stem(name, "tokens") or name)
                yield record
