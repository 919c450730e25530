"""A robot's rows of joint angles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from posetok.body.body import H36M17, Body
from posetok.body.infer import inferred_table, read_urdf
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings

JOINT = """<link name="{1}"/><joint name="{1}_joint" type="revolute"><parent link="{0}"/>
<child link="{1}"/><origin xyz="0.5 0 0"/><axis xyz="0 0 1"/>
<limit lower="-1" upper="1"/></joint>"""
ROOT = Rotation.random(20, 0)
ANGLES = np.linspace([-1, 0.5], [1, -0.5], 20)
ROWS = np.hstack([np.linspace([0, 0, 1], [2, 0, 1], 20), ROOT.as_quat(), ANGLES])


@pytest.fixture
def read(tmp_path):
    joints = JOINT.format("base", "upper") + JOINT.format("upper", "lower")
    (tmp_path / "arm.urdf").write_text(f'<robot name="arm"><link name="base"/>{joints}</robot>')
    rig, none = read_urdf(tmp_path / "arm.urdf"), np.empty((0, 3, 4))
    arm = Body.from_table(inferred_table("arm", rig, none[..., :3], none, 1, "+z"))

    def read(rows, name="a.csv", header="", body=arm, quaternion="xyzw"):
        path = tmp_path / name
        np.save(path, rows) if name == "a.npy" else np.savetxt(
            path, rows, delimiter=",", header=header
        )
        settings = SourceSettings(preset="qpos", units="m", up="+z", fps=50, quaternion=quaternion)
        (track,) = read_tracks(path, "a", settings, Tally(), body, rotations=True)
        return track

    return read


def test_rows_become_the_places_of_the_links(read):
    reach = 0.5 * np.stack([1 + np.cos(ANGLES[:, 0]), np.sin(ANGLES[:, 0]), np.zeros(20)], axis=1)
    timed = np.column_stack([np.arange(20) / 50, ROWS[:, [*range(7), 8, 7]]])
    for track in (
        read(ROWS),
        read(ROWS[:, [0, 1, 2, 6, 3, 4, 5, 7, 8]], "a.npy", quaternion="wxyz"),
        read(timed, header="time,x,y,z,qx,qy,qz,qw,lower,upper"),
    ):
        assert_allclose(track.positions[:, 2], ROWS[:, :3] + ROOT.apply(reach), atol=1e-5)


def test_a_missing_angle_costs_only_its_limb(read):
    rows = ROWS.copy()
    rows[5, 7], rows[6, 7], rows[9, 4] = np.nan, np.inf, np.nan
    is_seen = np.isfinite(read(rows).positions).all(axis=2)
    assert is_seen[[4, 5, 6, 9]].tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("rows", "changes", "cause"),
    [
        (ROWS, {"quaternion": None}, "source.quaternion=wxyz"),
        (ROWS, {"body": H36M17}, "posetok body ROBOT.urdf"),
        (ROWS[:, :8], {}, "8 columns, and arm needs 9"),
        (ROWS[:, [7, 8, *range(7)]] * 2, {}, "no quaternion"),
        (ROWS * ([1] * 7 + [57] * 2), {}, "Save radians"),
        (ROWS, {"header": "x,y,z,qx,qy,qz,qw,upper,wrist"}, "no column for lower_joint"),
        (
            np.column_stack([np.r_[:10, 30:40], ROWS]),
            {"header": "Unnamed: 0,x,y,z,qx,qy,qz,qw,upper,lower"},
            "goes from 9 to 30",
        ),
    ],
    ids=range(7),
)
def test_bad_rows_name_the_cause(read, rows, changes, cause):
    with pytest.raises(DataError, match=cause):
        read(rows, **changes)
