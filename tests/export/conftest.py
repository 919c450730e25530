import json
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner

from posetok.body.body import H36M17
from posetok.cli.main import cli
from posetok.demo import synthetic_motion


@pytest.fixture(scope="session")
def posetok():
    """Run a command, check its exit code, and give what it printed."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    """A byte-level tokenizer like GPT-2's, with no merges."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("base")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pose_tokenizer(posetok, tiny_base):
    @cache
    def exported(method="curvature", frames=8):
        folder = tiny_base.with_name(f"tokenizer-{method}-{frames}")
        flags = ["--method", method, "--window-frames", frames]
        posetok("export", "tokenizer", "--base", tiny_base, "--output-dir", folder, *flags)
        return folder

    return exported


@pytest.fixture(scope="session")
def make_run(posetok, tmp_path_factory):
    """Tokenize videos, each given as its window ids, and give the output folder."""

    def make(videos, *flags, frames=8):
        root = tmp_path_factory.mktemp("run")
        for seed, (video, window_ids) in enumerate(videos.items()):
            track = synthetic_motion(frames * len(window_ids), seed)
            windows = with_canonical_bones(track).reshape(-1, frames, 17, 3).tolist()
            path = root / "in" / f"{video}_cleaned.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            records = (
                {"window_id": i, "states": w} for i, w in zip(window_ids, windows, strict=True)
            )
            path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        folders = ["--input-dir", root / "in", "--output-dir", root / "out"]
        posetok(
            "tokenize",
            *folders,
            "--set",
            "input.recursive=true",
            "--workers",
            1,
            "--window-frames",
            frames,
            *flags,
        )
        return root / "out"

    return make


def with_canonical_bones(track):
    poses = np.zeros_like(track)
    for joint, parent in list(enumerate(H36M17.parents))[1:]:
        bone = track[:, joint] - track[:, parent]
        unit = bone / np.linalg.norm(bone, axis=1, keepdims=True)
        poses[:, joint] = poses[:, parent] + H36M17.lengths[joint] * unit
    return poses
