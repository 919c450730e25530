"""Summaries and audits as text."""

import shlex
from collections.abc import Iterator
from typing import Any

from posetok.wording import counted

_SHOWN = 20


def readable_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """For the closing summary of a run, and for `status`, which adds shards and jobs."""
    for label, text in _summary_rows(summary):
        yield f"{label:<9}{text}"
    joints = summary["always_missing_joints"]
    if joints and not summary["windows"]["kept"] and summary["command"] != "clean":
        yield (
            f"warning: {', '.join(joints)} missing from every frame, so no window is whole. "
            "Check --skeleton, source.joints and clean.min_confidence, or use --method motion"
        )
    if summary["low_yield"]:
        yield f"warning: {summary['low_yield']}"
    for lines in (
        [f"warning: {each['input']}: {each['warning']}" for each in summary["warnings"]],
        list(map(_failure, summary["failures"])),
        [f"missing: {each['path']}: {each['detail']}" for each in summary["missing"]],
        [f"incomplete: {each['path']}: {each['detail']}" for each in summary["incomplete_inputs"]],
        [f"to redo: {path}: its reader was corrected" for path in summary["misread"]],
        [f"lost: shard {s['shard']}, log {s['log'] or 'none'}" for s in summary.get("lost", ())],
    ):
        yield from capped(lines, "`posetok status --json`")
    if not summary["inputs_here"]:
        yield "warning: no input is here to compare with its receipt"
    if summary.get("scheduler_error"):
        yield "SLURM does not answer here, so queued and lost shards show as to do."
    busy = summary.get("jobs") or summary.get("shards", {}).get("running")
    retry = f"posetok retry {shlex.quote(summary['output_dir'])}"
    if missing := summary["missing"]:
        yield (
            f"{counted(len(missing), 'file')} missing; the records are kept. Restore what is "
            f"missing and run again, or go on without it: {retry} --prune"
        )
    elif not summary["whole"] and not busy:
        first = "mend what failed, or list it in input.exclude, then " * bool(summary["failures"])
        first += "complete the inputs, then " if summary["incomplete_inputs"] else ""
        yield f"Unfinished. Next: {first}{retry}"


def capped(lines: list[str], full_list: str) -> Iterator[str]:
    yield from lines[:_SHOWN]
    if len(lines) > _SHOWN:
        yield f"... and {len(lines) - _SHOWN:,} more; {full_list} lists them all"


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
    if unscreened := summary["videos_without_presence"]:
        yield "presence", f"{counted(unscreened, 'video')} with no scores, taken as present"
    if unscored := summary["videos_without_confidence"]:
        yield "joints", f"{counted(unscored, 'video')} with no confidence file, taken as sure"
    if unmoving := summary["videos_without_travel"]:
        why = "whose pelvis is fixed or follows the camera"
        yield "travel", f"none in {counted(unmoving, 'video')}, {why}"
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
        yield "frames", kept + _dropped(frames, fate)
    if frames["mended"]:
        yield "mended", f"frames: {_listed(frames['mended'])}"
    if summary["command"] != "clean":
        yield "windows", f"{windows['kept']:,} kept{_dropped(windows)}"
    if 10 * (frames["motion_would_keep"] - frames["kept"]) > frames["motion_would_keep"] > 0:
        text = "{kept:,} frames are in the tokens; --method motion would keep {motion_would_keep:,}"
        yield "kept", text.format(**frames)
    if (joints := summary["joint_frames"])["unseen"]:
        share = joints["unseen"] / (joints["seen"] + joints["unseen"])
        yield "unseen", f"{share:.1%} of the joints in the kept frames, which the tokens say"
    if reshaped := windows["made_canonical"]:
        yield "bones", f"{counted(reshaped, 'window')} given the canonical bone lengths"
    if unordered := windows["out_of_order"]:
        yield "order", f"{counted(unordered, 'window')} with a repeated or backward window_id"
    if tokens := summary["tokens"]:
        yield "tokens", f"{tokens:,} ({tokens / windows['kept']:.1f} a window)"
        tiers = (f"{n:,} with {knots}" for knots, n in summary["knot_tiers"].items())
        yield "knots", f"joints: {', '.join(tiers)}"
    if error := summary["error_mm"]:
        text = "mean {mean_mm:.1f} mm, p99 {p99_mm:.1f} mm, worst {worst_mm:.1f} mm".format(**error)
        yield "error", text + (" (in a sample of the windows)" if error["sampled"] else "")
    if missed := windows["over_tolerance"]:
        advice = summary["tolerance_advice"]
        yield "missed", f"{counted(missed, 'window')} over the tolerance; {advice}"
    if degrees := summary["rotation_error_deg"]:
        yield "turns", f"mean error of the rotations {degrees['mean']:.1f} degrees"
    if missed := windows["over_tolerance_deg"]:
        yield "missed", f"{counted(missed, 'window')} with a rotation over --tolerance-deg"
    if angles := summary["clipped_hinge_angles"]:
        yield "clipped", f"{counted(angles, 'hinge angle')} beyond the joint's limits"
    if clipped := summary["clipped"]["coordinates"]:
        where = counted(summary["clipped"]["windows"], "window")
        reach = summary["clipped_beyond_m"]
        text = f"{counted(clipped, 'coordinate')} beyond {reach:g} m, in {where}"
        yield "clipped", f"{text}; poses must be in metres, with the pelvis at 0"
    files, size = summary["output"]["files"], readable_size(summary["output"]["bytes"])
    yield "output", f"{summary['output_dir']} ({counted(files, 'file')} written, {size})"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


def _dropped(stage: dict[str, Any], fate: str = "dropped") -> str:
    return f"; {fate}: {_listed(stage['dropped'])}" if stage["dropped"] else ""


def _failure(failure: dict[str, Any]) -> str:
    log = f"\n  log: {failure['log']}" if failure["log"] else ""
    kept = "\n  its earlier records are kept" if failure["records_kept"] else ""
    return (
        f"failed: {failure['input']}: {failure['error']}{kept}{log}\n"
        f"  reproduce: {failure['reproduce']}"
    )
