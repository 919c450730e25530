"""An exported tokenizer loads alike under transformers 4 and 5, whichever exported it.

POSETOK_OTHER_PYTHON names a Python that has posetok and the other version.
"""

import json
import os
import subprocess
import sys

import pytest

OTHER = os.environ.get("POSETOK_OTHER_PYTHON")

DESCRIBE = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer.encode("She  walks. <mine> <agent> <fps_30><pelvis>\\n<nose_x_7> and sits")
print(json.dumps({
    "version": transformers.__version__[0],
    "ids": ids,
    "vocabulary": tokenizer.get_vocab(),
    "special": sorted(tokenizer.all_special_tokens),
    "kept": tokenizer.decode(ids, skip_special_tokens=True).count("<"),
}))
"""


@pytest.fixture(scope="module")
def listing_base(tiny_base):
    """A base with a list of special tokens, as most chat models have."""
    from transformers import AutoTokenizer

    base = AutoTokenizer.from_pretrained(tiny_base)
    base.add_special_tokens({"additional_special_tokens": ["<mine>"]})
    base.save_pretrained(folder := tiny_base.with_name("listing-base"))
    return folder


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_config_uses_only_names_that_both_know(posetok, listing_base, tmp_path):
    posetok("export", "tokenizer", "--base", listing_base, "--output-dir", tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_bytes())
    assert not config.get("extra_special_tokens")
    assert config["additional_special_tokens"] == ["<mine>"]
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.skipif(not OTHER, reason="POSETOK_OTHER_PYTHON is not set")
@pytest.mark.parametrize("base", [None, "openai-community/gpt2", "google-t5/t5-small"])
def test_both_directions_with_the_other_transformers(listing_base, tmp_path, base):
    for exporter, folder in (sys.executable, tmp_path / "here"), (OTHER, tmp_path / "there"):
        flags = ["--base", base or listing_base, "--output-dir", folder]
        output_of(exporter, "-m", "posetok", "export", "tokenizer", *flags)
        here, there = (
            json.loads(output_of(python, "-c", DESCRIBE, folder))
            for python in (sys.executable, OTHER)
        )
        assert {here.pop("version"), there.pop("version")} == {"4", "5"}
        assert here == there
        listing_base = tmp_path / "here"  # version 4 cannot read the base as version 5 saved it
