"""The records in which the search works, and what it weighs at each level.

Joints are in the frame of the heading, from the root. NaN stands for what is not known.
"""

from functools import cache
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.jit import Record, array_field
from posetok.codec.motion.constants import MAX_LEAP_STEPS, NO_JOINT
from posetok.codec.motion.layout import Ints, Layout, ring_members, vocabulary_of

LANES = 8
ROW = MAX_WINDOW_FRAMES + LANES  # a window's frames, and some samples of the next one
KNOTS = MAX_WINDOW_FRAMES + 1  # the first is at frame -1

_LISTED = "lead", "bone", "aim", "angle", "finger", "slide", "slide_count", "length", "offset"

Floats = NDArray[np.float64]
Frames = NDArray[np.float32]


class Tuning(NamedTuple):
    price: float  # of a token, in squared tolerances
    slip_price: float  # of each mm that a planted foot moves, in mm times the tolerance
    end_weight: float  # of a window's last frame, from which the next one starts
    end_share: float  # more of that weight for each frame from knot to knot
    child_weight: float  # of the error along a child's bone, which that cannot mend
    limb_weight: float  # of a curve's error, for each joint below its own
    foresight: float  # the share of the way to a next knot over which the last should fit too
    path_weight: float  # of the error of the root's path


TUNINGS = {
    "normal": Tuning(1.3, 20, 2.5, 0, 0.5, 0, 0, 1),
    "coarse": Tuning(4.65, 5, 2.5, 0.2, 1.6, 0.5, 0.55, 1.5),
}


class Place(Record):
    value: Floats = array_field("f8", 3)
    ids: NDArray[np.int32] = array_field("i4", 2)  # the second may be NO_TOKEN
    ring: int


class Curve(Record):
    shape: int
    axes: Floats = array_field("f8", 3, 3)
    step: float
    first_ring: int
    rings: int
    rest: int  # the place that a keyframe leaves out
    price: float  # of a token, in squared mm
    # Where the last window left it, or -1 if it had no value, and with which slope a frame.
    last: int
    last_slope: Floats = array_field("f8", 3)
    # Its best knots so far. The count is -1 while it has no value.
    slope: Floats = array_field("f8", 3)
    count: int
    places: Ints = array_field("i8", KNOTS)
    knots: Floats = array_field("f8", KNOTS, 3)


class Joint(Record):
    """The first fields are a `Layout`'s. A joint or a curve that it lacks is -1."""

    number: int  # the root's is 0
    rides: bool
    is_hinge: bool
    is_wrist: bool
    is_foot: bool
    is_shaped: bool  # a finger's joint
    parent: int
    child: int  # the first, from which the siblings lead on
    sibling: int
    lead: int
    bone: int  # this and the next four are curves
    aim: int
    angle: int
    finger: int
    slide: int
    slide_count: int
    first_held: int  # its rows of the job's `held`
    held: int
    length: float
    offset: Floats = array_field("f8", 3)
    axis: Floats = array_field("f8", 3)
    bound: float
    share: float  # of the bound, that the search allows itself
    is_blamed: bool  # for a miss below it
    turns: bool
    last: Floats = array_field("f8", 3)  # in the world, where the last window left a foot
    given: Frames = array_field("f4", 3, ROW)
    decoded: Frames = array_field("f4", 3, ROW)
    given_turn: Frames = array_field("f4", 4, ROW)
    turn: Frames = array_field("f4", 4, ROW)
    strides: Frames = array_field("f4", 3, ROW)  # a foot's moves in the world
    errors: Frames = array_field("f4", 2, ROW)  # of its place in mm, and its rotation in radians


class Goal(Record):
    """What a curve should do. A limit is 1 over the square of a bound, or 0 for no bound."""

    # For all curves
    frames: int
    extent: int  # with the samples of the next window, if there are any
    most_knots: int
    miss: float  # the cost of a frame that leaves a child too little room
    tuning: Tuning = array_field([(name, "f8") for name in Tuning._fields])
    polishes: bool  # whether nearby places are tried even where the bound is met
    keeps: bool  # whether given turns and floors stay, and knots that meet their bounds
    in_world: bool  # whether the bounds hold with the root's error too
    most_radians: float  # by which a rotation may be off
    first_child_limit: float
    child_limit: float
    times: Frames = array_field("f4", ROW)  # since the frame before the window
    headings: Frames = array_field("f4", 2, ROW)  # their sine and cosine
    root_errors: Frames = array_field("f4", 3, ROW)  # zero unless `in_world`
    # For one curve
    curve: int
    shape: int
    kind: int  # how it starts, as a window does
    first: int  # the first knot that may move
    radius: float
    slope: Floats = array_field("f8", 3)  # with which it arrived, a frame
    target: Frames = array_field("f4", 3, ROW)
    weights: Frames = array_field("f4", ROW)  # 0 where nothing is known
    limits: Frames = array_field("f4", ROW)
    # Bounds about other centres than the target: x, y, z and a limit. A finger's are its joints'.
    ball_count: int
    balls: Frames = array_field("f4", 3, 4, ROW)
    finger: Floats = array_field("f8", 2, 3)  # its two bones at rest
    bone_end: int  # the joint whose children cannot mend the error along their bones
    is_planted: bool
    slip: float  # the part of a planted foot's cost which no knots can save
    strides: Frames = array_field("f4", 3, ROW)  # x, the price of a mm, and z
    # The knots on trial
    count: int
    rate: float  # knots a frame
    span: float  # frames from knot to knot
    is_placed: bool
    is_hopeless: bool
    places: Ints = array_field("i8", KNOTS)
    knots: Floats = array_field("f8", KNOTS, 3)
    path: Frames = array_field("f4", 3, ROW)


