"""Findings as one picture: the timeline, the error over time, and joint curves with knots."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from posetok.body.body import FPS
from posetok.errors import UsageError, import_extra
from posetok.run.quality import ErrorSummary
from posetok.view.findings import Findings, Window

COLOURS = {
    "kept": "#c9d6e3",
    "filled": "#009e73",
    "missing": "#444b55",
    "absent": "#56b4e9",
    "nan": "#0072b2",
    "zero": "#e69f00",
    "confidence": "#f0e442",
    "proportions": "#cc79a7",
    "zero_bone": "#8c564b",
    "frozen": "#9467bd",
    "half seen": "#17becf",
    "jump": "#d62728",
    "not in the file": "#8d949e",
}
AXIS_COLOURS = ("#d55e00", "#009e73", "#0072b2")
INK, FAINT = "#444b55", "#eef1f5"
SHOWN_JOINTS = 3
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "text.parse_math": False,
}


def plot(path: Path, found: Findings) -> None:
    matplotlib = import_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise UsageError(f"--plot writes .png, .svg, .pdf or .jpg, not {path.suffix}")
    rows = [(["timeline"] * 3, 0.4 + 0.3 * len(found.timelines))]
    if np.isfinite(found.worst_errors_mm).any():
        rows.append((["errors"] * 3, 1.0))
    if found.focus:
        height = max(1.3, len(found.body.joints) / 18)  # room for every joint's name
        rows += [([f"curve {row}"] * 2 + ["joints"], height) for row in range(SHOWN_JOINTS)]
    layout, heights = zip(*rows, strict=True)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, sum(heights) + 0.45 * len(rows) + 0.5), layout="constrained")
        axes = figure.subplot_mosaic(list(layout), height_ratios=heights)
        _draw_timeline(axes["timeline"], found)
        if "errors" in axes:
            axes["errors"].sharex(axes["timeline"])
            _draw_errors(axes["errors"], found)
        axes["timeline"].set_xlim(axes["timeline"].dataLim.intervalx if found.window_ids else None)
        if found.focus:
            _draw_close_up(
                [axes[f"curve {row}"] for row in range(SHOWN_JOINTS)], found, found.focus
            )
            _draw_joints(axes["joints"], found)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # an id in a script that the font lacks
            figure.savefig(path, dpi=110)


def _draw_timeline(axes: Any, found: Findings) -> None:
    legend = {}
    for row, outcomes in enumerate(found.timelines.values()):
        for name, spans in outcomes.items():
            if len(spans):
                bars = np.stack([spans[:, 0], spans[:, 1] - spans[:, 0]], axis=1)
                # The edge keeps a single frame visible in an hour of them.
                legend[name] = axes.broken_barh(
                    bars, (row - 0.36, 0.72), color=COLOURS.get(name, INK), lw=0.7
                )
    axes.set_yticks(range(len(found.timelines)), list(found.timelines))
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_formatter("{x:g} s")
    axes.set_title(found.video_id, fontweight="bold")
    if legend:
        _legend_above(axes, list(legend.values()), list(legend))


def _draw_errors(axes: Any, found: Findings) -> None:
    starts, errors = np.array(found.window_ids) / FPS, np.array(found.worst_errors_mm)
    ends = starts + found.window_frames / FPS
    axes.hlines(errors, starts, ends, color=AXIS_COLOURS[0], lw=2, capstyle="projecting")
    if found.focus:
        _shade(axes, found.focus)
    axes.set_ylim(0, 1.12 * np.nanmax(errors) or 1)
    axes.set(title="Worst error in each window", ylabel="mm")


def _draw_close_up(panels: list[Any], found: Findings, focus: Window) -> None:
    if focus.errors_mm is None:
        decoded = np.ma.masked_invalid(np.concatenate([w.decoded for w in found.close_up]))
        interest = decoded.ptp(axis=0).max(axis=1).filled(0)
    else:
        interest = np.nan_to_num(focus.errors_mm).max(axis=0)
    for axes, joint in zip(panels, np.argsort(-interest, kind="stable"), strict=False):
        _shade(axes, focus)
        for window in found.close_up:
            seconds = (window.window_id + np.arange(found.window_frames)) / FPS
            is_knot = window.is_knot[joint]
            for axis, colour in enumerate(AXIS_COLOURS):
                curve = window.decoded[:, joint, axis]
                axes.plot(seconds, curve, color=colour, lw=1.3, label=f"decoded {'xyz'[axis]}")
                axes.plot(seconds[is_knot], curve[is_knot], "o", ms=4, mfc="w", mec=colour)
                if window.given is not None:
                    given = window.given[:, joint, axis]
                    axes.plot(seconds, given, ".", ms=2.5, color="k", label="input")
        axes.set_ylabel(f"{found.body.joints[joint]} (m)")
        axes.xaxis.set_major_formatter("{x:g} s")
        axes.tick_params(labelbottom=axes is panels[-1])
    first = panels[0]
    first.plot([], [], "o", ms=4, mfc="w", mec=INK, label="knot")
    legend = dict(
        sorted(zip(*first.get_legend_handles_labels()[::-1], strict=True), key=lambda e: e[0])
    )
    first.set_title(f"Around window {focus.window_id}")
    _legend_above(first, list(legend.values()), list(legend))


def _draw_joints(axes: Any, found: Findings) -> None:
    joints, knots = found.body.joints, found.knots / len(found.window_ids)
    if found.errors.summary():
        errors = [found.errors.summary(j) or ErrorSummary(0, 0, 0) for j in range(len(joints))]
        names = [f"{name} ({count:.1f})" for name, count in zip(joints, knots, strict=True)]
        axes.barh(names, [error.worst_mm for error in errors], color=COLOURS["kept"], label="worst")
        axes.barh(names, [error.mean_mm for error in errors], color=INK, label="mean")
        axes.set(title="Error (knots a window)", xlabel="mm")
        axes.margins(x=0.35)
        axes.legend(loc="upper right", handlelength=1, borderaxespad=0)
    else:
        axes.barh(joints, knots, color=COLOURS["kept"])
        axes.set_title("Knots a window")
    axes.set_ylim(len(joints) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def _shade(axes: Any, window: Window) -> None:
    start, end = window.window_id - 0.5, window.window_id + len(window.decoded) - 0.5
    axes.axvspan(start / FPS, end / FPS, color=FAINT, zorder=0)


def _legend_above(axes: Any, handles: list[Any], labels: list[str]) -> None:
    spacing = {"handlelength": 1, "handletextpad": 0.5, "columnspacing": 1.2, "borderaxespad": 0}
    axes.legend(
        handles, labels, ncols=len(labels), loc="lower right", bbox_to_anchor=(1, 1), **spacing
    )
