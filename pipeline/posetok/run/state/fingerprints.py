"""Tells whether a file is still the one that was read, and reads it again as seldom as it can."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from stat import S_ISREG

import msgspec

from posetok.errors import DataError
from posetok.run.state.files import DamagedStateError, file_checksum, read_sealed, seal, state_path
from posetok.run.state.plan import Portion, Stamp, stamp_of
from posetok.store.atomic import replacing

_FOOTER_BYTES = 2**16


def checksum_of(path: str, portion: Portion | None = None) -> str:
    """Of a portion, only its own row groups and the file's end, so that shards share the cost."""
    if not S_ISREG((stat := os.stat(path)).st_mode):
        raise DataError("not a regular file. Remove it from the inputs")
    if portion is None:
        return file_checksum(path)
    footer = file_checksum(path, max(0, stat.st_size - _FOOTER_BYTES))
    return file_checksum(path, portion.first_byte, portion.end_byte) + footer


class Fingerprint(msgspec.Struct, frozen=True, array_like=True, gc=False):
    size: int
    mtime_ns: int
    ctime_ns: int
    checksum: str

    @classmethod
    def of(cls, path: str, portion: Portion | None = None) -> "Fingerprint":
        return cls(*stamp_of(path), checksum_of(path, portion))

    def matches(
        self,
        path: str,
        portion: Portion | None = None,
        checksum: Callable[[str, Portion | None], str] = checksum_of,
    ) -> bool:
        """Raises OSError if the file cannot be reached, as then nothing is known."""
        stamp = stamp_of(path)
        if stamp == (self.size, self.mtime_ns, self.ctime_ns):
            return True
        try:
            return stamp[0] == self.size and checksum(path, portion) == self.checksum
        except DataError:
            return False


class Memo:
    """Answers about one shard's files that took reading them. Losing it costs only time."""

    def __init__(self, out: Path, index: int) -> None:
        self._path = state_path(out, "memos", f"{index:05d}.json")
        self._used: dict[str, tuple[Stamp, str]] = {}

    @cached_property
    def _stored(self) -> dict[str, tuple[Stamp, str]]:
        with suppress(OSError, DamagedStateError):
            return read_sealed(self._path, dict[str, tuple[Stamp, str]])
        return {}

    def recall(self, question: str, path: str) -> str | None:
        """The answer, if the file has not been touched since it was found."""
        key = f"{question} {path}"
        known = self._used.get(key) or self._stored.get(key)
        if known is None or known[0] != stamp_of(path):
            return None
        self._used[key] = known
        return known[1]

    def answer(self, question: str, path: str, find: Callable[[], str]) -> str:
        if (answer := self.recall(question, path)) is None:
            stamp, answer = stamp_of(path), find()
            self._used[f"{question} {path}"] = stamp, answer
        return answer

    def checksum(self, path: str, portion: Portion | None = None) -> str:
        question = f"bytes {portion.first_byte}-{portion.end_byte}" if portion else "checksum"
        return self.answer(question, path, lambda: checksum_of(path, portion))

    def save(self) -> None:
        if self._used and not self._used.items() <= self._stored.items():
            # Whoever may only read the run can still ask for its status.
            with suppress(OSError, UnicodeError), replacing(self._path) as temporary:
                temporary.write_bytes(seal(self._stored | self._used))
