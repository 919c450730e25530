"""What `posetok inspect` says about a file or a folder."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from posetok.body.body import FPS
from posetok.decoding.pictures import animate
from posetok.decoding.sources import named
from posetok.errors import DataError, UsageError
from posetok.readers.read import require_declarations
from posetok.readers.suggest import describe, explain, folder_config
from posetok.run.config import Config
from posetok.run.launch import complete
from posetok.run.listing import walk
from posetok.run.plan import Plan
from posetok.run.stages import STAGES
from posetok.run.summary import under
from posetok.run.survey import Survey
from posetok.store.blocks import JSONL_SUFFIXES, Kind, check_file_name
from posetok.store.output import writing
from posetok.store.read import record_kind
from posetok.view.findings import (
    CLEAN_FRAMES,
    SOURCE_FRAMES,
    WINDOWS,
    Findings,
    Spans,
    Window,
    examine,
    listed,
)
from posetok.view.plot import plot
from posetok.wording import counted

_HOLDS = {"frames": "clean frames", "windows": "windows", "tokens": "token records"}
# Settings that only say where in the file things are, and so still call for a suggestion.
_LAYOUT = {
    *("key", "axes", "joints", "time_units"),
    *("video_key", "person_key", "frame_key", "time_key", "confidence_key"),
}


def inspect_folder(folder: Path, config: Config) -> str:
    """A config that tokenizes the folder, with its open questions marked."""
    with named(folder):
        return folder_config(folder, list(walk(folder)), config.body)


def input_with(video: str, out: Path, plan: Plan) -> Path:
    """The run's input that holds a video, or that has this id itself."""
    results = Survey.take(out, plan).results()
    holders = chain(
        (member for member in plan.members() if member.id == video),
        (member for member, result in results if video in result.videos),
    )
    if (member := next(holders, None)) is None:
        raise UsageError(f"the run in {out} has no video {video!r}. Give its input as FILE")
    return Path(member.path)


def inspect_file(
    path: Path,
    config: Config,
    plan: Plan | None = None,
    video: str | None = None,
    window: int | None = None,
    plot_path: Path | None = None,
    animation_path: Path | None = None,
    overwrite: bool = False,
) -> Iterator[str]:
    """Lines to print. They come as they are known, so an error follows what led up to it."""
    try:
        kind, planned_id = _kind_and_id(path, plan)
        yield f"{path}: {_HOLDS.get(kind or '', 'pose tracks')}"
        if kind is None:
            relative = str(Path(planned_id or video or "").parent / path.name)
            source = config.source_for(relative, str(path.absolute())).settings
            is_undeclared = source.model_dump(exclude_defaults=True).keys() <= _LAYOUT
            if is_undeclared and not plan:
                yield from describe(path, source, config.body)
                wants_tokens = "method" in config.said.get("tokens", {})
                if (wants_tokens, window, plot_path, animation_path) == (False, None, None, None):
                    return
            require_declarations(source, [path])
            yield from () if is_undeclared else explain(path, source, config.body)
        if kind == "windows":
            folders = dict.fromkeys(("input.dir", "output.dir"), path.parent)
            config = complete(STAGES["tokenize"], config.changed(folders), [str(path.absolute())])
        found, faults = examine(path, kind, config, video or planned_id, window)
        for video_id in (video_ids := list(faults)):
            check_file_name(video_id, JSONL_SUFFIXES["tokens"])
    except DataError as error:
        raise DataError(f"{path}: {error}") from error
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror or error})") from error

    if len(video_ids) > 1:
        yield f"{len(video_ids):,} videos: {listed(video_ids)}. Choose one with --video"
    settings = ", ".join(f"{key} {value}" for key, value in config.tokens.in_effect().items())
    yield f"video {found.video_id!r}" + ("" if kind == "tokens" else f", {settings}")
    yield from (f"warning: {warning}" for warning in found.tally.warnings)
    yield ""
    yield from step_lines(found)
    if window is not None:
        if found.focus is None:
            nearest = sorted(sorted(found.window_ids, key=lambda start: abs(start - window))[:3])
            raise UsageError(
                f"no kept window has the window_id {window}"
                + (f". The nearest are {', '.join(map(str, nearest))}" if nearest else "")
            )
        yield ""
        yield from window_lines(found.focus)
    for picture, draw in (plot_path, plot), (animation_path, _animate):
        if picture:
            with writing(picture, "inspect", overwrite, [path]) as temporary:
                draw(temporary, found)
            yield f"wrote {picture}"
    if failed := [f"{path}: {name}: {fault}" for name, fault in faults.items() if fault]:
        raise DataError("\n".join(failed))


def _kind_and_id(path: Path, plan: Plan | None) -> tuple[Kind | None, str | None]:
    """As a run sees the file. Only a plan knows the folders in a nested input's id."""
    names = {str(path.absolute()), str(path.parent.resolve() / path.name)}
    if plan and (member := next((m for m in plan.members() if m.path in names), None)):
        return None if plan.stage.reads == "tracks" else plan.stage.reads, member.id
    is_named_windows = path.name.endswith(JSONL_SUFFIXES["windows"])
    return record_kind(path) or ("windows" if is_named_windows else None), None


def _animate(path: Path, found: Findings) -> int:
    if not found.reel:
        raise DataError(f"{found.video_id!r} has no window to animate")
    skeletons = {"decoded": np.concatenate([window.decoded for window in found.reel])}
    if given := [window.given for window in found.reel if window.given is not None]:
        skeletons = {"input": np.concatenate(given)} | skeletons
    captions = [
        f"window {window.window_id}, {(window.window_id + frame) / FPS:.1f} s"
        for window in found.reel
        for frame in range(found.window_frames)
    ]
    return animate(path, skeletons, found.up, captions, found.body)


