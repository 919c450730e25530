"""A Hugging Face `LogitsProcessor` that lets a model write nothing but valid motion."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Grammar, State
from posetok.errors import DataError, UsageError, import_extra
from posetok.sampling.model_ids import ModelIds

if TYPE_CHECKING:
    import torch
    from transformers import LogitsProcessor
else:
    torch = import_extra("torch", "sampling")
    LogitsProcessor = import_extra("transformers", "sampling").LogitsProcessor


@dataclass(frozen=True)
class _Place:
    """Where a sequence stands in its motion. Beams share these, so a state is never changed."""

    state: State
    in_agent: bool = False
    window_due: bool = False  # right after <agent>


class PoseLogitsProcessor(LogitsProcessor):
    """Starts a motion after the prompt, or goes on with the one that the prompt ends in.

    The motion ends, with one of `end_ids`, only between windows. `min_windows` and `max_windows`
    count the prompt's windows too. One processor serves any number of calls of `generate`.
    """

    def __init__(
        self,
        grammar: Grammar,
        tokenizer: Any,
        *,
        min_windows: int = 1,
        max_windows: int | None = None,
        end_ids: Sequence[int] | None = None,
    ) -> None:
        self._grammar, self._ids = grammar, ModelIds(grammar, tokenizer)
        self._min_windows = min_windows
        self._max_windows = np.inf if max_windows is None else max_windows
        if self._min_windows > self._max_windows:
            raise UsageError(f"min_windows, {min_windows}, is over max_windows, {max_windows}")
        self._end_ids = [tokenizer.eos_token_id] if end_ids is None else list(end_ids)
        if not self._end_ids or None in self._end_ids:
            raise UsageError(
                "no token ends the motion. Give end_ids, or the tokenizer an eos_token"
            )
        self._highest_id = max(self._ids.of_tags.max(), *self._end_ids)
        # The last call's rows. None marks a beam that was kept although it has no chance.
        self._places: dict[bytes, _Place | None] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if scores.shape[-1] <= self._highest_id:
            raise UsageError(
                f"the model scores {scores.shape[-1]} tokens, fewer than the tokenizer has. "
                "Call model.resize_token_embeddings(len(tokenizer))"
            )
        rows = input_ids.cpu().numpy()
        places = [self._place_of(row) for row in rows]
        self._places = {row.tobytes(): place for row, place in zip(rows, places, strict=True)}
        mask = np.zeros(scores.shape, np.bool_)
        for row_mask, place in zip(mask, places, strict=True):
            self._allow(row_mask, place)
        allowed = torch.from_numpy(mask).to(scores.device)
        scores = torch.where(allowed, scores, -torch.inf)
        # Another processor, such as no_repeat_ngram_size, may have banned all that is allowed.
        if (stuck := scores.amax(-1, keepdim=True) == -torch.inf).any():
            scores = scores.masked_fill(stuck & allowed, 0)
        return scores

    def _allow(self, mask: NDArray[np.bool_], place: _Place | None) -> None:
        if place is None:
            mask[self._end_ids] = True
            return
        state, ids = place.state, self._ids
        may_pause = state.between_windows and not place.window_due
        if not may_pause or state.windows < self._max_windows:
            mask[ids.of_tags[state.allowed()]] = True
            mask[ids.agent_open] = may_pause and not place.in_agent
        if may_pause and place.in_agent:
            mask[ids.agent_close] = True
        elif may_pause and state.windows >= self._min_windows:
            mask[self._end_ids] = True

    def _place_of(self, row: NDArray[np.int64]) -> _Place | None:
        # Beam search reorders its rows, so each is known by its ids.
        if (earlier := row[:-1].tobytes()) not in self._places or not len(row):
            return self._after_prompt(row.tolist())
        if (last := int(row[-1])) not in self._ids.to_grammar:
            return self._after_prompt(row.tolist())  # it has ended, or it is another prompt
        try:
            return (place := self._places[earlier]) and self._after(place, last)
        except DataError:
            return None

    def _after_prompt(self, prompt: list[int]) -> _Place:
        ids, place = self._ids, _Place(self._grammar.start())
        tail = takewhile(lambda id_: id_ in ids.to_grammar or ids.is_space(id_), reversed(prompt))
        motion = [id_ for id_ in tail if id_ in ids.to_grammar][::-1]
        for number, id_ in enumerate(motion, 1):
            try:
                place = self._after(place, id_)
            except DataError as error:
                tag = self._grammar.vocabulary[ids.to_grammar[id_]]
                raise DataError(
                    f"the motion that ends a prompt cannot be continued: its token {number}, "
                    f"{tag}, is not allowed there. Begin it where a document begins, and check "
                    "the grammar's method and window length"
                ) from error
        return place

    def _after(self, place: _Place, model_id: int) -> _Place:
        ids = self._ids
        if model_id in (ids.agent_open, ids.agent_close) and place.state.between_windows:
            opens = model_id == ids.agent_open
            return _Place(place.state, opens, opens)
        state = copy.copy(place.state)
        state.push(ids.to_grammar[model_id])
        return replace(place, state=state, window_due=False)
