"""A run's yield so far, with the reason where it kept little: as plain data, and as text."""

import math
import shlex
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from posetok.errors import counted
from posetok.run.config import Config
from posetok.run.receipt import CORRECTED, KEPT
from posetok.run.survey import Failure, Survey

_WORDS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_SHOWN = 20
_RETRY_LEAVES = {"unaccounted", "unverified", "in_flight", "missing_state", "incomplete_inputs"}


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
        "error_mm": error and error | {"sampled": meter.measured_windows < windows["kept"]},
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
        "to_redo": [
            {"path": each.subject, "detail": each.detail or each.kind.replace("_", " ")}
            for each in survey.faults
            if each.kind != "uncommitted"
        ],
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
        cure = "; or give --method motion" * (2 * counts["frames.motion_would_keep"] >= frames)
        return f"only {_share(clean, frames, 'frame')} are clean. {_frame_cause(counts)}{cure}"
    if 2 * kept >= windows:
        return None
    reason = next(iter(dropped))
    cause, check = _WORDS["windows"].get(reason, (f"{reason} values", "`posetok inspect`"))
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
        return "The main reason is {}. Check {}".format(*_WORDS["frames"]["gaps"])
    cause, check = _WORDS["frames"].get(reason, (reason, "`posetok inspect`"))
    lacking = list(under(counts, "joint_missing").items())
    worst = [joint for joint, count in lacking if count >= 0.9 * lacking[0][1]]
    where = f", most often at {', '.join(worst)}" if 0 < len(worst) <= 8 else ", all over the body"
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


def audit_lines(audit: dict[str, Any], out: Path) -> Iterator[str]:
    for kind, totals in audit["inventory"].items():
        yield f"{kind:<11}{totals['files']:>9,} files {_size(totals['bytes']):>11}"
    for kind in sorted(kinds := {finding["kind"] for finding in audit["findings"]}):
        label = kind.replace("_", "-" if kind == "zero_byte" else " ")
        own = ((f["subject"], f["detail"]) for f in audit["findings"] if f["kind"] == kind)
        yield from _capped([f"{label}: {what}{why and f' ({why})'}" for what, why in own], "check")
    if not kinds:
        yield f"All is whole: {counted(audit['inputs']['total'], 'input')} accounted for."
    elif audit["inputs"] and kinds - _RETRY_LEAVES:
        mend = "Mend what failed, or list it in input.exclude. Then"
        first = mend if "failed_input" in kinds else "Once no job is running"
        if any(KEPT in finding["detail"] for finding in audit["findings"]):
            first = "A missing file holds its shard. Restore it, or add --prune to this"
        yield f"Not whole. {first}: posetok retry {shlex.quote(str(out))}"


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """For the closing summary of a run, and for `status`, which adds shards and jobs."""
    for label, text in _summary_rows(summary):
        yield f"{label:<9}{text}"
    if summary["low_yield"]:
        yield f"warning: {summary['low_yield']}"
    for lines in (
        [f"warning: {each['input']}: {each['warning']}" for each in summary["warnings"]],
        list(map(_failure_text, summary["failures"])),
        [f"missing: {each['path']}: {each['detail']}" for each in summary["missing"]],
        [f"incomplete: {each['path']}: {each['detail']}" for each in summary["incomplete_inputs"]],
        [f"to redo: {each['path']}: {each['detail']}" for each in summary["to_redo"]],
        [f"lost: shard {s['shard']}, log {s['log'] or 'none'}" for s in summary.get("lost", ())],
    ):
        yield from _capped(lines, "status")
    if summary["to_redo"]:
        yield "The counts of windows and files leave out the shards that are to be redone."
    if not summary["inputs_here"]:
        yield "warning: no input is here to compare with its receipt"
    if summary.get("scheduler_error"):
        yield "SLURM does not answer here, so queued and lost shards show as to do."
    busy = summary.get("jobs") or summary.get("shards", {}).get("running")
    retry = f"posetok retry {shlex.quote(summary['output_dir'])}"
    if summary["missing"]:
        yield f"Restore what is missing and run again, or remove its records: {retry} --prune"
    elif not summary["whole"] and not busy:
        first = "mend what failed, or list it in input.exclude, then " * bool(summary["failures"])
        first += "complete the inputs, then " if summary["incomplete_inputs"] else ""
        yield f"Unfinished. Next: {first}{retry}"


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def _capped(lines: list[str], command: str) -> Iterator[str]:
    yield from lines[:_SHOWN]
    if len(lines) > _SHOWN:
        yield f"... and {len(lines) - _SHOWN:,} more; `posetok {command} --json` lists them all"


