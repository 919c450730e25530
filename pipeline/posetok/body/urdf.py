"""A robot's links and joints, from its URDF file."""

import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from posetok.body.rig import Hinge, Rig
from posetok.body.rotations import UNTURNED, about, multiply, normalized, rotate
from posetok.errors import DataError

_MOVING = ("revolute", "continuous", "prismatic")


def read_urdf(path: Path) -> Rig:
    """Each link is a joint of the rig, in metres with +z up. At rest every joint's value is 0."""
    try:
        robot = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise DataError(f"it is not valid XML: {error}") from error
    joints = robot.findall("joint")
    # The rows of joint angles state the root's place, so a link that it floats in is no part.
    worlds = {_link(joint, "parent") for joint in joints if joint.get("type") == "floating"}
    worlds -= {_link(joint, "child") for joint in joints}
    joints = [joint for joint in joints if _link(joint, "parent") not in worlds]
    children = [_link(joint, "child") for joint in joints]
    roots = sorted({_link(joint, "parent") for joint in joints} - set(children))
    if len(roots) != 1 or len(set(children)) < len(children):
        raise DataError("its joints do not join the links into one tree. Expand any xacro macros")

    names, parents, rest, frames = roots, [-1], [np.zeros(3)], [UNTURNED]
    hinges: dict[int, Hinge] = {}
    below: dict[str, list[int]] = {}
    for number, joint in reversed(list(enumerate(joints))):
        below.setdefault(_link(joint, "parent"), []).append(number)
    waiting = [(0, number) for number in below[names[0]]]
    while waiting:
        parent, number = waiting.pop()
        joint, frame = joints[number], frames[parent]
        rest.append(rest[parent] + rotate(frame, _numbers(joint, "origin", "xyz", "0 0 0")))
        angles = _numbers(joint, "origin", "rpy", "0 0 0")
        for turn in about(np.eye(3), angles)[::-1]:
            frame = multiply(frame, turn)
        if joint.get("type") != "fixed":
            hinges[number] = _hinge(joint, len(names), frame)
        waiting += [(len(names), child) for child in below.get(children[number], [])]
        names.append(children[number])
        parents.append(parent)
        frames.append(frame)
    if len(names) <= len(joints) or not hinges:
        raise DataError("its joints form a loop" if hinges else "none of its joints moves")
    return Rig(names, parents, np.array(rest), hinges=[hinges[n] for n in sorted(hinges)])


def _hinge(joint: ElementTree.Element, link: int, frame: np.ndarray) -> Hinge:
    name, kind = joint.get("name", ""), joint.get("type")
    if kind not in _MOVING:
        raise DataError(f"the joint {name} is {kind}. Model it with {', '.join(_MOVING)} joints")
    x, y, z = rotate(frame, normalized(_numbers(joint, "axis", "xyz", "1 0 0"))).tolist()
    if math.isnan(x):
        raise DataError(f"the axis of the joint {name} is all zeros")
    if kind == "continuous":
        return Hinge(link, name, (x, y, z))
    lower, upper = (_numbers(joint, "limit", key, "0")[0] for key in ("lower", "upper"))
    if not lower < upper:
        raise DataError(f"the joint {name} needs a <limit> whose lower is less than its upper")
    return Hinge(link, name, (x, y, z), (lower, upper), kind == "prismatic")


def _link(joint: ElementTree.Element, tag: str) -> str:
    if (element := joint.find(tag)) is None or "link" not in element.attrib:
        raise DataError(f"the joint {joint.get('name')} names no {tag} link")
    return element.attrib["link"]


def _numbers(joint: ElementTree.Element, tag: str, key: str, default: str) -> list[float]:
    element = joint.find(tag)
    text = default if element is None else element.get(key, default)
    try:
        numbers = [float(word) for word in text.split()]
    except ValueError:
        numbers = []
    if len(numbers) != len(default.split()) or not all(map(math.isfinite, numbers)):
        raise DataError(
            f"the joint {joint.get('name')} has {key}={text!r} in its <{tag}>, where numbers like "
            f"{default!r} belong. Expand any xacro macros"
        )
    return numbers
