"""Generated clips beside real ones, as plain data and as a table."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from posetok.errors import DataError
from posetok.view.evaluation.clips import Clips, generated_clips, real_clips
from posetok.view.evaluation.scores import known_poses, nearest_by_second, scores

_ROWS = {
    "clips": ("clips", "{:,}"),
    "windows": ("windows", "{:,}"),
    "valid_share": ("valid windows", "{:.1%}"),
    "foot_skating_m_s": ("foot skating, m/s", "{:.2f}"),
    "jerk_m_s3": ("jerk, m/s^3", "{:.0f}"),
    "diversity_mm": ("diversity, mm", "{:.0f}"),
    "frozen_share": ("frozen clips", "{:.1%}"),
}
_SHOWN_SECONDS = (1, 2, 3, 5, 10, 20, 30, 60)


def evaluate(generated_path: Path, real_path: Path) -> dict[str, dict[str, Any]]:
    generated, real = generated_clips(generated_path), real_clips(real_path)
    if not generated.count:
        raise DataError(f"{generated_path} holds no tokens")
    if not real.grammar:
        raise DataError(f"{real_path} holds no valid window. Give the folder of a finished run")
    body = real.grammar.body
    if generated.grammar and generated.grammar.body != body:
        raise DataError(
            f"{generated_path} has the body {generated.grammar.body.name}, but {real_path} has "
            f"{body.name}. Give a run that was made with the same --body"
        )
    # The real clips cannot be looked up among themselves, so both sides are held against half.
    known = known_poses(real.poses[::2], body)
    sides = {"generated": (generated, generated.poses), "real": (real, real.poses[1::2])}
    return {
        name: _validity(clips)
        | scores(clips.poses, body)
        | {"nearest_real_mm": nearest_by_second(unknown, known, body)}
        for name, (clips, unknown) in sides.items()
    }


def _validity(clips: Clips) -> dict[str, Any]:
    return {
        "clips": clips.count,
        "windows": clips.windows,
        "valid_share": clips.valid_windows / clips.windows,
        "faults": dict(clips.faults.most_common()),
    }


def table_lines(result: dict[str, dict[str, Any]]) -> Iterator[str]:
    def line(title: str, form: str, values: Any) -> str:
        cells = ("-" if value is None else form.format(value) for value in values)
        return f"{title:<36}" + "".join(f"{cell:>11}" for cell in cells)

    sides = result.values()
    yield line("", "{}", result)
    for key, (title, form) in _ROWS.items():
        yield line(title, form, (side[key] for side in sides))
    seconds = list(zip_longest(*(side["nearest_real_mm"] for side in sides)))
    last = len(result["generated"]["nearest_real_mm"])
    for second in sorted({*_SHOWN_SECONDS, last}):
        if 0 < second <= last:
            yield line(f"nearest real pose in second {second}, mm", "{:.0f}", seconds[second - 1])
    for name, side in result.items():
        for kind, windows in side["faults"].items():
            yield f"fault in {windows:,} {name} window{'s' * (windows > 1)}: {kind}"
