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
