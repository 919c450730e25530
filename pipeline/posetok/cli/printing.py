"""Summaries and audits as text."""

import shlex
from collections.abc import Iterator
from typing import Any

from posetok.run.audit.findings import CORRECTED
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
    if joints:
        yield (
            f"warning: {', '.join(joints)} missing from every frame, so no window is whole. "
            "Check --skeleton, source.joints and clean.min_confidence"
        )
    if summary["low_yield"]:
        yield f"warning: {summary['low_yield']}"
    warnings = [f"warning: {w['input']}: {w['warning']}" for w in summary["warnings"]]
    yield from capped(warnings, "`posetok status --json`")
    yield from capped(list(map(_failure, summary["failures"])), "`posetok status --json`")
    for label, lines in (
        ("missing", [f"{each['path']}: {each['detail']}" for each in summary["missing"]]),
        ("incomplete", [f"{gap['path']}: {gap['detail']}" for gap in summary["incomplete_inputs"]]),
        ("to redo", [f"{path}: {CORRECTED}" for path in summary["misread"]]),
    ):
        yield from capped([f"{label}: {line}" for line in lines], "`posetok status --json`")
    lost = [
        f"lost: shard {s['shard']}" + (f", log {s['log']}" if s["log"] else "")
        for s in summary.get("lost", ())
    ]
    yield from capped(lost, "`posetok status --json`")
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
        first = "fix or remove the failed inputs, then " if summary["failures"] else ""
        first += "complete the inputs, then " if summary["incomplete_inputs"] else ""
        yield f"Unfinished. Next: {first}{retry}"


def capped(lines: list[str], full_list: str) -> Iterator[str]:
    yield from lines[:_SHOWN]
    if len(lines) > _SHOWN:
        yield f"... and {len(lines) - _SHOWN:,} more; {full_list} lists them all"


def _summary_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    inputs, frames, windows = summary["inputs"], summary["frames"], summary["windows"]
    outcomes = {name: inputs[name] for name in ("done", "empty", "failed", "pending")}
    text = f"{inputs['total']:,}: {_listed(outcomes)}"
    if inputs["unverified"]:
        text += f" ({inputs['unverified']:,} unverified: kept as found; --overwrite redoes them)"
    yield "inputs", text
    if any(count != outcomes[name] for name, count in summary["videos"].items()):
        yield "videos", _listed(summary["videos"])
    if unscreened := summary["videos_without_presence"]:
        yield "presence", f"{counted(unscreened, 'video')} with no scores, taken as present"
    if unscored := summary["videos_without_confidence"]:
        yield "joints", f"{counted(unscored, 'video')} with no confidence file, taken as sure"
    if unmoving := summary["videos_without_travel"]:
        why = "whose pelvis is fixed or follows the camera"
        yield "travel", f"none in {counted(unmoving, 'video')}, {why}"
    if shards := dict(summary.get("shards", {})):
        yield "shards", f"{shards.pop('total'):,}: {_listed(shards)}"
    for job, tasks in summary.get("jobs", {}).items():
        yield "job", f"{job}: {counted(tasks, 'task')}"
    if frames["read"]:
        kept = "{read:,} read; {clean:,} clean at 30 fps, {filled:,} filled".format(**frames)
        yield "frames", kept + _dropped(frames)
    if summary["command"] != "clean":
        yield "windows", f"{windows['kept']:,} kept{_dropped(windows)}"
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
        yield (
            "missed",
            f"{counted(missed, 'window')} over the tolerance; {summary['tolerance_advice']}",
        )
    if clipped := summary["clipped"]["coordinates"]:
        where = counted(summary["clipped"]["windows"], "window")
        reach = summary["clipped_beyond_m"]
        text = f"{counted(clipped, 'coordinate')} beyond {reach:g} m, in {where}"
        yield "clipped", f"{text}; poses must be in metres, with the pelvis at 0"
    files, size = summary["output"]["files"], readable_size(summary["output"]["bytes"])
    yield "output", f"{summary['output_dir']} ({counted(files, 'file')} written, {size})"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


def _dropped(stage: dict[str, Any]) -> str:
    return f"; dropped: {_listed(stage['dropped'])}" if stage["dropped"] else ""


def _failure(failure: dict[str, Any]) -> str:
    log = f"\n  log: {failure['log']}" if failure["log"] else ""
    return (
        f"failed: {failure['input']}: {failure['error']}{log}\n  reproduce: {failure['reproduce']}"
    )
