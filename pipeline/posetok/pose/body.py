"""The one skeleton that every track is mapped to: H36M's 17 joints."""

FPS = 30

# joint: (parent, canonical length of the bone to it in metres). Parents come first.
BONES: dict[str, tuple[str, float]] = {
    "r_hip": ("pelvis", 0.20),
    "r_knee": ("r_hip", 0.45),
    "r_ankle": ("r_knee", 0.45),
    "l_hip": ("pelvis", 0.20),
    "l_knee": ("l_hip", 0.45),
    "l_ankle": ("l_knee", 0.45),
    "spine": ("pelvis", 0.30),
    "thorax": ("spine", 0.30),
    "nose": ("thorax", 0.20),
    "head_top": ("nose", 0.16),
    "l_shoulder": ("thorax", 0.20),
    "l_elbow": ("l_shoulder", 0.35),
    "l_wrist": ("l_elbow", 0.30),
    "r_shoulder": ("thorax", 0.20),
    "r_elbow": ("r_shoulder", 0.35),
    "r_wrist": ("r_elbow", 0.30),
}

JOINTS = ("pelvis", *BONES)
JOINT_COUNT = len(JOINTS)
# Indexed by joint. The pelvis is its own parent, at length 0.
PARENTS = (0, *(JOINTS.index(parent) for parent, _ in BONES.values()))
BONE_LENGTHS = (0.0, *(length for _, length in BONES.values()))

MIN_WINDOW_FRAMES = 2
MAX_WINDOW_FRAMES = 256
