"""Findings as lines for a terminal."""

from collections.abc import Iterator

import numpy as np

from posetok.view.inspection.findings import Findings, Spans, Window
from posetok.view.inspection.steps import CLEAN_FRAMES, SOURCE_FRAMES, WINDOWS
from posetok.wording import counted

LISTED_SPANS = 6


def step_lines(found: Findings) -> Iterator[str]:
    counts, totals = found.tally.counts, found.totals
    if found.source:
        yield f"{SOURCE_FRAMES}: {counts['frames.read']:,} at {found.source}"
        yield from _dropped_lines(found, SOURCE_FRAMES, "frames.dropped.")
        if len(left_out := found.timelines.get(SOURCE_FRAMES, {}).get("not in the file", ())):
            yield _outcome("not in the file", None, np.asarray(left_out))
    if outcomes := found.timelines.get(CLEAN_FRAMES):
        missing = totals["frames"] - totals["whole_frames"]
        yield f"{CLEAN_FRAMES}: {totals['whole_frames']:,} of {totals['frames']:,} have every joint"
        for name, count in (("filled", counts["frames.filled"]), ("missing", missing)):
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
    yield from _dropped_lines(found, WINDOWS, "windows.dropped.")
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
        if window.errors_mm is not None:
            errors = window.errors_mm[:, joint]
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
    errors = np.array(found.worst_errors_mm)
    worst = [row for row in np.argsort(-errors, kind="stable")[:3] if errors[row] >= 0]
    if worst:
        names = (f"{found.window_ids[row]} ({errors[row]:.1f} mm)" for row in worst)
        yield f"  worst windows: {', '.join(names)}"

    yield ""
    yield "joint       knots" + (
        "   mean    p99  worst  (error, mm)" if found.errors.summary() else ""
    )
    knots = found.knots / windows
    for joint, name in (*enumerate(found.body.joints), (None, "all")):
        line = f"{name:<11}{knots.mean() if joint is None else knots[joint]:6.2f}"
        if error := found.errors.summary(joint):
            line += f" {error.mean_mm:6.1f} {error.p99_mm:6.1f} {error.worst_mm:6.1f}"
        yield line


def _dropped_lines(found: Findings, step: str, prefix: str) -> Iterator[str]:
    for name, count in found.tally.counts.items():
        if name.startswith(prefix) and count:
            reason = name.removeprefix(prefix)
            yield _outcome(f"dropped: {reason}", count, found.timelines.get(step, {}).get(reason))


def _outcome(name: str, count: int | None, where: Spans | None) -> str:
    line = f"  {name:<22}{'' if count is None else format(count, ','):>9}"
    if where is None or not len(where):
        return line
    shown = ", ".join(f"{start:.2f}-{end:.2f}" for start, end in where[:LISTED_SPANS])
    more = len(where) - LISTED_SPANS
    return f"{line}  at {shown} s" + (f" and {more:,} more" if more > 0 else "")
