"""How far `posetok decode --restore` lies from the source, at the source's own frame rate."""

import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np

from posetok import timeline
from posetok.body.body import METRES_PER_UNIT
from posetok.errors import counted
from posetok.pose.geometry import turned
from posetok.pose.track import Tally, Track
from posetok.run.state import load_plan
from posetok.store.read import read_tokens


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("run_arguments", nargs=-1, required=True)
def main(run_arguments: tuple[str, ...]) -> None:
    """Takes the inputs and flags of `posetok run`. Tracks must have a steady rate and a unit."""
    errors = []
    with tempfile.TemporaryDirectory() as out:
        flags = ["--method", "motion", "--set", "clean.smooth_frames=0", "--output-dir", out]
        subprocess.run([sys.executable, "-m", "posetok", "run", *run_arguments, *flags], check=True)
        plan = load_plan(Path(out))
        for member in plan.members():
            for track in plan.stage.read(Path(member.path), member.id, plan.config, Tally()):
                assert isinstance(track, Track)
                if (tokens := Path(out, f"{track.video_id}_tokens.jsonl")).exists():
                    records = (record for batch in read_tokens(tokens) for record in batch)
                    poses = timeline(records, fps=track.fps, restore=True)
                    source = turned(track.positions, track.up) * METRES_PER_UNIT[track.units]
                    errors.append(1000 * np.linalg.norm(poses - source[: len(poses)], axis=2))
    mm = np.concatenate(errors)
    click.echo(
        f"{counted(len(errors), 'video')}, {len(mm):,} frames: mean {np.nanmean(mm):.1f} mm, "
        f"p99 {np.nanpercentile(mm, 99):.1f} mm, worst {np.nanmax(mm):.1f} mm"
    )


if __name__ == "__main__":
    main()
