"""Per-joint confidence in a file beside the track."""

import json
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posetok.body.body import H36M17
from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.pose.cleaning import clean_track
from posetok.pose.track import CleanSettings, Tally
from track_files import MOTION, as_coco, frame_rows, jsonl, npy, read_one, text

WRIST = H36M17.joints.index("l_wrist")
COCO = SKELETONS["coco17"]
KEPT = np.r_[:10, 25:40]


def scores(wrist=WRIST, count=17):
    values = np.full((40, count), 0.875, np.float32)
    values[28:36, wrist] = 0.125
    return values


def keypoints(motion, values):
    return np.concatenate([motion[..., :2] * 200 + 500, values[..., None]], axis=2)


EXPECTED, IN_COCO = scores(), scores(COCO.index("l_wrist"))
H36M_2D, COCO_2D = keypoints(MOTION, EXPECTED), keypoints(as_coco(), IN_COCO)
HALPE = np.concatenate([COCO_2D, COCO_2D[:, :9]], axis=1)


def csv(names, values):
    rows = [names] * bool(names) + values.reshape(len(values), -1).tolist()
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    (folder := tmp_path / "2d").mkdir()

    def read(content, suffix="npy", track=None, tally=None, **declared):
        declared.setdefault("confidence_skeleton", "track")
        path = folder / f"clip.{suffix}"
        if suffix == "npy":
            np.save(path, content)
        elif suffix == "npz":
            np.savez(path, **content)
        else:
            text(path, content if isinstance(content, str) else json.dumps(content))
        return read_one(track or npy(tmp_path, MOTION), tally, confidence_dir=folder, **declared)

    return read


LAYOUTS = {
    "scores": ("npy", EXPECTED),
    "scores with a last axis": ("npy", EXPECTED[..., None]),
    "H36M keypoints": ("npy", H36M_2D),
    "COCO keypoints": ("npy", COCO_2D),
    "a batch of one": ("npz", {"reconstruction": H36M_2D[None]}),
    "two arrays": ("npz", {"keypoints": COCO_2D[:, None, :, :2], "scores": IN_COCO[:, None]}),
    "nested lists": ("json", COCO_2D.tolist()),
    "AlphaPose": (
        "json",
        [{"keypoints": p.ravel().tolist(), "score": 3, "box": [0] * 4} for p in HALPE],
    ),
    "named": ("json", [{"scores": dict(zip(COCO, row, strict=True))} for row in IN_COCO.tolist()]),
    "named columns": ("csv", csv(COCO, IN_COCO)),
    "x, y, score": ("csv", csv([f"{n}_{p}" for n in COCO for p in ("x", "y", "conf")], COCO_2D)),
    "no header": ("csv", csv([], EXPECTED)),
    "savetxt": ("txt", csv([], EXPECTED).replace(",", " ")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(read, layout):
    suffix, content = LAYOUTS[layout]
    assert_array_equal(read(content, suffix).confidence, EXPECTED)


def test_the_joint_is_masked(read):
    frames = list(clean_track(read(COCO_2D), CleanSettings(), tally := Tally()))
    poses = np.concatenate([block.poses for block in frames])
    assert np.isfinite(poses[:26]).all()
    assert len(poses) < 40 or np.isnan(poses[28:36, WRIST]).all()
    assert any("confidence" in name for name in +tally.counts)


def test_scores_alone_do_not_show_their_order(read):
    with pytest.raises(DataError, match="confidence_skeleton=coco17"):
        read(IN_COCO, confidence_skeleton=None)
    assert_array_equal(read(IN_COCO, confidence_skeleton="coco17").confidence, EXPECTED)
    assert_array_equal(read(EXPECTED, confidence_skeleton="track").confidence, EXPECTED)
    assert_array_equal(read(COCO_2D, confidence_skeleton="track").confidence, EXPECTED)


def test_rows_follow_the_video_or_the_tracks_rows(read, tmp_path):
    shuffled = np.random.default_rng(0).permutation(KEPT)
    track = jsonl(tmp_path / "a.jsonl", frame_rows(frames=shuffled.tolist(), scores=[0.5] * 17))
    expected = np.minimum(EXPECTED[KEPT], 0.5)
    assert_array_equal(read(H36M_2D, track=track).confidence, expected)
    assert_array_equal(read(H36M_2D[shuffled], track=track).confidence, expected)


def test_a_frame_without_a_row_has_no_confidence(read):
    track = read({"keypoints": H36M_2D[KEPT], "frame": KEPT}, "npz")
    assert_array_equal(track.confidence, EXPECTED * np.isin(np.arange(40), KEPT)[:, None])


def test_a_video_without_a_file_is_counted(tmp_path):
    (tmp_path / "2d").mkdir()
    track = read_one(npy(tmp_path, MOTION), tally := Tally(), confidence_dir=tmp_path / "2d")
    assert track.confidence is None
    assert tally.counts["videos.without_confidence"] == len(tally.warnings) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (H36M_2D[:30], "30 rows, and the track 40"),
        (np.concatenate([H36M_2D] * 2), "80 rows"),
        (H36M_2D[..., :2], "x, y and score"),
        (np.stack([H36M_2D] * 2), "several people"),
        (MOTION - 1, "as 3D positions"),
        (scores(count=33), "confidence_skeleton=mediapipe33"),
    ],
    ids=range(6),
)
def test_bad_files_name_the_cause(read, content, message):
    with pytest.raises(DataError, match=rf"confidence file .*clip\.npy: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    "layout", ["nested lists", "AlphaPose", "named", "x, y, score", "no header"]
)
def test_changed_text_gives_a_track_or_a_data_error(read, layout, tmp_path):
    suffix, content = LAYOUTS[layout]
    whole = json.dumps(content[:2]) if suffix == "json" else "".join(content.splitlines(True)[:3])
    chance, refused, track = random.Random(0), 0, npy(tmp_path, MOTION[:2])
    for _ in range(40):
        at = chance.randrange(len(whole))
        try:
            read(whole[:at] + chance.choice([*'",[]\n-x', "null"]) + whole[at + 1 :], suffix, track)
        except DataError:
            refused += 1
    assert 5 < refused < 40


@pytest.mark.parametrize(
    "document",
    [
        [],
        {},
        3,
        "x",
        [None],
        [[]],
        [[None]],
        {"scores": {}},
        {"scores": [[]]},
        [{"scores": [1]}, 2],
    ],
    ids=range(10),
)
def test_json_without_scores(read, document):
    with pytest.raises(DataError, match="confidence file"):
        read(json.dumps(document), "json")
