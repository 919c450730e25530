"""A run's figures as one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2

from posetok.view.report.preview import RADIUS, Preview

Figures = Mapping[str, Any]

ERROR_TITLES = {
    "mean_mm": "mean error, mm",
    "p99_mm": "p99 error, mm",
    "worst_mm": "worst error, mm",
}
MOST_BARS = 9


def report_page(figures: Figures, preview: Preview | None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("posetok.view.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, binned=_binned, settings=_settings)
    return templates.get_template("report.html").render(
        figures,
        notices=notices(figures),
        funnel=_funnel(figures),
        joint_columns=_joint_columns(figures),
        preview=preview,
        radius=RADIUS,
    )


def notices(figures: Figures) -> Iterator[str]:
    inputs, error, clipped = figures["inputs"], figures["error_mm"], figures["clipped"]
    if inputs["pending"]:
        yield (
            f"The run is unfinished: {inputs['pending']:,} of {inputs['total']:,} inputs are "
            "pending, and these figures leave them out."
        )
    if inputs["failed"]:
        yield f"{inputs['failed']:,} of {inputs['total']:,} inputs failed."
    if inputs["unverified"]:
        yield f"{inputs['unverified']:,} token files have no receipt, and are not in these figures."
    if misses := figures["windows"]["over_tolerance"]:
        advice = "" if clipped["windows"] >= misses else " A higher --max-cps allows more knots."
        yield f"{misses:,} windows miss the tolerance.{advice}"
    if clipped["windows"]:
        yield (
            f"{clipped['coordinates']:,} coordinates in {clipped['windows']:,} windows lie beyond "
            f"±{figures['clipped_beyond_m']:g} m and were clipped, which no more knots can mend. "
            "Check that the poses are in metres, with the pelvis at 0."
        )
    if joints := figures["always_missing_joints"]:
        yield f"No frame has {', '.join(joints)}, so no window can be whole. Check --skeleton."
    if error and error["sampled"]:
        yield (
            f"Errors come from a sample of {figures['measured_windows']:,} windows, so the true "
            "worst may be higher. --set run.error_sample=1 measures them all in a new run."
        )


def _funnel(figures: Figures) -> dict[str, dict[str, int]]:
    """What became of the items of each step that had any."""
    inputs, frames, windows = figures["inputs"], figures["frames"], figures["windows"]
    funnel = {
        "inputs": {name: inputs[name] for name in ("done", "empty", "failed", "pending")},
        "source frames": _kept_and_dropped(
            frames["read"] - sum(frames["dropped"].values()), frames
        ),
        "frames at 30 fps": {
            "kept": frames["clean"],
            "missing": frames["timeline"] - frames["clean"],
        },
        "windows": _kept_and_dropped(windows["kept"], windows),
    }
    return {
        step: {name: count for name, count in outcomes.items() if count}
        for step, outcomes in funnel.items()
        if any(outcomes.values())
    }


def _kept_and_dropped(kept: int, step: Figures) -> dict[str, int]:
    return {"kept": kept} | {f"dropped: {why}": count for why, count in step["dropped"].items()}


def _binned(counts: Mapping[str, int]) -> dict[str, int]:
    histogram = {int(value): count for value, count in counts.items()}
    low, high = min(histogram), max(histogram)
    width = (high - low) // MOST_BARS + 1
    bins: Counter[int] = Counter()
    for value, count in histogram.items():
        bins[value - (value - low) % width] += count
    return {
        f"{start} to {start + width - 1}" if width > 1 else str(start): bins[start]
        for start in range(low, high + 1, width)
        if width > 1 or bins[start]
    }


def _joint_columns(figures: Figures) -> dict[str, list[float]]:
    joints = figures["joints"].values()
    columns = {"knots a window": [joint["knots"] for joint in joints]}
    if figures["error_mm"]:
        for key, title in ERROR_TITLES.items():
            columns[title] = [joint["error_mm"][key] for joint in joints]
    if figures["end_to_end_error_mm"]:
        columns["mean end to end, mm"] = [j["end_to_end_error_mm"]["mean_mm"] for j in joints]
    columns["frames missing"] = [joint["missing_frames"] for joint in joints]
    return {title: column for title, column in columns.items() if any(column)}


def _settings(table: object) -> object:
    if not isinstance(table, dict):
        return table
    return ", ".join(f"{key} = {value}" for key, value in table.items() if value not in (None, {}))


def _number(value: float) -> str:
    return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
