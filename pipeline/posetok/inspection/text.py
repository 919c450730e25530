"""Findings as lines for a terminal."""

import re
from collections.abc import Iterator

import numpy as np

from posetok.inspection.findings import Findings, Spans, Window
from posetok.inspection.steps import CLEAN_FRAMES, SOURCE_FRAMES, WINDOWS
from posetok.pose.body import JOINTS
from posetok.wording import counted

LISTED_SPANS = 6
# A token that completes a knot, in either grammar.
_ENDS_KNOT = re.compile(r"_(z|d|end)_\d+>")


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
        lacking = {joint: counts[f"joint_missing.{joint}"] for joint in JOINTS}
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
    tokens = re.findall(r"<[^<>]*>", window.text)
    owned = {j: [t for t in tokens if re.match(rf"</?{j}[_>]", t)] for j in JOINTS}
    yield f"window {window.window_id}: {len(tokens)} tokens"
    yield " ".join(token for token in tokens if not any(token in own for own in owned.values()))
    for joint, (name, own) in enumerate(owned.items()):
        frames = np.flatnonzero(window.is_knot[joint]).tolist()
        note = counted(len(frames), "knot")
        if window.errors_mm is not None:
            errors = window.errors_mm[:, joint]
            note += f", worst error {errors.max():.1f} mm at frame {errors.argmax()}"
        if not own:
            continue
        is_tagged = own[0] == f"<{name}>"
        yield f"{own[0] if is_tagged else name}  {note}"
        knot = []
        for token in own[is_tagged:]:
            knot.append(token)
            if _ENDS_KNOT.search(token):
                frame = frames.pop(0)
                position = " ".join(f"{value:6.3f}" for value in window.decoded[frame, joint])
                yield f"  frame {frame:<3} {position} m   {' '.join(knot)}"
                knot = []
        yield from knot


def _token_lines(found: Findings) -> Iterator[str]:
    windows, totals = len(found.window_ids), found.totals
    yield f"tokens: {totals['tokens']:,}, {totals['tokens'] / windows:.1f} a window"
    if totals["clipped"]:
        yield f"  {totals['clipped']:,} coordinates are clipped at ±2 m"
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
    for joint, name in (*enumerate(JOINTS), (None, "all")):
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
