import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from demo_motion import acted
from figures import moving
from posetok.body.body import H36M17, SMPL22, SMPLH52, Body
from posetok.export.corpus import with_sides_swapped
from posetok.export.describe import describe
from walking import walk

LEFT_ARM, LEGS = list(H36M17.limbs["l_arm"][1:]), H36M17.leg_joints


def standing(frames, body=H36M17):
    return np.repeat(walk(1, body), frames, axis=0)


def turned(poses, degrees):
    """About the pelvis, by each frame's angle."""
    angles = np.broadcast_to(degrees, len(poses))[:, None]
    turns = Rotation.from_euler("y", angles, degrees=True).as_matrix()
    return (poses - poses[:, :1]) @ turns.swapaxes(1, 2) + poses[:, :1]


def lifted(poses, body, joint, degrees):
    """What hangs from the joint swings forward and up."""
    at = body.joints.index(joint)
    below, poses = list(body.below(at)), poses.copy()
    turns = Rotation.from_euler("x", -degrees[:, None], degrees=True).as_matrix()
    poses[:, below] = (poses[:, below] - poses[:, [at]]) @ turns.swapaxes(1, 2) + poses[:, [at]]
    return poses


def bump(frames, start, stop):
    return np.sin(np.pi * np.clip((np.arange(frames) - start) / (stop - start), 0, 1)) ** 2


def jump():
    poses, seconds = standing(90), np.arange(90) / 30 - 1.5
    poses[..., 1] += np.maximum(0.4 - 4.9 * seconds**2, 0)[:, None]
    return poses


def seated():
    poses = standing(60)
    for joint, degrees in ("l_hip", 90), ("r_hip", 90), ("l_knee", -90), ("r_knee", -90):
        poses = lifted(poses, H36M17, joint, np.full(60, degrees))
    return poses


def upstairs():
    poses = walk(120)
    poses[..., 1] += 0.3 * poses[:, :1, 2]
    return poses


def one_hand_then_the_other(body=H36M17):
    poses = lifted(standing(150, body), body, "r_shoulder", 170 * bump(150, 10, 60))
    return lifted(poses, body, "l_shoulder", 170 * bump(150, 80, 140))


CASES = {
    "stands": (standing(60), r"(person|Someone) stands( in place)?\.", "hand|arm|foot"),
    "walks": (acted("walk", 120, 0), "(walks|steps).* swings both arms", "runs|turns|stands|hand"),
    "runs": (acted("run", 120, 0), "runs", "walks|steps|jumps"),
    "backwards": (acted("walk", 120, 0)[::-1], "(walks|steps) backward", "forward|ahead"),
    "sideways": (
        standing(90) + np.arange(90)[:, None, None] * (0.03, 0, 0),
        "to the left",
        "walks",
    ),
    "fixed pelvis": (walk(120) - walk(120)[:, :1], "walks|steps", "metre|forward|ahead|stands"),
    "squats": (acted("squat", 120, 0), "crouches|squats", "jumps|leaps|walks|steps"),
    "jumps": (jump(), "jumps|leaps", "foot|runs"),
    "sits": (seated(), "sits|seated", "stands|crouches|squats"),
    "lies": (lifted(standing(60), H36M17, "pelvis", np.full(60, 90)), "lies", "stands|sits|hand"),
    "stairs": (upstairs(), "walks|steps", "jumps|leaps"),
    "turns": (turned(standing(90), np.linspace(0, 100, 90)), "turns (to the )?left", "right"),
    "waves": (acted("wave left hand", 120, 0), "waves the left hand", "right|both"),
    "kicks": (
        lifted(standing(60), H36M17, "r_hip", 90 * bump(60, 20, 40)),
        "kicks with the right foot",
        "left|walks|steps",
    ),
    "in order": (one_hand_then_the_other(), "right hand.*right hand.*left hand.*left hand", "both"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_caption_is_true_whichever_way_the_clip_faces_and_has_a_mirror_image(case):
    poses, true, false = CASES[case]
    caption = describe(poses, H36M17)
    assert re.search(true, caption) and not re.search(false, caption), caption
    assert re.fullmatch(r"[A-Z][\w.]*(,? [\w.]+)+\.", caption)
    assert describe(poses[..., ::-1] * (1, 1, -1) + (5, 1, 5), H36M17) == caption
    image = poses[:, list(H36M17.mirror)] * (-1, 1, 1)
    assert describe(image, H36M17) == with_sides_swapped(caption)


def test_the_seed_changes_the_wording_and_the_figures_are_right():
    captions = {describe(walk(150), H36M17, seed) for seed in range(30)}
    assert len(captions) > 15
    figures = {found for each in captions for found in re.findall(r"[\d.]+ metres[ a-d]*?\b", each)}
    assert figures == {"6 metres", "1.2 metres"}


def test_nothing_is_said_of_what_was_not_seen():
    waving, walking = acted("wave left hand", 120, 0), acted("walk", 120, 0)
    waving[:, LEFT_ARM] = walking[:, LEFT_ARM + LEGS] = np.nan
    assert not re.search("left|both", describe(waving, H36M17))
    caption = describe(walking, H36M17)
    assert re.search("(moves|travels).* the right arm", caption)
    assert not re.search("walks|steps|stands|left|both", caption)


@pytest.mark.parametrize("frames", [1, 2, 8])
def test_a_short_or_padded_clip_has_a_caption(frames):
    padded = np.concatenate([walk(frames), np.full((3, 17, 3), np.nan)])
    assert describe(padded, H36M17) == describe(walk(frames), H36M17) != ""


@pytest.mark.parametrize("body", [SMPL22, SMPLH52])
def test_the_other_human_bodies(body):
    assert re.search("walks|steps", describe(walk(90, body), body))
    caption = describe(one_hand_then_the_other(body), body)
    assert re.findall("(left|right) hand", caption) == ["right", "right", "left", "left"]


def test_another_body_travels_turns_and_moves_the_limbs_that_its_table_names():
    joints = {"base": {}, "tail": {"parent": "base", "offset": (0, 0, -0.1)}}
    for side, x in ("l", 0.02), ("r", -0.02):
        joints[f"wing_{side}"] = {"parent": "base", "offset": (x, 0, 0)}
        joints[f"tip_{side}"] = {"parent": f"wing_{side}", "offset": (0, -0.1, 0)}
    pairs = [("wing_l", "wing_r"), ("tip_l", "tip_r")]
    limbs = {"wing_l": "wing_l", "wing_r": "wing_r"}
    roles = {"name": "bird", "size": 0.2, "heading": pairs[:1], "pairs": pairs, "limbs": limbs}
    bird = Body.from_table(roles | {"joints": joints})
    poses = lifted(moving(bird, 90, radians=0)[0], bird, "wing_r", 120 * bump(90, 30, 80))
    caption = describe(turned(poses, np.linspace(0, -70, 90)), bird)
    for true in "(moves|travels)", "turns (to the )?right", "(raises|lifts) the right wing":
        assert re.search(true, caption), caption
    assert not re.search("person|Someone|walks|tail|left wing", caption)
