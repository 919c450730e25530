"""What each pose tool fixes about its output, as config tables that the user's own override."""

from typing import Any

_ALREADY_SMOOTH = {"smooth_frames": 1}
# A lifter's pelvis is fixed or follows the camera, so its path is not the person's.
_CAMERA_SPACE = {"skeleton": "h36m17", "units": "m", "up": "-y", "travel": False}
_OPENSIM = {"up": "+y"}  # a TRC header gives the units and the rate
_HUMANML3D = {"skeleton": "smpl22", "units": "m", "up": "+y", "fps": 20}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "motionbert": {"source": {**_CAMERA_SPACE, "units": "relative"}},
    "videopose3d": {"source": _CAMERA_SPACE},
    "mhformer": {"source": _CAMERA_SPACE},
    # MMPose saves camera space (x, y, z) as (-x, z, -y), which is a reflection.
    "mmpose": {"source": {**_CAMERA_SPACE, "up": "+z", "mirrored": True}},
    "mediapipe": {"source": {**_CAMERA_SPACE, "skeleton": "mediapipe33"}},
    "pose2sim": {"source": _OPENSIM, "clean": _ALREADY_SMOOTH},
    "opencap": {"source": _OPENSIM, "clean": _ALREADY_SMOOTH},
    "mdm": {"source": {**_HUMANML3D, "axes": "batch,joint,xyz,time"}, "clean": _ALREADY_SMOOTH},
    "humanml3d": {"source": _HUMANML3D, "clean": _ALREADY_SMOOTH},
    "bvh": {"source": {}, "clean": _ALREADY_SMOOTH},
    "c3d": {"source": {}, "clean": _ALREADY_SMOOTH},
    "amass": {"source": {"units": "m", "up": "+z"}, "clean": _ALREADY_SMOOTH},
    "aist": {"source": {"units": "m", "up": "+y", "fps": 60}, "clean": _ALREADY_SMOOTH},
    "gvhmr": {"source": {"units": "m"}, "clean": _ALREADY_SMOOTH},
    "wham": {"source": {"units": "m"}, "clean": _ALREADY_SMOOTH},
    "freemocap": {"source": {"skeleton": "mediapipe33", "units": "mm", "up": "+z"}},
    "ntu": {"source": {"units": "m", "up": "+y", "fps": 30}},
}

# What a tool's files say themselves, though other files with their suffix cannot.
STATED_BY_FILES = {"amass": ("fps",), "gvhmr": ("up",), "wham": ("up",)}

# Patterns for what a tool leaves beside its results, and what is no track.
LEFT_BESIDE = {
    "gvhmr": r"(^|/)preprocess/[^/]+\.pt$",
    "amass": r"(^|/)shape\.npz$|_stagei\.npz$",
    "humanml3d": r"(^|/)(Mean|Std)\.npy$",
}
