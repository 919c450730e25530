import numpy as np
import pytest

from posetok.errors import DataError
from posetok.pose.track import Track, TrackId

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
        ({"confidence": np.ones((3, 16))}, "confidence of shape"),
        ({"presence": np.ones((3, 2))}, "presence"),
    ],
)
def test_a_bad_track_is_refused_with_the_cause(change, message):
    with pytest.raises(DataError, match=message):
        Track(TrackId("v"), **GOOD | change)
