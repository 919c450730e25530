"""Rotations, fingers, unseen joints, and bodies from tables."""

import numpy as np
import pytest

import posetok
from figures import (
    assert_sampling_allows,
    beast,
    coded,
    frames_of,
    moving,
    random_windows,
    robot,
    snake,
)
from motion import errors_mm
from posetok import DataError, UsageError
from posetok.body.body import H36M17, SMPL22, SMPLH52, Body
from posetok.body.kinematics import hand_rotation, hinge_values, joint_places
from posetok.body.rotations import about, angle_between, inverse, multiply, reflected, rotate
from posetok.codec.motion.layout import vocabulary_of
from twins import motion as twin

BEAST, ROBOT = beast(), robot()
CASES = [(body, turns) for body in (H36M17, SMPL22, SMPLH52, BEAST) for turns in (False, True)]
every_case = pytest.mark.parametrize(
    ("body", "rotations"), [*CASES, (ROBOT, True)], ids=lambda each: getattr(each, "name", each)
)
FINGERS = list(range(22, 52))


def degrees(a, b):
    return np.degrees(angle_between(a, b))


def half_hidden(body, frames=64, seed=0):
    """A joint alone, a limb, flicker, and a tail."""
    random, seen = np.random.default_rng(seed), np.ones((frames, len(body.joints)), bool)
    seen[3:20, body.parents[-1]] = False
    seen[13:43, body.below(body.children[0][0])[1:]] = False
    seen[:10, body.below(body.children[0][-1])] = False
    seen[45:52] &= random.random(seen[45:52].shape) > 0.2
    seen[-3:] = False
    return seen


def assert_within_bounds(body, decoded, poses, rotations, seen=None):
    ours, turns = frames_of(decoded)
    seen = np.ones(poses.shape[:2], bool) if seen is None else seen
    np.testing.assert_array_equal(np.isfinite(ours).all(axis=2), seen)
    bridged = decoded.channels.get("bridged", decoded.poses).reshape(ours.shape)
    roots = np.where(seen[:, :1, None], ours[:, :1], bridged[:, :1])
    joints = [joint for joint, kind in enumerate(body.kinds) if kind != "finger"]
    errors = errors_mm(ours - roots, poses - poses[:, :1])[:, joints] / body.size
    assert np.nanmax(errors) <= 24.2 and np.nanmean(errors) < 14
    world = errors_mm(ours, poses)[:, : 1 if body.is_built_in else None] / body.size
    assert np.nanmax(world) <= 24.2
    if rotations is not None:
        errors = degrees(turns, rotations)[:, joints]
        assert np.nanmax(errors) <= 12 and np.nanmean(errors) <= 5


@every_case
@pytest.mark.parametrize("hidden", [False, True])
def test_every_kind_keeps_its_bounds(body, rotations, hidden):
    poses, turns = moving(body)
    turns, seen = turns if rotations else None, half_hidden(body) if hidden else None
    if hidden and body.hands and not rotations:  # a hand needs two knuckles for its frame
        seen[:-3, FINGERS] = True
    tokenizer, records, encoded = coded(body, poses, turns, seen, keyframe_every=3)
    assert encoded.misses == 0
    assert_within_bounds(body, tokenizer.decode(records, restore=True), poses, turns, seen)
    assert_sampling_allows(tokenizer.grammar, records)


@every_case
def test_random_texts_equal_the_twin_and_their_mirror_image(body, rotations):
    tokenizer = posetok.Tokenizer("motion", body=body, rotations=rotations, window_frames=3)
    texts = list(map(tokenizer.grammar.text, random_windows(tokenizer.grammar, 12, unseen=True)))
    decoded, (poses, turns) = tokenizer.decode(texts), twin.decode(" ".join(texts), body)
    np.testing.assert_allclose(decoded, poses, atol=3e-5)
    image = tokenizer.decode(tokenizer.grammar.mirrored(texts))
    np.testing.assert_allclose(image, poses[:, :, body.mirror] * (-1, 1, 1), atol=3e-5)
    if "rotations" in decoded.channels:
        np.testing.assert_array_equal(np.isnan(decoded.channels["rotations"]), np.isnan(turns))
        assert np.nanmax(degrees(decoded.channels["rotations"], turns)) < 0.01
        mirrored = reflected(turns[:, :, body.mirror])
        assert np.nanmax(degrees(image.channels["rotations"], mirrored)) < 0.01
    images = vocabulary_of(body).mirror_images(rotations)
    assert all(images[image] == token for token, image in images.items())


