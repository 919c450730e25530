"""Small BVH and C3D files, in the manner of each family of rigs and marker sets."""

import struct

import numpy as np

# The spine and the left limbs from the pelvis outwards. A star marks our joints, a tilde a bone
# of no length; {s} and {side} are the side.
RIGS = {
    "cmu": (
        "Hips ~LowerBack Spine Spine1 / ~Neck *Neck1 Head",
        "~{s}HipJoint *{side}UpLeg *{side}Leg *{side}Foot {side}ToeBase",
        "~{side}Shoulder *{side}Arm *{side}ForeArm *{side}Hand {side}HandIndex1",
    ),
    "mixamo": (
        "Hips Spine Spine1 Spine2 / *Neck Head",
        "*{side}UpLeg *{side}Leg *{side}Foot {side}ToeBase",
        "{side}Shoulder *{side}Arm {side}ArmRoll *{side}ForeArm *{side}Hand {side}HandThumb1",
    ),
    "xsens": (
        "Hips Chest Chest2 Chest3 Chest4 / *Neck Head",
        "*{side}Hip *{side}Knee *{side}Ankle {side}Toe",
        "{side}Collar *{side}Shoulder *{side}Elbow *{side}Wrist",
    ),
    "bandai": (
        "Hips Spine Chest / *Neck Head",
        "*UpperLeg_{s} *LowerLeg_{s} *Foot_{s} Toes_{s}",
        "Shoulder_{s} *UpperArm_{s} *LowerArm_{s} *Hand_{s}",
    ),
    "daz": (
        "hip abdomen chest / *neck head",
        "{l}Buttock *{l}ThighBend {l}ThighTwist *{l}Shin *{l}Foot",
        "{l}Collar *{l}ShldrBend {l}ShldrTwist *{l}ForearmBend {l}ForearmTwist *{l}Hand",
    ),
    "smpl": (
        "Pelvis Spine1 Spine2 Spine3 / *Neck Head",
        "*{s}_Hip *{s}_Knee *{s}_Ankle {s}_Foot",
        "{s}_Collar *{s}_Shoulder *{s}_Elbow *{s}_Wrist {s}_Hand",
    ),
    "rigify": (
        "hips spine chest / *neck head",
        "*thigh.{s} thigh.{s}.001 *shin.{s} *foot.{s} toe.{s}",
        "shoulder.{s} *upper_arm.{s} upper_arm.{s}.001 *forearm.{s} *hand.{s}",
    ),
}
_OFFSETS = {
    "hip": (10, -5, 0), "knee": (0, -42, 0), "ankle": (0, -42, 0),
    "shoulder": (14, 0, 0), "elbow": (28, 0, 0), "wrist": (25, 0, 0),
}  # fmt: skip


def bvh_text(rig="mixamo", frames=12, prefix="", order="ZXY", tip=15, size=1.0, translated=False):
    """The file, in cm times `size`, and the name in it of each of our limb joints."""
    lines, columns, ours = ["HIERARCHY"], [], {}
    rng = np.random.default_rng(0)

    def enter(name, offset):
        offset = np.multiply(offset, 0 if name[0] == "~" else size)
        moves = translated or not columns
        names = [f"{a}position" for a in "XYZ" if moves] + [f"{a}rotation" for a in order]
        lines.append(f"{'JOINT' if columns else 'ROOT'} {prefix}{name.lstrip('*~')}")
        lines.extend(["{", "OFFSET {} {} {}".format(*offset)])
        lines.append(f"CHANNELS {len(names)} {' '.join(names)}")
        if moves:
            step = np.array([0, 0, 0 if columns else size])
            columns.extend((offset + step * np.arange(frames)[:, None]).T)
        angles = rng.uniform(-9, 9, (3, 1)) + np.sin(np.arange(frames) / 20)
        columns.extend(angles * (not name.endswith(("HipJoint", "Buttock"))))

    def leave(joints, end):
        lines.extend(["End Site", "{", f"OFFSET 0 {end * size} 0", *"}" * (joints + 1)])

    def limbs(pattern, joints, other):
        for side, x in (("Left", 1), ("Right", -1)):
            names = pattern.format(side=side, s=side[0], l=side[0].lower()).split()
            to_come = list(joints)
            for name in names:
                joint = to_come.pop(0) if name[0] == "*" else None
                enter(name, np.multiply(_OFFSETS.get(joint, other), (x, 1, 1)))
                if joint:
                    ours[f"{side[0].lower()}_{joint}"] = prefix + name[1:]
            leave(len(names), 1)

    trunk, legs, arms = RIGS[rig]
    (pelvis, *spine), head = (part.split() for part in trunk.split("/"))
    enter(pelvis, (0, 95, 0))
    limbs(legs, ("hip", "knee", "ankle"), (0, -1, 2))
    for name in spine:
        enter(name, (0, 40 / len(spine), 0))
    limbs(arms, ("shoulder", "elbow", "wrist"), (3, 1, 0))
    for name in head:
        enter(name, (0, 10, 0))
        ours |= {"thorax": prefix + name[1:]} if name[0] == "*" else {}
    leave(len(head) + len(spine) + 1, tip)
    lines += ["MOTION", f"Frames: {frames}", "Frame Time: 0.033333"]
    lines += [" ".join(f"{value:.6f}" for value in row) for row in np.transpose(columns)]
    return "\n".join(lines) + "\n", ours | {"pelvis": prefix + pelvis, "nose": prefix + head[-1]}


