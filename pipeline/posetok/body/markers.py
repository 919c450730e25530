"""Joint centres from markers on the skin: Plug-in Gait, CMU, Helen Hayes and Qualisys sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from posetok.body.names import Points, Weights, blend, plain_name
from posetok.body.rotations import Array, cross, norm

# The index of the one point that is no weighted sum. See `Pelvis`.
BELOW_PELVIS = -1

Choices = tuple[str | dict[str, float], ...]

# For each place, the ways to find it, best first. Text lists markers by plain name, with a+b for
# a midpoint; a table weighs earlier places. @ is the side, and ~ the other side.
_PELVIS: dict[str, Choices] = {
    "@_front": ("@asi @asis @ias @fwt waist@front asis@ @as",),
    "_back": (
        "lpsi+rpsi lpsis+rpsis lips+rips lbwt+rbwt waistlback+waistrback psisl+psisr",
        "sacr vsacral sacral sacrum waistback vsac vsa",
    ),
}
_PLACES: dict[str, Choices] = {
    "@_hip": (
        "@hjc @fep v@hipjc",
        # From the middle of the front markers: 0.36 of their distance out and 0.345 of it down,
        # and 0.3 of the way back. This is Harrington's regression, without units, for an adult.
        {"@_front": 0.5375, "~_front": -0.1825, "_back": 0.3, "_below": 0.345},
    ),
    "@_outer_knee": ("@kne @fle @kneeout @kneelat @knee @lek @kn",),
    "@_knee": (
        "@kjc @feo v@kneejc",
        "@kne+@knm @kne+@mkn @kne+@mkne @fle+@fme @kneeout+@kneein @kneelat+@kneemed",
        "@knee+@kneemedial",
        {"@_outer_knee": 1, "@_front": -0.24, "~_front": 0.24},
    ),
    "@_outer_ankle": ("@ank @fal @ankleout @anklelat @ankle @lm @an",),
    "@_ankle": (
        "@ajc @tio v@anklejc",
        "@ank+@med @ank+@mma @ank+@mank @fal+@tam @ankleout+@anklein @anklelat+@anklemed",
        "@ankle+@anklemedial",
        {"@_outer_ankle": 1, "@_front": -0.18, "~_front": 0.18},
    ),
    "@_acromion": (
        "@sho @saj @sae @sat @shouldertop @shoulder @acromion @acromium @acr @ac @sh",
        "@shoulderfront+@shoulderback",
    ),
    "@_shoulder": (
        "@sjc @clo v@shoulderjc",
        {"@_acromion": 1, "l_acromion": -0.04, "r_acromion": -0.04, "l_hip": 0.04, "r_hip": 0.04},
    ),
    "@_elbow": (
        "@ejc @huo v@elbowjc",
        "@elb+@mep @elb+@melb @hle+@hme @elbowout+@elbowin @elbow+@elbowmedial @lee+@mee",
        "@elb @hle @elbowout @elbow @lee @el",
    ),
    "@_wrist": (
        "@wjc @rao v@wristjc",
        "@wra+@wrb @rsp+@uhe @rsp+@usp @wristin+@wristout @wristmed+@wristlat @radius+@ulna",
        "@lw+@mw @wrist @wri @wr @wra @wrb @rsp @wristout",
    ),
    "@_foot": ("@toe @mt2 @fm2 @forefoot2 @toetip @fm1+@fm5 @mt1+@mt5",),
    "_neck": ("c7+clav cv7+snj cv7+sjn", {"l_acromion": 0.5, "r_acromion": 0.5}, "c7+ster t1+ster"),
    "_forehead": ("lfhd+rfhd lhdf+rhdf lah+rah headfront fronthead fhead sgl fron",),
    "_skull": (
        "lfhd+rfhd+lbhd+rbhd lhdf+rhdf+lhdb+rhdb lah+rah+lph+rph lfhd+rbhd rfhd+lbhd",
        "headl+headr lhead+rhead fronthead+rearhead fron+rear",
    ),
    "_crown": ("headtop tophead thead toph top", {"_skull": 1.3, "_neck": -0.3}),
    "_trunk_line": ({"_neck": 1.3, "l_hip": -0.15, "r_hip": -0.15},),
    "_nose": ({"_forehead": 0.6, "_neck": 0.4}, {"_crown": 0.5, "_neck": 0.5}, "_trunk_line"),
    "_head_top": ("_crown", {"_nose": 1.8, "_neck": -0.8}),
}
# A study of one arm does not say which it is. It is taken as the right until the motion tells.
_ONE_ARM: dict[str, Choices] = {
    "r_shoulder": ("acrotip clavac acro acromion",),
    "r_elbow": ("epicl+epicm el+em",),
    "r_wrist": ("stylr+stylu rs+us",),
}
_LIMBS = ("hip", "knee", "ankle", "foot", "shoulder", "elbow", "wrist")
_JOINTS = (*(f"{side}_{limb}" for side in "lr" for limb in _LIMBS), "_neck", "_nose", "_head_top")
_NEARLY_AS_OFTEN = 0.9


@dataclass(frozen=True)
class Pelvis:
    """The markers around a pelvis. They lie in a plane, and the hip joints lie under it."""

    left: Weights
    right: Weights
    back: Weights
    mirrored: bool = False
    has_one_arm: bool = False  # whose markers name no side

    def below(self, points: Array) -> Array:
        """One pelvis width under the middle of the two front markers."""
        left, right, back = (
            weighted_sum(points, each) for each in (self.left, self.right, self.back)
        )
        front = (left + right) / 2
        down = cross(left - right, front - back) * (-1 if self.mirrored else 1)
        width, length = (norm(v)[:, None] for v in (left - right, down))
        return np.asarray(front + down * width / np.where(length > 0, length, np.nan))


def weighted_sum(points: Array, weights: Weights) -> Array:
    return np.asarray(sum(np.float64(w) * points[:, index] for index, w in weights.items()))


def marker_points(
    markers: Points, seen: Sequence[float] | None, mirrored: bool
) -> tuple[Points, Pelvis] | None:
    """None without markers on the pelvis. `seen` is the share of frames that have each marker."""
    places = dict(markers)
    _find(_PELVIS, places, seen)
    if not {"l_front", "r_front", "_back"} <= places.keys():
        return None
    places["_below"] = {BELOW_PELVIS: 1.0}
    _find(_PLACES, places, seen)
    if is_armless := not {"l_elbow", "r_elbow"} & places.keys():
        _find(_ONE_ARM, places, seen)
    pelvis = Pelvis(places["l_front"], places["r_front"], places["_back"], mirrored, is_armless)
    return {plain_name(joint): places[joint] for joint in _JOINTS if joint in places}, pelvis


def _find(table: dict[str, Choices], places: Points, seen: Sequence[float] | None) -> None:
    def share_seen(weights: Weights) -> float:
        return min(seen[i] for i in weights if i != BELOW_PELVIS) if seen else 1

    for place, choices in table.items():
        for side, other in ("lr", "rl") if "@" in place else ("lr",):
            sides = str.maketrans("@~", side + other)
            ways = [
                blend((places[name.translate(sides)], share) for name, share in terms.items())
                for terms in _terms(choices)
                if all(name.translate(sides) in places for name in terms)
            ]
            # Inner knee markers and the like are often labelled, but taken off before the trial.
            enough = _NEARLY_AS_OFTEN * max(map(share_seen, ways), default=0)
            if enough:
                places[place.translate(sides)] = next(w for w in ways if share_seen(w) >= enough)


def _terms(choices: Choices) -> list[dict[str, float]]:
    terms = []
    for choice in choices:
        if isinstance(choice, dict):
            terms.append(choice)
        else:
            means = (mean.split("+") for mean in choice.split())
            terms += [dict.fromkeys(names, 1 / len(names)) for names in means]
    return terms
