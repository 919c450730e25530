"""What `posetok decode` writes and says."""

import io
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, Literal, get_args

import numpy as np

from posetok.body.body import FPS
from posetok.body.rig import METRES_PER_UNIT, Units
from posetok.body.rotations import Array
from posetok.codec.decoder import Decoded
from posetok.decoding.glb import Character, write_figure
from posetok.decoding.motion import Motion
from posetok.decoding.pictures import MAX_FRAMES, trunk_axis, write_gif, write_video
from posetok.decoding.rigs import write_bvh, write_qpos, write_smpl
from posetok.decoding.sources import STANDARD_INPUT, token_sources
from posetok.decoding.timeline import Decoding, motions
from posetok.errors import DataError, UsageError
from posetok.pose.track import Axis
from posetok.store.blocks import check_file_name, record_stem
from posetok.store.output import Output, writing
from posetok.wording import counted

Gaps = Literal["hold", "split"]
Paths = Collection[Path]

SUFFIXES = (".npy", ".bvh", ".trc", ".glb", ".npz", ".csv", ".mp4", ".gif")
_RIGGED = (".bvh", ".glb", ".npz", ".csv")  # These have no way to mark a missing joint.
_PLAYED = (".bvh", ".glb", ".mp4")  # These are watched, and the others compared row by row.
_LEAD_IN_SECONDS = 1
_SHOWN_LINES = 20


@dataclass(frozen=True)
class Destination:
    """A file, or a folder of files with this `suffix`, and how motion is written there."""

    path: Path
    suffix: str
    is_folder: bool = False
    gaps: Gaps | None = None
    units: Units | None = None
    onto: Path | None = None
    quaternion: str | None = None

    def __post_init__(self) -> None:
        if self.gaps not in (None, *get_args(Gaps)):
            raise UsageError(f"gaps must be 'hold', 'split' or None, got {self.gaps!r}")
        if self.units not in (None, *METRES_PER_UNIT):
            raise UsageError(f"units must be {', '.join(METRES_PER_UNIT)}, got {self.units!r}")
        if self.units not in (None, "m") and self.suffix not in (".bvh", ".trc"):
            raise UsageError(f"--units is for .bvh and .trc. A {self.suffix} is in metres")
        if self.quaternion not in (None, "xyzw", "wxyz"):
            raise UsageError(f"quaternion must be xyzw or wxyz, got {self.quaternion!r}")
        if self.onto and (self.suffix, self.onto.suffix.lower()) != (".glb", ".glb"):
            raise UsageError("--onto takes a .glb and writes a .glb")

    @cached_property
    def _character(self) -> Character | None:
        return Character(self.onto) if self.onto else None

    def pieces(self, name: str, motion: Motion) -> Iterator[tuple[Path, Motion]]:
        """What goes into which file. Split pieces are named by their first frames."""
        path = self.path
        if self.is_folder:
            check_file_name(name, self.suffix)
            path /= name + self.suffix
        if self.gaps == "split":
            for start, piece in motion.whole().split():
                is_all = piece.frames == motion.frames
                yield path if is_all else path.with_stem(f"{path.stem}.{start:06d}"), piece
            return
        if not self.gaps and self.suffix in _PLAYED:
            first = int(motion.frame_ids[0])
            motion = replace(motion, first=first * (first > _LEAD_IN_SECONDS * motion.fps))
        if not self.gaps and self.suffix == ".mp4":
            motion = replace(motion, frames=int(motion.frame_ids[-1]) + 1)
        yield path, replace(motion, holds=bool(self.gaps) or self.suffix in _RIGGED)

    def write(self, path: Path, motion: Motion) -> tuple[str, ...]:
        """Give the names of the body's joints that the file cannot show."""
        if self._character:
            return self._character.write(path, motion)
        if motion.holds and self.suffix not in _RIGGED:
            motion = motion.filled()
        writers: dict[str, Callable[[Path, Motion], None]] = {
            ".npy": _write_npy,
            ".trc": partial(_write_trc, units=self.units or "m"),
            ".bvh": partial(write_bvh, metres=self.units and METRES_PER_UNIT[self.units]),
            ".glb": write_figure,
            ".npz": write_smpl,
            ".csv": partial(write_qpos, quaternion=self.quaternion),
            ".mp4": write_video,
            ".gif": write_gif,
        }
        writers[self.suffix](path, motion)
        return ()


def _write_npy_header(file: BinaryIO, rows: int, like: Array) -> None:
    header = {"descr": like.dtype.str, "fortran_order": False, "shape": (rows, *like.shape[1:])}
    np.lib.format.write_array_header_1_0(file, header)


