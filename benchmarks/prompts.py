"""Whether the samples of examples/text_to_motion.py do what their prompts ask."""

import json
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

import posetok
from posetok.body.body import FPS
from tracks import Poses

TRAVELS_M_S = 0.3


def speed(clip: Poses) -> float:
    """From where the pelvis starts to where it ends, over the ground."""
    return float(np.linalg.norm((clip[-1, 0] - clip[0, 0])[::2])) * FPS / (len(clip) - 1)


def is_raised(clip: Poses, side: str) -> bool:
    """The wrist is above the middle of the trunk for a tenth of the clip."""
    wrist, spine, thorax = (posetok.JOINTS.index(j) for j in (f"{side}_wrist", "spine", "thorax"))
    return bool((clip[:, wrist, 1] > (clip[:, spine, 1] + clip[:, thorax, 1]) / 2).mean() > 0.1)


@click.command(help=__doc__)
@click.argument("samples", type=click.Path(exists=True, path_type=Path))
def main(samples: Path) -> None:
    clips = defaultdict(list)
    for row in map(json.loads, samples.read_text(encoding="utf-8").splitlines()):
        clips[row["caption"]].append(posetok.timeline(row["text"]))
    walks, runs = (np.array(list(map(speed, clips[prompt]))) for prompt in ("walk", "run"))
    results = {
        f"walk travels (median {np.median(walks):.2f} m/s)": list(walks > TRAVELS_M_S),
        f"run beats that median (median {np.median(runs):.2f} m/s)": list(runs > np.median(walks)),
        "wave left hand raises that hand and not the other": [
            is_raised(clip, "l") and not is_raised(clip, "r") for clip in clips["wave left hand"]
        ],
    }
    for name, outcomes in results.items():
        click.echo(f"{name}: {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main()
