"""`posetok.timeline`, `posetok.timelines` and `posetok.save_motion`."""

import os
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from posetok.body.body import BODIES, FPS
from posetok.codec.decoder import Sources
from posetok.decoding.animation.motion import Motion
from posetok.decoding.animation.save import WRITERS, Gaps, parts
from posetok.decoding.person import person_in
from posetok.decoding.sources import token_sources
from posetok.decoding.timeline import Decoding, checked_rate, motions
from posetok.decoding.upright import stated_up
from posetok.errors import DataError, UsageError
from posetok.pose.geometry import Floats
from posetok.pose.track import Axis, Track
from posetok.store.atomic import replacing

__all__ = ["save_motion", "timeline", "timelines"]

Tokens = Sources | os.PathLike[str]


def timeline(tokens: Tokens, **options: Any) -> Floats:
    """One video's motion as float32 (T, J, 3): metres, +y up, frame t at t / fps seconds.

    `tokens` is whatever `decode` takes. Frames that no window covers are NaN. The options are
    those of `timelines`.
    """
    videos = timelines(tokens, **options)
    with closing(videos):
        if (first := next(videos, None)) is None:
            raise DataError("there are no tokens to decode")
        if second := next(videos, None):
            raise DataError(
                f"the tokens are of several videos, such as {first[0]!r} and {second[0]!r}. "
                "posetok.timelines gives each in turn"
            )
    return first[1]


def timelines(
    tokens: Tokens,
    *,
    fps: float = FPS,
    restore: bool = False,
    restore_from: str | os.PathLike[str] | Track | None = None,
    strict: bool = True,
    window_frames: int | None = None,
    up: Axis | None = None,
) -> Generator[tuple[str | None, Floats], None, None]:
    """Each video's id, or None if the tokens give none, and its `timeline`.

    `restore` gives the source's place, heading, scale and bone lengths. `restore_from` gives
    those of another person: a token file with side columns, a track file, or a track from `read`.
    `up` is the tokens' up axis: by default that of the run that holds the path, or else +y.
    `strict` and `window_frames` are those of `decode`.
    """
    opened: AbstractContextManager[Any] = nullcontext(tokens)
    if isinstance(tokens, os.PathLike):
        opened, up = token_sources(Path(tokens), strict), up or stated_up(Path(tokens))
    person = None
    if restore_from is not None:
        if not isinstance(restore_from, str | os.PathLike | Track):
            raise UsageError(
                "restore_from takes the path of a token file or a track file, or a track from "
                f"posetok.read; got {type(restore_from).__name__}. To restore records from their "
                "own side columns, give restore=True"
            )
        person = person_in(
            restore_from if isinstance(restore_from, Track) else Path(restore_from), {}
        )
    how = Decoding(strict, window_frames, restore, up or "+y", fps, person)
    with opened as sources:
        for video_id, motion in motions(sources, how):
            yield video_id, motion.array()


def save_motion(
    path: str | os.PathLike[str], poses: ArrayLike, *, fps: float = FPS, gaps: Gaps | None = None
) -> list[Path]:
    """Write a `timeline` as .bvh, .trc, .mp4, .gif or .npy, and return the files' paths.

    Where a joint is NaN, `gaps="hold"` repeats the last whole pose, and `gaps="split"` starts a
    new file. By default a .bvh holds, and the others show the gap.
    """
    path = Path(path)
    if (write := WRITERS.get(path.suffix.lower())) is None:
        raise UsageError(f"the name must end in {', '.join(WRITERS)}, got {path}")
    if gaps not in (None, *get_args(Gaps)):
        raise UsageError(f"gaps must be 'hold', 'split' or None, got {gaps!r}")
    pieces = dict(parts(path, _motion(poses, checked_rate(fps)), gaps))
    with ExitStack() as staged:
        for file, piece in pieces.items():
            write(staged.enter_context(replacing(file)), piece)
    return list(pieces)


def _motion(poses: ArrayLike, fps: float) -> Motion:
    try:
        array = np.asarray(poses, np.float32)
    except (TypeError, ValueError) as error:
        raise DataError(f"poses must be an array of numbers: {error}") from None
    bodies = {(len(body.joints), 3): body for body in BODIES.values()}
    if (body := bodies.get(array.shape[1:])) is None:
        shapes = " or ".join(f"(T, {joints}, 3)" for joints, _ in bodies)
        raise DataError(f"expected poses of shape {shapes}, got {array.shape}")
    array = np.where(np.isfinite(array).all(axis=2, keepdims=True), array, np.float32("nan"))
    return Motion(body, fps, len(array), np.arange(len(array)), array).without_empty_rows()
