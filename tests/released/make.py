"""Stores the runs of a release, which must be the posetok that is installed:

    cd tests && /path/to/the/release/.venv/bin/python -m released.make COMMIT

Never run it with a later posetok: the tests would then compare that with itself.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from released import archive, cases
from released.surface import surface


def posetok(command, **env):
    words = [sys.executable, "-P", "-m", "posetok", *command.split()]
    return subprocess.run(words, env=os.environ | env, check=True, stdout=subprocess.PIPE).stdout


def walking(poses):
    return (poses + np.arange(len(poses))[:, None, None] * (0.01, 0, 0.03)).astype(np.float32)


def write_inputs():
    """The stretches of the demo tracks around a short gap, a long one and a person switch."""
    for folder in ("tracks/day2", "presence", "smpl", "bvh", "table"):
        Path(folder).mkdir(parents=True)
    clean = np.load("demo/demo_clean.npy")
    np.save("tracks/walk.npy", walking(clean[:52]))
    np.save("tracks/walk_gaps.npy", np.load("demo/demo_gaps.npy")[np.r_[32:64, 130:184]])
    np.save("tracks/day2/switch.npy", np.load("demo/demo_switch.npy")[156:216])
    np.save("tracks/nobody.npy", np.zeros((40, 17, 3), np.float32))
    Path("fps.json").write_text('{"walk": 25, "walk_gaps": 29.97}')
    np.save("presence/walk.npy", np.r_[np.ones(36), np.zeros(16)])
    Path("presence/walk_gaps.json").write_text(json.dumps([0.9] * 86))
    Path("list.txt").write_text("tracks/walk.npy\ntracks/walk_gaps.npy\n")
    Path("captions.csv").write_text(
        "video_id,text\nwalk,a person walks\nwalk_gaps,a person sways\n"
    )

    seconds = np.arange(44)[:, None] / 30
    poses = 0.3 * np.sin(3 * seconds + np.arange(156))
    trans = seconds * (0.2, 0, 1) + (0, 1, 0)
    np.savez("smpl/sway.npz", poses=poses, trans=trans, betas=np.zeros(10), mocap_framerate=30)

    clips = [walking(clean[start : start + 36]).tolist() for start in range(0, 216, 36)]
    table = pa.table({"video_id": [f"clip{n}" for n in range(len(clips))], "positions": clips})
    pq.write_table(table, "table/clips.parquet", row_group_size=1)

    posetok(f"run tracks/walk.npy {cases.DECLARED} --method motion --output-dir scratch")
    posetok("decode scratch/walk_tokens.jsonl --restore --output bvh/walk.bvh")
    shutil.rmtree("scratch")

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    base = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    base.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    base.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=base, eos_token="<eos>").save_pretrained("base")


def main(commit):
    release = cases.RELEASES[commit]
    archive.WRITTEN_AT.mkdir()
    os.chdir(archive.WRITTEN_AT)
    posetok("demo demo")
    write_inputs()
    shutil.rmtree("demo")

    first_of_two = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "2"}
    for name, command in release.runs.items():
        env = first_of_two if name == cases.HALF_FINISHED else {}
        posetok(f"{command} --output-dir {name}", **env)
    for name, command in release.exports.items():
        posetok("export " + command.format(f"exports/{name}"))
    Path("answers").mkdir()
    for name in release.token_runs:
        first = min(path for path in Path(name).glob("[!.]*") if path.is_file())
        posetok(f"decode {first} --output answers/{name}.npy")
        if "--method motion" in release.runs[name]:
            posetok(f"decode {first} --restore --output answers/{name}-restored.npy")
    for command in ("status", "check", "report"):
        Path(f"answers/{command}.json").write_bytes(posetok(f"{command} side-files --json"))

    vocabularies = {flags: posetok(f"export vocab {flags}") for flags in release.vocabularies}
    pins = {
        "vocabularies": {
            flags: [text.count(b"\n"), archive.digest(text)] for flags, text in vocabularies.items()
        },
        "surface": surface(),
    }
    archive.pack(commit, pins)
    shutil.rmtree(archive.WRITTEN_AT)


if __name__ == "__main__":
    main(sys.argv[1])