LISTED_SPANS = 6


def step_lines(found: Findings) -> Iterator[str]:
    counts, totals = found.tally.counts, found.totals
    if found.source:
        yield f"{SOURCE_FRAMES}: {counts['frames.read']:,} at {found.source}"
        yield from _loss_lines(found, SOURCE_FRAMES, "frames.dropped", "joints lost")
        for reason, count in under(counts, "frames.mended").items():
            yield _outcome(f"mended: {reason}", count, None)
        if len(left_out := found.timelines.get(SOURCE_FRAMES, {}).get("not in the file", ())):
            yield _outcome("not in the file", None, np.asarray(left_out))
    if outcomes := found.timelines.get(CLEAN_FRAMES):
        whole, partial = totals["whole"], totals["partial"]
        yield f"{CLEAN_FRAMES}: {whole:,} of {totals['frames']:,} have every joint"
        shares = {"filled": counts["frames.filled"], "half seen": partial}
        for name, count in (shares | {"missing": totals["frames"] - whole - partial}).items():
            if count:
                yield _outcome(name, count, outcomes[name])
        lacking = {joint: counts[f"joint_missing.{joint}"] for joint in found.body.joints}
        if most := [
            f"{joint} ({n:,})" for joint, n in lacking.items() if n > min(lacking.values())
        ]:
            yield f"  missing more often than other joints: {', '.join(most)}"

    kept = len(found.window_ids)
    yield f"{WINDOWS}: {kept:,} kept" + (f", of {found.window_frames} frames" if kept else "")
    if kept:
        yield _outcome("kept", kept, found.timelines[WINDOWS]["kept"])
    yield from _loss_lines(found, WINDOWS, "windows.dropped", "dropped")
    if kept:
        yield from _token_lines(found)


def window_lines(window: Window) -> Iterator[str]:
    """Every token of the window, a knot to a line, with the position that it decodes to."""
    groups = window.grammar.knot_tokens(window.text, window.is_knot)
    yield f"window {window.window_id}: {window.text.count('<')} tokens"
    yield " ".join(token for group in groups if group.joint is None for token in group.tokens)
    for joint, name in enumerate(window.grammar.body.joints):
        if not (own := [group for group in groups if group.joint == joint]):
            continue
        note = counted(int(window.is_knot[joint].sum()), "knot")
        if window.errors_mm is not None and not window.unseen[:, joint].all():
            errors = np.nan_to_num(window.errors_mm[:, joint])
            note += f", worst error {errors.max():.1f} mm at frame {errors.argmax()}"
        title = own.pop(0).tokens[0] if own[0].tokens == [f"<{name}>"] else name
        yield f"{title}  {note}"
        for _, frame, tokens in own:
            if frame is None:
                yield " ".join(tokens)
            else:
                position = " ".join(f"{value:6.3f}" for value in window.decoded[frame, joint])
                yield f"  frame {frame:<3} {position} m   {' '.join(tokens)}"


def _token_lines(found: Findings) -> Iterator[str]:
    windows, totals = len(found.window_ids), found.totals
    yield f"tokens: {totals['tokens']:,}, {totals['tokens'] / windows:.1f} a window"
    if totals["clipped"]:
        yield f"  {totals['clipped']:,} coordinates are beyond the grammar's range, and clipped"
    if totals["over_tolerance"]:
        yield f"  {totals['over_tolerance']:,} windows miss the tolerance"
    if measured := totals["rotations.measured"]:
        mean, misses = (
            totals["rotations.error_millidegrees"] / measured,
            "windows.over_tolerance_deg",
        )
        yield f"  rotations are {mean / 1000:.1f}° off on average; {totals[misses]:,} windows miss"
    errors = np.array(found.worst_errors_mm)
    worst = [row for row in np.argsort(-errors, kind="stable")[:3] if errors[row] >= 0]
    if worst:
        names = (f"{found.window_ids[row]} ({errors[row]:.1f} mm)" for row in worst)
        yield f"  worst windows: {', '.join(names)}"

    yield ""
    width, knots = max(map(len, found.body.joints)) + 1, found.knots / windows
    titles = "   mean    p99  worst  (error, mm)" if found.errors.summary() else ""
    yield f"{'joint':<{width}} knots{titles}"
    for joint, name in (*enumerate(found.body.joints), (None, "all")):
        line = f"{name:<{width}}{knots.mean() if joint is None else knots[joint]:6.2f}"
        if error := found.errors.summary(joint):
            line += f" {error.mean_mm:6.1f} {error.p99_mm:6.1f} {error.worst_mm:6.1f}"
        if joint is not None and found.unseen[joint]:
            line += f"  unseen in {counted(int(found.unseen[joint]), 'frame')}"
        yield line


def _loss_lines(found: Findings, step: str, prefix: str, title: str) -> Iterator[str]:
    for reason, count in under(+found.tally.counts, prefix).items():
        yield _outcome(f"{title}: {reason}", count, found.timelines.get(step, {}).get(reason))


def _outcome(name: str, count: int | None, where: Spans | None) -> str:
    line = f"  {name:<26}{'' if count is None else format(count, ','):>9}"
    if where is None or not len(where):
        return line
    shown = ", ".join(f"{start:.2f}-{end:.2f}" for start, end in where[:LISTED_SPANS])
    more = len(where) - LISTED_SPANS
    return f"{line}  at {shown} s" + (f" and {more:,} more" if more > 0 else "")
