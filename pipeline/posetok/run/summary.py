"""A run's yield so far, as plain data, with the reason where it kept little."""

import math
import shlex
from collections import Counter
from dataclasses import asdict
from typing import Any

from posetok.run.config import Config
from posetok.run.receipt import CORRECTED
from posetok.run.survey import Failure, Survey
from posetok.wording import counted

_MAPPING = "--skeleton and source.joints"
# A reason for dropping: what it means, and what to check.
_FRAME_REASONS = {
    "nan": ("a joint without a value", f"{_MAPPING}, or raise clean.max_gap_frames"),
    "zero": ("a joint at 0, 0, 0", f"clean.drop_zero_frames, {_MAPPING}"),
    "confidence": ("low confidence", "clean.min_confidence"),
    "proportions": ("a bone of an unlikely length", f"clean.max_bone_error, {_MAPPING}"),
    "zero_bone": ("a bone of no length", "source.joints, or set clean.canonical_bones=false"),
    "jump": ("jumps", "--fps, clean.max_jump, clean.max_joint_jump and clean.max_speed"),
    "frozen": ("a tracker that repeats one pose", "source.animation, if the pose is really held"),
}
_GAPS = ("gaps between the rows", "source.frame_key, source.time_key and clean.max_gap_frames")
_WINDOW_REASONS = {
    "missing": ("a missing frame or joint", "clean.max_gap_frames and --window-frames"),
    "absent": ("low presence scores", "window.min_presence and window.absent_share"),
    "off_stride": ("a window_id that is no multiple of the stride", "--stride"),
    "wrong_shape": ("another length or number of joints", "--window-frames and --body"),
    "nan": ("null or NaN values", "the tool that wrote them"),
    "zero_bone": ("a bone of no length", "the windows' joints, or use --method fit"),
}


def summarize(survey: Survey) -> dict[str, Any]:
    counts, states, config = survey.counts, survey.states, survey.job.config
    meter, sources = survey.errors, {key.rpartition(":")[0] for key in under(counts, "source")}
    error, reach = meter.summary(), config.tokens.chosen.grammar.reach_m
    videos, lacks = Counter(done=0, empty=0), ("presence", "confidence", "travel")
    for state in states:
        videos.update(state.videos)
    frames = _picked(counts, "frames", "read", "clean", "filled", "kept", "motion_would_keep")
    frames |= {step: under(counts, f"frames.{step}") for step in ("mended", "dropped")}
    windows = _picked(counts, "windows", "kept", "made_canonical", "out_of_order")
    windows |= _picked(counts, "windows", "over_tolerance", "over_tolerance_deg")
    turns, degrees = counts["rotations.measured"], counts["rotations.error_millidegrees"] / 1000
    left_out = counts["videos.travel_left_out"], counts["travel.left_out_mm"] / 1000
    absent, timeline = under(counts, "joint_missing"), counts["frames.timeline"]
    return {
        "output_dir": str(survey.job.out),
        "command": survey.plan.stage.name,
        "inputs": survey.inputs(),
        "videos": dict(videos),
        "sources": {name: _source(survey, name) for name in sorted(sources)},
        **{f"videos_without_{each}": counts[f"videos.without_{each}"] for each in lacks},
        "travel_left_out": {"videos": left_out[0], "metres": left_out[1]},
        "frames": frames,
        "joint_frames": _picked(counts, "joint_frames", "seen", "unseen"),
        "windows": windows | {"dropped": under(counts, "windows.dropped")},
        "tokens": counts["tokens"],
        "knot_tiers": dict(sorted(under(counts, "knot_tier").items(), key=lambda t: int(t[0]))),
        "clipped": _picked(counts, "clipped", "coordinates", "windows"),
        "clipped_hinge_angles": counts["clipped.hinge_angles"],
        "rotation_error_deg": {"mean": degrees / turns} if turns else None,
        "clipped_beyond_m": reach if math.isfinite(reach) else None,
        "error_mm": error and asdict(error) | {"sampled": meter.measured_windows < windows["kept"]},
        "always_missing_joints": [
            j for j in config.body.joints if absent.get(j, 0) >= timeline > 0
        ],
        "output": _picked(counts, "output", "files", "bytes"),
        "whole": survey.whole,
        "inputs_here": survey.job.inputs_here,
        "failures": [_failure(survey, failure) for failure in survey.failures],
        "warnings": [{"input": path, "warning": text} for s in states for path, text in s.warnings],
        "low_yield": low_yield(counts),
        "tolerance_advice": tolerance_advice(counts, config),
        "missing": [{"path": each.subject, "detail": each.detail} for each in survey.missing],
        "incomplete_inputs": [{"path": path, "detail": why} for path, why in survey.gaps.items()],
        "misread": [fault.subject for fault in survey.faults if fault.detail == CORRECTED],
    }


