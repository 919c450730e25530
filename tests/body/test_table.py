import hashlib
import json
import pickle
import re

import numpy as np
import pytest

from creatures import is_symmetric
from posetok.body.body import BODIES, H36M17, MAX_JOINTS, SMPL22, SMPLH52, Body, find_body
from posetok.errors import UsageError

WORM = """
name = "worm"
ahead = ["tail", "head"]
[joints.tail]
[joints.head]
parent = "tail"
offset = [0, 0, 0.2]
"""


def loaded(tmp_path, text):
    (tmp_path / "worm.toml").write_text(text)
    return find_body(tmp_path / "worm.toml")


@pytest.mark.parametrize("body", BODIES.values(), ids=repr)
def test_a_built_in_body_is_whole_and_symmetric(body):
    assert is_symmetric(body) and body.is_human and body.size == 1
    assert np.allclose(body.rest_pose[list(body.mirror)], body.rest_pose * [-1, 1, 1])
    assert all(body.rest_pose[left, 0] > 0 for left, _ in body.heading)
    assert pickle.loads(pickle.dumps(body)) is find_body(body.name) is body


def test_smplh52_is_smpl22_with_fingers():
    for trait in ("joints", "parents", "lengths", "usual", "spread", "spacings_mm"):
        assert getattr(SMPLH52, trait)[:22] == getattr(SMPL22, trait)
    assert [len(finger) for hand in SMPLH52.hands for finger in hand.fingers] == [3] * 10
    assert not H36M17.hands


def test_a_table_survives_json_and_pickle_and_a_change_changes_its_digest(tmp_path):
    worm = loaded(tmp_path, WORM)
    copies = Body.from_table(json.loads(json.dumps(worm.table()))), pickle.loads(pickle.dumps(worm))
    assert {worm, *copies, loaded(tmp_path, "# a remark\n" + WORM)} == {worm}
    assert loaded(tmp_path, WORM.replace("0.2", "0.3")).digest != worm.digest
    # Stored tokens name their table by this digest.
    stated = {
        "name": "worm",
        "joints": {"tail": {}, "head": {"parent": "tail", "offset": [0.0, 0.0, 0.2]}},
        "ahead": ["tail", "head"],
    }
    assert worm.digest == hashlib.sha256(json.dumps(stated).encode()).hexdigest()[:8]


def test_spacing_and_tolerance_follow_the_size(tmp_path):
    small = loaded(tmp_path, "size = 0.1" + WORM)
    assert np.allclose([small.spacings_mm[1], small.tolerances_mm[1]], [2.3, 2.4])
    assert loaded(tmp_path, WORM + "tolerance_mm = 5").tolerances_mm == (24, 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WORM.replace('= "tail"', '= "tale"'), "joint head: its parent, 'tale'"),
        (WORM.replace("offset", "ofset"), "joint head: Object contains unknown field `ofset`"),
        (WORM.replace("0.2", "nan"), "joint head: Expected `float`"),
        (WORM.replace("0, 0, ", ""), "length 3"),
        (WORM + 'kind = "hinge"', "a hinge needs an axis"),
        (WORM + 'kind = "hinge"\naxis = [0, 0, 0]', "not all zeros"),
        (WORM + 'kind = "hinge"\naxis = [0, 1, 0]\nlimits = [1, 0]', "lower limit"),
        (WORM + 'kind = "slide"', "a slide needs limits"),
        (WORM + "limits = [0, 1]", "only a hinge or a slide"),
        ('feet = ["paw"]' + WORM, "feet names paw"),
        ('pairs = [["head", "head"]]' + WORM, "twice"),
        (WORM.replace('ahead = ["tail", "head"]', ""), "which way it faces"),
        (WORM.replace("worm", "My Worm"), "'My Worm' cannot stand in a token"),
        (WORM.replace("worm", "smpl22"), "the name of a built-in body"),
        (WORM + "[", "not a valid body table"),
        (WORM + "".join(f"[joints.j{n}]\n" for n in range(MAX_JOINTS)), f"2 to {MAX_JOINTS}"),
    ],
    ids=range(16),
)
def test_a_slip_in_a_table_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=re.escape(message)) as raised:
        loaded(tmp_path, text)
    assert "worm.toml" in str(raised.value)


def test_an_unknown_body_lists_the_known_ones():
    with pytest.raises(UsageError, match="h36m17, smpl22, smplh52"):
        find_body("smpl")
