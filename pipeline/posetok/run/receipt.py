"""A shard's receipt: what its records depend on, how that has changed, and how good they are."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError, UsageError
from posetok.pose.track import TrackId
from posetok.readers.registry import reader_for, track_suffix
from posetok.readers.side_files import side_sources
from posetok.run.plan import Job, PlannedInput, Portion, Stamp, digest, stamp_of
from posetok.store.output import despite_stale, file_checksum

Checksum = Callable[[str, Portion | None], str]
# By its kind and the track that it bears on, what each entry is today: a file, or a value.
Entries = dict[tuple[str, str], Path | str]

STATE_FORMAT = 2
# Kinds of finding. Nothing is known of a missing file, or of side files whose folder is unseen.
CHANGED, MISSING, UNSEEN = "changed_input", "missing_input", "unseen"
IN_THE_WAY = "was there before the run, and differs from what its input gives"
CORRECTED = "a corrected reader reads it differently"
_CHANGES = {
    "input": "",
    "reader": CORRECTED,
    "source": "its [[sources]] table changed",
    "exclude": "input.exclude changed for one of its videos",
    "fps": "its entry in the fps table changed",
}
KEPT = "the records are kept until it is restored, or --prune is given"
_FOOTER_BYTES = 2**16
WORST_WINDOWS = 20
LISTED_VIDEOS = 10
# Bin b of a histogram ends at 10 * (exp((b + 1) / 100) - 1) mm: 0.3 mm wide at 20 mm, 1% far out.
_BINS = 800


class Dependency(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One thing that an input's records were made from."""

    kind: str  # "input", "reader", "source", "exclude", or a kind of side file
    track: str  # that it bears on; "" for all of the input's
    value: str  # a file's checksum, or the thing itself
    stamp: Stamp | None = None  # a file's, which spares reading it again
    path: str = ""  # a side file's


