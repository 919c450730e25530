import json

import pytest

from posetok import JOINTS


def printed(posetok, frames, method="curvature"):
    return posetok("export", "vocab", "--window-frames", frames, "--method", method).splitlines()


def test_the_order_is_fixed(posetok):
    expected = ["<agent>", "</agent>"]
    expected += [f"<{slash}{joint}>" for joint in JOINTS for slash in ("", "/")]
    expected += [f"<fps_{fps}>" for fps in range(1, 61)]
    for joint in JOINTS:
        for letter, count in ("x", 256), ("y", 256), ("z", 256), ("t", 8):
            expected += [f"<{joint}_{letter}_{number}>" for number in range(count)]
    assert printed(posetok, 8) == expected
    expected += [f"<{joint}_t_{time}>" for joint in JOINTS for time in range(8, 24)]
    assert printed(posetok, 24) == expected


@pytest.mark.parametrize("method", ["fit", "compact"])
def test_a_longer_window_moves_no_id(posetok, method):
    longest = printed(posetok, 256, method)
    for frames in 2, 8, 9, 16, 24, 25, 100:
        tokens = printed(posetok, frames, method)
        assert tokens == longest[: len(tokens)]


@pytest.mark.parametrize(("method", "grammar"), [("fit", "xyz"), ("compact", "compact")])
def test_the_sidecar_says_how_to_read_the_file(posetok, tmp_path, method, grammar):
    posetok("export", "vocab", "--output-dir", tmp_path, "--window-frames", 24, "--method", method)
    assert (tmp_path / "pose_vocab.txt").read_text().split() == printed(posetok, 24, method)
    sidecar = json.loads((tmp_path / "posetok_vocab.json").read_text())
    assert (sidecar["grammar"], sidecar["window_frames"], sidecar["fps"]) == (grammar, 24, 30)
    assert sidecar["joints"] == list(JOINTS) and sidecar["recipe"]["tokens"]["method"] == method
