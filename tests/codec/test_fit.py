import numpy as np

from motion import acted, encode_windows, shaken
from posetok.codec.registry import TokenSettings
from twins.knots import fewest_knots, least_worst_errors_mm

FIT = TokenSettings(method="fit")


def paths_of(poses):
    return poses.swapaxes(1, 2).reshape(-1, poses.shape[1], 3)


def test_beats_every_choice_of_rounded_samples():
    poses = np.concatenate([acted(40, 8), shaken(40, 8, force=40)])
    found = encode_windows(poses, FIT).is_knot.sum(axis=2).ravel()
    best = fewest_knots(paths_of(poses), 20)
    assert found.sum() < 0.95 * best.sum()
    assert (found > best).mean() < 0.01


def test_under_a_cap_the_worst_error_beats_every_choice_of_rounded_samples():
    poses = shaken(10, 12, force=300)
    found = encode_windows(poses, TokenSettings(method="fit", max_cps=4)).errors_mm.max(axis=1)
    best = least_worst_errors_mm(paths_of(poses), 4)
    ratios = (found.ravel() / best)[best > 30]
    assert ratios.mean() < 0.85
    assert (ratios > 1).mean() < 0.02


def test_the_bound_holds_between_levels_and_at_the_edge_of_the_range():
    halfway = (np.random.default_rng(0).integers(0, 255, (4, 8, 17, 3)) + 0.5) / 255 * 4 - 2
    halfway[:, :, :2] = np.sign(halfway[:, :, :2]) * 2
    settings = TokenSettings(method="fit", tolerance_mm=13.6001)
    assert encode_windows(halfway.astype(np.float32), settings).errors_mm.max() <= 13.6


def test_a_joint_out_of_range_wastes_no_knots_and_shows_its_true_error():
    poses = np.zeros((1, 8, 17, 3), np.float32)
    poses[0, :, 3, 0], poses[0, :, 4, 1] = 2.5, -3e38
    encoded = encode_windows(poses, FIT)
    assert (encoded.is_knot.sum(axis=2) == 2).all()
    assert encoded.clipped.tolist() == [16]
    assert (encoded.errors_mm[0, :, 3:5] >= 500).all()


def test_a_narrow_spike_is_met_within_the_default_cap():
    poses = shaken(1, 200, force=0)
    poses[0, 77, 13] += 0.05
    encoded = encode_windows(poses, FIT)
    assert np.flatnonzero(encoded.is_knot[0, 13]).tolist() == [0, 76, 77, 78, 199]
    assert encoded.errors_mm.max() <= 20
