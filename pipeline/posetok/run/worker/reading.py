"""Reads one input through its stage, and notes what exactly was read."""

import errno
from collections.abc import Iterator
from pathlib import Path

from posetok.errors import DataError, PosetokError
from posetok.pose.track import Frames, Tally, Track, TrackId, Windows
from posetok.readers.side_fingerprint import SideFingerprint, side_fingerprint
from posetok.run.job import Job
from posetok.run.state.files import file_checksum
from posetok.run.state.fingerprints import Fingerprint
from posetok.run.state.plan import PlannedInput
from posetok.run.state.receipts import InputResult


class OutOfReachError(DataError):
    """The input could not be read this time, which says nothing about what it holds."""


def read_input(
    job: Job, member: PlannedInput, tally: Tally, result: InputResult
) -> Iterator[Frames | Windows]:
    """Errors in reading are the input's; those in the caller's writing never pass through here."""
    path, portion, own = member.path, member.portion, TrackId(member.id)
    sides: dict[TrackId, SideFingerprint] = {}

    def met(item: Track | Frames | Windows) -> Track | Frames | Windows:
        track = item.id if isinstance(item, Track) else TrackId(item.video_id)
        if track not in sides:
            sides[track] = own_sides if track == own else _sides(job, track)
        return item

    try:
        fingerprint = Fingerprint.of(path, portion)
        if portion and portion.cut_from[:2] != (fingerprint.size, fingerprint.mtime_ns):
            raise PosetokError(
                f"{path} changed after it was cut into shards. Run the command again"
            )
        # Taken before the read, so that an edit during it leaves the receipt out of date.
        own_sides = _sides(job, own)
        items = job.stage.read(Path(path), member.id, job.config, tally, member.rows)
        yield from job.stage.apply(map(met, items), job.config, tally)
        if not fingerprint.matches(path, portion):
            raise DataError("it changed while it was being read. Run again once it is complete")
    except MemoryError:
        raise OutOfReachError(
            "reading it takes more memory than there is. Give the job more, or split the file"
        ) from None
    except OSError as error:
        if error.errno == errno.ESTALE:
            raise  # It passes, and the executor tries again.
        cause = error.strerror or error
        raise OutOfReachError(
            f"cannot be read ({cause}). Restore it, or leave it out with --prune"
        ) from error
    if not sides and not portion:
        sides[own] = own_sides
    result.fingerprint, result.reader = fingerprint, job.stage.reader_version(path)
    result.videos = dict(sorted((track.name, side) for track, side in sides.items()))
    people = {track.name: track.video for track in sides if track.suffix}
    result.people = people if people or len(sides) > 1 else None


def _sides(job: Job, track: TrackId) -> SideFingerprint:
    if job.stage.reads != "tracks":
        return ""
    return side_fingerprint(track, job.config.source, file_checksum)
