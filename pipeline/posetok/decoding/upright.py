"""Which way is up in tokens. They do not say, but the run that wrote them does."""

from pathlib import Path

import numpy as np

from posetok.errors import PosetokError
from posetok.pose.geometry import Floats, rotated_planes
from posetok.pose.track import Axis
from posetok.store.blocks import STATE_FOLDER

_STAGES = 3  # tokenize, window, clean


def stated_up(path: Path) -> Axis | None:
    """The up axis of the run that holds `path`, or of the one that cleaned that run's inputs."""
    for _ in range(_STAGES):
        path = path.resolve()
        out = next((each for each in (path, *path.parents) if (each / STATE_FOLDER).is_dir()), None)
        if out is None:
            break
        from posetok.run.state import load_plan

        try:
            plan = load_plan(out)
        except PosetokError:
            break
        if path != out and not plan.is_output_name(path.name):
            break
        if plan.stage.reads == "tracks":
            return plan.config.clean.up or plan.config.source.up
        if (member := next(plan.members(), None)) is None:
            break
        path = Path(member.path)
    return None


def upright(poses: Floats, up: Axis) -> Floats:
    """(T, J, 3) poses, turned from `up` to +y up."""
    return poses if up == "+y" else np.stack(tuple(rotated_planes(poses, up, "+y")), axis=2)