@every_case
def test_records_can_be_cropped_anywhere_and_mirrored(body, rotations):
    poses, turns = moving(body, seed=1)
    tokenizer, records, _ = coded(
        body, poses, turns if rotations else None, half_hidden(body), keyframe_every=5
    )
    whole, grammar = tokenizer.decode(records, restore=True), tokenizer.grammar
    joints = [joint for joint, kind in enumerate(body.kinds) if kind != "finger"]
    for start in range(1, 8):
        cropped = grammar.cropped(records, start, start + 3)
        part, expected = tokenizer.decode(cropped, restore=True), whole[start : start + 3]
        np.testing.assert_array_equal(np.isnan(part), np.isnan(expected))
        assert np.nanmax(errors_mm(part, expected)[..., joints]) < 30
        if rotations:
            turns = part.channels["rotations"], whole.channels["rotations"][start : start + 3]
            assert np.nanmax(degrees(*turns)[..., joints]) <= 9
        assert_sampling_allows(grammar, cropped)
    image = tokenizer.decode(grammar.mirrored_records(records), restore=True)
    np.testing.assert_allclose(image, whole[:, :, body.mirror] * (-1, 1, 1), atol=1e-4)


def test_decoded_joints_are_where_their_rotations_put_them():
    tokenizer, records, _ = coded(SMPLH52, *moving(SMPLH52))
    poses, turns = frames_of(tokenizer.decode(records))
    placed = joint_places(SMPLH52.parents, SMPLH52.offsets, turns, poses[:, 0])
    np.testing.assert_allclose(placed, poses, atol=1e-5)


@pytest.mark.parametrize(("joint", "axis"), [("l_elbow", (1, 0, 0)), ("pelvis", (1, 0, 0))])
def test_nothing_pops_in_a_spin_or_a_somersault(joint, axis):
    spin = about(axis, np.linspace(0, 4 * np.pi, 128))
    poses, turns = moving(SMPL22, 128, radians=0, local={joint: spin})
    tokenizer, records, encoded = coded(SMPL22, poses, turns)
    decoded = frames_of(tokenizer.decode(records, restore=True))[1]
    assert encoded.misses == 0 and degrees(decoded, turns).max() <= 12
    steps = multiply(inverse(decoded[:-1]), decoded[1:]), multiply(inverse(turns[:-1]), turns[1:])
    assert degrees(*steps).max() < 12


def test_still_twists_and_fingers_cost_nothing():
    still = (np.repeat(values[:1], 32, axis=0) for values in moving(SMPLH52))
    first, *others = (record["token_str"] for record in coded(SMPLH52, *still)[1])
    assert others == ["<pelvis_turn_0>"] * 3 and "<pelvis_rotations>" in first


@pytest.mark.parametrize("rotations", [False, True])
def test_fingers_keep_their_bound_in_the_hand(rotations):
    poses, turns = moving(SMPLH52)
    tokenizer, records, _ = coded(SMPLH52, poses, turns if rotations else None)
    for wrist, fingers in SMPLH52.hands:
        ours, theirs = (
            rotate(
                inverse(hand_rotation(SMPLH52, wrist, joints))[:, None],
                joints[:, np.ravel(fingers)] - joints[:, [wrist]],
            )
            for joints in (frames_of(tokenizer.decode(records))[0], poses)
        )
        assert errors_mm(ours, theirs).max() <= 12 and errors_mm(ours, theirs).mean() <= 5


def test_a_source_without_rotations_or_fingers_says_so():
    poses = moving(SMPLH52)[0]
    poses[:, FINGERS] = np.nan
    tokenizer, bare, _ = coded(SMPLH52, poses)
    assert "<pelvis_no_fingers>" in bare[0]["token_str"] and "seen" not in str(bare)
    turns = np.full((*poses.shape[:2], 4), np.nan)
    tokenizer, bare, _ = coded(SMPLH52, poses, turns)
    assert "<pelvis_start> <pelvis_no_rotations> <pelvis_no_fingers>" in bare[0]["token_str"]
    assert [r["token_str"] for r in bare[1:]] == [
        r["token_str"] for r in coded(SMPL22, poses[:, :22])[1][1:]
    ]
    full = coded(SMPLH52, *moving(SMPLH52))[1]
    decoded = tokenizer.decode([record["token_str"] for record in bare + full])
    assert np.isnan(decoded[:8, :, 22:]).all() and np.isfinite(decoded[8:]).all()
    assert np.isnan(decoded.channels["rotations"][:8]).all() and decoded.valid.all()


