"""The ids that a saved tokenizer gives to pose tags and to the prose around them."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from posetok.errors import DataError, UsageError, import_extra
from posetok.export.layout import Layout
from posetok.export.tokenizer import token_text


class TokenizerIds:
    def __init__(self, folder: Path, layout: Layout) -> None:
        self.folder, self.layout = folder.absolute(), layout
        self.remedy = (
            f"Make a tokenizer with `posetok export tokenizer --base {folder} --output-dir NEW "
            f"{layout_flags(layout)}`"
        )
        # `tokenizers` alone reads the folder: importing transformers takes seconds.
        tokenizers, path = import_extra("tokenizers", "tokenizer"), folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the only type that the library raises
            raise DataError(f"{path} cannot be read ({error}). {self.remedy}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        tags = layout.vocabulary
        self.tag_ids: list[int] = list(map(self._tokenizer.token_to_id, tags))
        if lacking := [tag for tag, id_ in zip(tags, self.tag_ids, strict=True) if id_ is None]:
            raise DataError(
                f"the tokenizer in {folder} lacks {len(lacking)} of this run's pose tokens, "
                f"such as {lacking[0]}. {self.remedy}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerIds, (self.folder, self.layout)

    @cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab_size(), max(self.tag_ids) + 1)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def prose_ids(self, before: str, after: str) -> tuple[list[int], list[int]]:
        """The ids of the text on each side of a motion."""
        if not before and not after:
            return [], []
        # A tokenizer may treat a text's start, or the space before a tag, in a way of its own.
        ids = self.encode(before + self.layout.vocabulary[-1] + after)
        at = ids.index(self.tag_ids[-1])
        return ids[:at], ids[at + 1 :]

    def count_prose(self, before: str, after: str) -> int:
        return sum(map(len, self.prose_ids(before, after)))

    def end_token(self, chosen: str | None) -> tuple[str, int]:
        """The token that ends a document, and its id."""
        token = chosen or _eos_token(self.folder)
        id_ = self._tokenizer.token_to_id(token)
        if id_ is None or id_ in self.tag_ids:
            what = f"not a token of {self.folder}" if id_ is None else "a pose token"
            raise UsageError(f"{token!r} is {what}. Give another --eod-token")
        return token, id_


def layout_flags(layout: Layout) -> str:
    flags = f"--method {layout.method} --window-frames {layout.frames}"
    return flags if layout.body == Layout.body else f"{flags} --body {layout.body}"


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
