"""What `grammar.start()` allows, for every method."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import posetok
from damage import sample_tokens
from motion import acted, shaken
from posetok.codec.registry import METHODS

SEEDS = st.integers(0, 2**32)
KINDS = dict.fromkeys(method.grammar for method in METHODS.values())
EVERY_GRAMMAR = [kind(w) for kind in KINDS for w in (2, 3, 8, 24)]
EVERY_GRAMMAR += [posetok.grammar("motion", w, "smpl22") for w in (2, 8)]


def name(grammar):
    return f"{grammar.name}-{grammar.body.name}-{grammar.window_frames}"


def ids_of(grammar, texts):
    known = {token: id_ for id_, token in enumerate(grammar.vocabulary)}
    return [[known[token] for token in text.split()] for text in texts]


def wander(state, random, windows):
    """Each stretch of allowed ids is as likely as any other, so that rare kinds come up."""
    ids = []
    while state.windows < windows:
        allowed = np.flatnonzero(state.allowed())
        assert len(allowed), "a dead end"
        stretches = np.split(allowed, np.flatnonzero(np.diff(allowed) > 1) + 1)
        stretch = stretches[random.integers(len(stretches))]
        ids.append(random.choice([stretch[0], stretch[-1], random.choice(stretch)]))
        before = state.windows
        state.push(ids[-1])
        assert state.between_windows == (state.windows > before)
    return ids


def assert_allowed(grammar, windows):
    state = grammar.start()
    for count, window in enumerate(windows, 1):
        for id_ in window:
            assert state.allowed()[id_], grammar.vocabulary[id_]
            state.push(id_)
        assert (state.windows, state.between_windows) == (count, True)


@pytest.mark.parametrize("grammar", EVERY_GRAMMAR, ids=name)
@settings(max_examples=5)
@given(SEEDS)
def test_whatever_is_allowed_decodes_to_finite_poses(grammar, seed):
    poses = posetok.decode(grammar.text(wander(grammar.start(), np.random.default_rng(seed), 3)))
    assert poses.shape == (3, grammar.window_frames, len(grammar.body.joints), 3)
    assert np.isfinite(poses).all()


@pytest.mark.parametrize("frames", [2, 3, 8, 24])
@pytest.mark.parametrize("method", ["fit", "compact"])
def test_every_count_of_knots_is_allowed(method, frames):
    grammar = posetok.grammar(method, frames)
    assert_allowed(grammar, ids_of(grammar, map(" ".join, sample_tokens(method, frames, 8))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("frames", [2, 8, 24])
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=3)
@given(SEEDS, st.sampled_from([0, 20, 2000]))
def test_whatever_an_encoder_writes_is_allowed(method, frames, seed, force):
    poses = np.concatenate([acted(2, frames, seed), shaken(2, frames, seed, force)])
    grammar = posetok.grammar(method, frames)
    assert_allowed(grammar, ids_of(grammar, posetok.encode(poses, method=method)))


@pytest.mark.parametrize("method", METHODS)
def test_a_refused_token_and_a_copy_change_nothing(method):
    grammar, random = posetok.grammar(method), np.random.default_rng(0)
    state = grammar.start()
    for id_ in wander(grammar.start(), random, 2):
        allowed = state.allowed().copy()
        assert allowed.shape == (len(grammar.vocabulary),) and not allowed[:2].any()
        for wrong in -1, len(allowed), random.choice(np.flatnonzero(~allowed)):
            with pytest.raises(posetok.DataError, match="may not come next"):
                state.push(wrong)
        copy.copy(state).push(random.choice(np.flatnonzero(allowed)))
        np.testing.assert_array_equal(state.allowed(), allowed)
        state.push(id_)
