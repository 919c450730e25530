"""Writes runs.tar.xz and pins.json with the release, commit dab410c.

    cd tests && /path/to/the/release/.venv/bin/python -m released.make

Never run it with a later posetok: the tests would then compare that with itself.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from released import archive, cases
from released.surface import surface


def posetok(command, **env):
    words = [sys.executable, "-P", "-m", "posetok", *command.split()]
    return subprocess.run(words, env=os.environ | env, check=True, stdout=subprocess.PIPE).stdout


def write_inputs():
    """The stretches of the demo tracks around a short gap, a long one and a person switch."""
    for folder in ("tracks/day2", "presence"):
        Path(folder).mkdir(parents=True)
    np.save("tracks/walk.npy", np.load("demo/demo_clean.npy")[:48])
    np.save("tracks/walk_gaps.npy", np.load("demo/demo_gaps.npy")[np.r_[32:64, 130:184]])
    np.save("tracks/day2/switch.npy", np.load("demo/demo_switch.npy")[156:216])
    np.save("tracks/nobody.npy", np.zeros((40, 17, 3), np.float32))
    Path("fps.json").write_text('{"walk": 25, "walk_gaps": 29.97}')
    np.save("presence/walk.npy", np.r_[np.ones(36), np.zeros(12)])
    Path("presence/walk_gaps.json").write_text(json.dumps([0.9] * 86))
    Path("list.txt").write_text("tracks/walk.npy\ntracks/walk_gaps.npy\n")

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    base = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    base.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    base.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=base, eos_token="<eos>").save_pretrained("base")


def main():
    archive.WRITTEN_AT.mkdir()
    os.chdir(archive.WRITTEN_AT)
    posetok("demo demo")
    pins = {"demo": archive.digests(Path("demo")), "golden": {}}
    for flags in cases.GOLDEN:
        posetok(f"run --input-dir demo --output-dir golden {cases.DECLARED} {flags}")
        pins["golden"][flags] = archive.digests(Path("golden"))
        shutil.rmtree("golden")
    write_inputs()
    shutil.rmtree("demo")

    first_of_two = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "2"}
    for name, command in cases.RUNS.items():
        env = first_of_two if name == cases.HALF_FINISHED else {}
        posetok(f"{command} --output-dir {name}", **env)
    for name, command in cases.EXPORTS.items():
        posetok("export " + command.format(f"exports/{name}"))
    Path("answers").mkdir()
    for name in cases.TOKEN_RUNS:
        first = min(path for path in Path(name).glob("[!.]*") if path.is_file())
        posetok(f"decode {first} --output answers/{name}.npy")
    for command in ("status", "check", "report"):
        Path(f"answers/{command}.json").write_bytes(posetok(f"{command} side-files --json"))

    pins["vocabularies"] = {
        flags: archive.digest(posetok(f"export vocab {flags}")) for flags in cases.VOCABULARIES
    }
    archive.PINS.write_text(json.dumps(pins | {"surface": surface()}, indent=1) + "\n")
    archive.pack()
    shutil.rmtree(archive.WRITTEN_AT)


if __name__ == "__main__":
    main()
