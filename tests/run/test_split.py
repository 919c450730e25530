"""A Parquet file read piece by piece gives what it gives whole."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from posetok.errors import DataError
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.records import read_clips
from posetok.run.config import Config
from posetok.run.plan import STAGES, PlannedInput
from posetok.run.planning import next_shards
from posetok.store.read import read_frames

SOURCE = SourceSettings(units="m", up="+y", fps=30)
POSES = np.random.default_rng(0).normal(size=(6, 17, 3)).astype(np.float32)
LENGTHS = {"b": 3, "a": 6, "d": 1, "c": 5}
FRAME_ROWS = [
    {"video_id": video, "frame": frame, "joints": (POSES[frame] + length).tolist()}
    for video, length in LENGTHS.items()
    for frame in range(length)
]


def saved(tmp_path, rows, group=4):
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=group)
    return path


def video_pieces(path, source):
    """Shards so small that each video gets its own."""
    config = Config(source=SOURCE).changed({"output.shard_mb": 1e-6})
    stage = STAGES["run" if source else "window"]
    shards = next_shards(stage, config, [], {}, [PlannedInput("a", str(path))], 0)
    return [member.portion for shard in shards for member in shard.members if member.portion]


def spans(path, source=SOURCE):
    return [range(piece.start, piece.stop) for piece in video_pieces(path, source)]


def clips(path, rows=None):
    found = read_clips(path, SOURCE, rows)
    return [(clip.video_id, np.concatenate(list(clip.blocks)).tobytes()) for clip in found]


@pytest.mark.parametrize("group", [1, 4, 100])
def test_a_row_for_each_frame(tmp_path, group):
    path = saved(tmp_path, FRAME_ROWS, group)
    assert list(map(len, spans(path))) == list(LENGTHS.values())
    assert sum(piece.size for piece in video_pieces(path, SOURCE)) == path.stat().st_size
    assert [clip for rows in spans(path) for clip in clips(path, rows)] == clips(path)
    frames = [list(read_frames(path, "", rows=rows)) for rows in spans(path, None)]
    assert {block.video_id: len(block.poses) for [block] in frames} == LENGTHS


@pytest.mark.parametrize("column", ["video_id", "name"])
def test_a_row_for_each_video(tmp_path, column):
    path = saved(tmp_path, [{column: n, "joints": (POSES + n).tolist()} for n in range(5)], 2)
    assert [clips(path, rows) for rows in spans(path)] == [[clip] for clip in clips(path)]


@pytest.mark.parametrize(
    "rows",
    [
        FRAME_ROWS[1:] + FRAME_ROWS[:1],
        [*FRAME_ROWS, FRAME_ROWS[0] | {"video_id": None}],
        [{"id": n, "joints": POSES[n].tolist()} for n in range(6)],
        [],
    ],
    ids=["apart", "unnamed", "ids of frames", "empty"],
)
def test_files_that_must_stay_whole(tmp_path, rows):
    assert spans(saved(tmp_path, rows)) == []


def test_a_piece_needs_only_its_own_bytes_and_the_footer(tmp_path):
    path = saved(tmp_path, FRAME_ROWS, 3)
    piece, expected, whole = video_pieces(path, SOURCE)[1], clips(path)[1], path.read_bytes()
    footer = len(whole) - pq.read_metadata(path).serialized_size - 8
    kept = (b"\xff" * piece.first_byte) + whole[piece.first_byte : piece.end_byte]
    path.write_bytes(kept.ljust(footer, b"\xff") + whole[footer:])
    assert clips(path, range(piece.start, piece.stop)) == [expected]
    with pytest.raises(DataError, match="damaged"):
        clips(path)


@pytest.mark.parametrize("rows", [range(10, 16), range(20, 30)])
def test_rows_past_the_end_are_refused(tmp_path, rows):
    path = saved(tmp_path, FRAME_ROWS)
    with pytest.raises(DataError, match="15 of its"):
        clips(path, rows)
    with pytest.raises(DataError, match="15 of its"):
        list(read_frames(path, "", rows=rows))
