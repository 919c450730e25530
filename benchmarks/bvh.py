"""The whole way from BVH, SMPL and .npy files to `motion` tokens, in frames a second on one core.

The SMPL and .npy files hold the BVH file's motion at 30 fps. Reading alone is also timed, beside
those of `pybvh` and `upc-pymotion` that are installed. Each of them parses the file and works out
the joints' positions.
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

import posetok
from measure import DECLARED, POSETOK, measure
from posetok.pose.track import Tally, Track
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings

FLAGS = {".bvh": [], ".npz": [], ".npy": DECLARED}


def read(path: Path) -> Track:
    declared = {"units": "m", "up": "+y", "fps": 30} if path.suffix == ".npy" else {}
    return next(read_tracks(path, "clip", SourceSettings(**declared), Tally()))


def with_pybvh(path: Path) -> None:
    import pybvh

    pybvh.read_bvh_file(path).joint_positions()


def with_pymotion(path: Path) -> None:
    from pymotion.io.bvh import BVH
    from pymotion.ops.skeleton import fk

    (file := BVH()).load(str(path))
    rotations, positions, parents, offsets, *_ = file.get_data()
    fk(rotations, positions[:, 0], offsets, parents)


PEERS = {"pybvh": with_pybvh, "pymotion": with_pymotion}


def least_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(5):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    return min(seconds)


def run_seconds(path: Path, copies: int) -> float:
    """The CPU time of a whole `posetok run` on copies of the file."""
    with tempfile.TemporaryDirectory() as name:
        (inputs := Path(name) / "in").mkdir()
        for index in range(copies):
            (inputs / f"{index}{path.suffix}").hardlink_to(path)
        folders = ["--input-dir", inputs, "--output-dir", Path(name) / "out"]
        command = [*POSETOK, "run", *folders, "--method", "motion", "--workers", 1]
        return measure([*command, *FLAGS[path.suffix]]).cpu_seconds


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--frames", default=300_000, help="How many frames each run gets, in copies.")
def main(source: Path, frames: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"clip{suffix}" for suffix in FLAGS]
        shutil.copy(source, paths[0])
        poses = posetok.timeline(posetok.Tokenizer("motion").encode(read(source)))
        posetok.save_motion(paths[1], poses)
        np.save(paths[2], poses)
        run_seconds(paths[0], 1)  # compiles the kernels
        print("| input | frames a file | read, frames/s | to tokens, frames/s | start-up, s |")
        print("|---|--:|--:|--:|--:|")
        for path in paths:
            length = len(read(path))
            copies = frames // length + 1
            reading = length / least_seconds(partial(read, path))
            whole = copies * length / run_seconds(path, copies)
            figures = f"{length:,} | {reading:,.0f} | {whole:,.0f} | {run_seconds(path, 1):.1f}"
            print(f"| {path.suffix} | {figures} |")
        length = len(read(source))
        for name in filter(find_spec, PEERS):
            reading = length / least_seconds(partial(PEERS[name], source))
            print(f"| .bvh with {name} | {length:,} | {reading:,.0f} | | |")


if __name__ == "__main__":
    main()
