"""A run's figures as one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib.resources import files
from typing import Any

Figures = Mapping[str, Any]

ERROR_TITLES = {
    "mean_mm": "mean error, mm",
    "p99_mm": "p99 error, mm",
    "worst_mm": "worst error, mm",
}
LISTED_PROBLEMS = 100
MOST_BARS = 9


class Html(str):
    """Markup that we built. Any other value is escaped when it goes into a tag."""


def report_page(figures: Figures) -> str:
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" """
        """content="default-src 'none'; style-src 'unsafe-inline'">"""
    )
    style = Html(files(__package__).joinpath("report.css").read_text(encoding="utf-8"))
    title = _tag("title", f"posetok report: {figures['output_dir']}")
    body = _tag("body", *_body(figures))
    return "<!doctype html>\n" + _tag(
        'html lang="en"', _tag("head", head, title, _tag("style", style)), body
    )


def _body(figures: Figures) -> Iterator[Html]:
    yield _tag("h1", "posetok report")
    yield _tag('p class="quiet"', figures["output_dir"])
    yield from (_tag('p class="notice"', notice) for notice in notices(figures))
    if error := figures["error_mm"]:
        cards = {
            "windows": f"{figures['windows']['kept']:,}",
            "tokens a window": figures["tokens_per_window"],
            **{title: error[key] for key, title in ERROR_TITLES.items()},
        }
        shown = (_tag("div", _tag("b", value), name) for name, value in cards.items())
        yield _tag('div class="cards"', *shown)
    yield _tag('div class="columns"', _tag("div", *_yield(figures)), _tag("div", *_tokens(figures)))
    yield from _joints(figures)
    yield from _lists(figures)
    yield _tag("h2", "Recipe")
    yield _table(None, [(name, _settings(table)) for name, table in figures["recipe"].items()])


def notices(figures: Figures) -> Iterator[str]:
    inputs, error = figures["inputs"], figures["error_mm"]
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
        yield f"{misses:,} windows miss the tolerance. A higher --max-cps allows more knots."
    if joints := figures["always_missing_joints"]:
        yield f"No frame has {', '.join(joints)}, so no window can be whole. Check --skeleton."
    if error and error["sampled"]:
        yield (
            f"Errors come from a sample of {figures['measured_windows']:,} windows, so the true "
            "worst may be higher. --set run.error_sample=1 measures them all in a new run."
        )


def _yield(figures: Figures) -> Iterator[Html]:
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
    yield _tag("h2", "Yield")
    for step, outcomes in funnel.items():
        if total := sum(outcomes.values()):
            yield _bars(f"{total:,} {step}", {name: n for name, n in outcomes.items() if n}, total)
    videos = figures["videos"]
    note = f"{videos['done']:,} videos gave output, and {videos['empty']:,} gave none."
    if frames["filled"]:
        note += f" Short gaps were filled in {frames['filled']:,} frames."
    yield _tag('p class="quiet"', note)


def _kept_and_dropped(kept: int, step: Figures) -> dict[str, int]:
    return {"kept": kept} | {f"dropped: {why}": count for why, count in step["dropped"].items()}


def _tokens(figures: Figures) -> Iterator[Html]:
    if not figures["tokens"]:
        return
    yield _tag("h2", f"{figures['tokens']:,} tokens")
    yield _bars("Windows, by their tokens", _binned(figures["windows_by_tokens"]))
    yield _bars("Joints, by their knots", _binned(figures["knot_tiers"]))
    clipping = "Clipped at ±2 m: {coordinates:,} coordinates in {windows:,} windows."
    yield _tag('p class="quiet"', clipping.format_map(figures["clipped"]))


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


def _joints(figures: Figures) -> Iterator[Html]:
    joints = figures["joints"].values()
    columns = {"knots a window": [joint["knots"] for joint in joints]}
    if figures["error_mm"]:
        for key, title in ERROR_TITLES.items():
            columns[title] = [joint["error_mm"][key] for joint in joints]
    columns["frames missing"] = [joint["missing_frames"] for joint in joints]
    cells = {
        title: [_tag('div class="cell"', _tag("span", n), _bar(n / max(column))) for n in column]
        for title, column in columns.items()
        if any(column)
    }
    if cells:
        yield _tag("h2", "Joints")
        yield _table(["", *cells], zip(figures["joints"], *cells.values(), strict=True), "joints")


def _lists(figures: Figures) -> Iterator[Html]:
    if worst := figures["worst_windows"]:
        yield _tag(
            "h2", "Worst windows", " of the sample" if figures["error_mm"]["sampled"] else ""
        )
        keys = ("error_mm", "video_id", "window_id", "joint")
        rows = [(*(row[key] for key in keys), _tag("code", row["command"])) for row in worst]
        yield _table(["mm", "video", "window", "joint", "to look closer"], rows)
    failures = [
        (row["input"], row["error"], _tag("code", row["reproduce"])) for row in figures["failures"]
    ]
    warnings = [(row["input"], row["warning"]) for row in figures["warnings"]]
    for title, problems in (("Failed inputs", failures), ("Warnings", warnings)):
        if problems:
            yield _tag("h2", title)
            yield _table(None, problems[:LISTED_PROBLEMS])
        if (more := len(problems) - LISTED_PROBLEMS) > 0:
            yield _tag('p class="quiet"', f"--json lists {more:,} more.")


def _settings(table: object) -> object:
    if not isinstance(table, dict):
        return table
    return ", ".join(f"{key} = {value}" for key, value in table.items() if value not in (None, {}))


def _bars(title: str, counts: Mapping[str, int], full: int | None = None) -> Html:
    total, full = sum(counts.values()), full or max(counts.values())
    rows = [(name, f"{n:,}", f"{n / total:.1%}", _bar(n / full)) for name, n in counts.items()]
    return _tag("div", _tag("h3", title), _table(None, rows, "bars"))


def _bar(share: float) -> Html:
    return _tag(f'div class="bar" style="width:{100 * share:.1f}%"')


def _table(titles: list[str] | None, rows: Iterable[Iterable[object]], style: str = "list") -> Html:
    head = [_tag("tr", *(_tag("th", title) for title in titles))] if titles else []
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag(f'table class="{style}"', *head, *body)


def _markup(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}"
    return value if isinstance(value, Html) else escape(str(value))


def _tag(opening: str, *children: object) -> Html:
    return Html(f"<{opening}>{''.join(map(_markup, children))}</{opening.split()[0]}>")
