"""From pose tags to a tokenizer's ids by table lookup, which is far quicker than encoding."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from posetok.codec.vocabulary import AGENT_CLOSE, AGENT_OPEN
from posetok.errors import DataError, UsageError, import_extra
from posetok.export.indexed import id_dtype
from posetok.export.layout import Layout
from posetok.export.tokenizer import token_text


class TagTable:
    def __init__(self, folder: Path, layout: Layout, eod_token: str | None) -> None:
        # `tokenizers` alone reads the folder: importing transformers takes seconds.
        tokenizers = import_extra("tokenizers", "tokenizer")
        self.remedy = (
            f"Make a tokenizer with `posetok export tokenizer --base {folder} --output-dir NEW "
            f"--method {layout.method} --window-frames {layout.frames}`"
        )
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the only type that the library raises
            raise DataError(
                f"{folder}/tokenizer.json cannot be read ({error}). {self.remedy}"
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        known = self._tokenizer.get_vocab()
        if missing := [tag for tag in layout.vocabulary if tag not in known]:
            raise DataError(
                f"the tokenizer in {folder} lacks {len(missing)} of this run's pose tokens, "
                f"such as {missing[0]}. {self.remedy}"
            )
        self.eod_token = eod_token or _eos_token(folder)
        if self.eod_token not in known:
            raise UsageError(f"{self.eod_token!r} is not a token of {folder}. Give --eod-token")
        self.vocabulary_size = max(known.values()) + 1
        self.dtype = id_dtype(self.vocabulary_size)
        self.open_id, self.close_id = known[AGENT_OPEN], known[AGENT_CLOSE]
        self.eod_id = known[self.eod_token]
        self._tags = pa.array(layout.vocabulary, pa.binary())
        self._ids = np.array([known[tag] for tag in layout.vocabulary], self.dtype)

    def look_up(self, texts: pa.ChunkedArray) -> tuple[NDArray[np.integer], NDArray[np.int32]]:
        """The ids of all the texts' tags in a row, and how many each text has."""
        tags = pc.split_pattern(texts.cast(pa.binary()), " ")
        rows = pc.index_in(pc.list_flatten(tags), self._tags)
        if rows.null_count:
            tag = pc.list_flatten(tags).filter(rows.is_null())[0].as_py().decode()
            raise DataError(f"the run holds {tag[:40]}, which is not in its method's vocabulary")
        return self._ids[rows.to_numpy()], pc.list_value_length(tags).to_numpy()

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
