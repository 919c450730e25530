import os
import signal
import time

import psutil
import pytest

from posetok.errors import DataError, PosetokError
from posetok.executors.local import map_items
from posetok.run.config import load_config
from support import as_json, posetok, write_windows

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_order(function, items, workers):
    return map_items(load_config(None, {"run.workers": workers}), None, function, items)


def test_results_keep_their_order_though_the_first_comes_last(tmp_path):
    def work(item):
        while item == 0 and not (tmp_path / "5").exists():
            time.sleep(0.01)
        (tmp_path / str(item)).touch()
        return item, os.getpid()

    items, pids = zip(*in_order(work, range(6), 2), strict=True)
    assert items == tuple(range(6))
    assert len(set(pids) - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("workers", [1, 3])
def test_the_first_error_is_raised_in_its_place(workers):
    def work(item):
        if item >= 2:
            raise DataError(f"item {item}")
        return item

    results = in_order(work, range(5), workers)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(DataError, match="item 2"):
        next(results)


def test_a_dead_worker_is_an_error_and_not_a_missing_result():
    with pytest.raises(PosetokError, match=r"worker died \(signal 9"):
        list(in_order(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(4), 2))


def test_a_deep_check_finds_the_same_on_any_number_of_workers(tmp_path):
    source, out = write_windows(tmp_path / "in", 3, count=220), tmp_path / "out"
    posetok("tokenize", "--input-dir", source, "--output-dir", out, "--shard-mb", 0.1)
    assert sum(path.stat().st_size for path in out.glob("*.jsonl")) > 2**20 * 1.5
    posetok("check", out, "--deep", "--workers", 2)
    path = out / "v02_tokens.jsonl"
    stat = path.stat()
    path.write_bytes(path.read_bytes().replace(b"_t_0>", b"_t_1>", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    one, two = (as_json("check", out, "--deep", "--workers", n, expect=1) for n in (1, 2))
    assert one == two
    assert [(f["kind"], f["subject"]) for f in two["findings"]] == [("altered", str(path))]
    assert two["inputs"]["pending"] == 1
