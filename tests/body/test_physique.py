import numpy as np
import pytest

from posetok.body.mapping import IDENTITY
from posetok.demo import synthetic_motion
from posetok.errors import DataError
from posetok.pose.physique import Physique, check_declarations
from track_files import MOTION, as_coco, npy, read_one

CENTRED = MOTION - MOTION[:, :1]


def with_scores(flat, low):
    scores = np.random.default_rng(0).uniform(low, 1, (*flat.shape[:2], 1))
    return np.concatenate([flat[..., :2], scores], axis=2)


def crouching():
    """With z up and the feet on the floor, so that every z lies between 0 and 1."""
    pose = np.zeros((17, 3))
    pose[[0, 7, 8, 9, 10]] = [
        [0, 0, 0.3],
        [0.15, 0, 0.5],
        [0.3, 0, 0.7],
        [0.4, 0, 0.8],
        [0.4, 0, 0.95],
    ]
    pose[4:7] = [[0, 0.11, 0.3], [0.42, 0.13, 0.35], [0.17, 0.11, 0.02]]
    pose[11:14] = [[0.3, 0.18, 0.68], [0.35, 0.2, 0.4], [0.6, 0.18, 0.4]]
    pose[1:4], pose[14:] = pose[4:7] * [1, -1, 1], pose[11:14] * [1, -1, 1]
    return pose + np.random.default_rng(0).uniform(0, 0.04, (40, 17, 3))


@pytest.mark.parametrize(
    ("saved", "declared", "message"),
    [
        (MOTION * 1000, {}, "millimetres. Give --units mm"),
        (MOTION * 100, {"units": "mm"}, "--units cm"),
        (MOTION, {"units": "mm"}, "--units m;"),
        (MOTION * 1e6, {}, "--units relative"),
        (MOTION * [1, 1, 0], {}, "constant: these are 2D"),
        (with_scores(MOTION * 300, 0.2), {"units": "relative"}, "confidence.*2D"),
        (with_scores(as_coco() * 40, 0.2), {}, "confidence.*2D"),
        (with_scores(CENTRED, 0), {}, "confidence.*2D"),
        (with_scores(CENTRED / 2, 0.7), {}, "confidence.*2D"),
        (as_coco(), {}, "COCO joint order. Give --skeleton coco17"),
        (as_coco() * 1000, {"units": "relative"}, "--skeleton coco17"),
        (MOTION, {"skeleton": "coco17"}, "--skeleton h36m17"),
    ],
    ids=range(12),
)
def test_wrong_declarations_name_the_flag(tmp_path, saved, declared, message):
    path = npy(tmp_path, np.concatenate([np.zeros((3000, 17, 3)), saved]))
    with pytest.raises(DataError, match=message):
        read_one(path, **declared)
    assert len(read_one(path, checks=False, **declared).positions) == 3040


def test_a_mirrored_track_fails_with_the_flag_that_mends_it(tmp_path):
    path = npy(tmp_path, crouching() * [-1, 1, 1])
    with pytest.raises(DataError, match=r"knees bend backwards.*source\.mirrored=true"):
        read_one(path, up="z")
    assert read_one(path, up="z", mirrored=True).positions[0, 6, 0] > 0
    with pytest.raises(DataError, match=r"source\.mirrored=false"):
        read_one(npy(tmp_path, crouching()), up="z", mirrored=True)


def test_limbs_of_no_human_fail(tmp_path):
    long_armed = MOTION.copy()
    long_armed[:, [12, 13, 15, 16]] += 5 * (MOTION[:, [12, 13, 15, 16]] - MOTION[:, [8]])
    for saved in (np.random.default_rng(0).normal(size=(40, 17, 3)) / 5, long_armed):
        with pytest.raises(DataError, match="no human proportions"):
            read_one(npy(tmp_path, saved))


def test_right_declarations_pass():
    for seed in range(10):
        motion = synthetic_motion(300, seed)[::7]
        for scale in (0.4, 1, 1.3):  # a toddler to a very tall adult
            check_declarations(motion * scale, IDENTITY, "m", False)
            assert Physique.of(motion * scale, IDENTITY).units() == "m"
    lying = CENTRED + np.array([0, 0, -CENTRED[..., 2].min()])
    assert lying[..., 2].max() < 1
    for poses in (crouching(), lying):
        check_declarations(poses, IDENTITY, "m", False)


def test_half_a_body_is_judged_by_what_it_has():
    upper = MOTION.copy()
    upper[:, :8] = np.nan
    check_declarations(upper, IDENTITY, "m", False)
    with pytest.raises(DataError, match="--units mm"):
        check_declarations(upper * 1000, IDENTITY, "m", False)


def test_no_stretch_of_a_real_track_is_refused(shared):
    paths = sorted(shared.glob("data/tracks/motionbert/*.npy"))
    assert paths
    for motion in map(np.load, paths):
        for start in range(0, len(motion), 10):
            for frames in (10, 30):
                check_declarations(motion[start : start + frames], IDENTITY, "m", False)
