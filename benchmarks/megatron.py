"""`posetok export megatron` against encoding the same text with the tokenizer.

Both are whole processes on one core, start-up included, and are timed by the CPU time they use.
Start-up is the time for a run of one window.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from measure import DECLARED, POSETOK, Cost, measure
from posetok.demo import synthetic_motion

VIDEOS = 100

# The quickest way through the tokenizer: batches, no offsets, and no transformers to import.
BASELINE = """
import json, sys
from array import array
from pathlib import Path
from tokenizers import Tokenizer
out, folder, target = map(Path, sys.argv[1:])
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
with target.open("wb") as file:
    for path in sorted(out.glob("*_tokens.jsonl")):
        texts = [json.loads(line)["token_str"] for line in path.open()]
        for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            array("i", encoding.ids).tofile(file)
"""


def costs(
    tracks: Path, tokenizer: Path, method: str, parquet: bool
) -> Iterator[tuple[str, int, Cost, Cost]]:
    """For each format: the number of ids, the baseline's cost and the export's."""
    prefix, their_ids = tracks.with_name("poses"), tracks.with_name("ids")
    for format_ in ("jsonl", "parquet")[: 1 + parquet]:
        out = Path(f"{tracks}-{method}-{format_}")
        flags = ["--input-dir", tracks, *DECLARED, "--method", method, "--format", format_]
        measure([*POSETOK, "run", *flags, "--output-dir", out], cores=2)
        if format_ == "jsonl":
            theirs = measure([sys.executable, "-c", BASELINE, out, tokenizer, their_ids])
        flags = ["--tokenizer", tokenizer, "--output-prefix", prefix, "--overwrite"]
        ours = measure([*POSETOK, "export", "megatron", out, *flags])

        sidecar = json.loads(Path(f"{prefix}.json").read_bytes())
        ids = np.fromfile(f"{prefix}.bin", sidecar["dtype"])
        if not np.array_equal(ids[ids != sidecar["eod_id"]], np.fromfile(their_ids, np.int32)):
            sys.exit("the ids differ from the tokenizer's")
        yield format_, len(ids), theirs, ours


def compare(work: Path, base: str, method: str, parquet: bool) -> None:
    tokenizer = work / f"{method}-tokenizer"
    flags = ["--base", base, "--method", method, "--output-dir", tokenizer]
    measure([*POSETOK, "export", "tokenizer", *flags])
    list(costs(work / "tiny", tokenizer, method, parquet))  # It fills the caches.
    for (*_, their_start, our_start), (format_, ids, theirs, ours) in zip(
        list(costs(work / "tiny", tokenizer, method, parquet)),
        costs(work / "tracks", tokenizer, method, parquet),
        strict=True,
    ):
        whole = theirs.cpu_seconds / ours.cpu_seconds
        further = (theirs.cpu_seconds - their_start.cpu_seconds) / (
            ours.cpu_seconds - our_start.cpu_seconds
        )
        times = (f"{cost.cpu_seconds:.1f} s" for cost in (theirs, ours, our_start))
        cells = f"{ids:,} | {' | '.join(times)} | {whole:.1f}x | {further:.1f}x"
        print(f"| {method}, {format_} | {cells} | {ours.peak_mb:.0f} MB |", flush=True)


@click.command(help=__doc__)
@click.option("--base", default="openai-community/gpt2", show_default=True)
@click.option("--windows", default=200_000, show_default=True)
@click.option("--method", "methods", multiple=True, default=["curvature", "compact", "motion"])
@click.option("--parquet/--no-parquet", default=True, help="time a Parquet run too")
def main(base: str, windows: int, methods: tuple[str, ...], parquet: bool) -> None:
    times = "tokenizer | export | its start-up | speed-up | after start-up"
    print(f"| run | ids | {times} | peak memory |\n{'|---' * 8}|")
    with tempfile.TemporaryDirectory() as work:
        # As in an installed package, no module is compiled again at each start.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{work}/bytecode")
        Path(work, "tiny").mkdir()
        np.save(Path(work, "tiny/0.npy"), synthetic_motion(8, 0))
        (tracks := Path(work, "tracks")).mkdir()
        for video in range(VIDEOS):
            np.save(tracks / f"{video:03}.npy", synthetic_motion(windows // VIDEOS * 8, video))
        for method in methods:
            compare(Path(work), base, method, parquet)


if __name__ == "__main__":
    main()