def _write_npy(path: Path, motion: Motion) -> None:
    with path.open("wb") as file:
        _write_npy_header(file, motion.frames, motion.places)
        file.writelines(motion.at(ids).data for ids in motion.blocks())


def _write_trc(path: Path, motion: Motion, units: Units) -> None:
    """For OpenSim: a marker for each joint, with +y up. A missing one is NaN."""
    joints, rate = motion.body.joints, f"{motion.fps:.10g}"
    stated = {
        **{"DataRate": rate, "CameraRate": rate, "NumFrames": motion.frames},
        **{"NumMarkers": len(joints), "Units": units, "OrigDataRate": rate},
        **{"OrigDataStartFrame": 1, "OrigNumFrames": motion.frames},
    }
    header = [
        ["PathFileType", "4", "(X/Y/Z)", "posetok.trc"],
        list(stated),
        list(map(str, stated.values())),
        ["Frame#", "Time", *(cell for joint in joints for cell in (joint, "", ""))],
        ["", "", *(f"{axis}{n}" for n in range(1, len(joints) + 1) for axis in "XYZ")],
        [],
    ]
    line = "%d" + "\t%.6f" * (1 + 3 * len(joints)) + "\n"
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines("\t".join(cells) + "\n" for cells in header)
        for ids in motion.blocks():
            markers = motion.at(ids).reshape(len(ids), -1) / METRES_PER_UNIT[units]
            rows = np.column_stack([ids + 1, ids / motion.fps, markers])
            file.writelines((line % tuple(row)).replace("nan", "NaN") for row in rows.tolist())


@dataclass
class Summary:
    """What `posetok decode` has to say once it has finished."""

    windows: int = 0
    frames: int = 0
    joints: int = 0
    valid_windows: int = 0
    valid_joints: int = 0
    problems: int = 0
    first_problems: list[str] = field(default_factory=list)
    windows_by_fps: Counter[int] = field(default_factory=Counter)
    trunks: Counter[Axis] = field(default_factory=Counter)  # windows, by the axis of their trunk
    notes: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)

    def add(self, batch: Decoded, video_id: str | None = None) -> None:
        self.windows += len(batch)
        self.frames = batch.shape[1]
        self.joints += batch.valid.size
        self.valid_windows += int(batch.valid.all(axis=1).sum())
        self.valid_joints += int(batch.valid.sum())
        self.windows_by_fps.update(batch.fps.tolist())
        self.problems += len(batch.problems)
        prefix = "" if video_id is None else f"video {video_id!r}: "
        room = _SHOWN_LINES - len(self.first_problems)
        self.first_problems += [f"{prefix}{problem}" for problem in batch.problems[:room]]
        # Tokens that travel are upright by their grammar, and others may not be.
        if not batch.grammar.continues and batch.valid.all(axis=1).any():
            self.trunks[trunk_axis(batch.poses[:, 0], batch.body)] += len(batch)

    def require_a_pose(self) -> None:
        if not self.valid_joints:
            reason = self.first_problems[0] if self.problems else "it has no records"
            raise DataError(f"no pose could be decoded: {reason}")

    def doubt_up(self, up: Axis) -> None:
        if self.trunks and (likely := self.trunks.most_common(1)[0][0]) != up:
            posture = "hangs downward" if likely[1] == up[1] else "lies on its side or back"
            advice = f"If the person was upright, give --up {likely}"
            self.notes.insert(0, f"with {up} up, the body {posture}. {advice}")

    def warnings(self) -> list[str]:
        # A stack of windows cannot say that some of its rows run at another rate.
        rates = [
            f"{count:,} of {self.windows:,} windows are at {fps} fps, and not resampled to {FPS}"
            for fps, count in sorted(self.windows_by_fps.items())
            if fps not in (0, FPS)
        ]
        notes = list(dict.fromkeys(self.notes))
        return (
            _shortened(self.first_problems, self.problems) + rates + _shortened(notes, len(notes))
        )

    def __str__(self) -> str:
        return (
            f"{counted(self.windows, 'window')} of {self.frames} frames; "
            f"valid: {self.valid_windows:,} ({self.valid_windows / self.windows:.1%}), "
            f"and {self.valid_joints:,} of {self.joints:,} joints; problems: {self.problems:,}"
        )


def _shortened(lines: list[str], total: int) -> list[str]:
    more = total - _SHOWN_LINES
    return lines[:_SHOWN_LINES] + ([f"and {more:,} more"] if more > 0 else [])


