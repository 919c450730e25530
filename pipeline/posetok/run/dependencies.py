"""What an input's records depend on. They are stale when an entry of that one list differs."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from stat import S_ISREG

from posetok.errors import DataError, UsageError
from posetok.pose.track import TrackId
from posetok.readers.registry import reader_for, track_suffix
from posetok.readers.side_files import side_sources
from posetok.run.plan import Dependency, InputResult, Job, PlannedInput, Portion, digest, stamp_of
from posetok.store.atomic import despite_stale, file_checksum

Checksum = Callable[[str, Portion | None], str]
# A kind, the track that it bears on, and what it is today: a file, or a value.
Entry = tuple[str, str, Path | str]

CORRECTED = "a corrected reader reads it differently"
_CHANGES = {
    "input": "",
    "reader": CORRECTED,
    "source": "its [[sources]] table changed",
    "exclude": "input.exclude changed for one of its videos",
    "fps": "its entry in the fps table changed",
}
_FOOTER_BYTES = 2**16


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run, as `check` lists it."""

    kind: str
    subject: str  # a path, or a shard
    detail: str = ""


def checksum_of(path: str, portion: Portion | None = None) -> str:
    """Of a portion, only its own row groups and the file's end, so that shards share the cost."""
    if not S_ISREG((stat := os.stat(path)).st_mode):
        raise DataError("not a regular file. Remove it from the inputs")
    if portion is None:
        return file_checksum(path)
    footer = file_checksum(path, max(0, stat.st_size - _FOOTER_BYTES))
    return file_checksum(path, portion.first_byte, portion.end_byte) + footer


def input_entries(job: Job, member: PlannedInput) -> Iterator[tuple[str, str, str]]:
    """Those of a whole input, beside the file itself."""
    if job.stage.reads != "tracks":
        return
    source, name = job.source_of(member), os.path.basename(member.path)
    if track_suffix(name):
        yield "reader", "", str(reader_for(name, source.settings.preset).version)
    if source.table:
        yield "source", "", digest(source.table)


def track_entries(job: Job, member: PlannedInput, track: TrackId) -> Iterator[Entry]:
    """Raises DataError or UsageError if a table or folder of side files is out of reach."""
    if job.config.input.excludes(track.name, track.video):
        yield "exclude", track.name, "excluded"
    elif job.stage.reads == "tracks":
        settings = job.source_of(member).settings
        for kind, side in side_sources(track, settings).items():
            is_optional = kind == "presence" and not settings.require_presence
            yield kind, track.name, side or ("optional" if is_optional else "")


def input_dependency(member: PlannedInput) -> Dependency:
    stamp = stamp_of(member.path)
    return Dependency("input", "", checksum_of(member.path, member.portion), stamp)


def recorded(entries: Iterable[Entry]) -> Iterator[Dependency]:
    """Take them before the read, so that an edit during it leaves the receipt out of date."""
    for kind, track, value in entries:
        if isinstance(value, str):
            yield Dependency(kind, track, value)
            continue
        try:
            stamp = stamp_of(path := str(value))
            yield Dependency(kind, track, checksum_of(path), stamp, path)
        except (OSError, DataError) as error:
            cause = getattr(error, "strerror", "not a regular file")
            message = f"the {kind} file {value} cannot be read ({cause}). Restore it"
            raise DataError(message) from error


def is_same_file(
    stored: Dependency, path: str, portion: Portion | None, checksum: Checksum = checksum_of
) -> bool:
    """Raises OSError if the file cannot be reached, as then nothing is known."""
    if not stored.stamp:
        return False
    if (stamp := stamp_of(path)) == stored.stamp:
        return True
    try:
        return stamp[0] == stored.stamp[0] and checksum(path, portion) == stored.value
    except DataError:
        return False


@dataclass
class Review:
    """How what a shard's records were made from compares with what is there today."""

    changed: list[Finding] = field(default_factory=list)
    missing: list[Finding] = field(default_factory=list)  # out of reach, so nothing is known
    vanished_sides: set[str] = field(default_factory=set)  # those of them that may be deleted
    unseen: str = ""  # why the fps table or a whole folder of side files cannot be read

    def add(self, job: Job, member: PlannedInput, result: InputResult, checksum: Checksum) -> None:
        stored = {(each.kind, each.track): each for each in result.needs}
        if not stored or not job.inputs_here:
            return
        today: dict[tuple[str, str], Path | str] = {("input", ""): Path(member.path)}
        today |= {(kind, track): value for kind, track, value in input_entries(job, member)}
        for track in result.tracks():
            try:
                today |= {entry[:2]: entry[2] for entry in track_entries(job, member, track)}
            except (DataError, UsageError) as error:
                if not result.videos[track.name].error:
                    self.unseen = str(error)
                stored = {key: each for key, each in stored.items() if key[1] != track.name}
        differing = [
            kind
            for kind, track in today | stored
            if self._differs(
                job, member, kind, stored.get((kind, track)), today.get((kind, track)), checksum
            )
        ]
        if differing:
            detail = _CHANGES.get(differing[0], f"its {differing[0]} file changed")
            self.changed.append(Finding("changed_input", member.path, detail))

    def _differs(
        self,
        job: Job,
        member: PlannedInput,
        kind: str,
        stored: Dependency | None,
        today: Path | str | None,
        checksum: Checksum,
    ) -> bool:
        if stored is None or today is None:
            return True
        if isinstance(today, Path):
            path, portion = (member.path, member.portion) if kind == "input" else (str(today), None)
            try:
                return not despite_stale(partial(is_same_file, stored, path, portion, checksum))
            except OSError as error:
                gone = isinstance(error, FileNotFoundError)
                self._miss(path, "it is gone" if gone else f"it cannot be read: {error.strerror}")
                return False
        if stored.path and stored.path not in job.deleted_sides:
            self._miss(stored.path, f"its {kind} file is gone")
            self.vanished_sides.add(stored.path)
            return False
        return bool(stored.path) or stored.value != today

    def _miss(self, path: str, cause: str) -> None:
        kept = "the records are kept until it is restored, or --prune is given"
        self.missing.append(Finding("changed_input", path, f"{cause}; {kept}"))
