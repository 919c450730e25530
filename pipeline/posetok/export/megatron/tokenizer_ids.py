"""The ids that a saved tokenizer gives to pose tags."""

import json
from pathlib import Path

import numpy as np

from posetok.codec.xyz.vocabulary import AGENT_OPEN
from posetok.errors import DataError, UsageError, import_extra
from posetok.export.layout import Layout
from posetok.export.megatron.indexed import id_dtype
from posetok.export.megatron.tag_table import TagTable
from posetok.export.tokenizer import token_text

END_OF_DOCUMENT = "<end_of_document>"  # stands in the table for the tokenizer's own end token


class TokenizerIds:
    def __init__(self, folder: Path, layout: Layout, eod_token: str | None) -> None:
        # `tokenizers` alone reads the folder: importing transformers takes seconds.
        tokenizers = import_extra("tokenizers", "tokenizer")
        self.remedy = (
            f"Make a tokenizer with `posetok export tokenizer --base {folder} --output-dir NEW "
            f"--method {layout.method} --window-frames {layout.frames}`"
        )
        path = folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the only type that the library raises
            raise DataError(f"{path} cannot be read ({error}). {self.remedy}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()

        tags = layout.vocabulary
        ids = list(map(tokenizer.token_to_id, tags))
        if None in ids:
            raise DataError(
                f"the tokenizer in {folder} lacks {ids.count(None)} of this run's pose tokens, "
                f"such as {tags[ids.index(None)]}. {self.remedy}"
            )
        self.open_id = tokenizer.token_to_id(AGENT_OPEN)
        self.eod_token = eod_token or _eos_token(folder)
        self.eod_id = tokenizer.token_to_id(self.eod_token)
        if self.eod_id is None or self.eod_id in ids:
            what = f"not a token of {folder}" if self.eod_id is None else "a pose token"
            raise UsageError(f"{self.eod_token!r} is {what}. Give another --eod-token")
        ids.append(self.eod_id)
        self.vocabulary_size = max(tokenizer.get_vocab_size(), max(ids) + 1)
        self.dtype = id_dtype(self.vocabulary_size)
        self.table = TagTable([*tags, END_OF_DOCUMENT], np.array(ids, self.dtype))

    def encode(self, text: str) -> list[int]:
        """The slow way, to check the table against."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def _eos_token(folder: Path) -> str:
    for path in folder / "tokenizer_config.json", folder / "special_tokens_map.json":
        try:
            if path.exists() and (token := json.loads(path.read_bytes()).get("eos_token")):
                return token_text(token)
        except ValueError as error:
            raise DataError(f"{path} is not JSON: {error}") from error
    raise UsageError(
        f"the tokenizer in {folder} has no eos_token. "
        "Name the token that ends a document with --eod-token"
    )
