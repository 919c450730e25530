"""The tracks that the quality benchmarks score, in groups."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import posetok
from posetok.body.body import H36M17
from posetok.codec.registry import Encoded, Encoder, TokenSettings, grammar
from posetok.decoding.files import trunk_axis
from posetok.demo import synthetic_motion
from posetok.errors import DataError
from posetok.pose.cleaning import clean_track
from posetok.pose.geometry import turned
from posetok.pose.track import CleanSettings, Tally, Track, TrackId, Windows

Poses = NDArray[np.float32]

data_argument = click.argument(
    "data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)


def load_groups(data: Path | None) -> dict[str, list[Poses]]:
    """Each folder's .npy tracks under the folder's name; without a folder, synthetic motion."""
    if data is None:
        return {"synthetic": [clean_synthetic(480, seed) for seed in range(8)]}
    groups: dict[str, list[Poses]] = {}
    for path in sorted(data.rglob("*.npy")):
        name = path.parent.relative_to(data).as_posix()
        groups.setdefault(data.resolve().name if name == "." else name, []).append(_load(path))
    if not groups:
        raise click.UsageError(f"{data} holds no .npy tracks")
    return groups


def clean_clips(path: Path, **source: Any) -> Iterator[tuple[str, Poses]]:
    """The id of each track that cleaning leaves in one piece, and its whole windows as (T, 17, 3).

    The pelvis travels, if the track's does.
    """
    tokenizer = posetok.Tokenizer("motion", grammar_version=1)  # whole windows, not retargeted
    for track in posetok.read(path, **source):
        if batches := list(tokenizer.windows([track], Tally())):
            windows = Windows.joined(batches)
            if len(windows.poses) > 2 and (np.diff(windows.window_ids) == 8).all():
                travel = np.nan_to_num(windows.channels["travel"])[:, :, None]
                yield track.video_id, (windows.poses + travel).reshape(-1, 17, 3)


def motion_texts(clip: Poses, detail: str) -> list[str]:
    """A clean clip's windows as `motion` tokens. It is not retargeted, so it stays the truth."""
    frames = posetok.Tokenizer("motion", detail=detail).window.frames
    padded = np.pad(clip, ((0, -len(clip) % frames), (0, 0), (0, 0)), constant_values=np.nan)
    return list(posetok.encode(padded.reshape(-1, frames, 17, 3), method="motion", detail=detail))


def windows_of(tracks: list[Poses], frames: int, stride: int | None = None) -> Poses:
    """(N, frames, 17, 3). Windows do not overlap unless a stride says so."""
    windows = [
        track[start : start + frames]
        for track in tracks
        for start in range(0, len(track) - frames + 1, stride or frames)
    ]
    return np.array(windows, np.float32).reshape(-1, frames, 17, 3)


def encode_windows(poses: Poses, settings: TokenSettings, measure: bool = False) -> Encoded:
    """Tokenize (N, W, J, 3) clean windows that lie end to end."""
    count, frames = poses.shape[:2]
    encoder = Encoder(settings, grammar(settings.method, frames))
    windows = Windows("", np.arange(count) * frames, poses)
    return encoder.encode(list(encoder.prepared([windows])), measure)


def upright(track: Poses) -> Poses:
    """Turned so that +y is the axis along which the trunk mostly points."""
    return turned(track, trunk_axis(track, H36M17))


def _load(path: Path) -> Poses:
    try:
        track = np.load(path).astype(np.float32)
        if track.shape[1:] != (17, 3) or not np.isfinite(track).all():
            raise DataError(f"expected finite (T, 17, 3) poses, got shape {track.shape}")
    except (ValueError, EOFError) as error:
        raise click.ClickException(f"{path}: {error}") from error
    return track


def clean_synthetic(frames: int, seed: int) -> Poses:
    track = Track(TrackId("synthetic"), synthetic_motion(frames, seed), "m", "+y", 30)
    return np.concatenate([block.poses for block in clean_track(track, CleanSettings(), Tally())])
