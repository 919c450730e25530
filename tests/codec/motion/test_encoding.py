import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import figures
import posetok
from demo_motion import acted
from motion import aligned, bench_windows, errors_mm, shaken, turned
from posetok.body.body import BODIES, H36M17, SMPL22
from posetok.codec.motion.layout import layout_of
from posetok.pose.geometry import with_bones
from posetok.pose.track import Tally, Windows
from twins import motion as twin

DECLARED = {"method": "motion", "units": "m", "up": "+y", "fps": 30}
pytestmark = pytest.mark.filterwarnings("ignore:.*(trunk seldom|windows dropped)")


def canonical(track, body=H36M17):
    return with_bones(track, body)


def cut(track, records):
    padded = np.pad(track, ((0, 8), (0, 0), (0, 0)), constant_values=np.nan)
    return np.stack([padded[record["window_id"] :][:8] for record in records])


def wandering(count, frames, seed=0, force=20, pace=3):
    """Shaken bones on a pelvis under random pushes. The same bits on every CPU."""
    poses = shaken(1, count * frames, seed, force)[0]
    pushes = (np.random.PCG64(seed).random_raw((count * frames, 1, 3)) % 21).astype(np.int64) - 10
    path = (pace * pushes.cumsum(axis=0).clip(-60, 60)).cumsum(axis=0) / [1024, 8192, 1024]
    return (poses + path.astype(np.float32)).reshape(count, frames, 17, 3)


def coded(windows, **settings):
    """The texts, the errors of the joints relative to the pelvis, and those of the pelvis."""
    filters = "smooth_frames max_jump max_joint_jump max_speed max_resize max_bone_error"
    settings |= dict.fromkeys(filters.split(), 0) | {"window_frames": windows.shape[1]}
    records = posetok.tokenize(windows.reshape(-1, 17, 3), **DECLARED, checks=False, **settings)
    decoded = posetok.decode(records, restore=True).poses.astype(float)
    joints = errors_mm(decoded - decoded[:, :, :1], windows - windows[:, :, :1].astype(float))
    path = errors_mm(decoded[:, :, 0], windows[:, :, 0])
    return [record["token_str"] for record in records], joints, path


@settings(max_examples=25)
@given(
    frames=st.sampled_from([2, 3, 8, 24]),
    seed=st.integers(0, 1000),
    force=st.sampled_from([1, 20, 3000]),
    tolerance=st.sampled_from([18.1, 24, 60]),
    every=st.sampled_from([1, 3, 16]),
)
def test_the_bound_holds_for_any_motion(frames, seed, force, tolerance, every):
    windows = wandering(12, frames, seed, force)
    texts, joints, path = coded(windows, tolerance_mm=tolerance, keyframe_every=every)
    assert joints.max() <= tolerance and path.max() <= tolerance
    assert [text.startswith("<motion1") for text in texts] == [i % every == 0 for i in range(12)]


def test_the_longest_window_keeps_the_bound():
    windows = canonical(acted("run", 512, seed=1)).reshape(2, 256, 17, 3)
    _, joints, path = coded(windows)
    assert joints.max() <= 24 and path.max() <= 24


def test_the_path_holds_after_a_kilometre_and_up_a_hill():
    track = canonical(acted("run", 14000, seed=2))
    track[..., 1] += 0.1 * track[:, :1, 2]
    texts, _, path = coded(track.reshape(-1, 8, 17, 3))
    assert track[-1, 0, 2] > 1000 and any("floor" in text for text in texts)
    assert path.max() <= 24.2  # float32 holds a kilometre to 0.1 mm


def test_a_jolting_pelvis_keeps_the_bound_from_its_first_window():
    for seed in range(40):
        jolts = np.random.default_rng(seed).normal(0, 0.03, (1, 8, 1, 3))
        assert coded(jolts + H36M17.rest_pose, tolerance_mm=18.1)[2].max() <= 18.1


def test_a_miss_is_counted():
    with pytest.warns(UserWarning, match="windows miss the tolerance"):
        posetok.encode(wandering(4, 8, force=3000), method="motion", max_cps=2)


