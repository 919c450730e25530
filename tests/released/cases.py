"""The commands whose results are pinned. Their paths are relative to the archive's root."""

DECLARED = "--units m --up +y --fps 30"
_TRACKS = f"--input-dir tracks {DECLARED}"

# folder: the command that wrote it. Later ones may read earlier ones.
RUNS = {
    "curvature": f"run {_TRACKS}",
    "curvature-parquet": f"run {_TRACKS} --format parquet --shard-mb 0.001",
    "fit": f"run {_TRACKS} --method fit --tolerance-mm 15 --window-frames 12",
    "compact": f"run {_TRACKS} --method compact",
    "compact-parquet": f"run {_TRACKS} --method compact --format parquet",
    "frames": f"clean {_TRACKS}",
    "frames-parquet": f"clean {_TRACKS} --format parquet",
    "windows": "window --input-dir frames",
    "windows-parquet": "window --input-dir frames-parquet --format parquet",
    "staged": "tokenize --input-dir windows",
    # One file of many videos, larger than a shard.
    "staged-parquet": "tokenize --input-dir windows-parquet --format parquet --shard-mb 0.001",
    "side-files": f"run {_TRACKS} --fps-json fps.json --presence-dir presence",
    "listed": f"run --file-list list.txt {DECLARED}",
    "half": f"run {_TRACKS} --shard-mb 0.001",
}
# Only the first task of an array of two has run. Finished, it has the files of "curvature".
HALF_FINISHED = "half"
TOKEN_RUNS = [
    name
    for name, command in RUNS.items()
    if command.startswith(("run", "tokenize")) and name != HALF_FINISHED
]

# folder under exports/: the command, in which {} is that folder
EXPORTS = {
    "vocab": "vocab --output-dir {}",
    "tokenizer": "tokenizer --base base --output-dir {}",
    "tokenizer-compact": "tokenizer --base base --method compact --output-dir {}",
    "megatron": "megatron curvature --tokenizer exports/tokenizer --output-prefix {}/poses",
    "megatron-compact": (
        "megatron compact-parquet --tokenizer exports/tokenizer-compact --output-prefix {}/poses "
        "--val-fraction 0.5"
    ),
    "jsonl": "jsonl curvature-parquet --output-dir {}",
    "onnx": "onnx --output-dir {}",
}

# Whole runs of the tracks that `posetok demo` writes; only their digests are kept.
GOLDEN = [
    f"--method {method} --window-frames {frames}"
    for method in ("curvature", "fit", "compact")
    for frames in (8, 24)
]
VOCABULARIES = [
    f"--method {method} --window-frames {frames}"
    for method in ("curvature", "compact")
    for frames in (2, 8, 24, 25, 256)
]
