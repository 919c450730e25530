"""The table of per-video frame rates."""

import json
from functools import lru_cache
from pathlib import Path

from posetok.errors import UsageError
from posetok.readers.settings import parse_rate


def rate_table(path: Path) -> dict[str, object]:
    """The table as written. A bad rate fails its own video only, so entries are parsed on use."""
    try:
        status = path.stat()
        return _load(path, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f'--fps-json {path} must be UTF-8 JSON such as {{"video id": 29.97}}: {error}'
        ) from error


@lru_cache(maxsize=2)
def _load(path: Path, *version: int) -> dict[str, object]:
    table = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=_without_conflicts)
    if not isinstance(table, dict) or not table:
        raise ValueError("it holds no such entries")
    return table


def _without_conflicts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table: dict[str, object] = {}
    for video_id, rate in pairs:
        if table.setdefault(video_id, rate) is not rate and table[video_id] != rate:
            raise ValueError(f"{video_id!r} is listed as both {table[video_id]} and {rate}")
    return table


def check_rate_table(path: Path) -> None:
    """Refuse a table without one usable rate: it is some other file."""
    problem = None
    for video_id, rate in rate_table(path).items():
        try:
            parse_rate(rate)
            return
        except ValueError as error:
            problem = problem or f"{video_id!r}: {error}"
    raise UsageError(f"--fps-json {path}: {problem}")


def unlisted(video_id: str) -> str:
    """Receipts are searched for these words, so they must stay as they are."""
    return f"{video_id!r} is missing from the fps table"