class Window(Record):
    """What numpy can work out for all windows at once, and what the search decides beside knots."""

    first_facing: Floats = array_field("f8", 2)
    last_facing: Floats = array_field("f8", 2)  # zero where the body faces no way
    lowest: float
    travels: bool
    rotations: bool
    fingers: bool
    kind: int
    turn: int
    leap_turn: int
    # Where the decoder stands as the window starts, in the input's axes, on its last floor.
    position: Floats = array_field("f8", 3)
    facing: Floats = array_field("f8", 2)
    end: int  # of its ids


class Course(Record):
    """Where the last window ended. The origin's facing and the position are in the input's axes."""

    path_bound: float
    heading: int
    last_turn: int
    height: int
    facing: Floats = array_field("f8", 2)
    position: Floats = array_field("f8", 3)  # with the floor's height in the middle
    # What a window has yet to write
    leap_count: int
    leap: Ints = array_field("i8", MAX_LEAP_STEPS)
    lifts: Ints = array_field("i8", KNOTS)  # of the floor, before each height
    no_travel_id: int
    turn_id: int  # of no turn
    lift_id: int  # of the least lift upwards


class Job(NamedTuple):
    """The arrays are of records, and few, because each call copies this."""

    goal: Goal
    window: Window
    joints: Any
    curves: Any
    places: Any
    ring_starts: Ints  # the first place of each ring, and the number of places
    held: Ints  # rows of a joint, and the hinges on the way to it


class Batch(NamedTuple):
    """N windows. The search replaces poses and rotations by what its knots decode to."""

    windows: Any
    poses: Floats  # (N, W, J, 3) from the root, whose own row is its path
    turns: Floats  # (N, W, J, 4); W is 0 if no window has rotations or fingers
    path_weights: Floats  # (N, W)
    counts: Ints  # (N, curves) of knots; -1 where a curve has no value
    kept: Ints  # (N, curves, W + 1) places, if the goal keeps them
    errors: NDArray[np.float32]  # (2, N, W, J), as a joint's
    ids: NDArray[np.int32]  # with room for the most that N windows can have


@cache
def _places(layout: Layout, thinning: int) -> tuple[Any, Ints]:
    sizes, numbers = layout.thinned(thinning)
    ids = vocabulary_of(layout.body).spellings[numbers]
    rings = np.concatenate([ring_members(own)[0] for own in sizes])
    places = Place.new(len(ids), value=layout.places[numbers], ids=ids, ring=rings)
    return places, np.cumsum(np.concatenate([[0], *sizes]))


def tables(layout: Layout, thinning: int, rotations: bool) -> tuple[Any, Any, Any, Ints, Any]:
    """A job's arrays, as far as the body decides them."""
    body, numbers, kinds = layout.body, range(len(layout.leads)), np.array(layout.kinds)
    held = [list(layout.held(joint)) for joint in numbers]
    siblings = dict(chain(*map(pairwise, body.children)))
    joints = Joint.new(
        len(numbers),
        number=numbers,
        rides=body.rides,
        is_hinge=kinds == "hinge",
        is_wrist=np.isin(numbers, layout.wrists),
        is_foot=np.isin(numbers, body.feet),
        is_shaped=kinds == "shaped",
        parent=body.parents,
        child=[children[0] if children else NO_JOINT for children in body.children],
        sibling=[siblings.get(joint, NO_JOINT) for joint in numbers],
        first_held=np.cumsum([0, *map(len, held)])[:-1],
        held=list(map(len, held)),
        given_turn=np.nan,
        **{name: getattr(layout, f"{name}s") for name in _LISTED},
        axis=layout.axes,
    )
    joints["given"][1:] = np.nan  # so the spare frames stay unknown
    charts = [curve.chart for curve in layout.curves[: layout.curve_count(rotations)]]
    rings, kept = [len(chart.sizes) for chart in charts], layout.thinned(thinning)[1]
    rests = np.array(layout.rests[: len(charts)])
    curves = Curve.new(
        len(charts),
        **{name: [getattr(chart, name) for chart in charts] for name in ("shape", "axes", "step")},
        first_ring=np.cumsum([0, *rings])[:-1],
        rings=rings,
        rest=np.where(rests < 0, rests, kept.searchsorted(rests)),
    )
    held_joints = np.reshape(list(chain(*held)), (-1, 3))[:, ::2].astype(np.int64, "C")
    return joints, curves, *_places(layout, thinning), held_joints
