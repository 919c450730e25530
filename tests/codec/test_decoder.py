import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from damage import damaged, sample_tokens
from posetok import JOINTS, DataError, decode
from posetok.codec import text as passages
from twins.decoder import decode_window


def block(joint, times=(0, 3, 7), level=100):
    knots = [
        f"<{joint}_t_{t}> " + " ".join(f"<{joint}_{axis}_{level + t}>" for axis in "xyz")
        for t in times
    ]
    return " ".join([f"<{joint}>", *knots, f"</{joint}>"])


def window(times=(0, 3, 7), level=100):
    return " ".join(["<fps_30>", *(block(joint, times, level) for joint in JOINTS)])


GOOD, OTHER, LONG = window(), window(level=50), window((0, 9, 23))
POSES = decode_window(GOOD.split())
NOSE, FROM_NOSE = block("nose"), JOINTS[JOINTS.index("nose") :]


@pytest.mark.parametrize("frames", [2, 3, 4, 8, 24, 256])
def test_equals_scipy_at_every_knot_count(frames):
    windows = sample_tokens("curvature", frames, 6 if frames > 24 else frames)
    decoded = decode(map(" ".join, windows))
    assert decoded.dtype == np.float32
    np.testing.assert_allclose(decoded, [decode_window(each) for each in windows], atol=1e-6)
    knots = [sum("_t_" in token for token in each) for each in windows]
    assert decoded.is_knot.sum(axis=(1, 2)).tolist() == knots


@pytest.mark.parametrize("between", ["", " ", "\r\n", ", ", " so a < b <i> <nose_ring> é "])
@pytest.mark.parametrize("wrap", ["{}", "<agent>{}</agent>", "Use <agent> tags: <s_1>{}<s_2>."])
def test_spacing_prose_and_other_tags_change_nothing(between, wrap):
    text = "".join(wrap.format(between.join(each.split())) for each in (GOOD, OTHER))
    np.testing.assert_array_equal(decode(text), decode([GOOD, OTHER]))


# What is replaced, by what, the message, and the joints that are lost.
BROKEN = [
    ("<nose_t_3>", "<nose_t_0>", "nose.*time is repeated", ["nose"]),
    (NOSE, block("nose", (0, 5, 3, 7)), "nose.*backward, from 5 to 3", ["nose"]),
    (NOSE, block("nose", (1, 7)), "expected <nose_t_0>, got <nose_t_1>", ["nose"]),
    (NOSE, block("nose", (0, 3)), "at time 3, other joints' at 7", ["nose"]),
    (block("pelvis"), block("pelvis", (0, 200), 0), "at time 200, other joints' at 7", ["pelvis"]),
    (NOSE, block("nose", (0,)), "expected <nose_t_N>, got </nose>", ["nose"]),
    (NOSE, "<nose> </nose>", "<nose> stands outside any joint", ["nose"]),
    ("<nose_y_103>", "<spine_y_9>", "expected <nose_y_N>, got <spine_y_9>", ["nose"]),
    ("<nose_y_103>", "<nose_z_103>", "expected <nose_y_N>", ["nose"]),
    ("<nose_y_103>", "<audio_5>", "expected <nose_y_N>", ["nose"]),
    ("<nose_y_103>", "<fps_30>", "got <fps_30>", ["nose"]),
    ("<nose_y_103>", "<pelvis>", "got <pelvis>", ["nose"]),
    ("<pelvis_y_100>", "<pelvis>", "got <pelvis>", ["pelvis"]),
    ("<nose_y_103>", "<r_wrist>", "got <r_wrist>", ["nose"]),
    ("<nose_y_103>", "<nose_y_256>", "0 to 255, got <nose_y_256>", ["nose"]),
    ("<nose_y_103>", "<nose_y_-1>", "0 to 255", ["nose"]),
    ("<nose_t_7>", f"<nose_t_{'9' * 5000}>", r"got <nose_t_9+\.\.\.>", ["nose"]),
    (NOSE, "", "missing joints: nose", ["nose"]),
    (block("pelvis"), "", "missing joints: pelvis", ["pelvis"]),
    (GOOD[GOOD.index("<nose>") :], "", "cut short: it lacks nose, head_top", FROM_NOSE),
    (GOOD[GOOD.index("<nose_t_7>") :], "", "nose.*cut short", FROM_NOSE),
    (
        GOOD[GOOD.index("07> </nose>") :],
        "",
        "expected <nose_z_N>, but .* cut short",
        FROM_NOSE,
    ),
    (NOSE, NOSE + block("nose", level=9), "<nose> is repeated", []),
    (NOSE, NOSE + block("pelvis", level=9), "<pelvis> is repeated", []),
    (f"{block('thorax')} {NOSE}", NOSE + block("thorax"), "<thorax> is .*out of order", []),
    ("<nose> ", "", "expected <nose>", []),
    ("</nose>", "", "another knot or </nose>, got <head_top>", []),
    ("</r_wrist>", "", "cut short", []),
    ("</nose>", "</nose> <nose_x_1>", "outside any joint", []),
    ("<fps_30>", "", "expected <fps_N> with N from 1 to 60, got <pelvis>", []),
    ("<fps_30>", "<fps_0>", "expected <fps_N> with N from 1 to 60, got <fps_0>", []),
]


