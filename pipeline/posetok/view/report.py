"""`posetok report`: a run's yield and quality, as figures and as one page with no script."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from posetok.body.body import FPS, Body
from posetok.body.rotations import Y, about, rotate
from posetok.decoding.files import TURN, leftward_angle, trunk_axis
from posetok.decoding.timeline import Decoding, motions
from posetok.errors import DataError, PosetokError
from posetok.pose.geometry import Floats, turned
from posetok.pose.track import Tally
from posetok.run.audit import stated_up
from posetok.run.plan import PlannedInput
from posetok.run.receipt import Standout, WorstWindow
from posetok.run.summary import summarize, under
from posetok.run.survey import Survey
from posetok.store.read import read_tokens
from posetok.view.inspect import seen_poses

Figures = Mapping[str, Any]

MOST_BARS, MOST_ROWS = 9, 100
FRAMES = 4 * FPS  # of the preview
RADIUS = 250  # a drawing's coordinates lie within this of the root
_CANDIDATES = 5  # the longest of the first few is shown, so that little has to be read


def report_figures(survey: Survey) -> dict[str, Any]:
    """Plain data, ready for JSON. What was not measured is None."""
    figures, counts, meter = summarize(survey), survey.counts, survey.errors
    config, paths = survey.job.config, {member.id: member.path for member in survey.plan.members()}
    sizes = dict(sorted(under(counts, "window_tokens").items(), key=lambda size: int(size[0])))
    encoded = sum(sizes.values())
    may_travel = sum(figures["videos"].values()) > figures["videos_without_travel"]
    may_travel = may_travel and config.source.travel
    figures["frames"]["timeline"] = counts["frames.timeline"]

    def command(video: Standout | WorstWindow, *flags: str) -> str:
        words = ["posetok", "inspect", paths[video.input_id], "--run", str(survey.job.out)]
        return shlex.join([*words, f"--video={video.video_id}", *flags])

    def videos(name: str, amount: str, kind: type) -> list[dict[str, Any]]:
        return [
            {"video_id": video.video_id, amount: kind(video.amount), "command": command(video)}
            for video in meter.standouts.get(name, [])
        ]

    def most_lost(step: str) -> dict[str, Any]:
        names = {why: f"{step}.dropped.{why}" for why in figures[step]["dropped"]}
        return {why: found for why, name in names.items() if (found := videos(name, "lost", int))}

    return figures | {
        "recipe": survey.plan.recipe,
        "tolerance_mm": config.tokens.bound_mm if encoded else None,
        "carries_travel": config.tokens.chosen.grammar.continues and may_travel,
        "restores": config.tokens.chosen.grammar.continues,
        "tokens_per_window": counts["tokens"] / encoded if encoded else None,
        "windows_by_tokens": sizes,
        "measured_windows": meter.measured_windows,
        "end_to_end_error_mm": (whole := meter.end_to_end)
        and (whole.summary() or {}) | {"measured_windows": whole.measured_windows},
        "joints": {
            name: {
                "knots": counts[f"knots.{name}"] / encoded if encoded else None,
                "error_mm": meter.summary(joint),
                "end_to_end_error_mm": meter.end_to_end and meter.end_to_end.summary(joint),
                "missing_frames": counts[f"joint_missing.{name}"],
            }
            for joint, name in enumerate(config.body.joints)
        },
        "worst_windows": [
            {
                "video_id": worst.video_id,
                "window_id": worst.window_id,
                "joint": config.body.joints[worst.joint],
                "error_mm": worst.error_mm,
                "command": command(worst, "--window", str(worst.window_id)),
            }
            for worst in meter.worst_windows
        ],
        "most_lost": {step: most_lost(step) for step in ("frames", "windows")},
        "costliest_videos": videos("tokens_per_window", "tokens_per_window", float),
    }


def _preview(survey: Survey) -> dict[str, Any] | None:
    """The opening of one of the first videos, about its root. None if there is no pose to show."""
    outputs, body = survey.outputs()[:_CANDIDATES], survey.job.config.body
    if survey.plan.stage.writes != "tokens" or not outputs:
        return None
    file = survey.job.out / max(outputs, key=lambda output: output.records).name
    records = next(read_tokens(file))[:FRAMES]
    try:
        video_id, motion = next(motions(records, Decoding(strict=False, bodies=(body,))))
    except DataError:  # as for a window_id that no timeline has
        return None
    if not len((motion := motion.only(slice(FRAMES))).seen):
        return None
    ids, member = motion.frame_ids, survey.input_of(str(video_id))
    shown, why_no_input = {"decoded": motion.at(ids) - motion.places[:, :1]}, ""
    try:
        shown = {"input": _input(survey, member, video_id, ids.tolist())} | shown
    except (PosetokError, OSError) as error:
        why_no_input = f"{member.path}: {getattr(error, 'strerror', None) or error}"
    up = stated_up(survey.job.out) or trunk_axis(shown["decoded"], body)
    drawings = {label: _drawings(turned(poses, up), body) for label, poses in shown.items()}
    times = {"start_seconds": ids[0] / FPS, "seconds": len(ids) / FPS}
    return {"video_id": video_id, "drawings": drawings, "why_no_input": why_no_input, **times}


def _input(survey: Survey, member: PlannedInput, video_id: str | None, ids: list[int]) -> Floats:
    """These frames of the clean windows that the tokens were made from."""
    stage, config, tally = survey.plan.stage, survey.job.config, Tally()
    items = stage.read(Path(member.path), member.id, config, tally, member.rows)
    found: dict[int, Floats] = {}
    for batch in stage.apply((item for item in items if item.video_id == video_id), config, tally):
        windows = seen_poses(batch) - batch.poses[:, :, :1]
        for start, poses in zip(batch.window_ids.tolist(), windows, strict=True):
            found.update(enumerate(poses, start))
        if found.keys() >= set(ids):
            return np.array([found[id_] for id_ in ids])
    raise PosetokError("it no longer gives these windows")


def _drawings(poses: Floats, body: Body) -> list[str]:
    """Turned by the body's own heading, since tokens need not keep the source's."""
    flat = rotate(about(Y, leftward_angle(poses, body) - TURN), poses)[..., :2] * (1, -1)
    reach = np.fmax.reduce(np.linalg.norm(poses, axis=2), axis=None, initial=1e-9)
    points = np.rint(flat * (0.95 * RADIUS / reach)) + 0
    bones = np.concatenate([points[:, body.parents[1:]], points[:, 1:]], axis=2)
    seen = (frame[np.isfinite(frame).all(axis=1)] for frame in bones)
    return ["".join("M{:g} {:g}L{:g} {:g}".format(*b) for b in frame) or "M0 0" for frame in seen]


def _templates(finalize: Callable[[Any], Any] | None = None) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("posetok.view"),
        autoescape=jinja2.select_autoescape(),
        extensions=["jinja2.ext.do"],
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, binned=_binned, quoted=shlex.quote)
    templates.globals.update(radius=RADIUS, most_rows=MOST_ROWS)
    return templates


def report_page(figures: Figures, survey: Survey) -> str:
    page = _templates(_without_folders(survey, figures)).get_template("report.html")
    return page.render(figures, notices=notices(figures), preview=_preview(survey), survey=survey)


def _without_folders(survey: Survey, figures: Figures) -> Callable[[Any], Any]:
    """People share the page, so it tells where files lie only below the folder of the inputs."""
    config = survey.job.config
    sides = config.side_paths
    shown = (row["input"] for key in ("failures", "warnings") for row in figures[key][:MOST_ROWS])
    parents = {os.path.dirname(path) for path in (survey.job.out, *sides, *shown)} - {"/"}
    # Those that are known may have spaces in their names. The pattern finds any other.
    known = [str(each["dir"]) for each in survey.plan.sources if each.get("dir")]
    known += sorted(parents, key=len, reverse=True)
    patterns = [*map(re.escape, known), r"(?:/[^\s/]+)+"]
    folders = re.compile(rf"(?<![\w./-])(?:{'|'.join(patterns)})/")
    return lambda value: folders.sub("…/", value) if type(value) is str else value


def notices(figures: Figures) -> list[str]:
    """Those at the top of the page."""
    return _templates().get_template("notices.txt").render(figures).splitlines()


def _binned(counts: Mapping[str, int]) -> dict[str, int]:
    histogram = Counter({int(value): count for value, count in counts.items()})
    low, high = min(histogram), max(histogram)
    width, bins = (high - low) // MOST_BARS + 1, Counter[str]()
    for value in range(low, high + 1):
        start = value - (value - low) % width
        bins[str(start) + f" to {start + width - 1}" * (width > 1)] += histogram[value]
    return bins if width > 1 else +bins


def _number(value: float) -> str:
    return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
