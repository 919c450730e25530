"""Tokens a second against error, for a learned codebook and for both levels of `motion`.

CORPUS is a file of many clips, +y up at 30 fps. The codebook trains on nine tenths of them, and is
kept in --output-dir. Each of OTHERS is a BVH file, or a folder of clean (T, 17, 3) .npy tracks.
"""

import hashlib
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from numpy.typing import NDArray

import posetok
from codebook import Codebook, trained
from posetok.body.body import FPS, H36M17
from tracks import Poses, clean_clips, load_groups, motion_texts, upright

ANKLE_HEIGHT_M = 0.09
Coder = Callable[[Poses], tuple[int, Poses]]  # from a clip to its tokens and what they decode to


def is_held_out(video_id: str) -> bool:
    return hashlib.sha256(video_id.encode()).digest()[0] % 10 == 0


def by_codebook(model: Codebook, levels: int, clip: Poses) -> tuple[int, Poses]:
    codes = model.encode(clip)[:, :levels]
    return codes.numel(), model.decode(codes)


def by_motion(detail: str, clip: Poses) -> tuple[int, Poses]:
    text = " ".join(motion_texts(clip, detail))
    return text.count("<"), posetok.decode(text).poses.reshape(-1, 17, 3)[: len(clip)]


def errors_mm(decoded: Poses, truth: Poses) -> NDArray[np.floating]:
    """Each frame is centred and turned about +y to fit, so a path that drifts costs nothing."""
    ours, theirs = decoded - decoded[:, :1], truth - truth[:, :1]
    flat, wanted = (poses[..., 0] + 1j * poses[..., 2] for poses in (ours, theirs))
    turn = np.exp(1j * np.angle((wanted * flat.conj()).sum(axis=1, keepdims=True)))
    return 1000 * np.hypot(np.abs(flat * turn - wanted), ours[..., 1] - theirs[..., 1])


def cell(coder: Coder, clips: list[Poses]) -> str:
    tokens, errors = 0, []
    for clip in clips:
        count, decoded = coder(clip)
        tokens += count
        errors.append(errors_mm(decoded, clip))
    mm = np.concatenate(errors)
    return f"{tokens * FPS / len(mm):.1f}, {mm.mean():.1f} / {mm.max():.0f}"


def other_clips(path: Path) -> list[Poses]:
    if path.is_file():
        return [clip for _, clip in clean_clips(path)]
    tracks = (track for group in load_groups(path).values() for track in group)
    clips = [upright(track[: len(track) // 8 * 8]) for track in tracks]
    # The codebook reads the pelvis's height, so a centred track would be unfair to it.
    lifts = [ANKLE_HEIGHT_M - np.median(clip[..., 1].min(axis=1)) for clip in clips]
    return [
        clip + np.array([0, lift, 0], np.float32) for clip, lift in zip(clips, lifts, strict=True)
    ]


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("others", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--units", default="m", show_default=True)
@click.option("--minutes", default=55.0, show_default=True, help="of CPU time, to train for")
@click.option("--output-dir", type=Path, default="outputs/peer", show_default=True)
def main(
    corpus: Path, others: tuple[Path, ...], units: str, minutes: float, output_dir: Path
) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    output_dir.mkdir(parents=True, exist_ok=True)
    training: list[Poses] = []
    groups: dict[str, list[Poses]] = {"held out": []}
    for video_id, clip in clean_clips(corpus, units=units, up="+y", fps=FPS):
        (groups["held out"] if is_held_out(video_id) else training).append(clip)
    groups |= {path.stem: other_clips(path) for path in others}
    model = trained(training, list(H36M17.mirror), minutes, output_dir / "codebook.pt")
    coders: dict[str, Coder] = {
        **{f"codebook, {n} of 6 levels": partial(by_codebook, model, n) for n in (1, 2, 4, 6)},
        **{f"motion, {detail}": partial(by_motion, detail) for detail in ("coarse", "normal")},
    }
    click.echo("tokens a second, then mean / worst error in mm")
    click.echo(f"| | {' | '.join(groups)} |\n|---|" + "---|" * len(groups))
    for name, coder in coders.items():
        click.echo(f"| {name} | {' | '.join(cell(coder, clips) for clips in groups.values())} |")


if __name__ == "__main__":
    main()
