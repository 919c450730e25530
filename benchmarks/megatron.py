"""`posetok export megatron` against encoding the same text with the tokenizer.

Both are whole processes on one core, start-up included, and are timed by the CPU time they use.
"""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from measure import DECLARED, POSETOK, measure
from posetok.pose.synthetic import synthetic_motion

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
        texts = [f"<agent> {json.loads(line)['token_str']} </agent>" for line in path.open()]
        for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            array("i", encoding.ids).tofile(file)
"""


def cpu_seconds(command: Sequence[object]) -> tuple[float, float]:
    """And the peak memory in MB."""
    before = sum(os.times()[2:4])
    cost = measure(command)
    return sum(os.times()[2:4]) - before, cost.peak_mb


def compare(work: Path, base: str, method: str) -> None:
    tokenizer, prefix = work / f"{method}-tokenizer", work / method
    flags = ["--method", method, "--output-dir"]
    measure([*POSETOK, "export", "tokenizer", "--base", base, *flags, tokenizer])
    for format_ in ("jsonl", "parquet"):
        out = work / f"{method}-{format_}"
        source = ["--input-dir", work / "tracks", *DECLARED, "--format", format_]
        measure([*POSETOK, "run", *source, *flags, out], cores=2)
        if format_ == "jsonl":
            theirs, _ = cpu_seconds([sys.executable, "-c", BASELINE, out, tokenizer, work / "ids"])
        export = ["export", "megatron", out, "--tokenizer", tokenizer, "--output-prefix", prefix]
        ours, peak_mb = cpu_seconds([*POSETOK, *export])

        sidecar = json.loads(Path(f"{prefix}.json").read_bytes())
        ids = np.fromfile(f"{prefix}.bin", sidecar["dtype"])
        if not np.array_equal(ids[ids != sidecar["eod_id"]], np.fromfile(work / "ids", np.int32)):
            sys.exit("the ids differ from the tokenizer's")
        cells = f"{len(ids):,} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.1f}x"
        print(f"| {method}, {format_} | {cells} | {peak_mb:.0f} MB |", flush=True)


@click.command(help=__doc__)
@click.option("--base", default="openai-community/gpt2", show_default=True)
@click.option("--windows", default=200_000, show_default=True)
@click.option("--method", "methods", multiple=True, default=["curvature", "compact"])
def main(base: str, windows: int, methods: tuple[str, ...]) -> None:
    print("| run | ids | tokenizer | export | speed-up | peak memory |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        (tracks := Path(work, "tracks")).mkdir()
        for video in range(VIDEOS):
            np.save(tracks / f"{video:03}.npy", synthetic_motion(windows // VIDEOS * 8, video))
        for method in methods:
            compare(Path(work), base, method)


if __name__ == "__main__":
    main()