def _summary_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    inputs, frames, windows = summary["inputs"], summary["frames"], summary["windows"]
    outcomes = {name: inputs[name] for name in ("done", "empty", "failed", "pending")}
    yield "inputs", f"{inputs['total']:,}: {_listed(outcomes)}"
    if any(count != outcomes.get(name) for name, count in summary["videos"].items()):
        yield "videos", _listed(summary["videos"])
    for name, source in summary["sources"].items() if len(summary["sources"]) > 1 else ():
        videos = {outcome: count for outcome, count in source["videos"].items() if count}
        windows_of = f"; {counted(source['windows'], 'window')}" if source["windows"] else ""
        yield "source", f"{name}: {_listed(videos)}{windows_of}"
    if (left_out := summary["travel_left_out"])["videos"]:
        text = f"{left_out['metres']:,.1f} m in {counted(left_out['videos'], 'video')} left out"
        yield "travel", f"{text}; --method motion keeps it"
    if shards := dict(summary.get("shards", {})):
        yield "shards", f"{shards.pop('total'):,}: {_listed(shards)}"
    for job, tasks in summary.get("jobs", {}).items():
        yield "job", f"{job}: {counted(tasks, 'task')}"
    if frames["read"]:
        kept = "{read:,} read; {clean:,} whole at 30 fps, {filled:,} filled".format(**frames)
        # Where the tokens can say "unseen", a fault costs its own joints and not the frame.
        fate = "with unseen joints" if summary["joint_frames"]["seen"] else "dropped"
        yield "frames", kept + f"; {fate}: {_listed(frames['dropped'])}" * bool(frames["dropped"])
    if frames["mended"]:
        yield "mended", f"frames: {_listed(frames['mended'])}"
    if summary["command"] != "clean":
        dropped = f"; dropped: {_listed(windows['dropped'])}" if windows["dropped"] else ""
        yield "windows", f"{windows['kept']:,} kept{dropped}"
    if 10 * (frames["motion_would_keep"] - frames["kept"]) > frames["motion_would_keep"] > 0:
        text = "{kept:,} frames are in the tokens; --method motion would keep {motion_would_keep:,}"
        yield "kept", text.format(**frames)
    if (joints := summary["joint_frames"])["unseen"]:
        share = joints["unseen"] / (joints["seen"] + joints["unseen"])
        yield "unseen", f"{share:.1%} of the joints in the kept frames, which the tokens say"
    if tokens := summary["tokens"]:
        yield "tokens", f"{tokens:,} ({tokens / windows['kept']:.1f} a window)"
        tiers = (f"{n:,} with {knots}" for knots, n in summary["knot_tiers"].items())
        yield "knots", f"joints: {', '.join(tiers)}"
    if error := summary["error_mm"]:
        text = "mean {mean_mm:.1f} mm, p99 {p99_mm:.1f} mm, worst {worst_mm:.1f} mm".format(**error)
        yield "error", text + (" (in a sample of the windows)" if error["sampled"] else "")
    if degrees := summary["rotation_error_deg"]:
        yield "turns", f"mean error of the rotations {degrees['mean']:.1f} degrees"
    for label, key, noun, text in _WORDS["notes"]:
        if count := (summary | windows)[key]:
            yield label, f"{counted(count, noun)} {text.format(**summary)}"
    if clipped := summary["clipped"]["coordinates"]:
        where = counted(summary["clipped"]["windows"], "window")
        reach = summary["clipped_beyond_m"]
        text = f"{counted(clipped, 'coordinate')} beyond {reach:g} m, in {where}"
        yield "clipped", f"{text}; poses must be in metres, with the pelvis at 0"
    files, size = summary["output"]["files"], _size(summary["output"]["bytes"])
    yield "output", f"{summary['output_dir']} ({counted(files, 'file')} written, {size})"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


def _failure_text(failure: dict[str, Any]) -> str:
    log = f"\n  log: {failure['log']}" if failure["log"] else ""
    kept = "\n  its earlier records are kept" if failure["records_kept"] else ""
    return "failed: {input}: {error}{}{}\n  reproduce: {reproduce}".format(kept, log, **failure)
