"""SMPL's parameters and HumanML3D's features, as each tool saves them."""

import pickle
import random
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from posetok.body.body import H36M17, RELAXED_HANDS, SMPL22, SMPLH52, smpl_rig
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers import limits
from posetok.readers.containers import open_arrays
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings, preset_keys

OFFSETS = smpl_rig("smpl", True).offsets
SMPLX_SHIFT = np.array([0.003123, -0.351407, 0.012037]) - OFFSETS[0]


def parameters(frames, seed=0):
    rng = np.random.default_rng(seed)
    pose = rng.normal(0, 0.3, (1, 55, 3)) + rng.normal(0, 0.01, (frames, 55, 3)).cumsum(axis=0)
    return pose.astype("f4"), rng.normal(0, 0.02, (frames, 3)).cumsum(axis=0).astype("f4")


def plain_joints(pose, pelvis, body=SMPL22):
    return plain_kinematics(pose, pelvis, body)[0]


def plain_kinematics(pose, pelvis, body):
    """The slow twin of the forward kinematics: places, and each joint's rotation in the world."""
    turns, places = [Rotation.from_rotvec(pose[:, 0])], [pelvis.astype(float)]
    for joint, parent in list(enumerate(body.parents))[1:]:
        places.append(places[parent] + turns[parent].apply(OFFSETS[joint]))
        turns.append(turns[parent] * Rotation.from_rotvec(pose[:, joint]))
    return np.stack(places, axis=1), turns


def flat(pose, start, stop):
    return pose[:, start:stop].reshape(len(pose), -1)


def matrices(pose):
    return Rotation.from_rotvec(pose.reshape(-1, 3)).as_matrix().reshape(*pose.shape, 3)


POSE, TRANS = parameters(40)
JOINTS = plain_joints(POSE, TRANS + OFFSETS[0])
SPLIT = {"global_orient": POSE[:, 0], "body_pose": flat(POSE, 1, 22), "transl": TRANS}


def settings_for(preset=None, **declared):
    given = preset_keys(preset) if preset else {"units": "m", "up": "+y"}
    return SourceSettings(**{"fps": 30, "checks": False, **given, "preset": preset, **declared})


def read(path, preset=None, body=SMPL22, **declared):
    tracks = read_tracks(path, "v", settings_for(preset, **declared), Tally(), body, rotations=True)
    return {track.video_id: track for track in tracks}


def assert_close(track, joints=JOINTS):
    assert_allclose(track.positions, joints, atol=2e-6)


def npz(folder, **arrays):
    np.savez(folder / "v.npz", **arrays)
    return folder / "v.npz"


def pkl(folder, content, protocol=4):
    (folder / "v.pkl").write_bytes(pickle.dumps(content, protocol))
    return folder / "v.pkl"


@pytest.fixture
def joblib():
    return pytest.importorskip("joblib")


@pytest.mark.parametrize("joints", [22, 24, 52, 55])
@pytest.mark.parametrize("spell", [np.asarray, matrices, lambda p: p.reshape(1, 40, -1)])
def test_each_model_in_each_spelling(tmp_path, joints, spell):
    track = read(npz(tmp_path, poses=spell(POSE[:, :joints]), trans=TRANS))["v"]
    assert_close(track, JOINTS + SMPLX_SHIFT * (joints == 55))
    assert track.travels


def test_many_blocks_and_zero_rotations(tmp_path):
    pose, trans = parameters(2100)
    pose[:, 7:12] = 0
    path = npz(tmp_path, poses=np.asfortranarray(flat(pose, 0, 52)), trans=trans)
    assert_close(read(path)["v"], plain_joints(pose, trans + OFFSETS[0]))


@pytest.mark.parametrize("rate", ["mocap_framerate", "mocap_frame_rate"])
@pytest.mark.parametrize("preset", ["amass", None])
def test_amass_with_its_markers(tmp_path, rate, preset):
    markers = {"marker_data": np.ones((40, 55, 3)), "marker_meta": {"file": tmp_path}}
    path = npz(tmp_path, poses=flat(POSE, 0, 52), trans=TRANS, gender="f", **{rate: 120}, **markers)
    track = read(path, preset, fps=None)["v"]
    assert_close(track)
    assert track.fps == 120
    knee = read(path, preset, H36M17)["v"].positions[:, H36M17.joints.index("l_knee")]
    assert_array_equal(knee, track.positions[:, SMPL22.joints.index("l_knee")])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("scaling", [93.5, np.array([93.5], "f4")])
