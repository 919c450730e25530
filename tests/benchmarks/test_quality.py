import importlib
from pathlib import Path

import numpy as np
import pytest

from motion import acted


@pytest.fixture
def benchmark(monkeypatch):
    pytest.importorskip("tokenizers")
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_the_rivals_converge_on_the_motion(benchmark):
    rivals = benchmark("rivals")
    training, windows = acted(200, 8, seed=1), acted(20, 8, seed=2)
    (coarse, _), (fine, _) = (rivals.fast(training, windows, scale) for scale in (10, 100))
    assert fine.errors_mm.mean() < coarse.errors_mm.mean() / 5
    assert coarse.tokens.mean() < fine.tokens.mean() < 8 * 48
    spline = rivals.beast(windows, 8)
    assert spline.tokens.tolist() == [8 * 48] * 20
    assert spline.errors_mm.max() < 5


def test_a_folder_of_tracks_gives_a_table_and_a_plot(benchmark, tmp_path):
    for seed in range(2):
        np.save(tmp_path / f"{seed}.npy", acted(1, 48, seed)[0])
    quality = benchmark("quality")
    quality.main([str(tmp_path), "--output-dir", str(tmp_path / "out")], standalone_mode=False)
    table = (tmp_path / "out" / "quality.md").read_text()
    assert all(f"| {method} |" in table for method in quality.STYLES)
    assert (tmp_path / "out" / "quality.png").read_bytes().startswith(b"\x89PNG")


def test_fast_decodes_whatever_its_forced_length_allows(benchmark):
    fast = benchmark("rivals").Fast(acted(50, 8), acted(50, 8), 25, entries=300)
    state, ids, random = fast.start(), [], np.random.default_rng(0)
    while state.windows < 3:
        ids.append(int(random.choice(np.flatnonzero(state.allowed()))))
        state.push(ids[-1])
    assert fast.decode(ids).shape == (3, 8, 17, 3)


def test_the_small_models_chances_add_up_and_its_cache_changes_nothing(benchmark):
    torch = pytest.importorskip("torch")
    small = benchmark("small_model")
    model, ids = small.Model(np.arange(30) % 4, None), torch.arange(30)[None]
    shape = (1, small.HEADS, small.CONTEXT, small.WIDTH // small.HEADS)
    cache = [(torch.empty(shape), torch.empty(shape)) for _ in range(small.LAYERS)]
    with torch.inference_mode():
        hidden = model(ids)[:, -1]
        model(ids[:, :-1], 0, cache)
        torch.testing.assert_close(model(ids[:, -1:], 29, cache)[:, 0], hidden)
        chances = model.log_chances(hidden, torch.ones(30, dtype=torch.bool))[0]
        assert float(chances.exp().sum()) == pytest.approx(1, abs=1e-5)
        torch.testing.assert_close(model.surprise(hidden, torch.tensor([7])), -chances[7])
