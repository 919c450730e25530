"""Runs examples/text_to_motion.py, and counts the samples that do what their prompts ask.

The example gets the flags that are given here. The samples are judged by their geometry, without
the rules that wrote the captions.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

import posetok
from posetok.body.body import FPS
from tracks import Poses

EXAMPLE = Path(__file__).parents[1] / "examples/text_to_motion.py"
WORDINGS = ("as in training", "a new sentence", "a new verb too")
REQUESTS = {
    "walk": ("A person walks forward.", "Could you walk across the room?", "Take a stroll."),
    "run": ("A person runs forward.", "Please run to the far door!", "Go for a jog."),
} | {
    f"turn {side}": (
        f"A person walks and turns {side}.",
        f"At the corner, make a {side} turn.",
        f"Veer {side}.",
    )
    for side in ("left", "right")
}
REQUESTS |= {
    f"raise {hands}": (
        f"A person raises {'the ' * (hands != 'both hands')}{hands}.",
        f"If you know the answer, raise {'your ' * (hands != 'both hands')}{hands}!",
        f"Put {'your ' * (hands != 'both hands')}{hands} in the air.",
    )
    for hands in ("left hand", "right hand", "both hands")
}


def done_in(clip: Poses) -> set[str]:
    """The requests that a clip meets."""
    joints = dict(zip(posetok.JOINTS, clip.swapaxes(0, 1), strict=True))
    speed = np.linalg.norm(np.diff(joints["pelvis"][:, ::2], axis=0), axis=1).mean() * FPS
    x, _, z = (joints["l_hip"] - joints["r_hip"]).T
    heading = np.degrees(np.unwrap(np.arctan2(-z, x)))
    turn = heading[-FPS // 2 :].mean() - heading[: FPS // 2].mean()
    left, right = (
        (joints[f"{side}_wrist"] - joints[f"{side}_shoulder"])[:, 1].max() > -0.1 for side in "lr"
    )
    holds = {
        "walk": 0.4 < speed < 2,
        "run": speed >= 2,
        "turn left": turn > 30,
        "turn right": turn < -30,
        "raise left hand": left and not right,
        "raise right hand": right and not left,
        "raise both hands": left and right,
    }
    return {request for request in REQUESTS if holds[request]}


def report(samples: Path) -> None:
    done = defaultdict(list)
    for row in map(json.loads, samples.read_text(encoding="utf-8").splitlines()):
        clip = posetok.timeline(row["text"])
        done[row["caption"]].append(done_in(clip[np.isfinite(clip).all(axis=(1, 2))]))
    click.echo(f"| request | {' | '.join(WORDINGS)} | when asked for another |\n{'|---' * 5}|")
    for request, prompts in REQUESTS.items():
        cells = (f"{sum(request in each for each in done[p])} of {len(done[p])}" for p in prompts)
        unasked = [request in each for p in done if p not in prompts for each in done[p]]
        click.echo(f"| {request} | {' | '.join(cells)} | {np.mean(unasked):.0%} |")


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--output-dir", type=click.Path(path_type=Path), default="outputs/example")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(output_dir: Path, flags: tuple[str, ...]) -> None:
    prompts = [f"--prompt={prompt}" for each in REQUESTS.values() for prompt in each]
    command = [sys.executable, str(EXAMPLE), *flags, *prompts, f"--output-dir={output_dir}"]
    subprocess.run(command, check=True)
    report(output_dir / "samples.jsonl")


if __name__ == "__main__":
    main()