def _picked(counts: Counter[str], prefix: str, *names: str) -> dict[str, Any]:
    return {name: counts[f"{prefix}.{name}"] for name in names}


def _source(survey: Survey, name: str) -> dict[str, Any]:
    counts, error = Counter(under(survey.counts, f"source.{name}", ":")), None
    for worst in survey.errors.standouts.get(f"source.{name}", [])[:1]:
        error = {"mean_mm": counts["error_um"] / 1000 / counts["errors"], "worst_mm": worst.amount}
    return {
        "videos": _picked(counts, "videos", "done", "empty", "failed", "excluded"),
        "videos_without_travel": counts["videos.without_travel"],
        "frames": _picked(counts, "frames", "read", "clean"),
        "windows": counts["windows.kept"],
        "tokens": counts["tokens"],
        "error_mm": error,
    }


def _failure(survey: Survey, failure: Failure) -> dict[str, Any]:
    words = ["posetok", "inspect", failure.member.path, "--run", str(survey.job.out)]
    words += [f"--video={failure.video}"] if failure.video not in ("", failure.member.id) else []
    return {
        "input": failure.member.path,
        "video": failure.video or None,
        "error": failure.message,
        "records_kept": bool(failure.kept),
        "log": failure.log or None,
        "reproduce": shlex.join([*words, "--debug"]),
    }


def under(counts: Counter[str], prefix: str, separator: str = ".") -> dict[str, int]:
    """The counts named `prefix.*`, largest first."""
    start = prefix + separator
    return {key.removeprefix(start): n for key, n in counts.most_common() if key.startswith(start)}


def low_yield(counts: Counter[str]) -> str | None:
    """A warning, if under half of the frames or of the windows were kept."""
    frames, clean = counts["frames.timeline"], counts["frames.clean"]
    dropped = under(counts, "windows.dropped")
    kept, windows = counts["windows.kept"], counts["windows.kept"] + sum(dropped.values())
    clean = max(clean, counts["frames.kept"])  # which may be half seen
    if 2 * clean < frames:
        return f"only {_share(clean, frames, 'frame')} are clean. {_frame_cause(counts)}"
    if 2 * kept >= windows:
        return None
    reason = next(iter(dropped))
    cause, check = _WINDOW_REASONS.get(reason, (f"{reason} values", "`posetok inspect`"))
    why = f"The main reason is {cause} ({reason}). Check {check}"
    if reason == "missing" and frames:
        why = _frame_cause(counts)
    return f"only {_share(kept, windows, 'window')} were kept. {why}"


def _share(part: int, total: int, noun: str) -> str:
    return f"{part:,} of {counted(total, noun)} ({part / total:.1%})"


def _frame_cause(counts: Counter[str]) -> str:
    reason, dropped = next(iter(under(counts, "frames.dropped").items()), ("", 0))
    unclean = 1 - counts["frames.clean"] / counts["frames.timeline"]
    # Frames that no row describes are dropped for no reason.
    if 10 * dropped < unclean * counts["frames.read"] and reason != "jump":
        return "The main reason is {}. Check {}".format(*_GAPS)
    cause, check = _FRAME_REASONS.get(reason, (reason, "`posetok inspect`"))
    lacking = list(under(counts, "joint_missing").items())
    worst = [joint for joint, count in lacking if count >= 0.9 * lacking[0][1]]
    where = f", most often at {', '.join(worst)}" if 0 < len(worst) <= 6 else ", all over the body"
    return f"The main reason is {cause} ({reason}){where}. Check {check}"


def tolerance_advice(counts: Counter[str], config: Config) -> str | None:
    """What can be done about the windows that miss the tolerance."""
    if not (missed := counts["windows.over_tolerance"]):
        return None
    clipped, cures = counts["clipped.windows"], []
    if clipped:
        cures.append("no knot can reach a clipped joint, so check --units and clean.center")
    if missed > clipped and config.tokens.most_knots < config.window.frames:
        cures.append("raise --max-cps" + (" for the other windows" if clipped else ""))
    return "; ".join(cures) or "every frame may already be a knot, so raise --tolerance-mm"
