import io
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import posetok
from motion import aligned, errors_mm
from posetok import DataError, decode
from posetok.body.body import H36M17
from posetok.codec import text as passages
from posetok.codec.decoder import Decoder
from twins import motion as twin

GRAMMAR = posetok.grammar("motion")


def relative(poses):
    return np.asarray(poses - poses[:, :, :1])


def whole(decoded):
    return decoded.valid.all(axis=1).tolist()


@pytest.mark.parametrize("between", ["", "\r\n", ", "])
@pytest.mark.parametrize("wrap", ["{}", "<agent>{}</agent>", "then <audio_3> {} and"])
def test_spacing_prose_and_wrappers_change_nothing(texts, between, wrap):
    text = " ".join(wrap.format(between.join(each.split())) for each in texts)
    np.testing.assert_array_equal(decode(text), decode(texts))


def test_a_long_text_and_a_stream_of_windows_decode_alike(texts, monkeypatch):
    expected, decoder = decode(texts), Decoder()
    np.testing.assert_array_equal([decoder.decode(text)[0] for text in texts], expected)
    monkeypatch.setattr(passages, "BATCH_CHARS", 300)
    np.testing.assert_array_equal(decode(io.StringIO(" ".join(texts))), expected)


def test_grammars_can_share_a_text(texts):
    xyz = posetok.encode(np.zeros((8, 17, 3)))
    np.testing.assert_array_equal(decode(f"{xyz} {texts[0]} {xyz}")[1], decode(texts[0])[0])


def test_without_a_keyframe_first(texts):
    with pytest.raises(DataError, match=r"window 0.*keyframe"):
        decode(texts[3:])
    decoded = decode(texts[3:], strict=False)
    assert whole(decoded) == [False] * 13 + [True] * 14 and np.isnan(decoded[:13]).all()
    assert errors_mm(aligned(decoded[13:], decode(texts)[16:]), decode(texts)[16:]).max() < 0.01


@pytest.mark.parametrize("lost", [5, 15, 16])
def test_a_missing_record(records, lost):
    kept = [record for row, record in enumerate(records) if row != lost]
    with pytest.raises(DataError, match=f"missing.*expected window_id {8 * lost}"):
        decode(kept)
    keyframes = [
        row for row, record in enumerate(kept) if record["token_str"].startswith("<motion")
    ]
    next_keyframe = min(row for row in keyframes if row >= lost)
    expected = [not lost <= row < next_keyframe for row in range(len(kept))]
    assert whole(decode(kept, strict=False)) == expected


@pytest.mark.parametrize("bad", ["<junk>", "the", "<pelvis_h100", "<pelvis_junk>"])
def test_a_spoiled_first_token_is_a_fault(records, bad):
    spoiled = {**records[3], "token_str": f"{bad} {records[3]['token_str'].partition(' ')[2]}"}
    kept = [*records[:3], spoiled, *records[4:20]]
    as_text = [" ".join(record["token_str"] for record in kept)] if "pelvis" in bad else []
    for tokens in kept, *as_text:
        with pytest.raises(DataError, match=r"window 3.*is not a token"):
            decode(tokens)
        assert whole(decode(tokens, strict=False)) == [not 3 <= row < 16 for row in range(20)]


def test_another_video_does_not_continue_the_last(records):
    other = [{**record, "video_id": "other"} for record in records]
    np.testing.assert_array_equal(decode(records + other)[len(records) :], decode(records))
    with pytest.raises(DataError, match="keyframe"):
        decode(records[:3] + other[3:])


@pytest.mark.parametrize("bad", ["<l_knee_r999_a0>", "<l_knee_r3_a77>"])
def test_a_bad_token_harms_its_own_bone_until_its_next_knots(texts, bad):
    broken = [*texts[:3], re.sub(r"<l_knee_r\d+_a-?\d+>", bad, texts[3], count=1), *texts[4:]]
    with pytest.raises(DataError, match=f"window 3.*{bad}"):
        decode(broken)
    decoded, expected = decode(broken, strict=False), decode(texts)
    rows, joints = np.nonzero(~decoded.valid)
    assert {H36M17.joints[joint] for joint in joints} == {"l_knee", "l_ankle"}
    assert rows.min() == 3 and rows.max() <= 6
    np.testing.assert_array_equal(
        decoded.poses[np.isfinite(decoded)], expected[np.isfinite(decoded)]
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"<pelvis_turn_.*", "", "cut short"),
        (r"<pelvis_turn_.*", "<pelvis_turn_99>", "is not a turn"),
        (r"<motion1", "<motion7", "no header that this posetok knows"),
        (r"_w8>", "_w999999999999>", "no header that this posetok knows"),
        (r"<nose_r\d+_a-?\d+> ", "", "states nose 0 times"),
        (r"<pelvis_h\d+>", "<pelvis_no_travel>", "says <pelvis_no_travel>"),
        (r"<pelvis_turn", "<r_wrist_r1_a1> " * 9 + "<pelvis_turn", "more knots than 8"),
        (r"<pelvis_turn", "<r_wrist_r30> <pelvis_turn", "lacks a place"),
        (r"<pelvis_turn", "<r_wrist_a3> <pelvis_turn", "does not follow a ring"),
        (r"<pelvis_turn", "<r_hip_r1_a1> <pelvis_turn", "out of place"),
    ],
)
def test_a_fault_is_named(texts, old, new, message):
    with pytest.raises(DataError, match=f"window 0.*{message}"):
        decode(re.sub(old, new, texts[0], count=1))


