import json
import pickle

import numpy as np
import pytest

import posetok
import support
from posetok import DataError, Tokenizer, UsageError
from posetok.tokenizer import as_arguments

DECLARED = {"units": "m", "up": "+y", "fps": 30}
TRACK = support.motion(200, 1) + np.arange(200, dtype="f4")[:, None, None] * np.float32(
    [0, 0, 0.03]
)


def spans(poses):
    """What stays the same wherever a document starts, and whichever way it faces."""
    return np.linalg.norm(poses - poses[:, :, :1], axis=-1)


def test_it_is_saved_loaded_and_pickled_whole(tmp_path):
    tokenizer = Tokenizer("motion", tolerance_mm=30, window_frames=12, clean={"smooth_frames": 3})
    tokenizer.save(path := tmp_path / "t.json")
    for twin in Tokenizer.load(path), pickle.loads(pickle.dumps(tokenizer)):
        assert twin == tokenizer and twin.digest == tokenizer.digest != Tokenizer("motion").digest
        assert twin.encode(TRACK, **DECLARED) == tokenizer.encode(TRACK, **DECLARED)
    path.write_text("mine")
    with pytest.raises(UsageError, match="overwrite=True"):
        tokenizer.save(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "JSON"), ("[]", "no posetok tokenizer"), ('{"posetok_tokenizer": 99}', "newer")],
)
def test_another_file_is_no_tokenizer(tmp_path, text, message):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(DataError, match=rf"t\.json: .*{message}"):
        Tokenizer.load(path)


def test_a_run_gives_the_tokenizer_that_made_it(tmp_path):
    np.save(path := tmp_path / "a.npy", TRACK)
    flags = ["--method=motion", "--tolerance-mm=30", "--output-dir", tmp_path / "out"]
    support.posetok("run", path, *support.DECLARED, *flags)
    tokenizer, file = Tokenizer.load(tmp_path / "out"), tmp_path / "out/a_tokens.jsonl"
    assert tokenizer == Tokenizer("motion", tolerance_mm=30)
    records = tokenizer.encode(*posetok.read(path, **DECLARED))
    assert records == list(map(json.loads, file.read_text().splitlines()))
    np.testing.assert_array_equal(tokenizer.decode(records), tokenizer.decode(file))


@pytest.mark.filterwarnings("ignore:.*dropped")
@pytest.mark.parametrize("start", [0, 3, 9, 16, -2])
def test_records_can_be_cropped_at_any_window_and_across_a_gap(start):
    tokenizer, track = Tokenizer("motion"), TRACK.copy()
    track[80:112] = np.nan
    records = tokenizer.encode(track, **DECLARED)
    cropped = tokenizer.crop(records, start)
    assert [each["window_id"] for each in cropped] == [r["window_id"] for r in records[start:]]
    whole = tokenizer.decode(records)[start:]
    np.testing.assert_allclose(spans(tokenizer.decode(cropped)), spans(whole), atol=0.024)


@pytest.mark.parametrize("method", ["curvature", "motion"])
def test_records_can_be_mirrored(method):
    tokenizer = Tokenizer(method)
    records = tokenizer.encode(TRACK, **DECLARED)
    reflected = tokenizer.decode(records)[:, :, list(tokenizer.body.mirror)] * (-1, 1, 1)
    np.testing.assert_allclose(tokenizer.decode(tokenizer.mirror(records)), reflected, atol=1e-5)
    with pytest.raises(DataError, match=r"<oops>.* is not a token"):
        tokenizer.mirror([{"token_str": "<oops>"}])


def test_the_wrong_body_is_an_error():
    with pytest.raises(DataError, match=r"h36m17.*smpl22"):
        Tokenizer("motion", "smpl22").decode(Tokenizer("motion").encode(TRACK, **DECLARED))


@pytest.mark.parametrize(
    "call",
    [
        lambda: Tokenizer("fit", "smpl22"),
        lambda: Tokenizer("compact", rotations=True),
        lambda: Tokenizer("motion", tolerance_mm=1),
        lambda: Tokenizer("motion", stride=4),
        lambda: Tokenizer().encode(TRACK),
        lambda: Tokenizer("compact").mirror([]),
        lambda: posetok.tokenize(TRACK, units="m", up="+y"),
        lambda: posetok.decode("<fps_30>"),
    ],
)
def test_errors_name_arguments_and_no_flags(call):
    with pytest.raises(posetok.PosetokError, match=r"\w=") as caught:
        call()
    assert "--" not in str(caught.value)


def test_flags_become_arguments_but_commands_and_names_stay():
    said = "a--b.npy: give --up +z, --fps 30 or --set clean.center=true. `posetok inspect --json`"
    assert (
        as_arguments(said)
        == 'a--b.npy: give up="+z", fps=30 or center=True. `posetok inspect --json`'
    )


@pytest.mark.parametrize("stride", [1, 4, 7])
@pytest.mark.parametrize("recentred", [False, True])
def test_overlapping_windows_are_not_taken_for_consecutive_ones(stride, recentred):
    windows = np.stack([TRACK[at : at + 8] for at in range(0, 100, stride)])
    windows = windows - recentred * windows[:, :1, :1]
    with pytest.raises(DataError, match=f"overlap: they start {stride} frames apart"):
        posetok.encode(windows, method="motion")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("frames", [np.zeros(64, int), np.arange(1, 65) // 2, np.arange(64)])
def test_held_and_repeated_frames_are_no_overlap(frames):
    assert len(posetok.encode(TRACK[frames].reshape(8, 8, 17, 3), method="motion")) == 8
