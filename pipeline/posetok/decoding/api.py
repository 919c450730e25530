"""`posetok.timeline`, `posetok.timelines` and `posetok.save_motion`."""

import os
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from posetok.body.body import BODIES, FPS, Body, find_body
from posetok.body.rig import Units
from posetok.body.rotations import Array, normalized
from posetok.codec.decoder import Sources
from posetok.decoding.files import SUFFIXES, Destination, Files, Gaps
from posetok.decoding.motion import Motion
from posetok.decoding.sources import token_sources
from posetok.decoding.timeline import Decoding, motions, person_in
from posetok.errors import DataError, PosetokError, UsageError
from posetok.pose.track import Axis, Track
from posetok.run.audit import stated_up
from posetok.tokenizer import Tokenizer, naming_arguments, warn

Tokens = Sources | os.PathLike[str]
FilePath = str | os.PathLike[str]

_FAR_METRES = 8000  # beyond which float32 loses millimetres


def known_bodies(path: object, tokenizer: Tokenizer | FilePath | None) -> tuple[Body, ...]:
    """That of the tokenizer, or else of the run in which the tokens lie."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Tokenizer.load(tokenizer)
    if tokenizer is None and isinstance(path, os.PathLike):
        with suppress(PosetokError):  # Built-in bodies decode whatever became of the run's state.
            tokenizer = Tokenizer.near(Path(path))
    return (tokenizer.body,) if tokenizer else ()


def timeline(tokens: Tokens, **options: Any) -> Array:
    """One video's motion as float32 (T, J, 3): metres, +y up, frame t at t / fps seconds.

    `tokens` is whatever `decode` takes. What was not seen is NaN. The options are those of
    `timelines`.
    """
    with closing(timelines(tokens, **options)) as videos:
        if (first := next(videos, None)) is None:
            raise DataError("there are no tokens to decode")
        if second := next(videos, None):
            raise DataError(
                f"the tokens are of several videos or documents, such as {first[0]!r} and "
                f"{second[0]!r}. posetok.timelines gives each in turn"
            )
    return first[1]


def timelines(
    tokens: Tokens,
    *,
    fps: float = FPS,
    restore: bool = False,
    restore_from: FilePath | Track | None = None,
    strict: bool = True,
    window_frames: int | None = None,
    up: Axis | None = None,
    tokenizer: Tokenizer | FilePath | None = None,
) -> Generator[tuple[str | None, Array], None, None]:
    """Each video's id or document's number, or None if there is but one, and its `timeline`.

    The options work as the flags of `posetok decode` do.
    """
    opened: AbstractContextManager[Any] = nullcontext(tokens)
    if isinstance(tokens, os.PathLike):
        opened, up = token_sources(Path(tokens), strict), up or stated_up(Path(tokens))
    if isinstance(restore_from, str | os.PathLike):
        restore_from = Path(restore_from)
    if not isinstance(restore_from, Path | Track | None):
        raise UsageError(
            "restore_from takes the path of a token file or a track file, or a track from "
            f"posetok.read; got {type(restore_from).__name__}. To restore records from their "
            "own side columns, give restore=True"
        )
    with naming_arguments(), opened as sources:
        person = None if restore_from is None else person_in(restore_from, {})
        bodies = known_bodies(tokens, tokenizer)
        how = Decoding(strict, window_frames, restore, up or "+y", fps, person, bodies)
        yield from ((name, motion.array()) for name, motion in motions(sources, how))


def save_motion(
    path: FilePath,
    poses: ArrayLike,
    *,
    fps: float = FPS,
    gaps: Gaps | None = None,
    rotations: ArrayLike | None = None,
    body: Body | str | Path | None = None,
    units: Units | None = None,
    onto: FilePath | None = None,
    quaternion: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a `timeline` in the format of the path's suffix, and return the files' paths.

    `rotations` is (T, J, 4), as in the channel of that name. `body` is needed unless it is a
    built-in one. The other arguments work as the flags of `posetok decode` do.
    """
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise UsageError(f"the name must end in {', '.join(SUFFIXES)}, got {path}")
    notes: list[str] = []
    with naming_arguments(), ExitStack() as stack:
        rig = None if onto is None else Path(onto)
        to = Destination(Path(path), suffix, False, gaps, units, rig, quaternion)
        body = None if body is None else find_body(body)
        motion = _motion(poses, rotations, float(Decoding(fps=fps).fps), body)
        files = Files(to, stack, notes, overwrite, {rig.resolve()} if rig else ())
        files.add("", motion)
    warn(path, notes)
    return list(files.paths)


def _motion(poses: ArrayLike, rotations: ArrayLike | None, fps: float, body: Body | None) -> Motion:
    try:
        places = np.asarray(poses, np.float64)
        turns = None if rotations is None else np.asarray(rotations, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"poses and rotations must be arrays of numbers: {error}") from None
    bodies = {(len(each.joints), 3): each for each in ([body] if body else BODIES.values())}
    if (body := bodies.get(places.shape[1:])) is None:
        shapes = " or ".join(f"(T, {joints}, 3)" for joints, _ in bodies)
        raise DataError(f"expected poses of shape {shapes}, or their body=, got {places.shape}")
    if turns is not None and turns.shape != (shape := (*places.shape[:2], 4)):
        raise DataError(f"expected rotations of shape {shape}, got {turns.shape}")
    if not np.isfinite(places).all(axis=2).any():
        raise DataError("no frame has a pose")
    if not np.nanmax(np.abs(places)) > _FAR_METRES:
        places = places.astype(np.float32)
    return Motion.of(body, fps, places, None if turns is None else normalized(turns))