@settings(max_examples=80)
@given(st.data())
def test_lenient_decoding_invents_nothing_where_a_token_is_garbled(texts, data):
    row = data.draw(st.integers(0, 19))
    tokens = texts[row].split()
    # Between windows, any text is prose.
    at = data.draw(st.integers(min(1, len(tokens) - 1), len(tokens) - 1))
    tokens[at] = data.draw(st.sampled_from(["<audio_5>", "the", "<nose_x_3>"]))
    decoded = decode([*texts[:row], " ".join(tokens), *texts[row + 1 : 20]], strict=False)
    assert len(decoded) == 20 and decoded.problems[0].window == row
    # After a lost window the heading is unknown, so the heights of the joints are compared.
    heights, expected = (relative(poses)[..., 1] for poses in (decoded, decode(texts[:20])))
    valid = np.broadcast_to(decoded.valid[:, None], heights.shape)
    np.testing.assert_allclose(heights[valid], expected[valid], atol=1e-5)
    assert np.isnan(heights[~valid]).all()


@settings(max_examples=80)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 400),
            st.sampled_from(GRAMMAR.vocabulary[:200:7] + GRAMMAR.vocabulary[-900::53] + [""]),
        ),
        max_size=5,
    )
)
def test_any_damage_gives_a_consistent_result(texts, slips):
    tokens = " ".join(texts[:18]).split()
    for at, token in slips:
        tokens[at % len(tokens)] = token
    decoded = decode(" ".join(tokens), strict=False)
    np.testing.assert_array_equal(np.isfinite(decoded).all(axis=(1, 3)), decoded.valid)
    assert {p.window for p in decoded.problems} >= set(np.flatnonzero(~decoded.valid.all(axis=1)))


def test_an_excerpt_stands_alone_within_the_bound(texts):
    ids = {token: id_ for id_, token in enumerate(GRAMMAR.vocabulary)}
    for start in range(len(texts)):
        excerpt, state = GRAMMAR.excerpt(texts, start, start + 9), GRAMMAR.start()
        expected = decode(texts)[start : start + 9]
        assert (
            errors_mm(
                aligned(relative(decode(excerpt)), relative(expected)), relative(expected)
            ).max()
            <= 24
        )
        assert (
            errors_mm(
                aligned(decode(excerpt)[:, :, :1], expected[:, :, :1]), expected[:, :, :1]
            ).max()
            <= 24
        )
        for token in " ".join(excerpt).split():
            state.push(ids[token])
        assert state.windows == len(expected) and "<pelvis_start>" in excerpt[0]


def test_a_keyframe_that_continues_cannot_make_the_body_jump(texts):
    ids, state = {token: id_ for id_, token in enumerate(GRAMMAR.vocabulary)}, GRAMMAR.start()
    header, first, second, *_ = texts[16].split()
    for token in [*" ".join(texts[:16]).split(), header, first]:
        state.push(ids[token])
    assert np.flatnonzero(state.allowed()).tolist() == [ids[second]]


def test_a_record_lost_before_a_gap_is_refused(records):
    last = sum(record["window_id"] < 240 for record in records) - 1
    kept = records[:last] + records[last + 1 :]
    with pytest.raises(DataError, match="a record before window_id 280 is missing"):
        decode(kept)
    expected = np.delete(decode(records, restore=True).poses, last, axis=0)
    np.testing.assert_array_equal(decode(kept, restore=True), expected)
    for start in 3, last:
        assert decode(GRAMMAR.mirrored_records(GRAMMAR.cropped(records, start, 99))).valid.all()


def test_the_golden_examples_in_the_docs():
    page = (Path(__file__).parents[3] / "docs" / "motion-grammar.md").read_text(encoding="utf-8")
    parts = page.partition("## Golden vectors")[2].split("```")[1:]
    assert len(parts) == 4
    for text, table in zip(parts[::2], parts[1::2], strict=True):
        rows = re.findall(r"\| (\d) \| (\d) \| `(\w+)` \| (.*) \|", table)
        decoded = decode(text)
        assert len(rows) == 4
        for poses in decoded, twin.decode(text)[0]:
            for window, frame, joint, position in rows:
                found = poses[int(window), int(frame), decoded.body.joints.index(joint)]
                np.testing.assert_allclose(found, np.array(position.split(", "), float), atol=1e-5)
