"""`posetok report`: a run's yield and quality, as figures and as one page with no script."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from posetok.body.body import FPS, Body
from posetok.decoding.pictures import leftward_angle, trunk_axis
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

ERROR_COLUMNS = {
    "mean error, mm": ("error_mm", "mean_mm"),
    "p99 error, mm": ("error_mm", "p99_mm"),
    "worst error, mm": ("error_mm", "worst_mm"),
    "mean end to end, mm": ("end_to_end_error_mm", "mean_mm"),
}
MOST_BARS, MOST_ROWS = 9, 100
FRAMES = 4 * FPS  # of the preview
RADIUS = 250  # a drawing's coordinates lie within this of the root
_CANDIDATES = 5  # the longest of the first few is shown, so that little has to be read
_TURN = 0.6  # radians from the front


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
    angle = leftward_angle(poses, body) - _TURN
    x, y, z = np.moveaxis(poses, 2, 0)
    flat = np.stack([x * np.cos(angle) + z * np.sin(angle), -y], axis=2)
    reach = np.fmax.reduce(np.linalg.norm(poses, axis=2), axis=None, initial=1e-9)
    points = np.rint(flat * (0.95 * RADIUS / reach)) + 0
    bones = np.concatenate([points[:, body.parents[1:]], points[:, 1:]], axis=2)
    seen = (frame[np.isfinite(frame).all(axis=1)] for frame in bones)
    return ["".join("M{:g} {:g}L{:g} {:g}".format(*b) for b in frame) or "M0 0" for frame in seen]


def report_page(figures: Figures, survey: Survey) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("posetok.view"),
        autoescape=True,
        finalize=_without_folders(survey, figures),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, binned=_binned, settings=_settings, quoted=shlex.quote)
    return templates.get_template("report.html").render(
        figures,
        notices=notices(figures),
        funnel=_funnel(figures),
        joint_columns=_joint_columns(figures),
        preview=_preview(survey),
        failures=survey.failures,
        name=survey.job.out.name,
        radius=RADIUS,
        most_rows=MOST_ROWS,
    )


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


def notices(figures: Figures) -> Iterator[str]:
    inputs, error, clipped = figures["inputs"], figures["error_mm"], figures["clipped"]
    if inputs["pending"]:
        yield (
            f"The run is unfinished: {inputs['pending']:,} of {inputs['total']:,} inputs are "
            "pending, and these figures leave them out."
        )
    if inputs["failed"]:
        yield f"{inputs['failed']:,} of {inputs['total']:,} inputs failed."
    if misses := figures["windows"]["over_tolerance"]:
        yield f"{misses:,} windows miss the tolerance: {figures['tolerance_advice']}."
    if misses := figures["windows"]["over_tolerance_deg"]:
        yield f"{misses:,} windows miss the tolerance of rotations."
    if clipped["windows"]:
        yield (
            f"{clipped['coordinates']:,} coordinates in {clipped['windows']:,} windows lie beyond "
            f"±{figures['clipped_beyond_m']:g} m and were clipped, which no more knots can mend. "
            "Check that the poses are in metres, with the root at 0."
        )
    if joints := figures["always_missing_joints"]:
        yield f"No frame has {', '.join(joints)}."
    if error and error["sampled"]:
        yield (
            f"Errors come from a sample of {figures['measured_windows']:,} windows, so the true "
            "worst may be higher. --set run.error_sample=1 measures them all in a new run."
        )


def _funnel(figures: Figures) -> dict[str, dict[str, int]]:
    """What became of the items of each step that had any."""
    inputs, frames, windows = figures["inputs"], figures["frames"], figures["windows"]
    lost = {f"joints lost: {why}": count for why, count in frames["dropped"].items()}
    dropped = {f"dropped: {why}": count for why, count in windows["dropped"].items()}
    shares = {
        "with every joint": frames["clean"],
        "half seen, and kept": frames["kept"] - frames["clean"],
        "missing": frames["timeline"] - max(frames["clean"], frames["kept"]),
    }
    funnel = {
        "inputs": {name: inputs[name] for name in ("done", "empty", "failed", "pending")},
        "source frames": {"kept": frames["read"] - sum(lost.values())} | lost,
        "frames at 30 fps": shares if frames["timeline"] else {},
        "joints in those frames": figures["joint_frames"],
        "windows": {"kept": windows["kept"]} | dropped,
    }
    return {step: kept for step, outcomes in funnel.items() if (kept := +Counter(outcomes))}


def _binned(counts: Mapping[str, int]) -> dict[str, int]:
    histogram = Counter({int(value): count for value, count in counts.items()})
    low, high = min(histogram), max(histogram)
    width, bins = (high - low) // MOST_BARS + 1, Counter[str]()
    for value in range(low, high + 1):
        start = value - (value - low) % width
        bins[str(start) + f" to {start + width - 1}" * (width > 1)] += histogram[value]
    return bins if width > 1 else +bins


def _joint_columns(figures: Figures) -> dict[str, list[float]]:
    joints = figures["joints"].values()
    columns = {"knots a window": [joint["knots"] for joint in joints]}
    for title, (kind, key) in ERROR_COLUMNS.items():
        columns[title] = [joint[kind][key] if joint[kind] else 0.0 for joint in joints]
    columns["frames missing"] = [joint["missing_frames"] for joint in joints]
    return {title: column for title, column in columns.items() if any(column)}


def _settings(table: object) -> object:
    if not isinstance(table, dict):
        return table
    return ", ".join(f"{key} = {value}" for key, value in table.items() if value not in (None, {}))


def _number(value: float) -> str:
    return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