class Video(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What became of one track. One that is `kept` fails now, and has its earlier records."""

    outcome: Literal["done", "empty", "failed", "kept", "excluded"]
    source: str = ""  # the name under which reports and exports count it
    suffix: str = ""  # as in its TrackId
    error: str = ""


class InputResult(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    needs: list[Dependency] = []  # its records are stale when an entry differs
    videos: dict[str, Video] = {}
    error: str = ""  # of the file as a whole
    warnings: list[str] = []
    rows: tuple[int, int] | None = None  # if it is a portion of its file

    @property
    def errors(self) -> dict[str, str]:
        """By track, or under "" for the file."""
        if self.error:
            return {"": self.error}
        return {name: video.error for name, video in self.videos.items() if video.error}

    def named(self, *outcomes: str) -> list[str]:
        return [name for name, video in self.videos.items() if video.outcome in outcomes]

    def tracks(self) -> list[TrackId]:
        return [TrackId(n.removesuffix(v.suffix), v.suffix) for n, v in self.videos.items()]


class Output(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str  # relative to the output folder
    size: int
    mtime_ns: int
    checksum: str
    records: int


class Receipt(msgspec.Struct):
    """The only truth about what is complete."""

    recipe: str
    inputs: list[InputResult]
    outputs: list[Output]
    counts: dict[str, int]
    quality: msgspec.Raw  # a quality.ErrorMeter; only reports pay for decoding it
    log: str = ""  # absolute, or relative to the output folder
    format: int = STATE_FORMAT  # that it was written in

    def covers(self, members: list[PlannedInput]) -> bool:
        return [(r.id, r.rows) for r in self.inputs] == [(m.id, m.rows) for m in members]


class Finding(msgspec.Struct, frozen=True):
    """One thing that is wrong with a run, as `check` lists it."""

    kind: str
    subject: str  # a path, or a shard
    detail: str = ""


def checksum_of(path: str, portion: Portion | None = None) -> str:
    """Of a portion, only its own row groups and the file's end, so that shards share the cost."""
    if not S_ISREG((stat := os.stat(path)).st_mode):
        raise DataError(f"{path} is not a regular file. Remove it")
    if portion is None:
        return file_checksum(path)
    footer = file_checksum(path, max(0, stat.st_size - _FOOTER_BYTES))
    return file_checksum(path, portion.first_byte, portion.end_byte) + footer


def input_entries(job: Job, member: PlannedInput) -> Entries:
    """Those of a whole input, beside the file itself."""
    entries: Entries = {}
    if job.stage.reads == "tracks":
        source, name = job.source_of(member), os.path.basename(member.path)
        if track_suffix(name):
            entries["reader", ""] = str(reader_for(name, source.settings.preset).version)
        if source.table:
            entries["source", ""] = digest(source.table)
    return entries


def track_entries(job: Job, member: PlannedInput, track: TrackId) -> Entries:
    """Raises DataError or UsageError if a table or folder of side files is out of reach."""
    if job.config.input.excludes(track.name, track.video):
        return {("exclude", track.name): "excluded"}
    settings = job.source_of(member).settings
    sides = side_sources(track, settings) if job.stage.reads == "tracks" else {}
    if "presence" in sides and not settings.require_presence:
        sides["presence"] = sides["presence"] or "optional"
    return {(kind, track.name): side or "" for kind, side in sides.items()}


def recorded(entries: Entries) -> Iterator[Dependency]:
    """Take them before the read, so that an edit during it leaves the receipt out of date."""
    for key, value in entries.items():
        if isinstance(value, str):
            yield Dependency(*key, value)
        else:
            stamp = stamp_of(path := str(value))
            yield Dependency(*key, checksum_of(path), stamp, path)


def is_same_file(
    stored: Dependency, path: str, portion: Portion | None, checksum: Checksum = checksum_of
) -> bool:
    """Raises OSError if the file cannot be reached, as then nothing is known."""
    if not stored.stamp:
        return False
    if (stamp := stamp_of(path)) == stored.stamp:
        return True
    is_comparable = stamp[0] == stored.stamp[0] and os.path.isfile(path)
    return is_comparable and checksum(path, portion) == stored.value


def changes(
    job: Job, member: PlannedInput, result: InputResult, checksum: Checksum
) -> Iterator[Finding]:
    """How what an input's records were made from differs from what is there today."""
    stored = {(need.kind, need.track): need for need in result.needs}
    if not stored or not job.inputs_here:
        return
    today = {("input", ""): Path(member.path)} | input_entries(job, member)
    for track in result.tracks():
        try:
            today |= track_entries(job, member, track)
        except (DataError, UsageError) as error:
            if not result.videos[track.name].error:
                yield Finding(UNSEEN, member.path, str(error))
            stored = {key: need for key, need in stored.items() if need.track != track.name}
    differing = []
    for key in today | stored:
        kind, old, new = key[0], stored.get(key), today.get(key)
        if old and isinstance(new, Path):
            path, portion = str(new), member.portion if kind == "input" else None
            try:
                if not despite_stale(partial(is_same_file, old, path, portion, checksum)):
                    differing.append(kind)
            except OSError as error:
                is_gone = isinstance(error, FileNotFoundError)
                cause = "it is gone" if is_gone else f"it cannot be read: {error.strerror}"
                yield Finding(MISSING, path, f"{cause}; {KEPT}")
        elif old and old.path and new is not None and not job.prune:
            yield Finding(MISSING, old.path, f"its {kind} file is gone; {KEPT}")
        elif not old or old.path or old.value != new:
            differing.append(kind)
    for kind in differing[:1]:
        yield Finding(CHANGED, member.path, _CHANGES.get(kind, f"its {kind} file changed"))


class WorstWindow(NamedTuple):
    error_mm: float
    video_id: str
    window_id: int
    joint: int
    input_id: str  # the plan's input that holds the video


class Standout(NamedTuple):
    """A video that has much of something."""

    amount: float
    video_id: str
    input_id: str


class ErrorMeter(msgspec.Struct):
    """Adds up errors, from windows or from receipts. A sampled window counts for many."""

    measured_windows: int = 0
    # Arrays with a row for each joint. A receipt holds them as lists, without trailing zeros.
    sums_mm: Any = 0
    worst_mm: Any = 0
    histograms: Any = 0
    worst_windows: list[WorstWindow] = []
    end_to_end: "ErrorMeter | None" = None  # against the source, not the clean pose
    # The videos with the most "tokens_per_window", and the most of each kind of loss.
    standouts: dict[str, list[Standout]] = {}

    def add(
        self,
        errors_mm: NDArray[np.float32],
        owners: Sequence[tuple[str, str, int, str]],
        weight: int,
        source_errors_mm: NDArray[np.float32] | None = None,
    ) -> None:
        """Errors are (N, W, J), NaN where unseen. An owner is (input, video, window_id, source)."""
        is_seen, joints = ~np.isnan(errors_mm), errors_mm.shape[2]
        is_same = source_errors_mm is errors_mm and is_seen.any(axis=(1, 2)).all()
        errors_mm = np.where(is_seen, errors_mm, np.float32(0))
        bins = np.minimum(100 * np.log1p(errors_mm / 10), _BINS - 1).astype(np.intp)
        counts = np.bincount((bins + np.arange(joints) * _BINS)[is_seen], minlength=joints * _BINS)
        peaks, worst = errors_mm.max(axis=1), []
        for row in np.argsort(-peaks.max(axis=1), kind="stable")[:WORST_WINDOWS].tolist():
            input_id, video_id, window_id, _ = owners[row]
            error, joint = float(peaks[row].max()), int(peaks[row].argmax())
            worst.append(WorstWindow(error, video_id, window_id, joint, input_id))
        sums = weight * errors_mm.sum(axis=(0, 1), dtype=np.float64)
        histograms = weight * counts.reshape(joints, _BINS)
        self.merge(batch := ErrorMeter(len(peaks), sums, peaks.max(axis=0), histograms, worst))
        if is_same:
            self.merge(ErrorMeter(end_to_end=batch))
        elif source_errors_mm is not None and np.isfinite(source_errors_mm).any():
            known = np.flatnonzero(np.isfinite(source_errors_mm).any(axis=(1, 2))).tolist()
            self.end_to_end = self.end_to_end or ErrorMeter()
            self.end_to_end.add(source_errors_mm[known], [owners[row] for row in known], weight)

    def add_standouts(self, name: str, videos: list[Standout]) -> None:
        ranked = sorted(self.standouts.get(name, []) + videos, key=lambda video: -video.amount)
        self.standouts[name] = ranked[:LISTED_VIDEOS]

    def merge(self, other: "ErrorMeter") -> None:
        for name, videos in other.standouts.items():
            self.add_standouts(name, videos)
        if other.measured_windows:
            self.measured_windows += other.measured_windows
            self.sums_mm = np.add(self.sums_mm, other.sums_mm)
            self.worst_mm = np.maximum(self.worst_mm, other.worst_mm)
            self.histograms += np.zeros((len(other.histograms), _BINS), np.int64)
            for own, counts in zip(self.histograms, other.histograms, strict=True):
                own[: len(counts)] += np.asarray(counts, np.int64)
            ranked = sorted(self.worst_windows + other.worst_windows, key=lambda w: -w.error_mm)
            self.worst_windows = ranked[:WORST_WINDOWS]
        if other.end_to_end:
            self.end_to_end = self.end_to_end or ErrorMeter()
            self.end_to_end.merge(other.end_to_end)

    def summary(self, joint: int | None = None) -> dict[str, float] | None:
        """For one joint or all of them, if any was measured. p99 is the upper edge of its bin."""
        rows = slice(None) if joint is None else slice(joint, joint + 1)
        if not self.measured_windows or not self.histograms[rows].any():
            return None
        cumulative, worst = self.histograms[rows].sum(axis=0).cumsum(), self.worst_mm[rows].max()
        p99_bin = np.searchsorted(cumulative, 0.99 * cumulative[-1])
        p99 = worst if p99_bin == _BINS - 1 else min(worst, 10 * np.expm1((p99_bin + 1) / 100))
        mean = self.sums_mm[rows].sum() / cumulative[-1]
        return {"mean_mm": float(mean), "p99_mm": float(p99), "worst_mm": float(worst)}

    def stored(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(self, enc_hook=_as_lists))


def _as_lists(array: NDArray) -> list:
    return array.tolist() if array.ndim == 1 else [np.trim_zeros(row, "b") for row in array]
