"""Between a model's ids and a grammar's."""

from typing import Any

import numpy as np

from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Grammar
from posetok.errors import UsageError


class ModelIds:
    """Without a tokenizer, the model's ids are the grammar's own."""

    def __init__(self, grammar: Grammar, tokenizer: Any | None) -> None:
        tags, self._tokenizer = grammar.vocabulary, tokenizer
        own = {tag: id_ for id_, tag in enumerate(tags)}
        known = own if tokenizer is None else tokenizer.get_vocab()
        if lacking := [tag for tag in tags if tag not in known]:
            raise UsageError(
                f"the tokenizer lacks {len(lacking)} of this grammar's tokens, such as "
                f"{lacking[0]}. Make one with `posetok export tokenizer`, and give it the same "
                "method, window length and body as posetok.grammar"
            )
        self.of_tags = np.array([known[tag] for tag in tags])  # the model's, by the grammar's
        self.to_grammar = {known[tag]: id_ for tag, id_ in own.items()}
        self.agent_open, self.agent_close = known[AGENT_OPEN], known[AGENT_CLOSE]

    def is_space(self, model_id: int) -> bool:
        """White space may stand between any two tags, as it does at the end of a typed prompt."""
        if self._tokenizer is None or model_id in self.to_grammar:
            return False
        return not self._tokenizer.decode([model_id], skip_special_tokens=False).strip()
