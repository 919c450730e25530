"""From a path to the tokens in it: a file of records, any text, or a run's folder."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from posetok.codec.text import Source
from posetok.errors import DataError
from posetok.run.state.files import STATE_FOLDER
from posetok.store.blocks import record_stem
from posetok.store.read import read_tokens, record_kind

log = logging.getLogger(__name__)

STANDARD_INPUT = Path("-")


@contextmanager
def token_sources(path: Path, strict: bool = True) -> Iterator[Source | Iterable[Source]]:
    """What the decoder takes. A DataError in the block gets the path's name.

    A folder with an unfinished or damaged run is refused, or only warned of if not `strict`.
    """
    with named("standard input" if path == STANDARD_INPUT else path):
        if path == STANDARD_INPUT:
            yield _text(sys.stdin.buffer)
        elif path.is_dir():
            yield _folder_records(path, _token_files(path, strict))
        elif record_kind(path) or path.suffix == ".parquet":
            yield _records(path)
        else:
            with path.open("rb") as file:
                yield _text(file)


@contextmanager
def named(name: object) -> Iterator[None]:
    """Say what a DataError is about, unless `name` is None."""
    try:
        yield
    except DataError as error:
        if name is None:
            raise
        raise DataError(f"{name}: {error}") from error


def _text(data: Any) -> io.TextIOWrapper:
    # Tags are ASCII, so a bad byte in the prose around them does no harm.
    return io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace")


def _records(file: Path) -> Iterator[dict[str, Any]]:
    if (kind := record_kind(file)) not in ("tokens", None):
        raise DataError(f"it holds {kind}, not tokens")
    return chain.from_iterable(read_tokens(file))


def _folder_records(folder: Path, files: list[Path]) -> Iterator[dict[str, Any]]:
    for file in files:
        name = file.relative_to(folder).as_posix()
        with named(name):
            for record in _records(file):
                record.setdefault("video_id", record_stem(name, "tokens") or name)
                yield record


def _token_files(folder: Path, strict: bool) -> list[Path]:
    if (folder / STATE_FOLDER).is_dir():
        _check_run(folder, strict)
    files = []
    for path in sorted(folder.rglob("*")):
        folders = path.relative_to(folder).parts[:-1]
        if path.name == STATE_FOLDER and folders:
            raise DataError(f"it holds a run in {Path(*folders)}. Give one run's own folder")
        if STATE_FOLDER not in folders and record_stem(path.name, "tokens") is not None:
            files.append(path)
    if not files:
        raise DataError("it has no token files. Give the output of `posetok run` or `tokenize`")
    return files


def _check_run(folder: Path, strict: bool) -> None:
    from posetok.run.audit.survey import Survey
    from posetok.run.state.plan import load_plan

    plan = load_plan(folder)
    if plan.stage.writes != "tokens":
        raise DataError(f"it holds {plan.stage.writes}, not tokens")
    inputs = Survey.take(folder, plan).inputs()
    of_all = f"of {inputs['total']:,} inputs"
    if inputs["pending"]:
        fault = f"{inputs['pending']:,} {of_all} have unfinished, damaged or outdated tokens"
        if strict:
            raise DataError(
                f"{fault}. See `posetok check`; --lenient or strict=False decodes what is there"
            )
        log.warning("warning: %s: %s", folder, fault)
    if inputs["failed"]:
        log.warning("warning: %s: %s %s failed", folder, f"{inputs['failed']:,}", of_all)
