"""The commands whose results each release stored. Paths are relative to its archive's root."""

from typing import NamedTuple


class Release(NamedTuple):
    runs: dict  # folder: the command that wrote it. Later ones may read earlier ones.
    exports: dict  # folder under exports/: the command, in which {} is that folder
    vocabularies: list  # flags of `export vocab`
    whole_half: str  # the run whose files "half" has once it is finished

    @property
    def finished(self):
        return [name for name in self.runs if name != HALF_FINISHED]

    @property
    def token_runs(self):
        return [name for name in self.finished if self.runs[name].startswith(("run", "tokenize"))]


# Only the first task of an array of two has run.
HALF_FINISHED = "half"
DECLARED = "--units m --up +y --fps 30"
_TRACKS = f"--input-dir tracks {DECLARED}"
_MOTION = "--method motion --keyframe-every 3"
_SPLIT = "--format parquet --shard-mb 0.02 --set output.split_inputs=true"

RELEASES = {
    "dab410c": Release(
        runs={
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
            "staged-parquet": (
                "tokenize --input-dir windows-parquet --format parquet --shard-mb 0.001"
            ),
            "side-files": f"run {_TRACKS} --fps-json fps.json --presence-dir presence",
            "listed": f"run --file-list list.txt {DECLARED}",
            "half": f"run {_TRACKS} --shard-mb 0.001",
        },
        exports={
            "vocab": "vocab --output-dir {}",
            "tokenizer": "tokenizer --base base --output-dir {}",
            "tokenizer-compact": "tokenizer --base base --method compact --output-dir {}",
            "megatron": "megatron curvature --tokenizer exports/tokenizer --output-prefix {}/poses",
            "megatron-compact": (
                "megatron compact-parquet --tokenizer exports/tokenizer-compact "
                "--output-prefix {}/poses --val-fraction 0.5"
            ),
            "jsonl": "jsonl curvature-parquet --output-dir {}",
            "onnx": "onnx --output-dir {}",
        },
        vocabularies=[
            f"--method {method} --window-frames {frames}"
            for method in ("curvature", "compact")
            for frames in (2, 8, 24, 25, 256)
        ],
        whole_half="curvature",
    ),
    "3b53962": Release(
        runs={
            "motion": f"run {_TRACKS} {_MOTION}",
            "motion-smpl": f"run --input-dir smpl --source amass --up +y --body smpl22 {_MOTION}",
            "motion-bvh": f"run --input-dir bvh --source bvh {_MOTION} --window-frames 12",
            "split": f"run --input-dir table {DECLARED} {_MOTION} {_SPLIT}",
            "unsplit": f"run --input-dir table {DECLARED} --format parquet --shard-mb 0.02",
            "split-jsonl": f"run --input-dir table {DECLARED} --method compact --shard-mb 0.02",
            "frames": f"clean {_TRACKS} --method motion",
            "frames-parquet": f"clean {_TRACKS} --method motion --format parquet",
            "windows": "window --input-dir frames",
            "windows-parquet": "window --input-dir frames-parquet --format parquet",
            "staged": f"tokenize --input-dir windows {_MOTION}",
            "staged-parquet": f"tokenize --input-dir windows-parquet {_MOTION} --format parquet",
            "side-files": f"run {_TRACKS} {_MOTION} --fps-json fps.json --presence-dir presence",
            "half": f"run {_TRACKS} {_MOTION} --shard-mb 0.001",
        },
        exports={
            "vocab": "vocab --method motion --body smpl22 --output-dir {}",
            "tokenizer": "tokenizer --base base --method motion --output-dir {}",
            "text": "text motion --captions captions.csv --mirror --output-dir {}",
            "megatron": (
                "megatron staged-parquet --tokenizer exports/tokenizer --captions captions.csv "
                "--output-prefix {}/poses"
            ),
            "jsonl": "jsonl split --output-dir {}",
        },
        vocabularies=[
            f"--method motion --body {body} --window-frames {frames}"
            for body in ("h36m17", "smpl22")
            for frames in (2, 8, 256)
        ],
        whole_half="motion",
    ),
}
