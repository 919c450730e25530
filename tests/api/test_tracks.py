import json

import numpy as np
import pytest

import posetok
import support
from posetok.body.body import SMPL22

DECLARED = {"units": "m", "up": "+y", "fps": 25}
TRACK = support.motion(100, 1)


def run_records(path, out, *flags):
    support.posetok("run", path, "--output-dir", out, *flags)
    return list(map(json.loads, (out / "a_tokens.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("method", ["curvature", "compact", "motion"])
def test_a_file_and_an_array_give_the_records_of_a_run(tmp_path, method):
    np.save(path := tmp_path / "a.npy", TRACK)
    flags = ["--units=m", "--up=+y", "--fps=25", "--window-frames=12", f"--method={method}"]
    expected = run_records(path, tmp_path / "out", *flags, "--set=clean.smooth_frames=3")
    (track,) = posetok.read(path, **DECLARED)
    settings = {"method": method, "window_frames": 12, "smooth_frames": 3}
    assert (track.video_id, track.fps, track.positions.shape) == ("a", 25, TRACK.shape)
    assert posetok.tokenize(track, **settings) == expected
    from_array = posetok.tokenize(TRACK, video_id="a", **DECLARED, **settings)
    assert [each["token_str"] for each in from_array] == [each["token_str"] for each in expected]
    np.testing.assert_array_equal(posetok.decode(tmp_path / "out"), posetok.decode(expected))


def test_a_track_remembers_its_preset_and_its_body(tmp_path):
    sway = np.sin(np.arange(40) / 3)[:, None, None] * np.linspace(0, 0.05, 22)[:, None]
    np.save(path := tmp_path / "a.npy", (np.array(SMPL22.rest_pose) + sway).astype("f4"))
    flags = ["--source=humanml3d", "--method=motion", "--body=smpl22"]
    (track,) = posetok.read(path, source="humanml3d", body="smpl22")
    assert posetok.tokenize(track, method="motion") == run_records(path, tmp_path / "out", *flags)
    for settings, message in ({"body": "h36m17"}, "body"), ({"fps": 30}, "posetok.read"):
        with pytest.raises(posetok.UsageError, match=message):
            posetok.tokenize(track, method="motion", **settings)


def test_what_is_wrong_or_lost_is_said(tmp_path):
    with pytest.raises(posetok.UsageError, match="Did you mean method"):
        posetok.tokenize(TRACK, **DECLARED, methd="fit")
    with pytest.raises(posetok.PosetokError, match="units"):
        posetok.tokenize(TRACK, up="+y", fps=30)
    with pytest.raises(posetok.UsageError, match="stride must equal"):
        posetok.tokenize(TRACK, **DECLARED, method="motion", stride=4)
    with pytest.raises(posetok.DataError, match=r"none\.npy: cannot be read"):
        posetok.read(tmp_path / "none.npy", **DECLARED)
    with pytest.warns(UserWarning, match="windows dropped missing"):
        posetok.tokenize(
            np.where(np.arange(100)[:, None, None] // 20 == 2, np.nan, TRACK), **DECLARED
        )


def test_motion_makes_up_no_head(tmp_path):
    named = dict(zip(posetok.JOINTS, TRACK[:16].transpose(1, 2, 0), strict=True))
    columns = {f"{j}_{a}": v for j in named for a, v in zip("xyz", named[j], strict=True)}
    columns = {k: v for k, v in columns.items() if not k.startswith(("nose", "head"))}
    rows = np.transpose(list(columns.values()))
    np.savetxt(path := tmp_path / "v.csv", rows, "%.4f", ",", header=",".join(columns), comments="")
    with pytest.warns(UserWarning, match="never has nose, head_top"):
        (track,) = posetok.read(path, units="m", up="+y", fps=30)
    poses = posetok.decode(posetok.tokenize(track, method="motion"))
    assert np.isnan(poses[..., 0]).all(axis=(0, 1)).nonzero()[0].tolist() == [9, 10]
    assert np.isfinite(np.delete(poses, [9, 10], axis=2)).all()
    assert np.isfinite(posetok.decode(posetok.tokenize(track)).poses).all()
