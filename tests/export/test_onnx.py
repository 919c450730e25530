import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from damage import damaged, sample_tokens
from posetok import DataError, decode, grammar
from posetok.codec.onnx import decoder_model, padded

METHODS = ["curvature", "compact"]


@cache
def graph(method, frames=8):
    session = onnxruntime.InferenceSession(
        decoder_model(grammar(method, frames)).SerializeToString()
    )
    ids = {token: id_ for id_, token in enumerate(grammar(method, frames).vocabulary)}
    return (lambda rows: session.run(None, {"ids": padded(rows)})), ids


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("frames", [2, 3, 24])
def test_the_exported_files_alone_decode_as_posetok_does(posetok, tmp_path, method, frames):
    posetok(
        "export", "onnx", "--output-dir", tmp_path, "--method", method, "--window-frames", frames
    )
    model = onnx.load(tmp_path / "decoder.onnx")
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 17)]
    assert {node.domain for node in model.graph.node} == {""}
    assert json.loads((tmp_path / "posetok_onnx.json").read_text())["window_frames"] == frames

    ids = {
        token: id_ for id_, token in enumerate((tmp_path / "decoder_vocab.txt").read_text().split())
    }
    windows = sample_tokens(method, frames)
    rows = padded([[ids[token] for token in tokens] for tokens in windows])
    poses, valid = onnxruntime.InferenceSession(tmp_path / "decoder.onnx").run(None, {"ids": rows})
    assert poses.dtype == np.float32 and valid.tolist() == [True] * len(windows)
    np.testing.assert_allclose(poses, decode(map(" ".join, windows)), atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=150)
@given(data=st.data())
def test_a_row_is_valid_exactly_when_strict_decoding_takes_it(method, data):
    _, tokens = data.draw(damaged(method))
    run, ids = graph(method)
    poses, valid = run([[ids[token] for token in tokens]])
    try:
        expected = decode(" ".join(tokens), window_frames=8)
    except DataError:
        assert not valid[0] and np.isnan(poses).all()
    else:
        assert valid[0]
        np.testing.assert_allclose(poses, expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_padding_and_agent_tags_may_surround_one_window(method):
    run, ids = graph(method, 24)
    row, short = ([ids[token] for token in sample_tokens(method, each)[0]] for each in (24, 8))
    good = [row, [-1, -100, 0, *row, 1, 0]]
    bad = [[], row + row, [*row, -1, *row], [*row[:5], -1, *row[5:]], [*row, 2**40], short]
    poses, valid = run(good + bad)
    assert valid.tolist() == [True] * len(good) + [False] * len(bad)
    np.testing.assert_array_equal(poses[0], poses[1])
    assert np.isnan(poses[2:]).all()


def test_a_graph_that_differs_is_not_published(posetok, tmp_path, monkeypatch):
    monkeypatch.setattr("posetok.codec.onnx._end_slope", lambda width, near, *_: near)
    assert "differs" in posetok("export", "onnx", "--output-dir", tmp_path / "new", code=1)
    assert not list(tmp_path.iterdir())


def test_the_manuals_example_refuses_text_in_place_of_a_knot(posetok, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/exports.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    posetok("export", "onnx", "--output-dir", "decoder", "--method", "compact")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example := {})
    tokens = sample_tokens("compact")[0]
    text = " ".join(tokens)
    np.testing.assert_allclose(example["decode"](text), decode(text)[0], atol=1e-4)
    for at in range(len(tokens)):
        assert example["decode"](" ".join([*tokens[:at], "...", *tokens[at + 1 :]])) is None