def test_aist(tmp_path, protocol, scaling):
    content = {"smpl_poses": flat(POSE, 0, 24), "smpl_trans": TRANS * 93.5, "smpl_loss": 1.5}
    track = read(pkl(tmp_path, content | {"smpl_scaling": scaling}, protocol), "aist")["v"]
    assert_close(track)
    assert track.fps == 60
    undeclared = read(tmp_path / "v.pkl", units=None, up=None, fps=None)["v"]
    assert (undeclared.up, undeclared.fps) == ("+y", 60)


def test_protocol_5_keeps_any_order_in_memory(tmp_path):
    base = np.arange(24.0).reshape(2, 3, 4)
    arrays = {"c": base, "f": base.T, "k": base.transpose(1, 2, 0), "gaps": base[..., ::2]}
    with open_arrays(pkl(tmp_path, arrays, 5)) as found:
        for key, array in arrays.items():
            assert_array_equal(found[key].read(), array)


def test_gvhmr(tmp_path):
    torch = pytest.importorskip("torch")
    world = {name: torch.tensor(values) for name, values in SPLIT.items()}
    world["body_pose"] = torch.tensor(flat(POSE, 0, 55))[:, 3:66]
    camera = world | {"transl": world["transl"] + 5}
    batched = {name: values[None] for name, values in camera.items()}
    rest = {"K_fullimg": torch.ones(40, 3, 3), "net_outputs": {"pred_smpl_params_global": batched}}
    path = tmp_path / "hmr4d_results.pt"
    torch.save({"smpl_params_incam": camera, "smpl_params_global": world, **rest}, path)
    for key in (None, "smpl_params_global", "smpl_params_global/body_pose"):
        (track,) = read(path, "gvhmr", key=key).values()
        assert_close(track, JOINTS + SMPLX_SHIFT)
        assert (track.up, track.travels) == ("+y", True)
    assert read(path, units=None, up=None)["v"].up == "+y"
    assert_close(read(path, "gvhmr", key="net_outputs")["v"], JOINTS + SMPLX_SHIFT + 5)
    torch.save({"smpl_params_incam": camera}, path)
    track = read(path, "gvhmr")["v"]
    assert (track.up, track.travels) == ("-y", False)


def wham_results():
    results = defaultdict(dict)
    for person, frames in ((0, np.arange(40)), (np.int64(3), np.r_[10:30, 35:55])):
        results[person] |= {
            "name": np.array(["a", "bcd"]),
            "notes": np.array([{"a": np.ones(2)}, None]),
            "pose": -flat(POSE, 0, 24),
            "trans": TRANS + 5,
            "pose_world": np.asfortranarray(flat(POSE, 0, 24)),
            "trans_world": TRANS + np.float32(person),
            "betas": np.zeros((40, 10), "f4"),
            "verts": np.zeros((40, 5, 3), "f4"),
            "frame_ids": frames,
        }
    return results


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "lzma", "xz"])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_wham_gives_a_track_for_each_person(joblib, tmp_path, compress, protocol):
    joblib.dump(wham_results(), tmp_path / "v.pkl", compress=compress, protocol=protocol)
    tracks = read(tmp_path / "v.pkl", "wham")
    assert list(tracks) == ["v_0", "v_3"]
    assert_close(tracks["v_0"], plain_joints(POSE, TRANS))
    assert_close(tracks["v_3"], plain_joints(POSE, TRANS + 3))
    assert_allclose(tracks["v_3"].times * 30, np.r_[10:30, 35:55])
    assert (tracks["v_3"].up, tracks["v_3"].travels) == ("+y", True)


