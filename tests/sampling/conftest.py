from functools import cache

import pytest

import posetok

WORDS = ["<pad>", "<eos>", "<unk>", " ", "walk", "run", "fast"]


@pytest.fixture(scope="session")
def tokenizer_for():
    """A tokenizer whose ids are in another order than the grammar's, as a mended one's may be."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    @cache
    def made(method):
        tokens = [*WORDS, *posetok.grammar(method).vocabulary[::-1]]
        backend = Tokenizer(models.WordLevel({t: id_ for id_, t in enumerate(tokens)}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" (?=\S)|(?<=\S)(?= $)"), "removed")
        special = {"pad_token": "<pad>", "eos_token": "<eos>", "padding_side": "left"}
        return PreTrainedTokenizerFast(tokenizer_object=backend, **special)

    return made
