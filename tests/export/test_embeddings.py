import numpy as np
import pytest

import posetok
import support
from posetok.export.vocabulary import embeddings


@pytest.mark.parametrize("method", ["curvature", "compact", "motion"])
def test_near_places_start_near(method):
    grammar = posetok.grammar(method)
    rows, (joints, roles, places) = embeddings(grammar, 64), grammar.meanings()
    assert rows.shape == (len(grammar.vocabulary), 64) and rows.dtype == np.float32
    assert len(np.unique(rows, axis=0)) == len(rows) and 0.8 < np.square(rows).mean() < 1.25
    knee = joints == posetok.JOINTS.index("l_knee")
    own = np.flatnonzero(knee & (roles == np.bincount(roles[knee]).argmax()))
    for token in own[::97]:
        apart = np.linalg.norm(places[own] - places[token], axis=1)
        unlike = np.linalg.norm(rows[own] - rows[token], axis=1)
        assert 2 * unlike[apart < 0.03].max() < unlike[apart > 0.25].mean()


def test_the_export_has_a_row_for_each_id_and_only_grows(tmp_path):
    flags = ["--method", "motion", "--width", 16, "--output-dir", tmp_path]
    support.posetok("export", "embeddings", *flags, "--window-frames", 24)
    rows, short = np.load(tmp_path / "embeddings.npy"), embeddings(posetok.grammar("motion"), 16)
    assert len(rows) == len(posetok.grammar("motion", 24).vocabulary)
    np.testing.assert_allclose(rows[: len(short)], short, atol=1e-6)


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_gets_them_at_the_scale_of_its_own_rows(tied):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from posetok.sampling import init_embeddings

    grammar = posetok.grammar("curvature")
    vocabulary = {
        token: id_ for id_, token in enumerate([*map(str, range(99)), *grammar.vocabulary])
    }
    tokenizer = type("Tokenizer", (), {"get_vocab": lambda self: vocabulary})()
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), n_embd=32, n_layer=1, n_head=1, tie_word_embeddings=tied
    )
    model = transformers.GPT2LMHeadModel(config)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    before = [layer.weight.detach().numpy().copy() for layer in layers]
    init_embeddings(model, tokenizer, grammar)
    for layer, old in zip(layers, before, strict=True):
        new = layer.weight.detach().numpy()
        np.testing.assert_array_equal(new[:99], old[:99])
        expected = old[:99].mean(axis=0) + old[:99].std() * embeddings(grammar, 32)
        np.testing.assert_allclose(new[99:], expected, atol=0.002)
