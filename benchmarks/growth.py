"""How time and memory grow at ten times the frames, the inputs and the joints.

Each case is a whole `posetok run --method motion --rotations` on BVH files of a made-up creature.
Work is what the case needs beyond a run of one window, so linear growth is a ratio of about 10.
"""

import shutil
import tempfile
from pathlib import Path

import click
import numpy as np

from measure import POSETOK, Cost, measure

LIMBS = 5
USUAL = {"frames": 10_000, "inputs": 1, "joints": 25}
CASES = {
    "frames": USUAL,
    "inputs": USUAL | {"frames": 150, "inputs": 100},
    "joints": USUAL,
}


def creature(joints: int, frames: int) -> str:
    """A root that walks, with five limbs of half a metre that sway."""
    links = joints // LIMBS
    lines = ["HIERARCHY", "ROOT root", "{", "OFFSET 0 0 0"]
    lines.append("CHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation")
    for limb in range(LIMBS):
        angle = 2 * np.pi * limb / LIMBS
        offset = "OFFSET {} {} {}".format(
            *np.array([np.sin(angle), -1, np.cos(angle)]) * 35 / links
        )
        for link in range(links):
            lines += [f"JOINT limb{limb}_{link}", "{", offset]
            lines.append("CHANNELS 3 Zrotation Xrotation Yrotation")
        lines += ["End Site", "{", offset, *"}" * (links + 1)]
    lines += ["}", "MOTION", f"Frames: {frames}", "Frame Time: 0.0333333"]
    time, angles = np.arange(frames)[:, None], 3 * (LIMBS * links + 1)
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, angles)
    sway = np.sin(time / 6 + phases) * 25 / np.sqrt(links)
    rows = np.hstack([time * [0, 0, 2] + [0, 45, 0], sway])
    return "\n".join(lines + [" ".join(map("{:.3f}".format, row)) for row in rows]) + "\n"


def cost(frames: int, inputs: int, joints: int) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "in")).mkdir()
        sample, body = Path(name, "sample.bvh"), Path(name, "creature.toml")
        sample.write_text(creature(joints, 200))
        measure([*POSETOK, "body", sample, "--units", "cm", "--output", body])
        sample.write_text(creature(joints, frames))
        for index in range(inputs):
            shutil.copy(sample, folder / f"{index}.bvh")
        command = [*POSETOK, "run", "--input-dir", folder, "--output-dir", Path(name, "out")]
        flags = ["--method", "motion", "--rotations", "--body", body, "--units", "cm"]
        return measure([*command, *flags, "--workers", 1])


@click.command(help=__doc__)
def main() -> None:
    least = USUAL | {"frames": 8}
    cost(**least)  # compiles the kernels
    idle = cost(**least)
    print(f"one window: {idle.cpu_seconds:.1f} s, {idle.peak_mb:.0f} MB")
    print("| what grows | from | to | growth of the work's time |\n|---|--:|--:|--:|")
    for what, case in CASES.items():
        sizes = case[what], 10 * case[what]
        costs = [cost(**case | {what: size}) for size in sizes]
        cells = [
            f"{size:,}: {each.cpu_seconds:.1f} s, {each.peak_mb:.0f} MB"
            for size, each in zip(sizes, costs, strict=True)
        ]
        small, large = (each.cpu_seconds - idle.cpu_seconds for each in costs)
        print(f"| {what} | {' | '.join(cells)} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
