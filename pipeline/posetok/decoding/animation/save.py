"""Motion to a file, in the format that its suffix names."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from posetok.body.body import FPS
from posetok.decoding.animation import gif
from posetok.decoding.animation.motion import Motion
from posetok.decoding.animation.trc import write_trc
from posetok.errors import DataError

Gaps = Literal["hold", "split"]


def write_npy_header(file: BinaryIO, shape: tuple[int, ...]) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _write_npy(path: Path, motion: Motion) -> None:
    with path.open("wb") as file:
        write_npy_header(file, (motion.frames, *motion.poses.shape[1:]))
        file.writelines(motion.at(ids).data for ids in motion.blocks())


def _write_bvh(path: Path, motion: Motion) -> None:
    from posetok.decoding.animation.bvh import write_bvh  # scipy is slow to import

    write_bvh(path, motion)


def _write_video(path: Path, motion: Motion) -> None:
    from posetok.decoding.animation.video import write_video

    write_video(path, motion)


def _write_gif(path: Path, motion: Motion) -> None:
    """From the first pose on, since it holds only the opening seconds."""
    ids = motion.frame_ids[0] + np.rint(np.arange(gif.MAX_FRAMES) * motion.fps / FPS).astype(int)
    ids = ids[ids < motion.frames]
    captions = [f"{seconds:.1f} s" for seconds in ids / motion.fps]
    gif.animate(path, {"decoded": motion.at(ids)}, "+y", captions, motion.body)


WRITERS: dict[str, Callable[[Path, Motion], None]] = {
    ".npy": _write_npy,
    ".bvh": _write_bvh,
    ".trc": write_trc,
    ".mp4": _write_video,
    ".gif": _write_gif,
}


def parts(path: Path, motion: Motion, gaps: Gaps | None) -> Iterator[tuple[Path, Motion]]:
    """What goes into which file. The pieces of a split motion are named by their first frames."""
    if not len(motion.poses):
        raise DataError("no frame has a pose")
    if gaps != "split":
        # BVH has no way to mark a missing joint.
        yield path, motion.held() if gaps or path.suffix.lower() == ".bvh" else motion
        return
    for start, piece in motion.split():
        is_all = piece.frames == motion.frames
        yield path if is_all else path.with_stem(f"{path.stem}.{start:06d}"), piece
