"""posetok's own records come back as they were written, in both formats."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from posetok.body.body import H36M17, SMPL22
from posetok.errors import DataError
from posetok.pose.track import Frames, Tally, Windows, WindowSettings
from posetok.store import parquet
from posetok.store.blocks import Tokens
from posetok.store.jsonl import block_lines, token_line
from posetok.store.read import read_frames, read_tokens, read_windows

both_formats = pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def odd_channels(*lead):
    made = {"flat": numbers(*lead), "path": numbers(*lead, 3), "grid": numbers(*lead, 4, 2)}
    made["flat"].flat[:2] = np.nan, -0.0
    made["grid"].flat[:3] = np.inf, -np.inf, np.nan
    return made | {"unknown": np.full((*lead, 3), np.nan, np.float32)}


def written(path, *blocks):
    if path.suffix == ".jsonl":
        path.write_bytes(b"".join(map(block_lines, blocks)))
        return path
    writer = parquet.ParquetWriter(path)
    for block in blocks:
        writer.write(block)
    writer.close()
    return path


def saved(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        pq.write_table(pa.Table.from_pylist(records), path)
    return path


def windows_of(path, body=H36M17, tally=None):
    return list(read_windows(path, "v", WindowSettings(), tally or Tally(), body))


def bits(block):
    arrays = {"poses": block.poses, **block.channels}
    return {name: (values.shape, values.tobytes()) for name, values in arrays.items()}


@both_formats
@pytest.mark.parametrize("body", [H36M17, SMPL22])
def test_any_channel_comes_back_bit_for_bit(tmp_path, suffix, body):
    joints, path = len(body.joints), tmp_path / f"a{suffix}"
    channels = odd_channels(5) | {"presence": numbers(5)}
    frames = Frames("v", np.arange(5), numbers(5, joints, 3), channels)
    assert list(map(bits, read_frames(written(path, frames), "v", body))) == [bits(frames)]
    windows = Windows("v", 8 * np.arange(3), numbers(3, 8, joints, 3), odd_channels(3, 8))
    assert list(map(bits, windows_of(written(path, windows), body))) == [bits(windows)]


@both_formats
def test_facts_and_unseen_joints_come_back(tmp_path, suffix):
    facts = {"up": "+z", "rest": [[0.5, 1.0, 2.0]], "frames": 3}
    windows = Windows("v", 4 * np.arange(3), numbers(3, 8, 17, 3), facts=facts)
    windows.poses[1, 2:, 5] = np.nan
    [read] = windows_of(written(tmp_path / f"a{suffix}", windows))
    assert (bits(read), read.facts) == (bits(windows), facts)


@both_formats
def test_channels_stay_with_their_windows_when_others_are_dropped(tmp_path, suffix):
    windows = Windows("v", np.array([0, 3, 8, 16]), numbers(4, 8, 17, 3), odd_channels(4, 8))
    [kept] = windows_of(written(tmp_path / f"a{suffix}", windows))
    assert bits(kept) == bits(windows.rows([0, 2, 3]))


@pytest.mark.parametrize("group_bytes", [1, 2**20])
def test_videos_with_different_channels_share_a_parquet_file(tmp_path, monkeypatch, group_bytes):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", group_bytes)
    sets = [{}, {"path": numbers(4, 3)}, odd_channels(4), {}]
    blocks = [Frames(f"v{i}", np.arange(4), numbers(4, 17, 3), each) for i, each in enumerate(sets)]
    path = written(tmp_path / "a.parquet", *blocks)
    assert list(map(bits, read_frames(path, ""))) == list(map(bits, blocks))
    assert list(tmp_path.iterdir()) == [path]


@both_formats
@pytest.mark.parametrize("value", [3, "xyz", ["x", "y"], {"names": ["x"] * 8, "count": 3.0}])
def test_another_tools_channels_column_is_ignored(tmp_path, suffix, value):
    record = {"window_id": 0, "states": numbers(8, 17, 3).tolist(), "channels": value}
    assert [w.channels for w in windows_of(saved(tmp_path / f"a{suffix}", [record]))] == [{}]


@both_formats
def test_records_of_another_body_name_the_flag(tmp_path, suffix):
    path = written(tmp_path / f"a{suffix}", Frames("v", np.arange(2), numbers(2, 22, 3)))
    with pytest.raises(DataError, match=r"22 joints.*--body smpl22$"):
        list(read_frames(path, "v"))
    written(path, Windows("v", np.arange(1), numbers(1, 8, 17, 3)))
    with pytest.raises(DataError, match=r"17 joints.*--body h36m17$"):
        windows_of(path, SMPL22)


@pytest.mark.parametrize("group_bytes", [1, 2**20])
def test_side_columns_give_the_same_lines_from_either_format(tmp_path, monkeypatch, group_bytes):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", group_bytes)
    sides = [[None, None], [{"at": [0.1, 1e-7]}, None], [None, {"at": [2.0], "scale": 1 / 3}]]
    counts, errors = np.ones((2, 22), int), {"max_error_mm": [1.5, 2.0]}
    blocks = [
        Tokens("é", np.arange(2), [b"<a>", b"<b>"], counts, SMPL22, errors | {"restore": side})
        for side in sides
    ]
    lines = written(tmp_path / "a.jsonl", *blocks).read_bytes()
    [records] = read_tokens(written(tmp_path / "a.parquet", *blocks))
    assert b"".join(map(token_line, records)) == lines
    assert [record.get("restore", "") for record in records][:3] == ["", "", sides[1][0]]
    assert tuple(records[0]["cp_counts"]) == SMPL22.joints


@both_formats
def test_repeated_and_backward_ids_are_kept_counted_and_named(tmp_path, suffix):
    ids, tally = [0, 8, 8, 24, 16, 32], Tally()
    path = written(tmp_path / f"a{suffix}", Windows("v", np.array(ids), numbers(6, 8, 17, 3)))
    assert windows_of(path, tally=tally)[0].window_ids.tolist() == ids
    assert tally.counts == {"windows.out_of_order": 2}
    assert "8 after 8 in 'v'" in tally.warnings[0]


@both_formats
@pytest.mark.parametrize(("name", "notes"), [("text", 1), ("caption", 1), ("label", 0)])
def test_an_unused_caption_gets_one_note(tmp_path, suffix, name, notes):
    states, tally = numbers(8, 17, 3).tolist(), Tally()
    records = [{"window_id": id_, "states": states, name: "walk"} for id_ in (0, 8)]
    windows_of(saved(tmp_path / f"a{suffix}", records), tally=tally)
    assert ["export text --captions" in warning for warning in tally.warnings] == [True] * notes