def test_a_still_body_costs_a_token_a_window():
    windows = np.broadcast_to(np.float32(H36M17.rest_pose), (4, 8, 17, 3))
    first, *rest = posetok.encode(windows, method="motion")
    assert rest == ["<pelvis_turn_0>"] * 3 and "<pelvis_no_travel>" in first
    assert not posetok.decode([first, *rest])[:, :, 0].any()


@pytest.mark.parametrize("radians", [0.5236, 2.0, -3.0])
def test_turning_or_shifting_a_track_leaves_its_tokens(walk, records, radians):
    moved = posetok.tokenize(turned(walk, radians) + np.float32([7, -2, 3]), **DECLARED)
    same = [a["token_str"] == b["token_str"] for a, b in zip(records, moved, strict=True)]
    assert np.mean(same) > 0.9


def test_the_path_runs_on_over_a_gap_and_the_source_comes_back(walk, records):
    assert sum("<pelvis_resume_" in record["token_str"] for record in records) == 1
    source = cut(walk, records)
    assert np.nanmax(errors_mm(posetok.decode(records, restore=True), source)) < 50
    pelvis = source[:, :, :1] * 0.9 / 0.87
    whole = np.isfinite(pelvis).all(axis=(1, 2, 3))
    path = posetok.decode(records)[whole, :, :1]
    assert errors_mm(aligned(path, pelvis[whole]), pelvis[whole]).max() < 40
    keyframes = [record["token_str"].startswith("<motion") for record in records]
    assert ["restore" in record for record in records] == keyframes
    with pytest.raises(posetok.DataError, match="no `restore` side column"):
        posetok.decode([record["token_str"] for record in records], restore=True)


def test_after_a_leap_too_far_the_path_starts_again(walk):
    far = walk + np.float32([500, 0, 0]) * (np.arange(len(walk)) > 250)[:, None, None]
    records = posetok.tokenize(far, **DECLARED)
    assert sum("<pelvis_start>" in record["token_str"] for record in records) == 2
    source = cut(far, records)
    assert np.nanmax(errors_mm(posetok.decode(records, restore=True), source)) < 50


@pytest.mark.parametrize(("detail", "frames"), [("normal", 8), ("coarse", 32), ("coarse", 13)])
def test_tokens_do_not_depend_on_how_windows_are_batched(detail, frames):
    windows, settings = wandering(50, frames, force=3), {"keyframe_every": 7, "detail": detail}
    assert unchecked(windows, 3, **settings) == unchecked(windows, **settings)


def test_real_tokens_equal_the_twin(records):
    text = " ".join(record["token_str"] for record in records)
    np.testing.assert_allclose(posetok.decode(text), twin.decode(text)[0], atol=2e-5)


@pytest.mark.parametrize(("frames", "speed"), [(8, -15), (8, 55), (64, -15), (2, -15)])
def test_a_fall_keeps_the_bound_and_can_be_cropped(frames, speed):
    seconds = np.arange(256) / 30
    drop = speed * (seconds - 0.6 * np.sin(seconds))
    poses = H36M17.rest_pose + drop[:, None, None] * (0, 1, 0)
    tokenizer, records, encoded = figures.coded(H36M17, poses, frames=frames, keyframe_every=3)
    decoded = tokenizer.decode(records, restore=True)
    assert encoded.misses == 0 and errors_mm(decoded.reshape(poses.shape), poses)[:, 0].max() <= 24
    figures.assert_sampling_allows(tokenizer.grammar, records)
    cropped = tokenizer.decode(tokenizer.crop(records, 2, 4), restore=True)
    assert errors_mm(cropped, decoded[2:4]).max() < 30
    text = " ".join(record["token_str"] for record in records[:4])
    np.testing.assert_allclose(posetok.decode(text), twin.decode(text)[0], atol=1e-4)


def test_map_coordinates_come_back(walk):
    source = walk[:64].astype(float) + np.array([5e6, 300, -4e6])
    restored = posetok.decode(posetok.tokenize(source, **DECLARED), restore=True)
    assert errors_mm(restored.reshape(source.shape), source).max() < 50