def test_a_miss_of_a_rotation_or_a_finger_is_counted():
    assert coded(SMPL22, *moving(SMPL22, radians=1.5), max_cps=2)[2].counts[
        "windows.over_tolerance_deg"
    ]
    sideways = {"l_index2": about((0, 1, 0), np.full(64, 2.0))}
    assert coded(SMPLH52, *moving(SMPLH52, local=sideways))[2].misses == 8
    with pytest.raises(UsageError, match="--tolerance-deg 7"):
        coded(SMPL22, *moving(SMPL22), tolerance_deg=3)


def test_the_vocabulary_only_appends():
    for body in H36M17, SMPL22, SMPLH52:
        plain, full = (
            posetok.grammar("motion", 8, body, turns).vocabulary for turns in (False, True)
        )
        assert full[: len(plain)] == plain and len(set(full)) == len(full) <= 24_000
    own = [set(posetok.grammar("motion", 8, body, True).vocabulary[2:]) for body in (BEAST, ROBOT)]
    assert not own[0] & own[1] and not own[0] & set(full)
    others = {*posetok.grammar("compact").vocabulary[2:], *posetok.grammar("fit").vocabulary[2:]}
    assert others.isdisjoint(posetok.grammar("motion", rotations=True).vocabulary)


def test_hidden_legs_cost_no_knots_and_one_token_each():
    poses, seen = moving(SMPL22)[0], np.ones((64, 22), bool)
    seen[:, SMPL22.below(4) + SMPL22.below(5)] = False
    whole, half = (coded(SMPL22, poses, seen=each)[2] for each in (None, seen))
    assert half.token_counts.sum() <= 0.8 * whole.token_counts.sum()
    said = [token for token in b" ".join(half.texts).decode().split() if "knee" in token]
    assert said == ["<l_knee_limb_unseen>", "<r_knee_limb_unseen>"]


def test_without_hips_the_shoulders_give_the_heading():
    spin = {"pelvis": about((0, 1, 0), np.linspace(0, np.pi, 64))}
    poses, seen = moving(H36M17, radians=0, local=spin)[0], np.ones((64, 17), bool)
    seen[:, :7] = False
    tokenizer, records, _ = coded(H36M17, poses, seen=seen)
    turns = sum(int(record["token_str"].rpartition("_")[2][:-1]) for record in records)
    decoded = tokenizer.decode(records, restore=True)
    assert turns == 36 and np.isnan(decoded[:, :, 0]).all()
    assert errors_mm(decoded.channels["bridged"][:, :, 0].reshape(-1, 3), poses[:, 0]).max() <= 24


@pytest.mark.parametrize("length", [3, 8, 21])
def test_a_clip_decodes_to_exactly_its_frames(walk, length):
    tokenizer = posetok.Tokenizer("motion")
    records = tokenizer.encode(walk[:length], units="m", up="+y", fps=30)
    texts = [record["token_str"] for record in records]
    assert tokenizer.decode(texts).real_frames.sum() == length
    assert tokenizer.grammar.unseen_ends(texts) == (0, -length % 8)


def test_sampling_writes_whole_bodies_even_after_a_half_seen_prompt():
    grammar, random = posetok.grammar("motion"), np.random.default_rng(0)
    prompt = coded(H36M17, moving(H36M17)[0][:24], seen=half_hidden(H36M17)[:24])[1]
    ids = [grammar.vocabulary.index(token) for r in prompt for token in r["token_str"].split()]
    state = grammar.start()
    for id_ in ids:
        state.push(id_)
    while state.windows < 9:
        ids.append(random.choice(np.flatnonzero(state.allowed())))
        state.push(ids[-1])
    decoded = posetok.decode(grammar.text(ids))
    assert np.isnan(decoded[2]).any() and np.isfinite(decoded[3:]).all()


