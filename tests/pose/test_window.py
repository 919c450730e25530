import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from posetok.pose.settings import WindowSettings
from posetok.pose.track import Frames, Tally
from posetok.pose.windows import cut_windows
from twins import cleaning as twin


@given(st.integers(0, 999), st.integers(2, 24), st.integers(1, 30), st.integers(1, 200))
def test_windows_equal_the_twin_for_any_block_size(seed, length, stride, block):
    rng = np.random.default_rng(seed)
    ids = np.flatnonzero(rng.random(200) > 0.02) + rng.integers(50)
    poses = rng.random((len(ids), 17, 3), np.float32)
    poses[rng.random(len(ids)) < 0.02, rng.integers(17), 1] = np.nan
    scores = rng.choice(np.float32([0.2, 0.75, 1]), len(ids))
    parts = [slice(at, at + block) for at in range(0, len(ids), block)]
    blocks = [Frames("v", ids[part], poses[part], {"presence": scores[part]}) for part in parts]

    tally = Tally()
    batches = list(cut_windows(blocks, WindowSettings(frames=length, stride=stride), tally))
    by_id = dict(zip(ids, poses, strict=True))
    kept, missing, absent = twin.windows(by_id, dict(zip(ids, scores, strict=True)), length, stride)
    assert [start for batch in batches for start in batch.window_ids] == kept
    assert tally.counts["windows.dropped.missing"] == missing
    assert tally.counts["windows.dropped.absent"] == absent
    for batch in batches:
        for start, window in zip(batch.window_ids, batch.poses, strict=True):
            np.testing.assert_array_equal(window, [by_id[start + at] for at in range(length)])


def test_a_video_shorter_than_a_window_gives_none():
    block = Frames("v", np.arange(5), np.ones((5, 17, 3), np.float32))
    assert list(cut_windows([block], WindowSettings(), Tally())) == []
    assert list(cut_windows([], WindowSettings(), Tally())) == []
