"""What `motion` keeps of people who are partly hidden, as video hides them."""

import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import posetok
from posetok.body.body import FPS, H36M17
from posetok.demo import synthetic_motion
from posetok.pose.track import Tally, Track, TrackId

Mask = NDArray[np.bool_]

LEGS = "l_knee l_ankle r_knee r_ankle"
BELOW_CHEST = f"{LEGS} l_hip r_hip pelvis spine"


def hiding(names: str, seconds: float | None = None) -> Callable[[int, np.random.Generator], Mask]:
    def mask(frames: int, rng: np.random.Generator) -> Mask:
        rows = np.ones(frames, bool)
        if seconds:
            rows = (np.arange(frames) + rng.integers(1000)) // round(seconds * FPS) % 2 == 0
        return np.outer(rows, np.isin(H36M17.joints, names.split()))

    return mask


def flicker(frames: int, rng: np.random.Generator) -> Mask:
    """Every joint drops out now and then, for 1 to 12 frames."""
    mask = np.zeros((frames, len(H36M17.joints)), bool)
    for row, joint in np.argwhere(rng.random(mask.shape) < 0.02):
        mask[row : row + rng.integers(1, 13), joint] = True
    return mask


CASES = {
    "nothing": hiding(""),
    "the legs": hiding(LEGS),
    "an arm, for 2 s at a time": hiding("l_shoulder l_elbow l_wrist", 2),
    "an elbow": hiding("r_elbow"),
    "an elbow, for 1 s at a time": hiding("r_elbow", 1),
    "all below the chest": hiding(BELOW_CHEST),
    "all below the chest, for 2 s at a time": hiding(BELOW_CHEST, 2),
    "flicker": flicker,
}


@click.group()
def main() -> None:
    warnings.simplefilter("ignore")


@main.command()
@click.argument("corpus", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--every", default=25, help="Take one clip in this many.")
def hidden(corpus: Path | None, every: int) -> None:
    """Hide joints of CORPUS (h36m17, mm, +y, 30 fps), or of synthetic motion."""
    if corpus:
        tracks = posetok.read(corpus, units="mm", up="+y", fps=FPS)[::every]
    else:
        clips = (1000 * synthetic_motion(150, seed) for seed in range(8))
        tracks = [Track(TrackId("synthetic"), clip, "mm", "+y", FPS) for clip in clips]
    tokenizer = posetok.Tokenizer("motion", smooth_frames=0)
    click.echo(f"{len(tracks)} clips, {sum(map(len, tracks)):,} frames\n")
    click.echo(
        "| hidden | tokens a window | seen that decode | unseen that decode | worst error, mm "
        "| restored: mean, worst |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, case in CASES.items():
        rng = np.random.default_rng(0)
        measured = [_measured(tokenizer, track, case(len(track), rng)) for track in tracks]
        tokens, bounds, errors, made_up = map(np.concatenate, zip(*measured, strict=True))
        click.echo(
            f"| {name} | {tokens.mean():.1f} | {np.isfinite(errors).mean():.2%} | {made_up.sum()} "
            f"| {bounds.max():.1f} | {np.nanmean(errors):.1f}, {np.nanmax(errors):.1f} |"
        )


def _measured(tokenizer: posetok.Tokenizer, track: Track, mask: Mask) -> tuple[NDArray, ...]:
    """Tokens and stated error by window, each seen joint's restored error, and what is made up."""
    given = np.where(mask[..., None], np.nan, track.positions)
    records = tokenizer.encode(replace(track, positions=given))
    frames = tokenizer.window.frames
    decoded = np.full((len(track) + frames, *given.shape[1:]), np.nan)
    if records:
        starts = np.array([record["window_id"] for record in records])
        decoded[starts[:, None] + np.arange(frames)] = tokenizer.decode(records, restore=True).poses
    decoded = decoded[: len(track)]
    return (
        np.array([record["token_str"].count("<") for record in records]),
        np.array([record["max_error_mm"] for record in records]),
        np.linalg.norm(1000 * decoded - given, axis=2)[~mask],
        np.isfinite(decoded[..., 0])[_is_long_gap(mask)],
    )


def _is_long_gap(mask: Mask, longest_filled: int = 5) -> Mask:
    rows = np.arange(len(mask))[:, None]
    before = np.maximum.accumulate(np.where(mask, -len(mask), rows))
    after = np.minimum.accumulate(np.where(mask, 2 * len(mask), rows)[::-1])[::-1]
    return mask & (after - before - 1 > longest_filled)


@main.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--settings", default="{}", help="The arguments of posetok.read, as JSON.")
def kept(files: tuple[Path, ...], settings: str) -> None:
    """The share of each file's frames that are in the tokens of `curvature` and of `motion`."""
    for path in files:
        shares = []
        for method in ("curvature", "motion"):
            tally, tracks = Tally(), posetok.read(path, **json.loads(settings))
            for _ in posetok.Tokenizer(method).windows(tracks, tally):
                pass
            shares.append(f"{tally.counts['frames.kept'] / tally.counts['frames.timeline']:.1%}")
        click.echo(f"| {path.name} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
