"""docs/motion-grammar.md, followed one token and one frame at a time, with scipy."""

import math
import re

import numpy as np
from scipy.interpolate import CubicHermiteSpline, PchipInterpolator
from scipy.spatial.transform import Rotation

from posetok.body.body import BODIES

ARM = 115
X, Y, Z = np.eye(3)


def unit(vector):
    return np.divide(vector, np.linalg.norm(vector))


def about(axis, radians):
    return Rotation.from_rotvec(np.multiply(axis, radians))


def swing(start, end):
    axis, cos = np.cross(start, unit(end)), start @ unit(end)
    if 1 + cos < 1e-12:
        return about(unit(np.cross(start, np.eye(3)[np.abs(start).argmin()])), math.pi)
    return Rotation.from_quat([*axis, 1 + cos])


def angle_on_ring(around, size):
    return 2 * math.pi * (around if size % 2 else around - math.copysign(0.5, around)) / size


def scaled(vector, length):
    return length * (unit(vector) if np.linalg.norm(vector) >= min(1, length / 50) else Z)


class Figure:
    """What the grammar derives from a body's table, in mm on a body of size 1."""

    def __init__(self, body):
        self.body, self.offsets = body, 1000 * body.offsets / body.size
        self.lengths = [1000 * length / body.size for length in body.lengths]
        self.wrists = [hand.wrist for hand in body.hands]
        self.fingers = {finger[0]: finger for hand in body.hands for finger in hand.fingers}

    def is_free(self, joint):
        return self.body.kinds[joint] == "slide" and not self.body.axes[joint].any()

    def is_ball(self, joint):
        return self.body.kinds[joint] == "ball" or self.is_free(joint)

    def reach(self, joint, without=None, hinges=0):
        longest = 0
        for child in self.body.children[joint]:
            kind = self.body.kinds[child]
            if self.body.rides[child] and kind != "finger" and not self.is_free(child):
                goes_on = not self.is_ball(child) and hinges < 12
                below = self.reach(child, None, hinges + (kind == "hinge")) if goes_on else 0
                if below or child != without:
                    longest = max(longest, self.lengths[child] + below)
        return longest

    def lead(self, joint):
        body, children = self.body, self.body.children[joint]
        able = [c for c in children if self.lengths[c] and body.rides[c]]
        able = [c for c in able if body.kinds[c] != "slide"]
        able = [c for c in able if body.mirror[c] == c or body.mirror[c] not in children]
        if able and self.is_ball(joint) and joint not in self.wrists:
            child = max(able, key=self.lengths.__getitem__)
            return child if self.reach(joint) <= 1.6 * self.lengths[child] else None

    def axis(self, joint):
        if self.body.kinds[joint] == "hinge":
            return self.body.axes[joint]
        bone = self.lead(joint) or joint
        return unit(self.offsets[bone]) if self.lengths[bone] else Y

    def on_sphere(self, joint, pole, last, ring, around):
        polar = math.pi * ring / last
        angle = angle_on_ring(around, max(round(2 * last * math.sin(polar)), 1))
        first = Y if abs(pole[2]) > 0.7 else Z
        first = unit(first - pole * (first @ pole))
        second = np.cross(pole, first) * (self.body.sides[joint] or 1)
        aside = math.cos(angle) * first + math.sin(angle) * second
        return math.cos(polar) * pole + math.sin(polar) * aside

    def place(self, joint, part, numbers):
        """A knot's value. Angles and slides lie along x."""
        body, number = self.body, numbers[0]
        if part == "step":
            angle = angle_on_ring(numbers[1], max(round(2 * math.pi * number), 1))
            return (20 if body.is_built_in else 14) * number * about(Y, angle).apply(Z)
        spacing = body.spacings_mm[joint] / body.size
        if part == "bone":
            last = min(max(round(math.pi * self.lengths[joint] / spacing), 24), 400)
            pole = unit(body.usual[joint])
            return self.lengths[joint] * self.on_sphere(joint, pole, last, *numbers)
        if part == "finger":
            return np.array(numbers, float)
        steps = 2 * math.pi * self.reach(joint, self.lead(joint)) / 16
        if part == "aim":
            last = min(max(round(steps / 2), 24), 180)
            return ARM * self.on_sphere(joint, self.axis(joint), last, *numbers)
        low, high = body.limits[joint]
        if part in "xyz":
            low, high = (1000 * limit / body.size for limit in (low, high))
            if self.is_free(joint):
                low = -(high := math.sqrt(3) * max(-low, high))
            step = max(min(spacing, 16), (high - low) / 2000)
        else:
            steps = min(max(steps, 60) if part == "t" else max(1.5 * steps, 120), 360)
            step = 2 * math.pi / steps
            if part == "t" or high - low >= 2 * math.pi:
                return about(Y, 2 * math.pi * number / (round(steps) // 2 * 2 + 1)).apply(ARM * Z)
        return X * (low + number * (high - low) / max(math.ceil((high - low) / step), 1))

    def curves(self, rotations, fingers, needed):
        """Those that have a value, if these joints are needed."""
        body = self.body
        for joint, parent in enumerate(body.parents):
            lead, kind = self.lead(joint), body.kinds[joint]
            is_carried = self.turns(parent, rotations, fingers) and body.rides[joint]
            if joint in needed and self.lengths[joint] and kind != "finger" and not is_carried:
                yield joint, "bone"
            if joint in needed and kind == "slide":
                yield from ((joint, part) for part in ("xyz" if self.is_free(joint) else "x"))
            if self.is_told(joint, rotations, fingers, needed):
                if joint in self.fingers:
                    yield joint, "finger"
                elif kind == "hinge":
                    yield joint, "q"
                elif self.is_ball(joint):
                    yield from [(lead, "bone") if lead else (joint, "aim"), (joint, "t")]

    def turns(self, joint, rotations, fingers):
        return rotations or (
            fingers and (joint in self.wrists or self.body.kinds[joint] == "finger")
        )

    def is_told(self, joint, rotations, fingers, needed):
        by_children = self.lead(joint) or joint in self.fingers
        by_children = by_children or (joint in self.wrists and not rotations)
        tellers = self.body.children[joint] if by_children else [joint]
        return self.turns(joint, rotations, fingers) and not needed.isdisjoint(tellers)

    def pose(self, values, rotations, fingers):
        """Joints and rotations in the frame of the heading. Those not needed lie anywhere."""
        body, places, turns, steps = self.body, [], [], {}
        for joint, parent in enumerate(body.parents):
            is_turned = joint and self.turns(parent, rotations, fingers)
            turn = turns[parent] if is_turned else Rotation.identity()
            if is_turned and body.rides[joint]:
                bone = turn.apply(self.offsets[joint])
            else:
                bone = scaled(values.get((joint, "bone"), Z), self.lengths[joint])
            for part, axis in zip("xyz", np.eye(3), strict=True):
                axis = axis if self.is_free(joint) else body.axes[joint]
                bone = bone + turn.apply(axis) * values.get((joint, part), 0 * X)[0]
            places.append(places[parent] + bone if joint else np.zeros(3))

            axis, lead = self.axis(joint), self.lead(joint)
            if (joint, "finger") in values:
                steps |= self.finger_steps(joint, *values[joint, "finger"])
            if (joint, "t") in values:
                if not rotations:
                    usual = unit(body.usual[joint])
                    turn = swing(usual, bone) * swing(axis, usual)
                if lead:
                    points = turn.inv().apply(scaled(values[lead, "bone"], self.lengths[lead]))
                turn = turn * swing(axis, points if lead else scaled(values[joint, "aim"], ARM))
            if (value := values.get((joint, "t"), values.get((joint, "q")))) is not None:
                is_line = (joint, "q") in values and np.ptp(body.limits[joint]) < 2 * math.pi
                angle = value[0] if is_line else math.atan2(*scaled(value, ARM)[::2])
                turn = turn * about(axis, angle)
            turns.append(turn * steps.get(joint, Rotation.identity()))
        return np.array(places), turns

    def finger_steps(self, knuckle, bend, spread, curl):
        along = unit(self.offsets[knuckle + 1])
        inward = unit(np.cross(self.body.bends[knuckle], along))
        axis = np.cross(along, inward)
        other = np.cross(along, axis * (self.body.sides[knuckle] or 1))
        first = about(axis, math.radians(12 * bend)) * about(other, math.radians(10 * spread))
        others = (about(axis, math.radians(15 * share * curl)) for share in (1, 0.7))
        return dict(zip(self.fingers[knuckle], [first, *others], strict=True))


def curve(knots, slope, frames):
    """Values at each frame, and the final slope. `slope` is None if it has been forgotten."""
    knots = np.array(knots, float)
    if len(knots) == 1:
        return [knots[0]] * frames, 0 * knots[0]
    times = np.linspace(-1, frames - 1, len(knots))
    slopes = PchipInterpolator(times, knots)(times, 1)
    if slope is not None:
        secant = (knots[1] - knots[0]) / (times[1] - times[0])
        limited = np.sign(secant) * np.minimum(np.abs(slope), 3 * np.abs(secant))
        slopes[0] = np.where(slope * secant > 0, limited, 0)
    return CubicHermiteSpline(times, knots, slopes)(np.arange(frames)), slopes[-1]


def split(token, body):
    """The joint that a token names, if any, and the rest of it."""
    if not body.is_built_in:
        *joint, rest = token.split(".")[1:]
        return body.joints.index(joint[0]) if joint else None, rest
    name = max((name for name in body.joints if token.startswith(f"{name}_")), key=len)
    joint, rest = body.joints.index(name), token[len(name) + 1 :]
    return joint if joint or re.match(r"aim|t-?\d|.*seen", rest) else None, rest


def decode(text, body=None):
    """(N, W, J, 3) metres and (N, W, J, 4) rotations, from well-formed windows."""
    poses, rotations, knots, ends, slopes, changes, held = [], [], {}, {}, {}, [], []
    heading, position, in_keyframe, frame = 0, np.zeros(3), False, 0
    for token in re.findall(r"<([^<>]*)>", text):
        if header := re.fullmatch(r"motion1_([\w.]+)_w(\d+)", token):
            body = BODIES.get(header[1], body)
            figure, frames, in_keyframe = Figure(body), int(header[2]), True
            ends, slopes, hidden, mode = {}, {}, set(), [bool(body.axes.any()), bool(body.hands)]
            continue
        joint, rest = split(token, body)
        word, numbers = re.sub(r"_?-?\d+", "", rest), list(map(int, re.findall(r"-?\d+", rest)))
        if word == "start":
            heading, position = 0, np.zeros(3)
        elif word == "resume":
            heading += 5 * numbers[0] if poses else 0
        elif word in ("rotations", "no_rotations", "no_fingers"):
            mode[word == "no_fingers"] = word == "rotations"
        elif word == "frame":
            frame = numbers[0]
        elif word.endswith("seen"):
            joints = body.below(joint) if "limb" in word else [joint]
            changes.append((frame, set(joints), "unseen" in word))
        elif word == "floor":
            position[1] += 300 * numbers[0] if poses or not in_keyframe else 0
            ends["height"] = ends.get("height", 0) - 300 * numbers[0]
            knots["height"] = [height - 300 * numbers[0] for height in knots.get("height", [])]
        elif word in ("h", "no_travel"):
            height = 15 * (numbers[0] - 40) if numbers else 0
            if in_keyframe:
                ends["height"], in_keyframe, is_keyed = height, False, True
            else:
                knots.setdefault("height", []).append(height)
        elif word in ("r", "aim_r", "b"):
            held = numbers
        elif word != "turn":
            part = {"r": "bone", "a": "bone", "b": "finger", "s": "finger"}.get(word[0], word)
            part = "step" if joint is None else "aim" if "aim" in word else part
            value, held = figure.place(joint, part, held + numbers), []
            if not in_keyframe:
                knots.setdefault((joint, part), []).append(value)
            elif part != "step":
                ends[joint, part] = value
            elif poses:
                position += about(Y, math.radians(heading)).apply(value)
        else:
            seen = []
            for at in range(frames):
                for _, joints, hides in (change for change in changes if change[0] == at):
                    hidden = hidden | joints if hides else hidden - joints
                absent = {j for finger in figure.fingers.values() for j in finger if not mode[1]}
                seen.append(set(range(len(body.joints))) - hidden - absent)
            needed = [{above for j in own for above in body.line(j)} for own in seen]
            ground, turn = (None, "step"), 5 * numbers[0]
            ends[ground], ends["heading"], knots["heading"] = 0 * X, heading, [heading + turn]
            knots[ground] = list(np.cumsum(knots.get(ground, []), axis=0))
            names = ["heading", "height", ground, *figure.curves(*mode, set().union(*needed))]
            paths, last_ends, last_slopes, ends, slopes = {}, ends, slopes, {}, {}
            for name in names:
                if is_keyed and name not in last_ends:
                    last_ends[name] = ARM * (Z if name[1] == "t" else figure.axis(name[0]))
                own = [last_ends[name]] if name in last_ends else []
                own += knots.get(name, [])
                paths[name], slopes[name] = curve(own, last_slopes.get(name), frames)
                ends[name] = own[-1]
            start = about(Y, math.radians(heading))
            poses.append(np.full((frames, len(body.joints), 3), np.nan))
            rotations.append(np.full((frames, len(body.joints), 4), np.nan))
            for at in range(frames):
                values = {name: path[at] for name, path in paths.items()}
                places, turns = figure.pose(values, *mode)
                facing = about(Y, math.radians(values["heading"]))
                root = position + start.apply(values[ground]) + Y * values["height"]
                for j in range(len(body.joints)):
                    if j in seen[at]:
                        poses[-1][at, j] = (root + facing.apply(places[j])) * body.size / 1000
                    if mode[0] and figure.is_told(j, *mode, needed[at]):
                        rotations[-1][at, j] = (facing * turns[j]).as_quat()
            position = position + start.apply(ends[ground])
            slopes[ground] = about(Y, math.radians(-turn)).apply(slopes[ground])
            heading, knots, changes, frame, is_keyed = heading + turn, {}, [], 0, False
    return np.array(poses), np.array(rotations)
