import hashlib

import numpy as np
import pytest
from scipy.spatial import ConvexHull

from motion import acted, body, encode_windows, shaken
from posetok import encode, grammar
from posetok.body.body import H36M17
from posetok.codec.compact import (
    GRID_SIZES,
    NO_KNOT,
    Directions,
    lattice,
    parse_window,
)
from posetok.codec.registry import TokenSettings
from posetok.codec.xyz import XyzGrammar
from posetok.errors import DataError

COMPACT = TokenSettings(method="compact")
GOLDEN = """
<r_hip_d_950> <r_knee_d_4000> <r_knee_d_4055> <r_ankle_d_4500> <r_ankle_d_4589> <r_ankle_d_4678>
<l_hip_d_900> <l_knee_d_4100> <l_ankle_d_4600> <l_ankle_at_2> <l_ankle_d_4689> <l_ankle_d_4778>
<l_ankle_d_4867> <spine_d_0> <thorax_d_3> <nose_d_200> <l_shoulder_d_1000> <l_elbow_d_3000>
<l_wrist_d_2000> <r_shoulder_d_850> <r_elbow_d_3100> <r_wrist_d_2100> <head_top_end_5>
""".split()  # noqa: SIM905


def lost_bones(tokens):
    points, faults = parse_window(tokens, 8)
    whole, _ = parse_window(GOLDEN, 8)
    lost = [joint for joint in range(1, 17) if (points[joint] == NO_KNOT).all()]
    whole[lost] = NO_KNOT
    assert np.array_equal(points, whole)
    return [H36M17.joints[joint] for joint in lost], " ".join(fault.message for fault in faults)


def test_golden_window():
    points, faults = parse_window(GOLDEN, 8)
    assert faults == []
    times = [np.flatnonzero(points[joint] != NO_KNOT).tolist() for joint in (1, 2, 3, 6)]
    assert times == [[0], [0, 7], [0, 4, 7], [0, 2, 5, 7]]
    poses = Directions(points[None]).poses()[0]
    np.testing.assert_allclose(
        poses[3, [3, 6, 10]],
        [
            [0.51534, -0.622815, -0.646175],
            [0.546364, -0.022233, -0.677399],
            [-0.062688, 0.082161, 0.913362],
        ],
        rtol=0,
        atol=1e-6,
    )


def test_ids_never_move():
    tokens = grammar("compact", 256).vocabulary
    assert hashlib.sha256(" ".join(tokens).encode()).hexdigest()[:16] == "bb6cc9dd491c2eef"
    assert len(set(tokens)) == len(tokens) <= 65_000
    assert set(tokens) & set(XyzGrammar(256).vocabulary) == {"<agent>", "</agent>"}
    for frames in (2, 3, 8, 24, 255):
        shorter = grammar("compact", frames).vocabulary
        assert shorter == tokens[: len(shorter)]
        assert shorter[-1] == f"<compact1_w{frames}>"


@pytest.mark.parametrize(
    ("old", "new", "lost", "message"),
    [
        ("<r_ankle_d_4589>", "<junk>", ["r_ankle"], "not a token"),
        ("<r_ankle_d_4589>", "<r_ankle_d_5000>", ["r_ankle"], "not a token"),
        ("<r_ankle_d_4589>", "<nose_d_1>", ["r_ankle"], "out of place"),
        ("<r_knee_d_4055>", "<junk>", ["r_knee", "r_ankle"], "not a token"),
        ("<l_hip_d_900>", "<r_wrist_d_1>", ["l_hip"], "out of place"),
        ("<l_hip_d_900>", "", ["l_hip"], "l_hip is missing"),
        ("<l_ankle_at_2>", "<l_ankle_at_7>", ["l_ankle"], "do not rise"),
        ("<l_ankle_at_2>", "<l_ankle_at_6>", ["l_ankle"], "more knots than frames"),
        ("<l_ankle_d_4600>", "", ["l_ankle"], "not followed by an inner knot"),
        ("<nose_d_200>", "<nose_d_200> " * 9, ["nose"], "more knots than frames"),
        ("<head_top_end_5>", "<head_top_d_5>", ["head_top"], "cut short"),
    ],
)
def test_damage_stays_with_its_bone(old, new, lost, message):
    bones, messages = lost_bones(" ".join(GOLDEN).replace(old, new).split())
    assert bones == lost
    assert message in messages


def test_every_cut_shows():
    for length in range(len(GOLDEN)):
        bones, messages = lost_bones(GOLDEN[:length])
        assert "head_top" in bones
        assert "cut short" in messages


def test_a_lost_bone_takes_only_the_joints_below_it():
    points, _ = parse_window([token for token in GOLDEN if "l_elbow" not in token], 8)
    is_lost = np.isnan(Directions(points[None]).poses()).any(axis=(0, 1, 3))
    assert np.array(H36M17.joints)[is_lost].tolist() == ["l_elbow", "l_wrist"]


def test_any_knots_give_exact_bones():
    rng = np.random.default_rng(0)
    points = rng.integers(0, min(GRID_SIZES[1:]), (200, 17, 9), np.int16)
    points[..., 1:-1][rng.random((200, 17, 7)) < 0.7] = NO_KNOT
    poses = Directions(points).poses()
    lengths = np.linalg.norm(poses - poses[:, :, H36M17.parents], axis=3)
    assert np.abs(lengths - H36M17.lengths).max() < 1e-6


def test_a_still_body_takes_a_token_for_each_bone():
    assert set(encode_windows(shaken(20, 24, force=0), COMPACT).token_counts) == {17}


def test_one_twitch_in_a_long_window_takes_time_tokens_and_not_a_knot_for_every_frame():
    poses = shaken(1, 200, force=0)
    directions = poses - poses[:, :, H36M17.parents]
    directions[0, 77, H36M17.joints.index("l_wrist")] += 0.05
    encoded = encode_windows(body(directions), COMPACT)
    assert b"<l_wrist_at_76>" in encoded.texts[0]
    assert encoded.token_counts[0] < 25


def test_the_bound_holds_with_every_bone_in_a_deep_hole_of_its_grid():
    rng = np.random.default_rng(0)
    directions = np.ones((1500, 2, 17, 3))
    for joint, size in enumerate(GRID_SIZES[1:], 1):
        faces = ConvexHull(lattice(size)).equations
        deepest = faces[np.argsort(faces[:, 3])[-200:], :3]
        directions[:, :, joint] = rng.choice(deepest, (1500, 2))
    settings = TokenSettings(method="compact", tolerance_mm=18.001)
    assert encode_windows(body(directions), settings).errors_mm.max() <= 18.001


def test_other_bodies_are_refused_with_the_setting_that_fixes_them():
    poses = acted(2, 8)
    encode(poses.round(4), method="compact")
    encode(1.1 * poses, method="fit")
    with pytest.raises(DataError, match="canonical_bones=True"):
        encode(1.1 * poses, method="compact")
    with pytest.raises(DataError, match="center=True"):
        encode(poses + 0.01, method="compact")