# A standing person's left side in mm, with +z up, facing +y, and so with -x to the left.
CENTRES = {
    "hip": (-86, 25, 917), "knee": (-90, 30, 500), "ankle": (-90, 10, 80),
    "shoulder": (-190, 0, 1405), "elbow": (-230, 0, 1120), "wrist": (-240, 40, 870),
}  # fmt: skip
_SKIN = {
    "front": (-120, 80, 1000), "back": (-45, -100, 1000), "sacrum": (0, -100, 1000),
    "knee": (-148, 30, 500), "inner_knee": (-32, 30, 500),
    "ankle": (-133, 10, 80), "inner_ankle": (-47, 10, 80),
    "acromion": (-190, 0, 1450), "elbow": (-260, 0, 1120), "inner_elbow": (-200, 0, 1120),
    "thumb_side": (-240, 70, 870), "far_side": (-240, 10, 870), "wrist": (-255, 40, 870),
    "brow": (-60, 80, 1680), "nape": (-60, -80, 1680), "crown": (0, 0, 1760),
}  # fmt: skip
MARKER_SETS = {
    "plug-in gait": "front=@ASI back=@PSI knee=@KNE ankle=@ANK acromion=@SHO elbow=@ELB "
    "thumb_side=@WRA far_side=@WRB brow=@FHD nape=@BHD",
    "cmu": "front=@FWT back=@BWT knee=@KNE ankle=@ANK acromion=@SHO elbow=@ELB thumb_side=@WRA "
    "far_side=@WRB brow=@FHD nape=@BHD",
    "helen hayes": "acromion=@.Shoulder front=@.ASIS sacrum=V.Sacral knee=@.Knee ankle=@.Ankle "
    "inner_knee=@.Knee.Medial inner_ankle=@.Shank elbow=@.Elbow wrist=@.Wrist crown=Top.Head",
    "qualisys": "front=@_IAS back=@_IPS knee=@_FLE inner_knee=@_FME ankle=@_FAL inner_ankle=@_TAM "
    "acromion=@_SAE elbow=@_HLE inner_elbow=@_HME thumb_side=@_RSP far_side=@_USP",
    "qualisys sports": "front=Waist@Front sacrum=WaistBack knee=@KneeOut ankle=@AnkleOut "
    "acromion=@ShoulderTop elbow=@ElbowOut thumb_side=@WristIn far_side=@WristOut crown=HeadTop",
}


def markers(marker_set="plug-in gait", frames=10):
    """Each marker's (frames, 3) positions, by label. The person glides forward."""
    forward = np.arange(frames)[:, None] * [0.0, 5, 0]
    return {
        label.replace("@", side): np.multiply(_SKIN[place], (x, 1, 1)) + forward
        for place, label in (pair.split("=") for pair in MARKER_SETS[marker_set].split())
        for side, x in (("L", 1), ("R", -1))
    }


def c3d_bytes(labels, points, processor=84, scale=-1.0, first=1, analog=0, more=None):
    """`points` is (frames, labels, 3), with NaN for a negative residual. 100 frames a second."""
    order = ">" if processor == 86 else "<"

    def floats(values):
        values = np.asarray(values, np.float32).ravel()
        if processor == 85:
            return (values * 4).view("<u2").reshape(-1, 2)[:, ::-1].tobytes()
        return values.astype(f"{order}f4").tobytes()

    def record(name, group, content):
        link = struct.pack(f"{order}h", len(content) + 3)
        return struct.pack("bb", len(name), group) + name.encode() + link + content + b"\0"

    section = bytes([1, 80, 0, processor]) + record("POINT", -1, b"") + record("TRIAL", -2, b"")
    section += record("ANALOG", -3, b"")
    parameters = {"POINT:UNITS": ["mm"], "POINT:LABELS": labels[:255]} | (more or {})
    parameters |= {"POINT:LABELS2": labels[255:]} if labels[255:] else {}
    for key, values in parameters.items():
        if isinstance(values[0], str):
            width = max(map(len, values))
            content = bytes([255, 2, width, len(values)])
            content += "".join(value.ljust(width) for value in values).encode()
        elif isinstance(values[0], float):
            content = bytes([4, 1, len(values)]) + floats(values)
        else:
            content = bytes([2, 1, len(values)]) + np.array(values, f"{order}u2").tobytes()
        group, name = key.split(":")
        section += record(name, ["POINT", "TRIAL", "ANALOG"].index(group) + 1, content)
    section += bytes(512 - len(section) % 512)

    lost = np.isnan(points[..., :1])
    rows = np.concatenate(
        [np.where(lost, 77, points) / max(scale, 1 if scale < 0 else 0), -1.0 * lost], 2
    )
    rows = np.hstack([rows.reshape(len(rows), -1), np.full((len(rows), analog), 9)])
    data = floats(rows) if scale < 0 else rows.round().astype(f"{order}i2").tobytes()
    last = min(first + len(rows) - 1, 65535)
    header = struct.pack(
        f"{order}2B5H", 2, 80, len(labels), analog, min(first, 65535), last, 0
    ) + floats(scale)
    header += struct.pack(f"{order}2H", 2 + len(section) // 512, 1) + floats(100)
    return header.ljust(512, b"\0") + section + data
