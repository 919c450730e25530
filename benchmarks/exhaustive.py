"""How far `fit` is from the best choice of knot times, at W=8: all 64 choices are tried."""

from pathlib import Path

import click
import numba
import numpy as np
from numpy.typing import NDArray

from posetok.codec.knots import (
    find_nearest_points,
    new_scratch,
    place,
    settle,
    tilt_segments,
    trace_all,
    unsettle,
    worst_error,
)
from posetok.codec.registry import TokenSettings
from posetok.codec.xyz import LEVELS, RANGE_M
from tracks import data_argument, encode_windows, load_groups, windows_of

FRAMES = 8


@numba.njit
def fewest(scratch: NDArray[np.void], path: NDArray[np.float64]) -> tuple[int, int]:
    """The fewest knots within the tolerance: with rounded samples, and with searched values."""
    c = scratch[0]
    c.target[:FRAMES] = path
    find_nearest_points(c, 0)
    rounded = searched = FRAMES
    for inner in range(2 ** (FRAMES - 2)):
        chosen = 1 | inner << 1 | 1 << FRAMES - 1
        times = [time for time in range(FRAMES) if chosen >> time & 1]
        c.count = len(times)
        for knot, time in enumerate(times):
            place(c, knot, time, c.nearest[time])
        trace_all(c)
        if worst_error(c) <= c.tolerance:
            rounded = min(rounded, c.count)
        for power in (2, 4, 16, 32):
            c.power = power
            unsettle(c, 0, c.count)
            settle(c, False)
            while tilt_segments(c):
                settle(c, False)
            if worst_error(c) <= c.tolerance:
                searched = min(searched, c.count)
    return rounded, min(rounded, searched)


@click.command()
@data_argument
@click.option("--tolerance-mm", default=20.0)
def main(data: Path | None, tolerance_mm: float) -> None:
    """Print tokens per window for the tracks under DATA, or for synthetic motion."""
    click.echo("| data | fit | best times, searched values | gap | best times, rounded samples |")
    click.echo("|---|--:|--:|--:|--:|")
    for group, tracks in load_groups(data).items():
        windows = windows_of(tracks, FRAMES)
        scratch = new_scratch(FRAMES, tolerance_mm, step=2000 * RANGE_M / (LEVELS - 1))
        inside = windows.swapaxes(1, 2).astype(np.float64, "C").clip(-RANGE_M, RANGE_M)
        paths = 1000 * (inside.reshape(-1, FRAMES, 3) + RANGE_M)
        rounded, searched = np.array([fewest(scratch, path) for path in paths]).T
        settings = TokenSettings(method="fit", tolerance_mm=tolerance_mm)
        found = encode_windows(windows, settings).is_knot.sum(axis=2).ravel()
        fit, best, plain = (35 + 4 * k.sum() / len(windows) for k in (found, searched, rounded))
        click.echo(f"| {group} | {fit:.1f} | {best:.1f} | {fit / best - 1:.2%} | {plain:.1f} |")


if __name__ == "__main__":
    main()
