import numpy as np
import pytest

import posetok
from motion import acted
from posetok.codec.registry import METHODS
from posetok.sampling import LiveDecoder, decode_ids


@pytest.mark.parametrize("method", METHODS)
def test_each_window_comes_with_its_last_token(method):
    grammar, texts = posetok.grammar(method), posetok.encode(acted(3, 8), method=method)
    known = {token: id_ for id_, token in enumerate(grammar.vocabulary)}
    windows = [[known[token] for token in text.split()] for text in texts]
    whole, live = posetok.decode(" ".join(texts)), LiveDecoder(grammar)
    for ids, expected in zip(windows, whole, strict=True):
        *earlier, last = map(live.push, ids)
        assert all(each is None for each in earlier)
        np.testing.assert_allclose(last, expected, atol=1e-6)
    np.testing.assert_array_equal(decode_ids(np.concatenate([[-100], *windows]), grammar), whole)


def test_a_models_ids_may_hold_prose_between_windows_only(tokenizer_for):
    tokenizer, text = tokenizer_for("compact"), posetok.encode(acted(1, 8)[0], method="compact")
    ids = tokenizer.encode(f"<pad> walk <agent> {text} </agent> <eos>")
    np.testing.assert_array_equal(decode_ids([-100, *ids, -100], tokenizer), posetok.decode(text))
    live = LiveDecoder(posetok.grammar("compact"), tokenizer)
    assert [live.push(id_) for id_ in ids[:6]] == [None] * 6
    with pytest.raises(posetok.DataError, match="inside window 0"):
        live.push(ids[1])
    windows = [window for id_ in ids[6:] if (window := live.push(id_)) is not None]
    np.testing.assert_array_equal(windows, posetok.decode(text))


def test_ids_that_are_not_one_sequence_of_the_grammars_are_refused():
    grammar = posetok.grammar("fit")
    with pytest.raises(posetok.DataError, match="no id -1"):
        decode_ids([-1], grammar)
    with pytest.raises(posetok.UsageError, match="each row"):
        decode_ids([[2], [3]], grammar)
