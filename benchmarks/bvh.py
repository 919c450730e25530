"""An hour of BVH at 120 fps: reading its joints, against numpy.loadtxt on its numbers alone.

Usage: python benchmarks/bvh.py FILE.bvh, whose frames are repeated to fill the hour.
"""

import resource
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from posetok.pose.track import Tally
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings

FRAMES = 3600 * 120


def main(source: Path) -> None:
    head, _, motion = source.read_text().partition("Frames:")
    rows = [f"{row}\n" for row in motion.splitlines()[2:] if row.strip()]
    head += f"Frames: {FRAMES}\nFrame Time: 0.0083333\n"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "hour.bvh"
        with path.open("w") as file:
            file.write(head)
            file.writelines(islice(cycle(rows), FRAMES))
        start = time.process_time()
        list(read_tracks(path, "hour", SourceSettings(), Tally()))
        ours = time.process_time() - start
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        start = time.process_time()
        channels = np.loadtxt(path, np.float32, skiprows=head.count("\n")).shape[1]
        baseline = time.process_time() - start
        print(f"{channels} channels, {path.stat().st_size / 1e6:.0f} MB")
    print(
        f"{ours:.1f} s of CPU, {ours / baseline:.2f} times numpy.loadtxt's; peak {peak_mb:.0f} MB"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
