from typing import get_args

import numpy as np
import pytest

from posetok.demo import synthetic_motion
from posetok.errors import DataError
from posetok.pose.geometry import turned
from posetok.pose.physique import check_up
from posetok.pose.track import Axis, Tally, Windows
from walking import prepared, track_of, walk

pytestmark = pytest.mark.filterwarnings("error")


def counts_of(positions, **fields):
    check_up(track_of(positions.astype(np.float32), **fields), tally := Tally())
    return dict(tally.counts)


def on_the_spot(up):
    positions = synthetic_motion(120, 1)
    return turned(positions - positions[:, :1], "+y", up)


def resting(positions, height):
    return positions + np.array([0, 1, 0]) * (height - positions[..., 1].min(axis=1))[:, None, None]


@pytest.mark.parametrize("up", get_args(Axis))
@pytest.mark.parametrize("declared", ["+y", "+z"])
def test_a_wrong_up_axis_is_refused_with_the_right_one(up, declared):
    positions = turned(walk(120), "+y", up)
    if up == declared:
        assert counts_of(positions, up=declared) == {}
    else:
        with pytest.raises(DataError, match=f"Give --up [{up[0]}]{up[1]}"):
            counts_of(positions, up=declared)


def test_steps_show_the_floor_wherever_it_is():
    with pytest.raises(DataError, match="walks on a floor"):
        counts_of(turned(walk(120) + np.array([3, 7, 5]), "+y", "+z"))


@pytest.mark.parametrize("height", [0.05, 0.6])
@pytest.mark.parametrize("trunk", ["+x", "-z", "-y"])
def test_lying_on_the_floor_or_a_bed_and_a_handstand_pass(height, trunk):
    assert counts_of(resting(on_the_spot(trunk), height)) == {}


def test_swimming_passes():
    path = np.arange(120)[:, None, None] / 30 * [0, 0, 1.5] + [0, -2, 0]
    assert counts_of(on_the_spot("+z") + path) == {}


def test_a_lifter_on_its_side_is_in_doubt_and_one_upside_down_is_refused():
    assert counts_of(on_the_spot("+z")) == {"videos.doubtful_up.+z": 1}
    with pytest.raises(DataError, match="upside down"):
        counts_of(on_the_spot("-y"))


def test_another_programs_windows_are_checked_too():
    windows = Windows("v", 8 * np.arange(8), turned(walk(64), "+y", "+z").reshape(8, 8, 17, 3))
    assert len(prepared([windows], up="+z")[0].poses) == 8
    with pytest.raises(DataError, match=r"--up \+z"):
        prepared([windows])
