"""The commands that make, watch and repair a run, and its summary as text."""

import json
import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.options import (
    config_from,
    executor_for,
    executor_options,
    mapper_for,
    settings_options,
)
from posetok.wording import counted

if TYPE_CHECKING:
    from posetok.run.survey import Survey

_SHOWN = 20
_RETRY_LEAVES = {"unaccounted", "unverified", "in_flight", "missing_state", "incomplete_inputs"}
# The summary's rows that only count something: a label, the count's key, its noun, and the rest.
_NOTES = (
    ("presence", "videos_without_presence", "video", "with no scores, taken as present"),
    ("joints", "videos_without_confidence", "video", "with no confidence file, taken as sure"),
    ("travel", "videos_without_travel", "video", "with none: pelvis fixed, or tied to the camera"),
    ("bones", "made_canonical", "window", "given the canonical bone lengths"),
    ("order", "out_of_order", "window", "with a repeated or backward window_id"),
    ("missed", "over_tolerance", "window", "over the tolerance; {tolerance_advice}"),
    ("missed", "over_tolerance_deg", "window", "with a rotation over --tolerance-deg"),
    ("clipped", "clipped_hinge_angles", "hinge angle", "beyond the joint's limits"),
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_out_argument = click.argument(
    "out", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)


def _processing_command(name: str, help_text: str) -> click.Command:
    # Every command takes every flag, so that one set of flags serves a chain of stages.
    @click.command(name, help=f"{help_text}\n\nRunning the same command again resumes.")
    @click.argument("files", nargs=-1)
    @settings_options("input", "output", "source", "clean", "window", "tokens", "run")
    @click.option("--overwrite", is_flag=True, help="Redo everything, also with other settings.")
    @click.option("--prune", is_flag=True, help="Remove the records of unnamed or missing inputs.")
    @click.option("--dry-run", is_flag=True, help="Print the plan and batch script; do nothing.")
    def command(overwrite: bool, prune: bool, dry_run: bool, **options: Any) -> None:
        from posetok.run import launch, stages

        config, start = config_from(options), launch.dry_run if dry_run else launch.start
        _finish(start(stages.STAGES[name], config, executor_for(config), overwrite, prune))

    return command


run = _processing_command("run", "Clean, window and tokenize pose tracks.")
clean = _processing_command("clean", "Turn pose tracks into clean 30 fps frames.")
window = _processing_command("window", "Cut clean frames into windows.")
tokenize = _processing_command("tokenize", "Turn windows into token records.")


@click.command()
@_out_argument
@settings_options("run")
@click.option("--prune", is_flag=True, help="Remove the records of inputs that are missing.")
def retry(out: Path, prune: bool, **options: Any) -> None:
    """Redo what failed, is missing or is damaged."""
    from posetok.run import launch

    config = launch.retry_config(out, config_from(options))
    _finish(launch.retry(out, config, executor_for(config), prune))


def _finish(result: "Survey | str") -> None:
    from posetok.run.summary import summarize

    click.echo(result if isinstance(result, str) else "\n".join(_summary_lines(summarize(result))))
    sys.exit(0 if isinstance(result, str) or result.whole else 1)


@click.command()
@_out_argument
@_json_option
def status(out: Path, as_json: bool) -> None:
    """Show a run's progress, yield and failures. Exits 1 until it is finished."""
    from posetok.executors.queue import status

    report = status(out)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_summary_lines(report)))
    sys.exit(0 if report["whole"] else 1)


@click.command()
@_out_argument
@click.option("--deep", is_flag=True, help="Also test every checksum and decode every record.")
@executor_options
@_json_option
def check(out: Path, deep: bool, as_json: bool, **where: Any) -> None:
    """Prove the output whole, or list what is wrong. Changes nothing."""
    from posetok.run.audit import check

    audit = asdict(check(out, deep, mapper_for(out, **where)))
    audit = {"whole": not audit["findings"]} | audit
    click.echo(json.dumps(audit, indent=2) if as_json else "\n".join(_audit_lines(audit, out)))
    sys.exit(0 if audit["whole"] else 1)


@click.command()
@_out_argument
def cancel(out: Path) -> None:
    """Stop a run's SLURM jobs. Finished shards are kept."""
    from posetok.executors.queue import cancel

    click.echo(f"Cancelled job {jobs}" if (jobs := cancel(out)) else "No job of this run is alive")


def _audit_lines(audit: dict[str, Any], out: Path) -> Iterator[str]:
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
        yield f"Not whole. {first}: posetok retry {shlex.quote(str(out))}"


def _summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """For the closing summary of a run, and for `status`, which adds shards and jobs."""
    for label, text in _summary_rows(summary):
        yield f"{label:<9}{text}"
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
        yield from _capped(lines, "status")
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
    if tokens := summary["tokens"]:
        yield "tokens", f"{tokens:,} ({tokens / windows['kept']:.1f} a window)"
        tiers = (f"{n:,} with {knots}" for knots, n in summary["knot_tiers"].items())
        yield "knots", f"joints: {', '.join(tiers)}"
    if error := summary["error_mm"]:
        text = "mean {mean_mm:.1f} mm, p99 {p99_mm:.1f} mm, worst {worst_mm:.1f} mm".format(**error)
        yield "error", text + (" (in a sample of the windows)" if error["sampled"] else "")
    if degrees := summary["rotation_error_deg"]:
        yield "turns", f"mean error of the rotations {degrees['mean']:.1f} degrees"
    for label, key, noun, text in _NOTES:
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


def _dropped(stage: dict[str, Any], fate: str = "dropped") -> str:
    return f"; {fate}: {_listed(stage['dropped'])}" if stage["dropped"] else ""


def _failure(failure: dict[str, Any]) -> str:
    log = f"\n  log: {failure['log']}" if failure["log"] else ""
    kept = "\n  its earlier records are kept" if failure["records_kept"] else ""
    return "failed: {input}: {error}{}{}\n  reproduce: {reproduce}".format(kept, log, **failure)
