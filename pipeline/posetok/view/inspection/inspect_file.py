"""What `posetok inspect` says and draws."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from posetok.body.body import FPS
from posetok.decoding.animation.gif import animate
from posetok.errors import DataError, UsageError
from posetok.readers.read import describe, explain, require_declarations
from posetok.run.config import Config
from posetok.run.defaults import complete
from posetok.run.stages import STAGES
from posetok.run.state.plan import Plan
from posetok.run.worker.sinks import check_file_name
from posetok.run.worker.tokenizing import check_token_settings
from posetok.store.blocks import JSONL_SUFFIXES, Kind
from posetok.store.read import record_kind
from posetok.view.inspection.examine import examine, listed
from posetok.view.inspection.findings import Findings
from posetok.view.inspection.plot import plot
from posetok.view.inspection.text import step_lines, window_lines

_HOLDS = {"frames": "clean frames", "windows": "windows", "tokens": "token records"}
# Settings that only say where in the file things are, and so still call for a suggestion.
_LAYOUT = {
    *("key", "axes", "joints", "time_units"),
    *("video_key", "person_key", "frame_key", "time_key", "confidence_key"),
}


def inspect_file(
    path: Path,
    config: Config,
    plan: Plan | None = None,
    video: str | None = None,
    window: int | None = None,
    plot_path: Path | None = None,
    animation_path: Path | None = None,
) -> Iterator[str]:
    """Lines to print. They come as they are known, so an error follows what led up to it."""
    try:
        kind, planned_id = _kind_and_id(path, plan)
        yield f"{path}: {_HOLDS.get(kind or '', 'pose tracks')}"
        is_undeclared = config.source.model_dump(exclude_defaults=True).keys() <= _LAYOUT
        if kind is None and is_undeclared:
            yield from describe(path, config.source, config.body)
            if (window, plot_path, animation_path) == (None, None, None):
                return
        if kind is None:
            require_declarations(config.source, [path])
            yield from () if is_undeclared else explain(path, config.source, config.body)
        if kind == "windows":
            folders = dict.fromkeys(("input.dir", "output.dir"), path.parent)
            config = complete(STAGES["tokenize"], config.changed(folders), [str(path.absolute())])
        if kind != "tokens":
            check_token_settings(config)
        found, video_ids = examine(path, kind, config, video or planned_id, window)
        for video_id in video_ids:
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
    if plot_path:
        plot(plot_path, found)
        yield f"wrote {plot_path}"
    if animation_path:
        yield f"wrote {animation_path} ({_animate(animation_path, found) / FPS:.1f} s)"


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
