"""A few seconds of one of the run's videos, as line drawings for the page to animate."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from posetok.body.body import FPS, Body
from posetok.codec.decoder import decode_text
from posetok.decoding.animation.drawing import leftward_angle, trunk_axis
from posetok.decoding.upright import stated_up, upright
from posetok.errors import PosetokError
from posetok.pose.geometry import Floats
from posetok.pose.track import Tally
from posetok.run.audit.survey import Survey
from posetok.run.state.plan import PlannedInput
from posetok.store.read import read_tokens

FRAMES = 4 * FPS
RADIUS = 250  # a drawing's coordinates lie within this of the pelvis
_CANDIDATES = 5  # the longest of the first few is shown, so that little has to be read
_TURN = 0.6  # radians from the front


@dataclass(frozen=True)
class Preview:
    video_id: str
    start_seconds: float
    seconds: float
    drawings: dict[str, list[str]]  # by label, an SVG path for each frame
    why_no_input: str


def preview(survey: Survey) -> Preview | None:
    """None if the run has no tokens."""
    outputs = survey.outputs()[:_CANDIDATES]
    if survey.plan.stage.writes != "tokens" or not outputs:
        return None
    file = survey.job.out / max(outputs, key=lambda output: output.records).name
    records = next(read_tokens(file))[:FRAMES]
    video_id = records[0]["video_id"]
    records = [record for record in records if record["video_id"] == video_id]
    decoded = decode_text(records)
    chosen: dict[int, Floats] = {}
    for record, poses in zip(records, decoded.poses, strict=True):
        is_next = not chosen or record["window_id"] >= max(chosen) + len(poses)
        if is_next and len(chosen) * len(poses) < FRAMES:
            chosen[record["window_id"]] = poses
    motions, why_no_input = {"decoded": list(chosen.values())}, ""
    member = survey.input_of(video_id)
    try:
        motions = {"input": _input(survey, member, video_id, list(chosen))} | motions
    except (PosetokError, OSError) as error:
        why_no_input = f"{member.path}: {getattr(error, 'strerror', None) or error}"
    up, drawings = stated_up(survey.job.out), {}
    for label, windows in motions.items():
        poses = np.concatenate(windows)
        poses = upright(poses - poses[:, :1], up or trunk_axis(poses, decoded.body))
        drawings[label] = _drawings(poses, decoded.body)
    return Preview(video_id, min(chosen) / FPS, len(poses) / FPS, drawings, why_no_input)


def _input(
    survey: Survey, member: PlannedInput, video_id: str, window_ids: list[int]
) -> list[Floats]:
    """The clean windows that these tokens were made from."""
    stage, config, tally = survey.plan.stage, survey.job.config, Tally()
    items = stage.read(Path(member.path), member.id, config, tally, member.rows)
    found: dict[int, Floats] = {}
    for batch in stage.apply((item for item in items if item.video_id == video_id), config, tally):
        found = dict(zip(batch.window_ids.tolist(), batch.poses, strict=True)) | found
        if found.keys() >= set(window_ids):
            return [found[window_id] for window_id in window_ids]
    raise PosetokError("it no longer gives these windows")


def _drawings(poses: Floats, body: Body) -> list[str]:
    """Turned by the body's own heading, since tokens need not keep the source's."""
    angle = leftward_angle(poses, body) - _TURN
    x, y, z = np.moveaxis(poses, 2, 0)
    flat = np.stack([x * np.cos(angle) + z * np.sin(angle), -y], axis=2)
    reach = np.linalg.norm(poses, axis=2).max() or 1
    points = np.rint(flat * (0.95 * RADIUS / reach)).astype(int)
    bones = np.concatenate([points[:, body.parents[1:]], points[:, 1:]], axis=2)
    return ["".join("M{} {}L{} {}".format(*bone) for bone in frame) for frame in bones.tolist()]
