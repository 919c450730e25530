import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

from damage import sample_tokens
from posetok import decode
from posetok.codec.xyz import XyzGrammar

PROSE = "She  walks, <b>then</b> sits.\n"


def assert_fit(folder, base, method="curvature"):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tags = ["<agent>", *sample_tokens(method)[0], "</agent>"]
    ids = tokenizer.encode(" ".join(tags), add_special_tokens=False)
    assert tokenizer.convert_ids_to_tokens(ids) == tags
    back = tokenizer.decode(ids, skip_special_tokens=True)
    np.testing.assert_array_equal(decode(back), decode(" ".join(tags)))
    assert tokenizer.encode(PROSE) == base.encode(PROSE)
    assert base.get_vocab().items() <= tokenizer.get_vocab().items()
    assert tokenizer.eos_token_id == base.eos_token_id


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_tokenizers_from_the_hub(posetok, tmp_path, name):
    try:
        base = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be fetched")
    posetok("export", "tokenizer", "--base", name, "--output-dir", tmp_path)
    assert_fit(tmp_path, base)


def add_plainly(tokenizer):
    tokenizer.add_tokens(XyzGrammar(8).vocabulary[::-1])


def add_as_special(tokenizer):
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<mine>", *XyzGrammar(8).vocabulary[:200]]}
    )


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (add_plainly, "13288 tags with spaces between them give 26575 ids"),
        (add_as_special, "200 tags are special"),
    ],
)
def test_common_faults_are_found_and_mended(posetok, tiny_base, tmp_path, spoil, fault):
    base = AutoTokenizer.from_pretrained(tiny_base)
    spoil(base)
    base.save_pretrained(old := tmp_path / "old")
    assert fault in posetok("export", "tokenizer", "--validate-only", "--base", old, code=1)

    posetok("export", "tokenizer", "--base", old, "--output-dir", new := tmp_path / "new")
    assert_fit(new, base)
    assert "is fit" in posetok("export", "tokenizer", "--validate-only", "--output-dir", new)
    special = AutoTokenizer.from_pretrained(new).all_special_tokens
    assert ("<mine>" in special) == (spoil is add_as_special)


def test_a_folder_may_grow_but_keeps_its_ids(posetok, tiny_base, pose_tokenizer, tmp_path):
    command = ["export", "tokenizer", "--base", tiny_base, "--output-dir", tmp_path]
    shutil.copytree(pose_tokenizer(), tmp_path, dirs_exist_ok=True)
    posetok(*command, "--window-frames", 24)
    assert "would lose their ids" in posetok(*command, code=2)
    assert "<nose_t_23>" in AutoTokenizer.from_pretrained(tmp_path).get_vocab()
    posetok(*command, "--overwrite")
    assert "<nose_t_23>" not in AutoTokenizer.from_pretrained(tmp_path).get_vocab()


def test_a_tokenizer_without_the_tags_is_not_fit(posetok, tiny_base):
    said = posetok("export", "tokenizer", "--validate-only", "--base", tiny_base, code=1)
    assert "fall into pieces" in said


def test_the_base_is_never_overwritten(posetok, tiny_base):
    before = (tiny_base / "tokenizer.json").read_bytes()
    said = posetok("export", "tokenizer", "--base", tiny_base, "--output-dir", tiny_base, code=2)
    assert "--overwrite" in said and (tiny_base / "tokenizer.json").read_bytes() == before


def test_a_folder_without_a_tokenizer_is_named(posetok, tmp_path):
    said = posetok(
        "export", "tokenizer", "--base", tmp_path, "--output-dir", tmp_path / "x", code=1
    )
    assert f"{tmp_path} is neither" in said and not list(tmp_path.iterdir())
