"""Whatever happens to a file's bytes, reading gives tracks or a DataError."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from posetok.errors import DataError
from track_files import MOTION, csv_text, frame_rows, jsonl, read_all, text, trc_text

SHORT = MOTION[:3]
ROUNDS = 150


def compressed(path):
    with pa.output_stream(path) as stream:
        stream.write("\n".join(map(json.dumps, frame_rows(SHORT))).encode())


def tensor(path):
    torch = pytest.importorskip("torch")
    torch.save({"joints": torch.tensor(SHORT)}, path)


def mmpose(path):
    frames = [{"frame_id": n, "instances": [{"keypoints": SHORT[n].tolist()}]} for n in range(3)]
    text(path, json.dumps(frames))


WRITERS = {
    "a.npy": lambda path: np.save(path, SHORT),
    "pickled.npy": lambda path: np.save(path, {"motion": SHORT[None], "lengths": np.array([3])}),
    "a.npz": lambda path: np.savez(path, SHORT),
    "packed.npz": lambda path: np.savez_compressed(path, a={"joints": SHORT}),
    "a.pt": tensor,
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(frame_rows(SHORT)), path),
    "a.jsonl.gz": compressed,
    "a.jsonl.zst": compressed,
    "a.json": mmpose,
    "a.jsonl": lambda path: jsonl(path, frame_rows(SHORT, video_id="a", fps=30)),
    "a.csv": lambda path: text(path, csv_text(SHORT)),
    "a.trc": lambda path: text(path, trc_text(SHORT)),
}
WITH_CHECKSUMS = ("a.npz", "packed.npz", "a.pt", "a.jsonl.gz")
LINES = ("a.jsonl", "a.csv", "a.trc")


@pytest.mark.parametrize("name", WRITERS)
def test_changed_bytes(tmp_path, name):
    path, chance, refused = tmp_path / name, random.Random(0), 0
    WRITERS[name](path)
    whole = path.read_bytes()
    for _ in range(ROUNDS):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 1, 3])):
            data[chance.randrange(len(data))] = chance.choice([*data[:200], *range(256)])
        path.write_bytes(data)
        try:
            tracks = read_all(path)
        except DataError:
            refused += 1
            continue
        if name in WITH_CHECKSUMS:
            assert_array_equal(tracks["clip"].positions, SHORT)
    assert refused > ROUNDS / 20


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in LINES])
def test_truncation(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    whole = path.read_bytes()
    for size in [*range(0, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(DataError):
            read_all(path)
