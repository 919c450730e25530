"""posetok against a baseline script: whole processes, side by side, start-up included."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from measure import DECLARED, POSETOK, Cost, measure, window_states, write_windows
from posetok.pose.clean import clean_track
from posetok.pose.settings import CleanSettings
from posetok.pose.synthetic import synthetic_motion
from posetok.pose.track import Tally, Track

FILES = 100


def ours(stage: str, source: Path, *flags: object, cores: int = 1, repeats: int = 3) -> Cost:
    """The run of median time. The first also compiles, if the method needs it."""
    costs = []
    for _ in range(repeats):
        out = source.with_name("out")
        shutil.rmtree(out, ignore_errors=True)
        command = [*POSETOK, stage, "--input-dir", source, "--output-dir", out, *flags]
        costs.append(measure(command, cores))
    return sorted(costs, key=lambda cost: cost.seconds)[repeats // 2]


def baseline(script: Path, source: Path, frames: int) -> Cost:
    out = source.with_name(f"{source.name}-baseline")
    flags = ["--input-dir", source, "--output-dir", out, "--window-frames", frames]
    cost = measure([sys.executable, "-B", script, *flags])
    row(f"baseline, {source.name}", cost)
    return cost


def row(name: str, cost: Cost, against: Cost | None = None) -> None:
    ratio = f"{against.seconds / cost.seconds:.2f}x" if against else ""
    print(f"| {name} | {cost.seconds:.2f} s | {ratio} | {cost.peak_mb:.0f} MB |", flush=True)


def against_baseline(script: Path, work: Path, track: NDArray[np.float32], windows: int) -> None:
    for frames, count in ((8, windows), (24, windows // 3)):
        states = window_states(track, frames)
        source = write_windows(work / f"W={frames}", states, FILES, count // FILES, frames)
        theirs = baseline(script, source, frames)
        for method in ("curvature", "fit", "compact"):
            tolerance = ["--tolerance-mm", 40] if (method, frames) == ("fit", 24) else []
            cost = ours(
                "tokenize", source, "--window-frames", frames, "--method", method, *tolerance
            )
            row(f"tokenize, W={frames}, {method}", cost, theirs)
        if frames == 8:
            row(
                "tokenize, W=8, to Parquet", ours("tokenize", source, "--format", "parquet"), theirs
            )
            (tracks := work / "tracks").mkdir()
            for index in range(FILES):
                np.save(tracks / f"{index}.npy", synthetic_motion(count // FILES * 8, index))
            row("run from .npy, W=8", ours("run", tracks, *DECLARED), theirs)

    tiny = write_windows(work / "5,000 files of 2 windows", window_states(track, 8), 5000, 2, 8)
    theirs = baseline(script, tiny, 8)
    row(f"tokenize, {tiny.name}", ours("tokenize", tiny), theirs)


def two_workers(work: Path, track: NDArray[np.float32], windows: int) -> None:
    for count in (windows, 4 * windows):
        states = window_states(track, 8)
        source = write_windows(work / f"{count}", states, FILES, count // FILES, 8)
        one, two = ours("tokenize", source), ours("tokenize", source, cores=2)
        row(f"two workers against one, {count:,} windows", two, one)
        shutil.rmtree(source)


def memory(work: Path, track: NDArray[np.float32]) -> None:
    states = window_states(track, 8)
    large = write_windows(work / "large", states, 1, 2**31 // len(states[0]), 8)
    (long := work / "long").mkdir()
    np.save(long / "a.npy", synthetic_motion(1_000_000, 0).astype(np.float64))
    for format_ in ("jsonl", "parquet"):
        flags = ["--format", format_]
        row(f"one 2 GB JSONL file to {format_}", ours("tokenize", large, *flags, repeats=1))
        row(f"a million frames to {format_}", ours("run", long, *DECLARED, *flags, repeats=1))


@click.command(help=__doc__)
@click.argument("script", type=click.Path(exists=True, path_type=Path))
@click.option("--windows", default=40_000, show_default=True)
@click.option("--tracks", type=Path, help="Folder of clean .npy tracks; synthetic if left out.")
def main(script: Path, windows: int, tracks: Path | None) -> None:
    if tracks:
        pieces = [np.load(path) for path in sorted(tracks.rglob("*.npy"))]
    else:
        raw = Track("v", synthetic_motion(24_000, 0), "m", "+y", 30)
        pieces = [block.poses for block in clean_track(raw, CleanSettings(), Tally())]
    track = np.concatenate([piece[: len(piece) // 24 * 24] for piece in pieces])

    print("| case | time | speed-up | peak memory |\n|---|---|---|---|")
    seconds = statistics.median(measure([*POSETOK, "--help"]).seconds for _ in range(5))
    print(f"| --help | {seconds:.2f} s | | |")
    with tempfile.TemporaryDirectory() as work:
        against_baseline(script, Path(work), track, windows)
        two_workers(Path(work), track, windows)
        memory(Path(work), track)


if __name__ == "__main__":
    main()
