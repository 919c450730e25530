"""posetok against a baseline script: whole processes on one core, start-up included.

The script's time is measured on a share of the files and scaled up; its start-up counts once.
"""

import compileall
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import posetok
from measure import DECLARED, POSETOK, Cost, mean, measure, window_states, write_windows
from posetok.demo import synthetic_motion
from posetok.pose.track import Tally, Windows, WindowSettings
from posetok.store.parquet import ParquetWriter
from posetok.store.read import read_windows
from tracks import clean_synthetic, upright

FILES, TINY_FILES = 100, 5000
BASELINE_SHARE = 0.04  # of the files, before and after each round


@dataclass(frozen=True)
class Case:
    name: str
    flags: tuple[object, ...] = ()
    input: str = "jsonl"  # or "parquet", or "tracks"


def method(name: str, *flags: object) -> Case:
    return Case(name, ("--method", name, *flags))


FROM_PARQUET = Case("curvature from Parquet", input="parquet")
# Each corpus's frames a window, its number of files, and the cases that run on it.
CORPORA = {
    "W=8": (
        8,
        FILES,
        [
            method("curvature"),
            Case("curvature to Parquet", ("--format", "parquet")),
            FROM_PARQUET,
            Case("curvature from and to Parquet", ("--format", "parquet"), "parquet"),
            Case("curvature from tracks", tuple(DECLARED), "tracks"),
            *map(method, ("motion", "fit", "compact")),
        ],
    ),
    "W=24": (
        24,
        FILES,
        [method("curvature"), FROM_PARQUET, method("fit", "--tolerance-mm", 40), method("compact")],
    ),
    "tiny files": (8, TINY_FILES, [method("curvature")]),
}


