"""Tokens, error, seams and planted feet of `compact` and `motion`, on a file of many clips."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import posetok
from posetok.body.body import FPS
from posetok.pose.track import Tally, Track
from posetok.view.evaluate import is_planted

ANKLES = [posetok.JOINTS.index("l_ankle"), posetok.JOINTS.index("r_ankle")]


def lengths(vectors: NDArray) -> NDArray:
    return np.linalg.norm(vectors, axis=-1)


def figures(poses: NDArray, given: NDArray) -> dict[str, NDArray]:
    """Of (T, 17, 3) poses whose windows lie end to end. `given` says when a foot is planted."""
    relative, expected = poses - poses[:, :1], given - given[:, :1]
    ours, theirs = (p[..., 0] + 1j * p[..., 2] for p in (relative, expected))
    turned = ours * np.exp(1j * np.angle((theirs * ours.conj()).sum()))
    accelerations = lengths(np.diff(relative, 2, axis=0)).mean(axis=1) * FPS**2
    steps = lengths(np.diff(poses[:, ANKLES, ::2], axis=0))
    return {
        "mean error, mm": 1000 * np.hypot(abs(turned - theirs), (relative - expected)[..., 1]),
        "acceleration, m/s²": accelerations,
        "in a window's last frame": accelerations[6::8],
        "in its first": accelerations[7::8],
        "planted ankles, m/s": steps[is_planted(given[:, ANKLES, 1])] * FPS,
    }


def level(tracks: list[Track], **settings: Any) -> str:
    """Every token counts, those of keyframes and tails too, but no frame that pads a tail."""
    tokenizer = posetok.Tokenizer("motion", **settings)
    encoder = tokenizer.encoder()
    windows = (encoder.prepared(tokenizer.windows([track], Tally())) for track in tracks)
    encoded = encoder.encode([batch for batches in windows for batch in batches])
    errors = encoded.errors_mm
    assert errors is not None
    rate = FPS * encoded.token_counts.sum() / np.isfinite(errors[..., 0]).sum()
    return f"{rate:.1f} tokens a second; error {np.nanmean(errors):.1f}/{np.nanmax(errors):.1f} mm"


@click.command(help=__doc__)
@click.argument("tracks", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--units", default="m", show_default=True)
@click.option("--every", default=1, show_default=True, help="take one clip in this many")
def main(tracks: Path, units: str, every: int) -> None:
    warnings.simplefilter("ignore")
    found: dict[str, dict[str, list[NDArray]]] = defaultdict(lambda: defaultdict(list))
    motion = posetok.Tokenizer("motion", grammar_version=1)  # which takes what `compact` does
    clips = posetok.read(tracks, units=units, up="+y", fps=FPS)[::every]
    for detail, mm in ("normal", 24), ("coarse", 78), ("coarse", 120), ("coarse", 200):
        click.echo(f"{detail}, {mm} mm: {level(clips, detail=detail, tolerance_mm=mm)}")
    for track in clips:
        windows = list(motion.windows([track], Tally()))
        if not windows:
            continue
        path = np.concatenate([each.channels["travel"] for each in windows])
        given = np.concatenate([each.poses for each in windows]) + path[:, :, None]
        given = given.reshape(-1, *given.shape[2:])
        if len(given) < 16 or not np.isfinite(given).all():
            continue
        results = {"input": figures(given, given)}
        for method in "compact", "motion":
            records = posetok.tokenize(track, method=method, grammar_version=1)
            poses = posetok.decode(records).poses.reshape(given.shape)
            results[method] = figures(poses, given)
            results[method]["tokens"] = np.array([r["token_str"].count("<") for r in records])
        for name, result in results.items():
            for figure, values in result.items():
                found[name][figure].append(values.ravel())
    for name, pooled in found.items():
        means = (f"{figure} {np.concatenate(parts).mean():.3f}" for figure, parts in pooled.items())
        click.echo(f"{name}: {'; '.join(means)}")


if __name__ == "__main__":
    main()