class Files:
    """Those of one destination. They appear when `stack` closes without an error."""

    def __init__(
        self, to: Destination, stack: ExitStack, notes: list[str], overwrite: bool, sources: Paths
    ) -> None:
        folder = to.path if to.is_folder else to.path.parent
        job = " ".join(sorted(map(str, {to.path, *sources})))
        self.output = stack.enter_context(Output(folder, "decode", overwrite, job, sources))
        self.to, self.paths, self._notes = to, dict[Path, None](), notes
        self._frames = self._held = self._partial = 0

    def add(self, name: str, motion: Motion) -> None:
        self._partial += int((motion.seen != motion.seen.any(axis=0)).any(axis=1).sum())
        for path, piece in self.to.pieces(name, motion):
            if path in self.paths:
                raise DataError(f"two videos would both be written to {path}. Decode them apart")
            self.paths[path] = None
            with self.output.file(path) as temporary:
                if unmatched := self.to.write(temporary, piece):
                    self._notes.append(f"{self.to.onto} has no joint for {', '.join(unmatched)}")
            if piece.first:
                seconds = piece.first / piece.fps
                self._notes.append(
                    f"{path} starts at the first pose, {seconds:.2f} s into the video"
                )
            self._frames += piece.frames - piece.first
            self._held += (piece.frames - piece.first - len(piece.seen)) * piece.holds

    def finish(self) -> str:
        """What was written."""
        if self._held:
            self._notes.append(
                f"{self._held:,} of {self._frames:,} frames in {self.to.path} are gaps, and hold "
                "the last pose. --gaps split writes a file for each unbroken stretch"
            )
        if self._partial and (self.to.gaps or self.to.suffix in _RIGGED):
            fate = "leaves out" if self.to.gaps == "split" else "holds a joint's last pose in"
            frames = counted(self._partial, "half-seen frame")
            self._notes.append(f"{self.to.path} {fate} {frames}")
        if self.to.is_folder:
            return f"{counted(len(self.paths), 'file')} in {self.to.path}"
        first, more = min(self.paths), len(self.paths) - 1
        return f"{first} and {more:,} more" if more else str(first)


def write_timelines(
    path: Path, how: Decoding, destinations: Sequence[Destination], overwrite: bool, kept: Paths
) -> Summary:
    """One video is in memory at a time. No file appears unless all of `path` can be decoded."""
    summary = Summary()
    stem = "decoded" if path == STANDARD_INPUT else record_stem(path.name, "tokens") or path.stem
    with token_sources(path, how.strict) as sources, ExitStack() as stack:
        videos = motions(sources, how, summary.add)
        first_two = list(islice(videos, 2))
        # Several cannot share one file, so its name without the suffix becomes a folder.
        destinations = [
            replace(to, path=to.path.with_suffix(""), is_folder=True)
            if len(first_two) > 1 and not to.is_folder
            else to
            for to in destinations
        ]
        writers = [Files(to, stack, summary.notes, overwrite, kept) for to in destinations]
        for name, motion in chain(first_two, videos):
            if not len(motion.seen):
                summary.notes.append(f"{name or stem} has no pose, and so no file")
                continue
            for writer in writers:
                writer.add(name or stem, motion)
        summary.require_a_pose()
        if not all(writer.paths for writer in writers):
            raise DataError("no frame has a pose")
        summary.written += [writer.finish() for writer in writers]
    return summary


def write_stack(
    path: Path, how: Decoding, array: Path | None, gif: Path | None, overwrite: bool, kept: Paths
) -> Summary:
    """Every window in one `.npy`, a batch at a time. Nothing appears unless all can be decoded."""
    summary, opening, npy, kinds = Summary(), [], None, set[object]()
    with token_sources(path, how.strict) as sources, ExitStack() as stack:
        if array:
            temporary = stack.enter_context(writing(array, "decode", overwrite, kept))
            npy = stack.enter_context(temporary.open("wb"))
            summary.written.append(str(array))
        for batch in how.batches(sources):
            if gif and summary.windows * summary.frames < MAX_FRAMES:
                opening.append(batch.poses[np.arange(batch.shape[1]) < batch.real_frames[:, None]])
            summary.add(batch)
            if npy:
                if len(kinds := kinds | {batch.dtype}) > 1:
                    raise DataError("only some of it is too far away for float32. Give --timeline")
                npy.seek(0)  # numpy pads the header so that the first axis can grow in place.
                _write_npy_header(npy, summary.windows, batch)
                npy.seek(0, io.SEEK_END)
                npy.write(batch.poses.data)
        summary.require_a_pose()
        if gif:
            poses = how.upright(np.concatenate(opening)[:MAX_FRAMES])
            with writing(gif, "decode", overwrite, kept) as temporary:
                write_gif(temporary, Motion.of(batch.body, FPS, poses))
            summary.written.append(f"{gif}, with the first {len(poses)} frames")
    return summary