@dataclass
class Bench:
    script: Path
    work: Path
    track: NDArray[np.float32]
    windows: int  # of 8 frames; a corpus of longer ones has as many frames
    rounds: int
    wanted: Callable[[str], object]

    def compare(self, corpus: str, frames: int, files: int, cases: list[Case]) -> None:
        if not (cases := [case for case in cases if self.wanted(f"{corpus}, {case.name}")]):
            return
        each = max(1, self.windows * 8 // frames // FILES) if files == FILES else 4
        states = window_states(self.track, frames)
        source = write_windows(self.work / corpus, states, files, each, frames)
        inputs = {kind: converted(source, kind, frames) for kind in {case.input for case in cases}}
        share = write_windows(
            self.work / "share", states, int(files * BASELINE_SHARE), each, frames
        )
        small = write_windows(self.work / "small", states, 1, 1, frames)
        for case in cases:  # builds the kernels
            if case.input == "jsonl":
                ours("tokenize", small, "--window-frames", frames, *case.flags)

        # A shared machine's speed drifts, so the two sides take turns.
        theirs = [self.baseline(small, share, frames)]
        costs: list[list[Cost]] = [[] for _ in cases]
        for _ in range(self.rounds):
            for case, own in zip(cases, costs, strict=True):
                stage = "run" if case.input == "tracks" else "tokenize"
                own.append(ours(stage, inputs[case.input], "--window-frames", frames, *case.flags))
            theirs.append(self.baseline(small, share, frames))
        row(f"{corpus}, the script", baseline := mean(theirs))
        for case, own in zip(cases, costs, strict=True):
            row(f"{corpus}, {case.name}", mean(own), baseline)
        for folder in {source, share, small, *inputs.values()}:
            shutil.rmtree(folder)

    def baseline(self, small: Path, share: Path, frames: int) -> Cost:
        def run(source: Path) -> Cost:
            with tempfile.TemporaryDirectory(dir=self.work) as out:
                flags = ["--input-dir", source, "--output-dir", out, "--window-frames", frames]
                return measure([sys.executable, "-B", self.script, *flags])

        start, part = run(small), run(share)
        return Cost(
            start.seconds + (part.seconds - start.seconds) / BASELINE_SHARE,
            start.cpu_seconds + (part.cpu_seconds - start.cpu_seconds) / BASELINE_SHARE,
            part.peak_mb,
        )

    def two_workers(self) -> None:
        states = window_states(self.track, 8)
        source = write_windows(self.work / "two", states, FILES, 3 * self.windows // FILES, 8)
        run = partial(ours, "tokenize", source)
        turns = [(run(cores=1), run(cores=2)) for _ in range(self.rounds)]
        one, two = (mean(costs) for costs in zip(*turns, strict=True))
        row(f"two workers against one, {3 * self.windows:,} windows", two, one)
        shutil.rmtree(source)

    def memory(self) -> None:
        states = window_states(self.track, 8)
        large = write_windows(self.work / "large", states, 1, 2**31 // len(states[0]), 8)
        (long := self.work / "long").mkdir()
        np.save(long / "a.npy", synthetic_motion(1_000_000, 0).astype(np.float64))
        for format_ in ("jsonl", "parquet"):
            flags = ["--format", format_]
            row(f"one 2 GB JSONL file to {format_}", ours("tokenize", large, *flags))
            row(f"a million frames to {format_}", ours("run", long, *DECLARED, *flags))


def converted(source: Path, kind: str, frames: int) -> Path:
    """The same windows as Parquet, or the same frames as a track a file."""
    if kind == "jsonl":
        return source
    (folder := source.with_name(kind)).mkdir()
    writer = ParquetWriter(folder / "part-00000.parquet")
    for index, path in enumerate(sorted(source.iterdir())):
        batches = read_windows(path, f"v{index}", WindowSettings(frames=frames), Tally())
        windows = Windows.joined(list(batches))
        if kind == "parquet":
            writer.write(windows)
        else:  # The windows jump where their tracks were joined, which cleaning would cut out.
            np.save(folder / f"{index}.npy", synthetic_motion(len(windows.poses) * frames, index))
    writer.close()
    return folder


def ours(stage: str, source: Path, *flags: object, cores: int = 1) -> Cost:
    for path in source.iterdir():  # into the page cache, which drops idle files
        with path.open("rb") as file:
            while file.read(2**20):
                pass
    # A new folder each time: ext4 is slow to create files just after many were deleted.
    out = Path(tempfile.mkdtemp(dir=source.parent))
    cost = measure([*POSETOK, stage, "--input-dir", source, "--output-dir", out, *flags], cores)
    for path in out.glob("*.jsonl"):
        path.write_bytes(b"")
    return cost


def row(name: str, cost: Cost, against: Cost | None = None) -> None:
    wall = f"{against.seconds / cost.seconds:.1f}x" if against else ""
    cpu = f"{against.cpu_seconds / cost.cpu_seconds:.1f}x" if against else ""
    times = f"{cost.seconds:.2f} s | {wall} | {cost.cpu_seconds:.2f} s | {cpu}"
    print(f"| {name} | {times} | {cost.peak_mb:.0f} MB |", flush=True)


@click.command(help=__doc__)
@click.argument("script", type=click.Path(exists=True, path_type=Path))
@click.option("--tracks", type=Path, help="Folder of clean .npy tracks; synthetic if left out.")
@click.option("--windows", default=40_000, show_default=True)
@click.option("--rounds", default=2, show_default=True)
@click.option(
    "--only",
    default="",
    help="Run the cases whose names match this regular expression, such as 'W=8, (fit|motion)', "
    "'help', 'two workers' or 'memory'.",
)
def main(script: Path, tracks: Path | None, windows: int, rounds: int, only: str) -> None:
    if tracks:
        pieces = [upright(np.load(path)) for path in sorted(tracks.rglob("*.npy"))]
    else:
        pieces = [clean_synthetic(24_000, 0)]
    track = np.concatenate([piece[: len(piece) // 24 * 24] for piece in pieces])
    wanted = re.compile(only).search

    compileall.compile_dir(Path(posetok.__file__).parent, quiet=1)  # as an install does
    print("| case | wall time | speed-up | CPU time | speed-up | peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    if wanted("help"):
        row("`--help`", mean([measure([*POSETOK, "--help"]) for _ in range(5)]))
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(script, Path(work), track, windows, rounds, wanted)
        for name, corpus in CORPORA.items():
            bench.compare(name, *corpus)
        if wanted("two workers"):
            bench.two_workers()
        if wanted("memory"):
            bench.memory()


if __name__ == "__main__":
    main()
