"""Bodies of every kind, and random motion for them."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

import posetok
from posetok.body.body import Body
from posetok.body.kinematics import joint_places, to_world
from posetok.body.rotations import about, from_rotvec
from posetok.codec.motion.layout import Role, vocabulary_of
from posetok.pose.track import Windows


def table(name, joints, size=1.0, **roles):
    scaled = {
        joint: {**row, "offset": [size * metres for metres in row.get("offset", (0, 0, 0))]}
        for joint, row in joints.items()
    }
    return Body.from_table({"name": name, "size": size, "joints": scaled, **roles})


def both_sides(rows):
    """Each row is given for the left."""
    joints = {}
    for name, row in rows.items():
        for side, sign in ("l", 1), ("r", -1):
            own = {**row, "parent": row["parent"].replace("*", side)}
            own["offset"] = (row["offset"][0] * sign, *row["offset"][1:])
            joints[f"{side}_{name}"] = own
    return joints, [(f"l_{name}", f"r_{name}") for name in rows]


def beast(size=1.0):
    """Eight legs on one joint, a bone of no length, a fixed tip and a loose marker."""
    legs = {f"hip{n}x": {"parent": "chest", "offset": (0.1, 0, 0.06 * n - 0.1)} for n in range(4)}
    legs |= {f"toe{n}x": {"parent": f"*_hip{n}x", "offset": (0.2, -0.3, 0)} for n in range(4)}
    legs, pairs = both_sides(legs)
    joints = {
        "base": {},
        "chest": {"parent": "base"},
        "neck": {"parent": "chest", "offset": (0, 0.1, 0.2)},
        "nose": {"parent": "neck", "offset": (0, 0, 0.1), "kind": "fixed"},
        "marker": {
            "parent": "base",
            "offset": (0, -0.2, 0),
            "kind": "slide",
            "limits": (-0.3 * size, 0.3 * size),
        },
    }
    return table("beast", joints | legs, size, heading=pairs[:1], pairs=pairs)


def robot():
    limited = {"kind": "hinge", "axis": (1, 0, 0)}
    arms, pairs = both_sides(
        {
            "hip": {"parent": "base", "offset": (0.1, -0.1, 0), **limited, "limits": (-2, 1)},
            "knee": {"parent": "*_hip", "offset": (0, -0.35, 0), **limited, "limits": (0, 2.5)},
            "wheel": {"parent": "*_knee", "offset": (0, -0.35, 0), **limited},
        }
    )
    mast = {"kind": "slide", "axis": (0, 1, 0), "limits": (0, 0.4)}
    joints = {
        "base": {},
        "waist": {"parent": "base", "kind": "hinge", "axis": (0, 1, 0), "limits": (-1.5, 1.5)},
        "mast": {"parent": "waist", "offset": (0, 0.3, 0), **mast},
        "eye": {"parent": "mast", "offset": (0, 0.1, 0.1), "kind": "fixed"},
    }
    return table("robot", joints | arms, heading=pairs[:1], pairs=pairs)


def snake(count, size):
    joints = {"bone0x": {}}
    joints |= {
        f"bone{n}x": {"parent": f"bone{n - 1}x", "offset": (0, 0, -0.01)} for n in range(1, count)
    }
    return table("snake", joints, size, ahead=("bone3x", "bone0x"))


def moving(body, frames=64, seed=0, radians=0.35, local=None):
    """Poses and rotations of a body that sways and walks. `local` replaces joints' rotations."""
    random, count = np.random.default_rng(seed), len(body.joints)
    waves = gaussian_filter1d(random.normal(size=(2, frames + 40, count, 3)), 5, axis=1)[:, 20:-20]
    waves /= waves.std()
    turns, offsets = from_rotvec(radians * waves[0]), np.tile(body.offsets, (frames, 1, 1))
    for joint, (kind, axis) in enumerate(zip(body.kinds, body.axes, strict=True)):
        low, high = np.clip(body.limits[joint], -4, 4)
        values = (low + high) / 2 + (high - low) / 2 * np.sin(0.6 * waves[1, :, joint])
        if kind == "slide":
            offsets[:, joint] += values[:, :1] * axis if axis.any() else values
        if kind == "finger":
            turns[:, joint] = about(body.bends[joint], 0.5 + 0.4 * np.sin(waves[1, :, joint, 0]))
        elif kind == "fixed" or axis.any():
            turns[:, joint] = about(axis, values[:, 0] * (kind == "hinge"))
    for joint, own in (local or {}).items():
        turns[:, body.joints.index(joint)] = own
    world = to_world(body.parents, turns)
    path = body.size * (np.arange(frames)[:, None] * (0.01, 0, 0.04) + 0.03 * waves[1, :, 0])
    return joint_places(body.parents, offsets, world, path), world


def coded(body, poses, rotations=None, seen=None, frames=8, **settings):
    """Records straight from the search, with no cleaning, and what it reported."""
    tokenizer = posetok.Tokenizer(
        "motion", body=body, window_frames=frames, rotations=rotations is not None, **settings
    )
    channels = {"travel": poses[:, 0], "rotations": rotations, "seen": seen}
    if seen is not None:
        needed = np.stack([seen[:, body.below(j)].any(axis=1) for j in range(len(body.joints))], 1)
        channels["travel"] = np.where(needed[:, :1], poses[:, 0], np.nan)
        poses = np.where(needed[..., None], poses, np.nan)

    def cut(values):
        return values.astype(np.float32).reshape(-1, frames, *values.shape[1:])

    ids = np.arange(0, len(poses), frames)
    channels = {name: cut(values) for name, values in channels.items() if values is not None}
    encoder = tokenizer.encoder()
    batch = Windows("v", ids, cut(poses - poses[:, :1]), channels)
    encoded = encoder.encode(list(encoder.prepared([batch])))
    rows = zip(ids.tolist(), encoded.texts, encoded.side_columns["restore"], strict=True)
    records = [
        {"video_id": "v", "window_id": id_, "token_str": text.decode(), "restore": restore}
        for id_, text, restore in rows
    ]
    return tokenizer, records, encoded


def frames_of(decoded):
    """(T, J, 3) poses, and (T, J, 4) rotations or None."""
    turns, joints = decoded.channels.get("rotations"), decoded.shape[2]
    poses = decoded.poses.reshape(-1, joints, 3).astype(float)
    return poses, None if turns is None else turns.reshape(-1, joints, 4)


def random_windows(grammar, count, unseen=False):
    """Ids of `motion` windows that are rich in knots, marks and changes of sight."""
    random, state = np.random.default_rng(0), grammar.start(unseen)
    roles, curves, _ = vocabulary_of(grammar.body).columns
    windows = [[] for _ in range(count)]
    while (row := state.windows) < count:
        # The next few curves are the likeliest, or else windows would end at once.
        ids = np.flatnonzero(state.allowed())
        own = curves[ids]
        near = (own >= 0) & (own <= own[own >= 0].min(initial=len(curves)) + 2)
        if (roles[ids] >= Role.FRAME).any() and random.random() < 0.7:
            near = roles[ids] == random.choice(np.unique(roles[ids][roles[ids] >= Role.FRAME]))
        ids = ids[near] if near.any() and random.random() < 0.97 else ids
        windows[row].append(int(random.choice(ids)))
        state.push(windows[row][-1])
    return windows


def assert_sampling_allows(grammar, records):
    ids = {token: id_ for id_, token in enumerate(grammar.vocabulary)}
    state = grammar.start(unseen=True)
    for token in " ".join(record["token_str"] for record in records).split():
        assert state.allowed()[ids[token]], token
        state.push(ids[token])
    assert state.windows == len(records)
