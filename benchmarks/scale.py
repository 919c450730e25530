"""How bookkeeping grows with the number of inputs, in CPU-seconds and peak memory."""

import tempfile
from pathlib import Path

import click

from measure import POSETOK, measure, window_states, write_windows
from posetok.demo import synthetic_motion


@click.command(help=__doc__)
@click.argument("sizes", type=int, nargs=-1)
@click.option("--format", "format_", default="parquet", show_default=True)
def main(sizes: tuple[int, ...], format_: str) -> None:
    # Windows of two frames keep a million inputs small; the bookkeeping is the same.
    states = window_states(synthetic_motion(200, 0), 2)
    print("| inputs | planning | whole run | status | rerun | check | videos per file |")
    print("|---" * 7 + "|")
    for size in sizes or (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as work:
            source, out = write_windows(Path(work, "in"), states, size, 1, 2), Path(work, "out")
            command = [*POSETOK, "tokenize", "--input-dir", source, "--output-dir", out]
            command += ["--format", format_, "--window-frames", "2"]
            costs = [
                measure([*command, "--dry-run"]),
                measure(command, cores=2),
                measure([*POSETOK, "status", out]),
                measure(command),
                measure([*POSETOK, "check", out]),
            ]
            cells = " | ".join(f"{c.cpu_seconds:.1f} s, {c.peak_mb:.0f} MB" for c in costs)
            print(f"| {size:,} | {cells} | {size / len(list(out.rglob('*'))):.0f} |", flush=True)


if __name__ == "__main__":
    main()
