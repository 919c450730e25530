"""The orders in which tools save points that they do not name."""

from typing import Literal

from posetok.body.body import H36M17, SMPL22

Skeleton = Literal[
    "h36m17",
    "coco17",
    "smpl22",
    "smpl24",
    "smplh52",
    "smplx55",
    "mediapipe33",
    "mediapipe543",
    "kinect25",
]


def _pairs(parts: str) -> tuple[str, ...]:
    return tuple(f"{side}_{part}" for part in parts.split() for side in "lr")


def _by_side(parts: str) -> tuple[str, ...]:
    return tuple(f"{side}_{part}" for side in "lr" for part in parts.split())


_FINGERS = _by_side(
    " ".join(f"{f}{n}" for f in ("index", "middle", "pinky", "ring", "thumb") for n in "123")
)
_MEDIAPIPE = (
    *("nose", *_by_side("eye_inner eye eye_outer")),
    *_pairs("ear mouth shoulder elbow wrist pinky index thumb hip knee ankle heel foot_index"),
)
SKELETONS: dict[Skeleton, tuple[str, ...]] = {
    "h36m17": H36M17.joints,
    "coco17": ("nose", *_pairs("eye ear shoulder elbow wrist hip knee ankle")),
    "smpl22": SMPL22.joints,
    "smpl24": (*SMPL22.joints, *_pairs("hand")),
    "smplh52": (*SMPL22.joints, *_FINGERS),
    "smplx55": (*SMPL22.joints, "jaw", *_pairs("eye"), *_FINGERS),
    "mediapipe33": _MEDIAPIPE,
    "mediapipe543": (*_MEDIAPIPE, *map(str, range(33, 543))),  # then the face and the hands
    "kinect25": (
        *("pelvis", "spine", "neck", "head", *_by_side("shoulder elbow wrist hand")),
        *(*_by_side("hip knee ankle foot"), "thorax", *_by_side("hand_tip thumb")),
    ),
}
# How many points there are when a tool saves landmarks of the face, hands or feet after these.
WITH_EXTRAS: dict[Skeleton, tuple[int, ...]] = {
    "smpl24": (45,),
    "smplh52": (73,),
    "smplx55": (127, 144),
    "mediapipe33": (75, 543, 553),
}


def skeletons_of(count: int) -> list[Skeleton]:
    """Those that this many points could be."""
    return [s for s, names in SKELETONS.items() if count in (len(names), *WITH_EXTRAS.get(s, ()))]
