"""Poses from ids: all at once, or a window at a time while a model writes."""

from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from posetok.codec.decoder import Decoded, Decoder
from posetok.codec.grammar import Grammar
from posetok.errors import DataError, UsageError
from posetok.sampling.model_ids import ModelIds


def decode_ids(ids: Any, tokenizer: Any, strict: bool = True) -> Decoded:
    """`posetok.decode` for one sequence of ids: a list, an array or a tensor.

    `tokenizer` is an exported tokenizer, or a grammar if the ids index its vocabulary.
    """
    row = np.asarray(ids.tolist() if hasattr(ids, "tolist") else list(ids))
    if row.ndim != 1:
        raise UsageError(f"expected one sequence of ids, got shape {row.shape}. Decode each row")
    if not isinstance(tokenizer, Grammar):
        return Decoder(strict).decode(tokenizer.decode(row.tolist(), skip_special_tokens=True))
    if (outside := row[(row < 0) | (row >= len(tokenizer.vocabulary))]).size:
        raise DataError(
            f"the grammar has no id {outside[0]}. Leave out padding and end tokens, or give the "
            "model's tokenizer in place of the grammar"
        )
    return Decoder(strict, tokenizer.window_frames).decode(tokenizer.text(row.tolist()))


class LiveDecoder:
    """Takes a model's ids one at a time, and gives each window as it completes.

    Without a tokenizer, the ids index the grammar's vocabulary. Other ids, such as a caption's,
    are passed over between windows.
    """

    def __init__(self, grammar: Grammar, tokenizer: Any | None = None) -> None:
        self._grammar, self._ids = grammar, ModelIds(grammar, tokenizer)
        self._state, self._decoder = grammar.start(), Decoder(True, grammar.window_frames)
        self._window: list[int] = []

    def push(self, token_id: SupportsIndex) -> NDArray[np.float32] | None:
        """The window (W, J, 3) that this id completes, if it does.

        An id that the grammar does not allow raises DataError, and changes nothing.
        """
        model_id, ids = int(token_id), self._ids
        own = ids.to_grammar.get(model_id)
        if own is None or model_id in (ids.agent_open, ids.agent_close):
            if self._state.between_windows or ids.is_space(model_id):
                return None
            raise DataError(
                f"id {model_id} stands inside window {self._state.windows}, but is no part of "
                "one. Sample with PoseLogitsProcessor, or use decode_ids with strict=False"
            )
        self._state.push(own)
        self._window.append(own)
        if not self._state.between_windows:
            return None
        text, self._window = self._grammar.text(self._window), []
        return self._decoder.decode(text).poses[0]