def test_whams_meshes_stay_in_the_file(joblib, tmp_path):
    person = wham_results()[0] | {"verts": np.zeros((40, 68900, 3), "f4")}
    joblib.dump({0: person}, tmp_path / "v.pkl")
    tracemalloc.start()
    track = read(tmp_path / "v.pkl", "wham")["v"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(track, plain_joints(POSE, TRANS))
    assert peak < person["verts"].nbytes / 3


def test_wham_in_matrices_and_in_the_camera(tmp_path):
    turns = {"poses_root_world": matrices(POSE[:, 0]), "poses_body": matrices(POSE[:, 1:24])}
    camera = {"pose": flat(POSE, 0, 24), "trans": TRANS}
    tracks = read(pkl(tmp_path, {0: turns | {"trans_world": TRANS}, 1: camera}), "wham")
    assert_close(tracks["v_0"], plain_joints(POSE, TRANS))
    assert (tracks["v_1"].up, tracks["v_1"].travels) == ("-y", False)


def test_a_video_in_which_wham_saw_nobody_is_empty(joblib, tmp_path):
    joblib.dump(defaultdict(dict), tmp_path / "v.pkl")
    assert len(read(tmp_path / "v.pkl", "wham", checks=True)["v"].positions) == 0


def test_glamr_leaves_out_the_frames_without_the_person(tmp_path):
    person = {"smpl_orient_world": POSE[:, 0], "smpl_pose": flat(POSE, 1, 24)}
    person |= {"root_trans_world": TRANS, "exist_frames": np.arange(40) >= 5}
    expected = plain_joints(POSE, TRANS)
    expected[:5] = np.nan
    content = {"person_data": {0: person}, "gt": {0: {"pose": flat(POSE, 0, 24), "trans": TRANS}}}
    assert_close(read(pkl(tmp_path, content))["v"], expected)


def test_the_rows_of_a_romp_picture_are_people(tmp_path):
    picture = {
        "smpl_thetas": flat(POSE, 0, 24)[:9],
        "cam": TRANS[:9],
        "joints": np.ones((9, 71, 3)),
    }
    tracks = read(npz(tmp_path, results=picture))
    assert [len(track.positions) for track in tracks.values()] == [1] * 9
    with pytest.raises(DataError, match="for each frame apart"):
        read(npz(tmp_path, results={f"{n}.png": picture for n in range(3)}))


@pytest.mark.parametrize(
    "arrays", [{"poses": JOINTS, "trans": TRANS}, {"poses": JOINTS}, {"joints": JOINTS, **SPLIT}]
)
def test_joint_positions_are_still_read_as_they_are(tmp_path, arrays):
    path = npz(tmp_path, **arrays)
    assert_array_equal(read(path, skeleton="smpl22")["v"].positions, JOINTS.astype("f4"))


def test_a_key_never_makes_rotations_into_positions(tmp_path):
    declared = {"key": "poses", "skeleton": "smpl24"}
    path = npz(tmp_path, poses=flat(POSE, 0, 24), trans=TRANS)
    assert_close(read(path, **declared)["v"])
    with pytest.raises(DataError, match="holds rotations"):
        read(npz(tmp_path, body_pose=POSE[:, 1:24], other=TRANS), key="body_pose")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transl": TRANS[:39]}, r"transl to hold 3 numbers for each of the pose's 40"),
        ({"transl": TRANS.T}, "transl to hold"),
        ({"global_orient": POSE[:1, 0]}, "global_orient to hold"),
        ({"smpl_scaling": 0}, "must be a positive number"),
        ({"mocap_framerate": -1}, "not a frame rate"),
        ({"body_pose": np.ones((40, 32))}, "body-model parameters"),
    ],
)
def test_faults_are_named(tmp_path, change, message):
    with pytest.raises(DataError, match=message):
        read(npz(tmp_path, **SPLIT | change))


def test_limits_hold(joblib, tmp_path, monkeypatch):
    joblib.dump({"verts": np.zeros(1 << 18)}, tmp_path / "v.pkl", compress="bz2")
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MAX_FRAMES", 39)
    for path in (tmp_path / "v.pkl", npz(tmp_path, **SPLIT)):
        with pytest.raises(DataError, match="which is the limit"):
            read(path)


