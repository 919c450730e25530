"""posetok against a baseline script: whole processes, side by side, start-up included."""

import compileall
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import posetok
from measure import DECLARED, POSETOK, Cost, measure, window_states, write_windows
from posetok.pose.synthetic import synthetic_motion
from tracks import clean_synthetic

FILES = 100
# A shared machine's speed drifts, so the two sides take turns, and each side's mean is used.
ROUNDS = 3

Case = tuple[object, ...]  # a stage, its input folder, and flags


def ours(stage: object, source: object, *flags: object, cores: int = 1) -> Cost:
    # A new folder each time: ext4 is slow to create files just after many were deleted.
    out = tempfile.mkdtemp(dir=Path(str(source)).parent)
    cost = measure([*POSETOK, stage, "--input-dir", source, "--output-dir", out, *flags], cores)
    for path in Path(out).glob("*.jsonl"):
        os.truncate(path, 0)
    return cost


def warm(source: Path) -> None:
    """Both sides start with their inputs in the page cache, which drops idle files."""
    for path in source.iterdir():
        path.read_bytes()


def mean(costs: list[Cost]) -> Cost:
    return Cost(statistics.mean(c.seconds for c in costs), max(c.peak_mb for c in costs))


def compare(script: Path, source: Path, frames: int, cases: dict[str, Case]) -> None:
    """In each round, the baseline does a share of the files and posetok does them all."""
    flags = ["--input-dir", source, "--output-dir", f"{source}-out", "--window-frames", frames]
    shares, costs = [], defaultdict(list)
    for turn in range(ROUNDS):
        share = [f"SLURM_ARRAY_TASK_ID={turn}", f"SLURM_ARRAY_TASK_COUNT={ROUNDS}"]
        for name, case in cases.items():
            warm(Path(str(case[1])))
            costs[name].append(ours(*case))
        warm(source)
        shares.append(measure(["env", *share, sys.executable, "-B", script, *flags]))
    theirs = Cost(sum(share.seconds for share in shares), mean(shares).peak_mb)
    row(f"baseline, {source.name}", theirs)
    for name in cases:
        row(name, mean(costs[name]), theirs)


def row(name: str, cost: Cost, against: Cost | None = None) -> None:
    ratio = f"{against.seconds / cost.seconds:.2f}x" if against else ""
    print(f"| {name} | {cost.seconds:.2f} s | {ratio} | {cost.peak_mb:.0f} MB |", flush=True)


def against_baseline(script: Path, work: Path, track: NDArray[np.float32], windows: int) -> None:
    (tracks := work / "tracks").mkdir()
    for index in range(FILES):
        np.save(tracks / f"{index}.npy", synthetic_motion(windows // FILES * 8, index))
    states = window_states(track, 8)
    for each in (2, 4):
        tiny = write_windows(work / f"5,000 files of {each} windows", states, 5000, each, 8)
        compare(script, tiny, 8, {"`curvature`": ("tokenize", tiny)})

    short = write_windows(work / "W=8", states, FILES, windows // FILES, 8)
    cases: dict[str, Case] = {"`curvature`": ("tokenize", short)}
    cases["`curvature`, to Parquet"] = ("tokenize", short, "--format", "parquet")
    cases["`run` from `.npy`"] = ("run", tracks, *DECLARED)
    for method in ("fit", "compact"):
        cases[f"`{method}`"] = ("tokenize", short, "--method", method)
        ours("tokenize", tiny, tiny / "v0000000_cleaned.jsonl", "--method", method)  # compiles
    compare(script, short, 8, cases)

    long = write_windows(work / "W=24", window_states(track, 24), FILES, windows // FILES // 3, 24)
    base = ("tokenize", long, "--window-frames", 24, "--method")
    cases = {"`curvature`": (*base, "curvature"), "`compact`": (*base, "compact")}
    compare(script, long, 24, cases | {"`fit`, 40 mm": (*base, "fit", "--tolerance-mm", 40)})


def two_workers(work: Path, track: NDArray[np.float32], windows: int) -> None:
    for count in (windows, 3 * windows):
        source = write_windows(work / f"{count}", window_states(track, 8), FILES, count // FILES, 8)
        turns = [[ours("tokenize", source, cores=cores) for cores in (1, 2)] for _ in range(ROUNDS)]
        one, two = (mean(list(costs)) for costs in zip(*turns, strict=True))
        row(f"two workers against one, {count:,} windows", two, one)
        shutil.rmtree(source)


def memory(work: Path, track: NDArray[np.float32]) -> None:
    states = window_states(track, 8)
    large = write_windows(work / "large", states, 1, 2**31 // len(states[0]), 8)
    (long := work / "long").mkdir()
    np.save(long / "a.npy", synthetic_motion(1_000_000, 0).astype(np.float64))
    for format_ in ("jsonl", "parquet"):
        flags = ["--format", format_]
        row(f"one 2 GB JSONL file to {format_}", ours("tokenize", large, *flags))
        row(f"a million frames to {format_}", ours("run", long, *DECLARED, *flags))


@click.command(help=__doc__)
@click.argument("script", type=click.Path(exists=True, path_type=Path))
@click.option("--windows", default=40_000, show_default=True)
@click.option("--tracks", type=Path, help="Folder of clean .npy tracks; synthetic if left out.")
def main(script: Path, windows: int, tracks: Path | None) -> None:
    if tracks:
        pieces = [np.load(path) for path in sorted(tracks.rglob("*.npy"))]
    else:
        pieces = [clean_synthetic(24_000, 0)]
    track = np.concatenate([piece[: len(piece) // 24 * 24] for piece in pieces])

    compileall.compile_dir(Path(posetok.__file__).parent, quiet=1)  # as an install does
    print("| case | time | speed-up | peak memory |\n|---|---|---|---|")
    seconds = statistics.median(measure([*POSETOK, "--help"]).seconds for _ in range(5))
    print(f"| --help | {seconds:.2f} s | | |")
    with tempfile.TemporaryDirectory() as work:
        against_baseline(script, Path(work), track, windows)
        two_workers(Path(work), track, windows)
        memory(Path(work), track)


if __name__ == "__main__":
    main()
