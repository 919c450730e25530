"""Valid motion out of a language model, and its ids back to poses."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from posetok.codec.decoder import Decoded, Decoder
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Grammar, State
from posetok.errors import DataError, UsageError, import_extra
from posetok.export.vocabulary import bodies_of, embeddings
from posetok.tokenizer import Tokenizer, naming_arguments

__all__ = ["LiveDecoder", "PoseLogitsProcessor", "decode_ids", "init_embeddings"]

LABEL_PADDING = -100


class ModelIds:
    """Between a model's ids and a grammar's. Without a tokenizer, they are the same."""

    def __init__(
        self, grammar: Grammar | Tokenizer, tokenizer: Any | None, unseen: bool = False
    ) -> None:
        self.grammar = grammar = grammar.grammar if isinstance(grammar, Tokenizer) else grammar
        tags, self._tokenizer = grammar.vocabulary, tokenizer
        own = {tag: id_ for id_, tag in enumerate(tags)}
        known = own if tokenizer is None else tokenizer.get_vocab()
        # A tokenizer from before the grammar grew still serves for whole, wholly seen windows.
        needed = tags if unseen else tags[: grammar.core_size]
        if lacking := [tag for tag in needed if tag not in known]:
            raise UsageError(
                f"the tokenizer lacks {len(lacking)} of this grammar's tokens, such as "
                f"{lacking[0]}. Add them with `posetok export tokenizer RUN --base FOLDER`"
            )
        self.to_grammar = {known[tag]: id_ for tag, id_ in own.items() if tag in known}
        # The tokens that both have: the model's ids, and the grammar's in the same order.
        self.theirs, self.ours = np.array(list(self.to_grammar.items())).T
        self.agent_open, self.agent_close = known[AGENT_OPEN], known[AGENT_CLOSE]

    def is_space(self, model_id: int) -> bool:
        """White space may stand between any two tags, as it does at the end of a typed prompt."""
        if self._tokenizer is None or model_id in self.to_grammar:
            return False
        return not self._tokenizer.decode([model_id], skip_special_tokens=False).strip()


def decode_ids(ids: Any, tokenizer: Any, strict: bool = True) -> Decoded:
    """`posetok.decode` for one sequence of ids or labels: a list, an array or a tensor.

    `tokenizer` is an exported tokenizer. If the ids index our own vocabulary, it is the
    `posetok.Tokenizer` or its grammar.
    """
    row = np.asarray(ids.tolist() if hasattr(ids, "tolist") else list(ids))
    if row.ndim != 1:
        raise UsageError(f"expected one sequence of ids, got shape {row.shape}. Decode each row")
    row = row[row != LABEL_PADDING]
    grammar = tokenizer.grammar if isinstance(tokenizer, Tokenizer) else tokenizer
    size = len(grammar.vocabulary) if isinstance(grammar, Grammar) else np.inf
    if (outside := row[(row < 0) | (row >= size)]).size:
        raise DataError(
            f"the vocabulary has no id {outside[0]}. Leave out padding and end tokens, or give "
            "the model's own tokenizer"
        )
    if isinstance(grammar, Grammar):
        text, frames, bodies = grammar.text(row.tolist()), grammar.window_frames, [grammar.body]
    else:
        text = tokenizer.decode(row.tolist(), skip_special_tokens=True)
        frames, bodies = None, bodies_of(tokenizer)
    with naming_arguments():
        return Decoder(strict, frames, bodies=bodies).decode(text)


class LiveDecoder:
    """Takes a model's ids one at a time, and gives each window as it completes.

    Without a tokenizer, the ids index the grammar's vocabulary. Other ids, such as a caption's,
    are passed over between windows.
    """

    def __init__(self, grammar: Grammar | Tokenizer, tokenizer: Any | None = None) -> None:
        self._ids = ModelIds(grammar, tokenizer)
        self._grammar = grammar = self._ids.grammar
        self._state = grammar.start(unseen=True)
        self._decoder = Decoder(True, grammar.window_frames, bodies=[grammar.body])
        self.last: Decoded | None = None  # the latest window, with its channels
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
        self.last = self._decoder.decode(text)
        return self.last.poses[0]


def init_embeddings(model: Any, tokenizer: Any, grammar: Grammar | Tokenizer) -> None:
    """Add the pose tokens to a Hugging Face model, with the rows of `posetok export embeddings`.

    They get the mean and the spread of the model's other rows, which stay as they are. An output
    layer that is not tied to the input gets them too.
    """
    pairs = ModelIds(grammar, tokenizer)
    ids = pairs.theirs.tolist()
    if len(model.get_input_embeddings().weight) <= max(ids):
        model.resize_token_embeddings(max(tokenizer.get_vocab().values()) + 1, mean_resizing=False)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    for weight in {id(layer.weight): layer.weight.data for layer in layers if layer}.values():
        others = sorted(set(tokenizer.get_vocab().values()).difference(ids))
        own = weight[others if len(others) > 1 else ids].float()
        mean = own.mean(dim=0)
        rows = own.new_tensor(embeddings(pairs.grammar, weight.shape[1])[pairs.ours])
        weight[ids] = (mean + rows * (own - mean).std()).to(weight.dtype)


@dataclass(frozen=True)
class _Place:
    """Where a sequence stands in its motion. Beams share these, so a state is never changed."""

    state: State
    in_agent: bool = False
    window_due: bool = False  # right after <agent>
    space_due: bool = False  # right after a word, where training had a space before the motion


class _Guide:
    """Starts a motion after the prompt, or goes on with the one that the prompt ends in.

    The motion ends, with one of `end_ids`, only between windows. `min_windows` and `max_windows`
    count the prompt's windows too. The model hides no joint unless `allow_unseen` is given.
    One processor serves any number of calls of `generate`.
    """

    def __init__(
        self,
        grammar: Grammar | Tokenizer,
        tokenizer: Any,
        *,
        min_windows: int = 1,
        max_windows: int | None = None,
        end_ids: Sequence[int] | None = None,
        allow_unseen: bool = False,
    ) -> None:
        self._ids, self._allow_unseen = ModelIds(grammar, tokenizer, allow_unseen), allow_unseen
        self._min_windows = min_windows
        self._max_windows = np.inf if max_windows is None else max_windows
        if self._min_windows > self._max_windows:
            raise UsageError(f"min_windows, {min_windows}, is over max_windows, {max_windows}")
        self._end_ids = [tokenizer.eos_token_id] if end_ids is None else list(end_ids)
        if not self._end_ids or None in self._end_ids:
            raise UsageError(
                "no token ends the motion. Give end_ids, or the tokenizer an eos_token"
            )
        spaced, unspaced = (tokenizer.encode(f"a{gap}{AGENT_OPEN}") for gap in (" ", ""))
        self._space_ids = [id_ for id_ in set(spaced) - set(unspaced) if self._ids.is_space(id_)]
        self._highest_id = max(self._ids.theirs.max(), *self._end_ids)
        # The last call's rows. None marks a beam that was kept although it has no chance.
        self._places: dict[bytes, _Place | None] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        torch = import_extra("torch", "sampling")
        if scores.shape[-1] <= self._highest_id:
            raise UsageError(
                f"the model scores {scores.shape[-1]} tokens, fewer than the tokenizer has. "
                "Call init_embeddings, which does resize_token_embeddings and fills the new rows"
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
        mask[self._space_ids] = place.space_due
        may_pause = state.between_windows and not place.window_due
        if not may_pause or state.windows < self._max_windows:
            mask[ids.theirs[state.allowed()[ids.ours]]] = True
            mask[ids.agent_open] = may_pause and not place.in_agent
        if may_pause and place.in_agent:
            mask[ids.agent_close] = True
        elif may_pause and state.windows >= self._min_windows:
            mask[self._end_ids] = True

    def _place_of(self, row: NDArray[np.int64]) -> _Place | None:
        # Beam search reorders its rows, so each is known by its ids.
        earlier, last = row[:-1].tobytes(), int(row[-1]) if len(row) else -1
        if earlier not in self._places or last not in self._ids.to_grammar:
            return self._after_prompt(row.tolist())  # it has ended, or it is another prompt
        try:
            return (place := self._places[earlier]) and self._after(place, last)
        except DataError:
            return None

    def _after_prompt(self, prompt: list[int]) -> _Place:
        ids, place = self._ids, _Place(self._ids.grammar.start(self._allow_unseen))
        tail = takewhile(lambda id_: id_ in ids.to_grammar or ids.is_space(id_), reversed(prompt))
        motion = [id_ for id_ in tail if id_ in ids.to_grammar][::-1]
        if not motion and prompt and not ids.is_space(prompt[-1]):
            return replace(place, space_due=True)
        for number, id_ in enumerate(motion, 1):
            try:
                place = self._after(place, id_)
            except DataError as error:
                tag = ids.grammar.vocabulary[ids.to_grammar[id_]]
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
        return replace(place, state=state, window_due=False, space_due=False)


if TYPE_CHECKING:
    PoseLogitsProcessor = _Guide


@cache
def __getattr__(name: str) -> Any:
    """`PoseLogitsProcessor` is made when it is asked for, since its base class imports torch."""
    if name != "PoseLogitsProcessor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("torch", "sampling")
    base = import_extra("transformers", "sampling").LogitsProcessor
    return type(name, (_Guide, base), {"__module__": __name__, "__doc__": _Guide.__doc__})