@pytest.mark.parametrize(("old", "new", "message", "lost"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_window_is_explained_or_salvaged(old, new, message, lost):
    text = "\n".join([GOOD, GOOD.replace(old, new), GOOD])
    with pytest.raises(DataError, match=f"^window 1, (?=.*line 2, column).*{message}"):
        decode(text)

    decoded = decode(text, strict=False)
    expected = np.stack([POSES] * 3)
    expected[1][:, [JOINTS.index(joint) for joint in lost]] = np.nan
    np.testing.assert_allclose(decoded, expected, atol=1e-6)
    np.testing.assert_array_equal(decoded.valid, np.isfinite(expected).all(axis=(1, 3)))
    assert not decoded.is_knot[~decoded.valid].any()
    assert decoded.valid_rate == pytest.approx(2 / 3 if lost else 1)
    assert {problem.window for problem in decoded.problems} == {1}


def test_the_place_names_the_record_and_points_at_the_token():
    broken = GOOD.replace("<nose_t_3>", "<nose_t_0>")
    records = [{"token_str": GOOD}, {"video_id": "a", "window_id": 96, "token_str": broken}]
    (problem,) = decode(records, strict=False).problems
    column = GOOD.index("<nose_t_3>") + 1
    assert problem.place == f"record 1 (video_id 'a', window_id 96), line 1, column {column}"
    assert (problem.window, problem.joint) == (1, "nose")


def test_windows_without_fps_tokens_stay_apart():
    text = (GOOD + GOOD[: GOOD.index("<nose>")] + OTHER).replace("<fps_30>", "")
    decoded = decode(text, strict=False)
    assert decoded.valid.sum(axis=1).tolist() == [17, 9, 17]
    assert decoded.fps.tolist() == [0, 0, 0]
    np.testing.assert_array_equal(decoded[2], decode(OTHER)[0])


def test_a_cut_in_the_first_joint_gives_no_length_and_no_pose():
    decoded = decode(GOOD[: GOOD.index("<pelvis_t_7>")], strict=False)
    assert np.isnan(decoded).all() and not decoded.valid.any()


def test_mixed_lengths():
    with pytest.raises(DataError, match=r"window 1.*8 frames.*of 24"):
        decode([LONG, GOOD, GOOD])
    usual = decode([LONG, GOOD, GOOD], strict=False)
    assert usual.shape[1] == 8 and usual.valid.all(axis=1).tolist() == [False, True, True]
    chosen = decode([LONG, GOOD, GOOD], strict=False, window_frames=24)
    assert chosen.shape[1] == 24 and chosen.valid.any(axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize("text", ["", "I cannot dance.", "<agent> </agent>"])
def test_a_text_without_tokens_counts_as_a_failed_window(text):
    with pytest.raises(DataError, match="no window of pose tokens"):
        decode(text)
    decoded = decode([GOOD + GOOD, text, GOOD], strict=False)
    assert decoded.sources.tolist() == [0, 0, 1, 2]
    assert np.isnan(decoded[2]).all() and decoded.valid_rate == 0.75


def test_an_agent_without_tokens_among_good_windows_counts_too():
    decoded = decode(f"<agent>{GOOD}</agent> <agent>dances</agent> <agent>{GOOD}", strict=False)
    assert decoded.valid.sum(axis=1).tolist() == [17, 0, 17]


@settings(max_examples=300)
@given(damaged("curvature"))
def test_strict_agrees_with_the_twin_and_lenient_invents_nothing(pair):
    whole, tokens = pair
    decoded = decode(" ".join(tokens), strict=False)
    try:
        expected = decode_window(tokens)
    except ValueError:
        assert decoded.problems
        expected = decode_window(whole)
    else:
        assert not decoded.problems
    for poses, valid in zip(decoded, decoded.valid, strict=True):
        np.testing.assert_allclose(poses[:, valid], expected[:, valid], atol=1e-6)
        assert np.isnan(poses[:, ~valid]).all()
    if tokens != whole[: len(tokens)]:
        assert decoded.valid.sum() >= 15


@settings(max_examples=150)
@given(st.lists(damaged("curvature", slips=4) | damaged("compact", slips=4), max_size=4))
def test_any_damage_gives_a_consistent_result(pairs):
    text = " ".join(token for _, tokens in pairs for token in tokens)
    decoded = decode(text, strict=False)
    for check, expected in (np.isfinite, decoded.valid), (np.isnan, ~decoded.valid):
        np.testing.assert_array_equal(check(decoded).all(axis=(1, 3)), expected)
    assert decoded.any(axis=(1, 2, 3)).all()
    reported = {problem.window for problem in decoded.problems}
    assert reported >= set(np.flatnonzero(~decoded.valid.all(axis=1)))
    if reported:
        with pytest.raises(DataError):
            decode(text)


@pytest.mark.parametrize("batch_chars", [7, 1000, 5000])
def test_a_long_text_is_read_in_parts_with_the_same_result(monkeypatch, batch_chars):
    compact = " ".join(sample_tokens("compact")[0])
    parts = [
        GOOD,
        " ",
        OTHER[:900],
        "\nprose\n",
        compact,
        GOOD.replace("se_t_3", "se_t_0"),
        compact,
    ]
    text = "".join(parts * 3) + " the end" * 1000
    whole = decode(text, strict=False)
    monkeypatch.setattr(passages, "BATCH_CHARS", batch_chars)
    for source in text, io.StringIO(text):
        in_parts = decode(source, strict=False)
        np.testing.assert_array_equal(in_parts, whole)
        assert in_parts.problems == whole.problems
    assert len(whole) == 15


COMPACT = sample_tokens("compact")[0]


def lost_joints(decoded):
    return [joint for joint, valid in zip(JOINTS, decoded.valid[0], strict=True) if not valid]


def test_both_grammars_decode_from_one_text():
    text = f"<agent>{''.join(COMPACT)}</agent> and <b>then</b> {GOOD} {' '.join(COMPACT)} done"
    decoded = decode(text)
    assert decoded.fps.tolist() == [30, 30, 30]
    np.testing.assert_allclose(decoded[1], POSES, atol=1e-6)
    np.testing.assert_array_equal(decoded[0], decoded[2])
    thigh = np.linalg.norm(decoded[0, :, 2] - decoded[0, :, 1], axis=1)
    np.testing.assert_allclose(thigh, 0.45, atol=1e-6)


@pytest.mark.parametrize("junk", ["<audio_5>", "the", "<l_elbow_d_99999>", "<nose_x_3>"])
def test_junk_in_place_of_a_compact_knot_costs_that_limb(junk):
    text = " ".join(COMPACT)
    knot = list(re.finditer(r"<l_elbow_d_\d+>", text))[1]
    broken = text[: knot.start()] + junk + text[knot.end() :]
    with pytest.raises(DataError, match=f"column {knot.start() + 1}: {junk}"):
        decode(broken)
    decoded = decode(broken, strict=False)
    assert lost_joints(decoded) == ["l_elbow", "l_wrist"]
    valid = decoded.valid[0]
    np.testing.assert_array_equal(decoded[0][:, valid], decode(text)[0][:, valid])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (COMPACT[:1], "cut short"),
        (COMPACT[1:], "expected a header"),
        (["<compact9_w8>", *COMPACT[1:]], "<compact9_w8> is not one of"),
        (["<compact1_w99999999999>", *COMPACT[1:]], "is not one of"),
    ],
)
def test_an_unreadable_compact_window_is_all_nan(tokens, message):
    decoded = decode(" ".join([*tokens, *COMPACT]), strict=False)
    assert message in decoded.problems[0].message
    assert np.isnan(decoded[0]).all() and decoded.valid.sum(axis=1).tolist() == [0, 17]


@pytest.mark.parametrize("after", [GOOD, " ".join(COMPACT), f"</agent> Then {GOOD}"])
def test_a_compact_window_cut_short_spares_the_next(after):
    decoded = decode(" ".join([*COMPACT[:-1], "Sorry, again:", after]), strict=False)
    assert len(decoded.problems) == 1 and "cut short" in decoded.problems[0].message
    assert lost_joints(decoded) == ["head_top"]
    assert len(decoded) == 2 and decoded.valid[1].all()


@pytest.mark.parametrize("junk", ["...", "\ufffd", "<", ",", "<head_top_end_5>"])
def test_no_joint_is_wrong_when_a_mark_or_an_early_end_replaces_a_compact_token(junk):
    whole = " ".join(COMPACT)
    (poses,) = decode(whole)
    first_of_last_bone = next(at for at, tag in enumerate(COMPACT) if "head_top" in tag)
    for at in range(1, first_of_last_bone - 1):
        text = " ".join([*COMPACT[:at], junk, *COMPACT[at + 1 :], whole])
        decoded = decode(text, strict=False)
        assert decoded.valid.all(axis=1).tolist() == [False, True]
        kept = decoded.valid[0]
        np.testing.assert_array_equal(decoded[0][:, kept], poses[:, kept])


@pytest.mark.parametrize("instead", ["", "<r_wrist_d_1>"])
def test_a_compact_window_without_its_header_spares_the_one_before(instead):
    decoded = decode(" ".join([*COMPACT, instead, *COMPACT[1:]]), strict=False)
    assert decoded.valid.sum(axis=1).tolist() == [17, 0]


@pytest.mark.parametrize("between", [", ", "', '", "\\n"])
def test_one_separator_between_all_compact_tokens_changes_nothing(between):
    np.testing.assert_array_equal(decode(between.join(COMPACT)), decode("".join(COMPACT)))
    with pytest.raises(DataError, match="not a token"):
        decode(between.join([*COMPACT[:3], "", *COMPACT[4:]]))


@pytest.mark.parametrize(
    ("form", "documents"),
    [
        (lambda w: [w, w, w], [0, 0, 0]),
        (lambda w: f"{w}\n{w}\n{w}", [0, 0, 0]),
        (lambda w: f"<agent> {w} </agent> <agent> {w} </agent>\n<agent> {w} </agent>", [0, 0, 1]),
        (lambda w: [f"{w} {w}", w], [0, 0, 1]),
        (lambda w: f"walks {w}, {w} runs <agent> {w} </agent>", [0, 0, 1]),
        (lambda w: [{"token_str": w, "video_id": video} for video in "aab"], [0, 0, 1]),
        (lambda w: [{"token_str": w, "text": True}] * 2, [0, 1]),
    ],
)
def test_each_window_knows_its_document(form, documents):
    assert decode(form(" ".join(sample_tokens()[0]))).documents.tolist() == documents
