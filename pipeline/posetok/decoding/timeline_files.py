"""`posetok decode --timeline`: a file for each video."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from posetok.decoding.animation.motion import Motion
from posetok.decoding.animation.save import WRITERS, Gaps, parts
from posetok.decoding.sources import STANDARD_INPUT, token_sources
from posetok.decoding.summary import Summary
from posetok.decoding.timeline import Decoding, motions
from posetok.decoding.upright import up_hint
from posetok.errors import DataError
from posetok.run.worker.sinks import check_file_name
from posetok.store.atomic import replacing
from posetok.store.blocks import record_stem
from posetok.wording import counted


@dataclass(frozen=True)
class Destination:
    """A file, or a folder of files with this `suffix`."""

    path: Path
    suffix: str
    is_folder: bool = False
    gaps: Gaps | None = None

    def among_several(self) -> "Destination":
        """The videos cannot share one file, so its name without the suffix becomes a folder."""
        folder = self.path if self.is_folder else self.path.with_suffix("")
        return Destination(folder, self.suffix, True, self.gaps)

    def file(self, video_id: str) -> Path:
        if not self.is_folder:
            return self.path
        check_file_name(video_id, self.suffix)
        return self.path / f"{video_id}{self.suffix}"


def write_timelines(path: Path, how: Decoding, destinations: Sequence[Destination]) -> Summary:
    """One video is in memory at a time. No file appears unless all of `path` can be decoded."""
    summary = Summary()
    stem = "decoded" if path == STANDARD_INPUT else record_stem(path.name, "tokens") or path.stem
    with token_sources(path, how.strict) as sources, ExitStack() as staged:
        videos = motions(sources, how, summary.add)
        first_two = list(islice(videos, 2))
        if len(first_two) > 1:
            destinations = [destination.among_several() for destination in destinations]
        writers = [_Writer(destination, staged, summary) for destination in destinations]
        hints = Counter[str | None]()
        for video_id, motion in chain(first_two, videos):
            hints[up_hint(motion.poses, motion.body, how.up)] += 1
            for writer in writers:
                writer.add(video_id or stem, motion)
        summary.require_a_pose()
        summary.written += [writer.finish() for writer in writers]
    summary.notes[:0] = filter(None, [hints.most_common(1)[0][0]])
    return summary


class _Writer:
    def __init__(self, destination: Destination, staged: ExitStack, summary: Summary) -> None:
        self._to, self._staged, self._notes = destination, staged, summary.notes
        self._files: set[Path] = set()
        self._frames = self._held = 0
        self._refusal = ""

    def add(self, video_id: str, motion: Motion) -> None:
        path = self._to.file(video_id)
        try:
            pieces = list(parts(path, motion, self._to.gaps))
        except DataError as error:  # only where lenient decoding has left too little
            self._refusal = f"{path} was not written: {error}"
            self._notes.append(self._refusal)
            return
        for file, piece in pieces:
            if file in self._files:
                raise DataError(f"two videos would both be written to {file}. Decode them apart")
            self._files.add(file)
            WRITERS[self._to.suffix](self._staged.enter_context(replacing(file)), piece)
            self._frames += piece.frames
            self._held += piece.frames - len(piece.poses) if piece.holds else 0

    def finish(self) -> str:
        """What was written."""
        if not self._files:
            raise DataError(self._refusal)
        if self._held:
            self._notes.append(
                f"{self._held:,} of {self._frames:,} frames in {self._to.path} are gaps, and hold "
                "the last pose. --gaps split writes a file for each unbroken stretch"
            )
        first = min(self._files)
        if self._to.is_folder:
            return f"{counted(len(self._files), 'file')} in {self._to.path}"
        more = len(self._files) - 1
        return f"{first} and {more:,} more" if more else str(first)
