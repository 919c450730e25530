import numpy as np
import pytest

from posetok.errors import DataError
from posetok.pose.track import Track, TrackId
from walking import prepared, track_of, walk

GOOD = {"positions": np.ones((3, 17, 3), np.float32), "units": "m", "up": "+y", "fps": 30}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": np.ones((3, 17, 2))}, r"\(T, 17, 3\), got \(3, 17, 2\)"),
        ({"positions": np.broadcast_to(1.0, (10_000_001, 17, 3))}, "limit of 10,000,000"),
        ({"units": "inch"}, "--units"),
        ({"up": "y"}, "--up"),
        ({"fps": 0}, "--fps"),
        ({"fps": float("nan")}, "--fps"),
        ({"times": np.array([0.0, 1])}, "times of shape"),
        ({"times": np.array([0.0, 1, 1])}, "row 3, 1 s, is not after"),
        ({"times": np.array([0, np.nan, 1])}, "row 2.*not a number"),
        ({"times": np.array([-1.0, 0, 1])}, "negative"),
        ({"times": 1.7e9 + np.arange(3)}, "seconds from the start"),
        ({"channels": {"confidence": np.ones((3, 16))}}, "confidence of shape"),
        ({"channels": {"rotations": np.ones((3, 17, 3))}}, "rotations of shape"),
        ({"channels": {"force": np.ones(4)}}, "force of shape"),
        ({"presence": np.ones((3, 2))}, "presence"),
    ],
)
def test_a_bad_track_is_refused_with_the_cause(change, message):
    with pytest.raises(DataError, match=message):
        Track(TrackId("v"), **GOOD | change)


def test_a_slice_keeps_its_place_and_what_its_source_said():
    channels = {"force": np.arange(64, dtype=np.float32)}
    track = track_of(walk(64), travels=False, channels=channels, facts={"smooth": True})
    whole, part = (prepared([each])[0] for each in (track, track[8:][8:32]))
    assert part.window_ids.tolist() == [16, 24, 32]
    np.testing.assert_array_equal(part.poses, whole.poses[2:5])
    assert part.channels["force"].ravel().tolist() == list(range(16, 40))
    assert np.isnan(part.channels["travel"]).all()
    assert (len(track[::2]), track[::2].fps, len(track[5:5])) == (32, 15, 0)
    for key in (3, slice(None, None, -1)):
        with pytest.raises(TypeError, match="forward slice"):
            track[key]
