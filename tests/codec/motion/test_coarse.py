"""The coarse level, planted feet, and use in a data loader."""

import multiprocessing
from functools import partial
from itertools import chain, pairwise

import numpy as np
import pytest

import posetok
from figures import assert_sampling_allows, beast, coded, frames_of, moving, random_windows, robot
from motion import errors_mm
from posetok import UsageError
from posetok.body.body import H36M17, SMPL22, SMPLH52
from posetok.body.rotations import angle_between
from posetok.codec.grammar import LEVELS
from posetok.codec.motion.job import TUNINGS
from posetok.codec.motion.layout import vocabulary_of
from posetok.pose.track import Tally
from posetok.view.evaluate import is_planted

COARSE = posetok.Tokenizer("motion", detail="coarse")


def test_the_level_sets_defaults_that_settings_overrule():
    assert (COARSE.window.frames, COARSE.tokens.bound_mm) == (32, 120)
    assert COARSE.vocabulary == posetok.Tokenizer("motion").vocabulary
    assert posetok.Tokenizer.from_table(COARSE.table()).grammar == COARSE.grammar
    own = posetok.Tokenizer("motion", detail="coarse", window_frames=8, tolerance_mm=60)
    assert (own.window.frames, own.tokens.bound_mm) == (8, 60)
    with pytest.raises(UsageError, match="no coarse level"):
        posetok.Tokenizer("compact", detail="coarse")
    with pytest.raises(UsageError, match="too small"):
        posetok.Tokenizer("motion", detail="coarse", tolerance_mm=24)


@pytest.mark.parametrize(
    ("body", "rotations"),
    [(H36M17, False), (SMPL22, True), (SMPLH52, True), (beast(), False), (robot(), True)],
    ids=lambda each: getattr(each, "name", each),
)
def test_every_kind_keeps_its_bounds_and_its_places(body, rotations):
    poses, turns = moving(body, 128)
    turns, seen = turns if rotations else None, np.ones(poses.shape[:2], bool)
    seen[20:70, body.below(body.children[0][0])[1:]] = seen[-9:] = False
    tokenizer, records, encoded = coded(body, poses, turns, seen, 32, detail="coarse")
    assert encoded.misses == 0
    assert encoded.token_counts.sum() < 0.7 * coded(body, poses, turns, seen)[2].token_counts.sum()
    ours, our_turns = frames_of(tokenizer.decode(records, restore=True))
    joints = [joint for joint, kind in enumerate(body.kinds) if kind != "finger"]
    np.testing.assert_array_equal(np.isfinite(ours[..., 0]), seen)
    assert np.nanmax(errors_mm(ours - ours[:, :1], poses - poses[:, :1])[:, joints]) <= 120.2
    if rotations:
        assert np.degrees(np.nanmax(angle_between(our_turns, turns)[:, joints])) <= 36
    cropped = tokenizer.crop(records, 1)
    assert cropped[0]["token_str"].count("<") < encoded.token_counts[:2].sum()
    for each in records, cropped, tokenizer.mirror(records):
        assert_sampling_allows(tokenizer.grammar, each)


def test_a_wide_bound_on_rotations_holds():
    poses, turns = moving(SMPL22, 256, radians=0.7)
    tokenizer, records, _ = coded(SMPL22, poses, turns, None, 32, detail="coarse", tolerance_deg=60)
    decoded = frames_of(tokenizer.decode(records, restore=True))[1]
    assert np.degrees(angle_between(decoded, turns).max()) <= 60


def test_sampling_offers_the_subset_alone():
    words = vocabulary_of(H36M17)
    subset = set(map(tuple, words.spellings[words.layout.thinned(LEVELS["coarse"].thinning)[1]]))
    assert len(subset) < 0.9 * len(words.spellings)
    firsts, ids = set(words.spellings[:, 0]), chain(*random_windows(COARSE.grammar, 6))
    knots = [pair for pair in pairwise(ids) if pair[0] in firsts]
    assert knots and all(pair in subset or (pair[0], -1) in subset for pair in knots)


def test_the_corpus_meets_the_figures_in_the_docs(shared):
    clips = posetok.read(shared / "data/corpus/bandai.parquet", units="mm", up="+y", fps=30)[::25]
    encoder = COARSE.encoder()
    windows = (encoder.prepared(COARSE.windows([clip], Tally())) for clip in clips)
    encoded = encoder.encode(list(chain(*windows)))
    seconds = np.isfinite(encoded.errors_mm[..., 0]).sum() / 30
    assert encoded.token_counts.sum() / seconds < 29 and np.nanmean(encoded.errors_mm) < 22.5


def test_a_crop_ends_where_its_last_window_does(records):
    facts = posetok.Tokenizer("motion").crop(records, 2, 5)[0]["restore"]["facts"]
    assert facts["frames"] == 40


@pytest.mark.parametrize("detail", LEVELS)
def test_planted_feet_slide_less_for_their_price(walk, detail, monkeypatch):
    def sliding():
        tokenizer = posetok.Tokenizer("motion", detail=detail)
        records = tokenizer.encode(walk[:224], units="m", up="+y", fps=30)
        feet = frames_of(tokenizer.decode(records))[0][:, list(H36M17.feet)]
        steps = np.linalg.norm(np.diff(feet[..., ::2], axis=0), axis=2)
        return steps[is_planted(walk[:224, list(H36M17.feet), 1])].mean()

    priced = sliding()
    monkeypatch.setitem(TUNINGS, detail, TUNINGS[detail]._replace(slip_price=0))
    assert priced < 0.95 * sliding()


def test_fingers_that_lack_their_hands_frame_are_counted_as_unseen():
    poses, _ = moving(SMPLH52, 16)
    seen = np.ones(poses.shape[:2], bool)
    seen[:5, 25:37] = False  # all the left fingers but the first
    assert coded(SMPLH52, poses, None, seen)[2].counts["joint_frames.unseen"] == 5 * 3


def round_trip(poses):
    records = COARSE.encode(poses, units="m", up="+y", fps=30)
    return records, COARSE.decode(records, restore=True).poses.tobytes()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loaders_workers_give_the_same_tokens_and_poses(walk, start):
    clips = [walk[:150], walk[60:210]]
    expected = list(map(round_trip, clips))
    with multiprocessing.get_context(start).Pool(1) as pool:
        encode = partial(COARSE.encode, units="m", up="+y", fps=30)
        records = pool.map_async(encode, clips).get(300)
        decoded = pool.map_async(partial(COARSE.decode, restore=True), records).get(300)
    assert list(zip(records, [each.poses.tobytes() for each in decoded], strict=True)) == expected