def test_hinges_keep_their_angles_and_any_text_is_a_legal_pose():
    poses, turns = moving(ROBOT)
    tokenizer, records, _ = coded(ROBOT, poses, turns)
    hinges = [ROBOT.kinds[joint] == "hinge" for joint in ROBOT.columns.values()]
    errors = hinge_values(ROBOT, *frames_of(tokenizer.decode(records)))
    errors = np.abs(np.angle(np.exp(1j * (errors - hinge_values(ROBOT, poses, turns)))))[:, hinges]
    assert np.degrees(errors.max()) <= 6 and np.degrees(errors.mean()) <= 2
    texts = list(map(tokenizer.grammar.text, random_windows(tokenizer.grammar, 30)))
    values = hinge_values(ROBOT, *frames_of(tokenizer.decode(texts)))
    lower, upper = np.array([ROBOT.limits[joint] for joint in ROBOT.columns.values()]).T
    assert (values >= lower - 1e-4).all() and (values <= upper + 1e-4).all()
    with pytest.raises(DataError, match="has hinges"):
        coded(ROBOT, poses)


@pytest.mark.parametrize("size", [1 / 32, 4])
def test_a_mouse_and_a_giant_get_the_same_tokens(size):
    body = beast(size)
    poses, turns = moving(body)
    tokenizer, records, _ = coded(body, poses, turns)
    assert_within_bounds(body, tokenizer.decode(records, restore=True), poses, turns)
    usual = coded(BEAST, *moving(BEAST))[1]
    assert [r["token_str"].split()[1:] for r in records] == [
        r["token_str"].split()[1:] for r in usual
    ]


def test_a_snake_of_256_joints():
    body = snake(256, size=4)
    poses, turns = moving(body, 16, radians=0.02)
    tokenizer, records, _ = coded(body, poses, turns)
    assert_within_bounds(body, tokenizer.decode(records, restore=True), poses, turns)
    assert len(tokenizer.vocabulary) < 256 * 400


def test_the_wrong_body_is_an_error():
    records = coded(BEAST, moving(BEAST)[0])[1]
    edited = BEAST.table()
    edited["joints"]["neck"]["offset"] = [0.05, 0.1, 0.2]
    other = posetok.Tokenizer("motion", body=Body.from_table(edited))
    for decode in posetok.decode, other.decode:
        with pytest.raises(DataError, match=f"is of the body beast.{BEAST.digest}"):
            decode(records)
    with pytest.raises(UsageError, match=r"no mirror image.*neck"):
        other.grammar.mirrored([])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("<pelvis_frame_9> <nose_unseen>", "must name a later frame"),
        ("<head_top_unseen> <head_top_r1_a1>", "head_top has knots, though"),
        ("<head_top_unseen> <pelvis_turn_0> <head_top_seen>", "head_top is seen again, but"),
        ("<nose_t3>", "is out of place"),
        ("<nose_r1_a1> <nose_unseen>", "is out of place"),
    ],
)
def test_a_fault_among_the_new_tokens_is_named(texts, extra, message):
    text = f"{texts[0]} {extra} <pelvis_turn_0>"
    with pytest.raises(DataError, match=message):
        posetok.decode(text)
    assert np.isnan(posetok.decode(text, strict=False)[-1]).any()


def test_a_bad_twist_harms_its_limb_alone():
    tokenizer, records, _ = coded(SMPL22, *moving(SMPL22))
    text = next(r["token_str"] for r in records[1:] if "<l_shoulder_t" in r["token_str"])
    texts = [r["token_str"] for r in records]
    texts[row := texts.index(text)] = text.replace("<l_shoulder_t-", "<l_shoulder_t").replace(
        "<l_shoulder_t", "<l_shoulder_t99"
    )
    lost = np.flatnonzero(~tokenizer.decode(texts, strict=False).valid[row])
    assert list(lost) == SMPL22.below(SMPL22.joints.index("l_shoulder"))


def test_the_mirror_image_of_a_robot_leaves_its_camera_where_it_is():
    table = robot().table()
    table["joints"]["eye"]["offset"] = [0.05, 0.1, 0.1]
    body = Body.from_table(table)
    tokenizer, records, _ = coded(body, *moving(body))
    image, expected = (tokenizer.decode(each) for each in (tokenizer.mirror(records), records))
    moved = errors_mm(image, expected[:, :, body.mirror] * (-1, 1, 1)).max(axis=(0, 1))
    assert [body.joints[joint] for joint in np.flatnonzero(moved > 0.1)] == ["eye"]