def unchecked(windows, batch=1000, **settings):
    """Shaken bones may point any way, so the up axis is not checked."""
    tokenizer = posetok.Tokenizer("motion", window_frames=windows.shape[1], **settings)
    whole, encoder = (
        Windows("", np.arange(len(windows)) * windows.shape[1], windows),
        tokenizer.encoder(),
    )
    batches = (whole.rows(slice(at, at + batch)) for at in range(0, len(windows), batch))
    batches = encoder.prepared(tokenizer.windows(batches, Tally(), checks=False))
    return [text.decode() for each in batches for text in encoder.encode([each]).texts]


def digest(*parts):
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


GOLDEN = {
    "h36m17 vocabulary": "79fb0851c840cee8",
    "h36m17 places": "2acb80fd09eb7eb1",
    "smpl22 vocabulary": "30d73afdd644257b",
    "smpl22 places": "9db5bed0a0bc6fbf",
    "h36m17 whole": "a3d8626d0ec7e136",
    "smpl22 whole": "6ad7d6e2523dc9f6",
    "smplh52 whole": "22190c6a45101540",
    "beast whole": "9a44e85b336ab329",
    "robot whole": "e8d6049621fbbc15",
    "tokens 2": "eb693223a83ea5f4",
    "tokens 8": "f49985828bea434d",
    "tokens 24": "e09e0cd938bc04d0",
    "coarse tokens": "3823006369e68d44",
}


def test_golden_vectors():
    """These hold on every CPU. Vocabularies and places are the format, and never change."""
    found = {}
    for body in H36M17, SMPL22:
        grammar, layout = posetok.grammar("motion", 256, body), layout_of(body)
        places = layout.places[: layout.first_places[layout.bone_count]]
        found[f"{body.name} vocabulary"] = digest(*grammar.vocabulary[: grammar.core_size])
        found[f"{body.name} places"] = digest(places.tobytes().hex())
    for body in *BODIES.values(), figures.beast(), figures.robot():
        vocabulary = posetok.grammar("motion", 8, body, True).vocabulary
        places = layout_of(body).places.tobytes().hex()
        found[f"{body.name} whole"] = digest(*(t for t in vocabulary if "<motion" not in t), places)
    for frames in 2, 8, 24:
        texts = unchecked(wandering(40, frames, force=5))
        found[f"tokens {frames}"] = digest(*texts)
    found["coarse tokens"] = digest(*unchecked(wandering(10, 32, force=1), detail="coarse"))
    assert found == GOLDEN


@pytest.mark.parametrize(("group", "up", "most"), [("mocap", "+z", 32), ("lifted", "-y", 23.5)])
def test_real_motion_meets_the_figures_in_the_docs(shared, group, up, most):
    tokens, means, seams, usual = [], [], [], []
    for path in sorted((shared / "data" / "bench" / group).glob("*.npy")):
        own_up = "+z" if path.stem == "dance" else up
        declared = {**DECLARED, "up": own_up, "smooth_frames": 0, "max_jump": 0}
        records = posetok.tokenize(track := np.load(path), **declared, max_joint_jump=0)
        x, y, z = np.moveaxis(cut(track, records), -1, 0)
        source = np.stack([x, z, -y] if own_up == "+z" else [x, -y, -z], axis=-1)
        decoded = posetok.decode(records, restore=True).poses
        tokens += [record["token_str"].count("<") for record in records]
        means.append(errors_mm(decoded, source))
        follows = np.diff([record["window_id"] for record in records]) == 8
        for poses, found in (decoded, seams), (source, usual):
            pairs = np.concatenate([poses[:-1], poses[1:]], axis=1)[follows]
            found.append(np.linalg.norm(np.diff(pairs, 2, axis=1), axis=3).mean(axis=2))
    assert len(tokens) > 0.95 * len(bench_windows(shared, group, 8))
    assert np.mean(tokens) <= most
    assert np.nanmean(np.concatenate(means)) <= 9 and np.nanmax(np.concatenate(means)) <= 24.1
    assert np.nanmean(np.concatenate(seams)[:, 6:8]) <= 1.7 * np.nanmean(np.concatenate(usual))