def test_a_pickle_is_one_piece_of_plain_data(tmp_path):
    with pytest.raises(DataError, match=r"names 'builtins\.print'"):
        read(pkl(tmp_path, SPLIT | {"then": print}))
    path = pkl(tmp_path, SPLIT)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DataError, match="several times"):
        read(path)


@pytest.mark.parametrize("options", [{}, {"compress": "xz"}, None])
def test_damaged_pickles(joblib, tmp_path, options, rounds=80):
    small = {"pose_world": flat(POSE, 0, 24)[:1], "trans_world": TRANS[:1], "frame_ids": np.ones(1)}
    content = {0: small | {"names": np.array(["a"]), "more": np.array([None])}, "fps": 30}
    path, chance = pkl(tmp_path, content, 5), random.Random(0)
    if options is not None:
        joblib.dump(content, path, **options)
    whole, refused = path.read_bytes(), 0
    for size in [*range(0, len(whole), 29), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(DataError):
            read(path)
    for _ in range(rounds):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.choice([*data[:200], *range(256)])
        path.write_bytes(data)
        try:
            read(path)
        except DataError:
            refused += 1
    assert refused > rounds / 8


def features_of(joints):
    """As HumanML3D defines them, for a body that starts over the origin."""
    half = np.cumsum(np.random.default_rng(1).normal(0, 0.05, len(joints)))
    half -= half[0]
    facing = Rotation.from_rotvec(2 * half[:, None] * [0, 1, 0])
    floor = joints[:, 0] * [1, 0, 1]
    features = np.zeros((len(joints), 263), "f4")
    features[:-1, 0] = np.diff(half)
    features[:-1, 1:3] = facing[1:].apply(np.diff(floor, axis=0))[:, ::2]
    features[:, 3] = joints[:, 0, 1]
    features[:, 4:67] = np.hstack([facing.apply(joints[:, j] - floor) for j in range(1, 22)])
    return features


def test_humanml3d_features_give_the_joints_and_the_travel(tmp_path):
    joints = plain_joints(*parameters(1100))
    joints -= joints[0, 0] * [1, 0, 1]
    features = features_of(joints)
    np.save(tmp_path / "v.npy", features)
    track = read(tmp_path / "v.npy", "humanml3d", checks=True)["v"]
    assert_allclose(track.positions, joints, atol=1e-5)
    np.save(tmp_path / "v.npy", (features - features.mean(0)) / (features.std(0) + 1e-6))
    with pytest.raises(DataError, match="normalised"):
        read(tmp_path / "v.npy", "humanml3d", checks=True)


@pytest.mark.parametrize("points", [33, 543, 553])
def test_freemocap_arrays(tmp_path, points):
    body = np.random.default_rng(0).normal(0, 500, (9, points, 3))
    np.save(tmp_path / "v.npy", body)
    track = read(tmp_path / "v.npy", "freemocap", H36M17)["v"]
    assert_array_equal(track.positions[:, H36M17.joints.index("l_knee")], body[:, 25].astype("f4"))
    assert (track.units, track.up) == ("mm", "+z")


def test_real_parameters_agree_with_the_real_model(shared):
    path = shared / "data/tracks/smpl/romp.npz"
    with open_arrays(path) as arrays:
        theirs = arrays["results.joints"].read()[0, :22]
    ours = read(path)["v"].positions[0]
    assert np.linalg.norm((ours - ours[0]) - (theirs - theirs[0]), axis=1).mean() < 0.03


@pytest.mark.parametrize(
    ("name", "metres"), [("smpl/glamr.pkl", 18.7), ("humanml3d/000612.npy", 2.28)]
)
def test_real_travel(shared, name, metres):
    pelvis = read(shared / "data/tracks" / name)["v"].positions[:, 0]
    assert np.linalg.norm(pelvis[-1] - pelvis[0]) == pytest.approx(metres, rel=0.005)


@pytest.mark.parametrize(("units", "factor"), [("cm", 100), ("mm", 1000)])
def test_a_translation_in_a_smaller_unit_is_refused(tmp_path, units, factor):
    assert_close(read(npz(tmp_path, **SPLIT), units=units)["v"])
    path = npz(tmp_path, **SPLIT | {"transl": (TRANS + 1) * factor})
    with pytest.raises(DataError, match=f"transl reaches .* divide it by {factor} "):
        read(path, units=units)


WHOLE = flat(POSE, 0, 24)
UNTURNED_ROOT = WHOLE * (np.arange(72) >= 3)


def test_easymocap_turns_the_model_about_its_origin(tmp_path):
    moved = TRANS + OFFSETS[0] - Rotation.from_rotvec(POSE[:, 0]).apply(OFFSETS[0])
    track = read(npz(tmp_path, poses=UNTURNED_ROOT, Rh=POSE[:, 0], Th=moved))["v"]
    assert_close(track)
    assert track.travels


def test_an_unknown_path_or_turn_is_asked_about(tmp_path):
    path = npz(tmp_path, poses=UNTURNED_ROOT, betas=np.zeros(10), way=TRANS, facing=POSE[:, 0])
    with pytest.raises(DataError, match=r"source.translation_key=way"):
        read(path, orientation_key="facing")
    with pytest.raises(DataError, match=r"source.orientation_key=facing"):
        read(path, translation_key="way")
    assert_close(read(path, translation_key="way", orientation_key="facing")["v"])
    assert not read(path, translation_key="", orientation_key="")["v"].travels
    path = npz(tmp_path, poses=UNTURNED_ROOT, root_trans=TRANS, global_orient=POSE[:, 0])
    assert_close(read(path)["v"])


@pytest.mark.parametrize(
    "content",
    [
        {"poses": [WHOLE, WHOLE[::-1]], "trans": [TRANS, TRANS[::-1]], "genders": ["m", "f"]},
        {"poses": np.stack([WHOLE, WHOLE[::-1]]), "trans": np.stack([TRANS, TRANS[::-1]])},
        {"poses": np.stack([WHOLE, WHOLE[::-1]], 1), "trans": np.stack([TRANS, TRANS[::-1]], 1)},
        {"poses": np.stack([WHOLE, WHOLE[::-1]])[None], "trans": np.stack([TRANS, TRANS[::-1]])},
        [{"poses": WHOLE, "trans": TRANS}, {"poses": WHOLE[::-1], "trans": TRANS[::-1]}],
    ],
    ids=["lists", "batch", "time first", "spare axis", "dicts"],
)
def test_each_person_of_a_list_is_a_track(tmp_path, content):
    tracks = read(pkl(tmp_path, content))
    assert list(tracks) == ["v_0", "v_1"]
    assert_close(tracks["v_0"])
    assert_close(tracks["v_1"], JOINTS[::-1])
    if "genders" in content:
        assert tracks["v_1"].facts["gender"] == "female"
        assert_close(read(tmp_path / "v.pkl", key="poses.1")["v"], JOINTS[::-1])


def test_4d_humans(joblib, tmp_path):
    def frame(n):
        ids = [7] if n < 10 else [2, 7]
        turns = {"global_orient": matrices(POSE[n, :1]), "body_pose": matrices(POSE[n, 1:24])}
        return {
            **{"time": n, "shot": 0, "frame_path": f"{n}.jpg", "tid": ids},
            "tracked_time": [int(id == 7 and n == 20) for id in ids],
            "smpl": [turns | {"betas": np.ones(10, "f4")} for _ in ids],
            "3d_joints": [np.ones((45, 3), "f4") for _ in ids],
            "camera": [np.ones(3) for _ in ids],
        }

    frames = {f"outputs/_DEMO/v/img/{n + 1:06}.jpg": frame(n) for n in range(40)}
    joblib.dump(frames | {"last.jpg": {"time": 40, "tid": [], "smpl": []}}, tmp_path / "v.pkl", 3)
    tracks = read(tmp_path / "v.pkl", units=None, up=None)
    for name, seen in (("v_2", np.r_[10:40]), ("v_7", np.r_[:20, 21:40])):
        assert_close(tracks[name], (JOINTS - TRANS[:, None])[seen])
        assert_allclose(tracks[name].times * 30, seen)
        assert (tracks[name].up, tracks[name].travels) == ("-y", False)


@pytest.mark.parametrize(
    "spell",
    [lambda m: m[..., :2, :], lambda m: m[..., :2], lambda m: m.swapaxes(-1, -2)[..., :2, :]],
    ids=["rows", "interleaved", "columns"],
)
@pytest.mark.parametrize("shape", [(40, 24, 6), (40, 144)])
def test_6d_in_each_convention(tmp_path, spell, shape):
    pose = POSE[:, :24].copy()
    pose[:, 4:6, 0] += 1.5  # the knees
    path = npz(tmp_path, poses=spell(matrices(pose)).reshape(shape), trans=TRANS)
    assert_close(read(path)["v"], plain_joints(pose, TRANS + OFFSETS[0]))


def test_6d_with_straight_limbs_is_asked_about(tmp_path):
    pose = POSE[:, :24].copy()
    pose[:, [4, 5, 18, 19]] = 0
    path = npz(tmp_path, rot6d=matrices(pose)[..., :2, :].reshape(40, 24, 6), trans=TRANS)
    with pytest.raises(DataError, match=r"source.rotation_6d"):
        read(path)
    assert_close(read(path, rotation_6d="rows")["v"], plain_joints(pose, TRANS + OFFSETS[0]))


RELAXED = POSE[:, 22:52] - RELAXED_HANDS
APART = SPLIT | {"left_hand_pose": flat(RELAXED, 0, 15), "right_hand_pose": flat(RELAXED, 15, 30)}


@pytest.mark.parametrize(
    ("arrays", "declared", "shift"),
    [
        ({"poses": flat(POSE, 0, 52), "trans": TRANS}, {}, 0),
        ({"poses": POSE[:, np.r_[:22, 52:55, 22:52]], "trans": TRANS}, {}, SMPLX_SHIFT),
        (SPLIT | {"pose_hand": flat(POSE, 22, 52)}, {}, 0),
        (APART, {"flat_hand_mean": False}, 0),
        (APART | {"flat_hand_mean": False, "jaw_pose": TRANS}, {}, SMPLX_SHIFT),
    ],
    ids=range(5),
)
def test_fingers_and_rotations(tmp_path, arrays, declared, shift):
    track = read(npz(tmp_path, **arrays), body=SMPLH52, **declared)["v"]
    places, turns = plain_kinematics(POSE, TRANS + OFFSETS[0] + shift, SMPLH52)
    assert_close(track, places)
    for joint, turn in enumerate(turns):
        ours = Rotation.from_quat(track.channels["rotations"][:, joint])
        assert (ours * turn.inv()).magnitude().max() < 1e-5
    assert_allclose(track.facts["rest"][0], OFFSETS[0] + shift, atol=1e-6)


@pytest.mark.parametrize(("width", "message"), [(12, "licensed model"), (45, "flat_hand_mean")])
def test_hands_that_cannot_be_read_stop_only_a_body_with_fingers(tmp_path, width, message):
    hands = dict.fromkeys(("left_hand_pose", "right_hand_pose"), np.zeros((40, width)))
    assert_close(read(npz(tmp_path, **SPLIT, **hands))["v"])
    with pytest.raises(DataError, match=message):
        read(tmp_path / "v.npz", body=SMPLH52)


def test_shape_and_gender_are_facts(tmp_path):
    facts = read(npz(tmp_path, **SPLIT, betas=np.arange(16) / 4, gender=b"male"))["v"].facts
    assert (facts["betas"], facts["gender"]) == ([n / 4 for n in range(16)], "male")


def test_amass_keys_mean_z_up_only_where_the_file_bears_it_out(tmp_path):
    def up(root, place, **more):
        pose = np.tile(np.r_[root, np.zeros(153)], (9, 1))
        path = npz(tmp_path, poses=pose, trans=np.tile(place, (9, 1)), mocap_framerate=120, **more)
        return read(path, units=None, up=None, fps=None)["v"].up

    assert (
        up((np.pi / 2, 0, 0), (0, 0, 0.9))
        == up((0, 0, 0), (0, 0, 0), dmpls=np.ones((9, 8)))
        == "+z"
    )
    with pytest.raises(DataError, match="--up"):
        up((0, 0, 0), (0, 1.15, 0))
