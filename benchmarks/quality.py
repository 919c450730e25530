"""Tokens against error for every method, and for FAST and BEAST."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from posetok.codec.registry import TokenSettings, grammar
from rivals import Coded, beast, fast
from tracks import Poses, data_argument, encode_windows, load_groups, upright, windows_of

LENGTHS = (8, 24)
FAST_SCALES = (10, 20, 25, 40)
FOLDS = 4
STYLES = {
    "curvature": ("#777777", "s-"),
    "fit": ("#0072b2", "o-"),
    "fit, 8 knots at most": ("#56b4e9", "o--"),
    "compact": ("#009e73", "D-"),
    "motion": ("#000000", "*-"),
    "FAST": ("#d55e00", "^-"),
    "FAST, large vocabulary": ("#e69f00", "^--"),
    "BEAST": ("#cc79a7", "v-"),
}

Result = tuple[str, str, str, Coded]  # group, method, setting


@dataclass(frozen=True)
class Row:
    frames: int
    group: str
    method: str
    setting: str
    tokens: float
    vocabulary: int
    bits: float
    mean_mm: float
    worst_mm: float


def ours(group: str, windows: Poses) -> Iterator[Result]:
    frames = windows.shape[1]
    caps = sorted({8, frames})
    sweep = [("curvature", f"{cap} knots", TokenSettings(max_cps=cap)) for cap in (3, 4, *caps)]
    for cap in caps:
        for mm in (14, 20, 30, 40, 60):
            settings = TokenSettings(method="fit", tolerance_mm=mm, max_cps=cap)
            sweep.append(("fit" if cap == frames else "fit, 8 knots at most", f"{mm} mm", settings))
    for mm in (19, 24, 32, 48, 64):
        sweep.append(("compact", f"{mm} mm", TokenSettings(method="compact", tolerance_mm=mm)))
    for name, setting, settings in sweep:
        encoded = encode_windows(windows, settings, measure=True)
        errors = encoded.errors_mm
        assert errors is not None
        entries = len(grammar(settings.method, frames).vocabulary)
        yield group, name, setting, Coded(encoded.token_counts, errors, entries)


def motion(group: str, tracks: list[Poses], frames: int) -> Iterator[Result]:
    """Track by track, since windows continue each other."""
    for mm in (19, 24, 32, 48, 64):
        settings = TokenSettings(method="motion", tolerance_mm=mm)
        entries = len(grammar(settings.method, frames).vocabulary)
        for track in (track for track in tracks if len(track) >= frames):
            encoded = encode_windows(windows_of([upright(track)], frames), settings)
            assert encoded.errors_mm is not None
            yield (
                group,
                "motion",
                f"{mm} mm",
                Coded(encoded.token_counts, encoded.errors_mm, entries),
            )


def fast_in_folds(groups: dict[str, list[Poses]], frames: int) -> Iterator[Result]:
    """Score each track with a tokenizer trained on the tracks of the other folds, of all groups."""
    tracks = [(group, t) for group, members in groups.items() for t in members if len(t) >= frames]
    if len(tracks) < 2:
        click.echo(f"No FAST at W={frames}: it needs a second track to train on", err=True)
        return
    for fold in range(min(FOLDS, len(tracks))):
        others = [track for index, (_, track) in enumerate(tracks) if index % FOLDS != fold]
        training = windows_of(others, frames, stride=1)
        held_out = [(group, windows_of([track], frames)) for group, track in tracks[fold::FOLDS]]
        owners = np.concatenate([[group] * len(windows) for group, windows in held_out])
        for scale in FAST_SCALES:
            both = fast(training, np.concatenate([windows for _, windows in held_out]), scale)
            for name, coded in zip(("FAST", "FAST, large vocabulary"), both, strict=True):
                for group in dict(held_out):
                    own = owners == group
                    part = Coded(coded.tokens[own], coded.errors_mm[own], coded.vocabulary)
                    yield group, name, f"scale {scale}", part


def measure(groups: dict[str, list[Poses]], frames: int) -> Iterator[Row]:
    results: list[Result] = []
    for group, tracks in groups.items():
        if len(windows := windows_of(tracks, frames)):
            results += [*ours(group, windows), *motion(group, tracks, frames)]
            for points in (2, 3, 4, 5) if frames == 8 else (3, 5, 8, 12):
                results.append((group, "BEAST", f"{points} points", beast(windows, points)))
    parts = defaultdict(list)
    for group, method, setting, coded in [*results, *fast_in_folds(groups, frames)]:
        parts[group, method, setting].append(coded)
    for key in sorted(parts, key=lambda key: (key[0], list(STYLES).index(key[1]))):
        tokens = np.concatenate([part.tokens for part in parts[key]])
        errors = np.concatenate([part.errors_mm for part in parts[key]]).astype(np.float64)
        entries = np.concatenate([[part.vocabulary] * len(part.tokens) for part in parts[key]])
        bits = (tokens * np.log2(entries)).mean()
        yield Row(
            frames, *key, tokens.mean(), round(entries.mean()), bits, errors.mean(), errors.max()
        )


def panels(rows: list[Row]) -> dict[str, list[Row]]:
    return {name: list(run) for name, run in groupby(rows, lambda r: f"{r.group}, W={r.frames}")}


def table(rows: list[Row]) -> str:
    lines = []
    for name, panel in panels(rows).items():
        lines += [f"## {name}", ""]
        lines += ["| method | setting | tokens | vocabulary | bits | mean mm | worst mm |"]
        lines += ["|---|---|--:|--:|--:|--:|--:|"]
        lines += [
            f"| {row.method} | {row.setting} | {row.tokens:.1f} | {row.vocabulary:,} "
            f"| {row.bits:,.0f} | {row.mean_mm:.2f} | {row.worst_mm:.1f} |"
            for row in panel
        ]
        lines.append("")
    return "\n".join(lines)


def plot(rows: list[Row]) -> Figure:
    columns = panels(rows)
    figure = Figure((max(3.2 * len(columns), 9), 6.8), layout="constrained")
    grid = figure.subplots(2, len(columns), sharex="col", sharey="row", squeeze=False)
    lines = {}
    for (title, panel), (mean, worst) in zip(columns.items(), grid.T, strict=True):
        for method, run in groupby(panel, lambda row: row.method):
            points = np.array([(row.tokens, row.mean_mm, row.worst_mm) for row in run])
            colour, style = STYLES[method]
            for axes, errors in ((mean, points[:, 1]), (worst, points[:, 2])):
                (lines[method],) = axes.loglog(points[:, 0], errors, style, color=colour, ms=4)
        mean.set_title(title, parse_math=False)
        worst.set_xlabel("tokens per window")
    for axes in grid.flat:
        axes.grid(alpha=0.3)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    grid[0, 0].set_ylabel("mean error, mm")
    grid[1, 0].set_ylabel("worst error, mm")
    names = [name for name in STYLES if name in lines]
    figure.legend([lines[name] for name in names], names, loc="outside upper center", ncols=4)
    return figure


@click.command()
@data_argument
@click.option(
    "--output-dir", type=click.Path(file_okay=False, path_type=Path), default="outputs/bench"
)
def main(data: Path | None, output_dir: Path) -> None:
    """Score the clean (T, 17, 3) .npy tracks under DATA, folder by folder, or synthetic motion."""
    groups = load_groups(data)
    rows: list[Row] = []
    for frames in LENGTHS:
        click.echo(f"Measuring W={frames}", err=True)
        rows += measure(groups, frames)
    if not rows:
        raise click.UsageError(f"no track under {data} has {min(LENGTHS)} frames")
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / "quality.md").write_text(table(rows), encoding="utf-8")
    plot(rows).savefig(output_dir / "quality.png", dpi=100)
    click.echo(table(rows))
    click.echo(f"Wrote quality.md and quality.png in {output_dir}", err=True)


if __name__ == "__main__":
    main()
