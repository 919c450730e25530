"""Captions that rules write from motion alone.

Lengths are an adult's metres: another body's are divided by its size. What was not seen is NaN,
which passes no comparison, so no rule speaks of it. "left" and "right" only ever name a side, and
the wording never depends on which, so a mirror image gets the mirrored caption.
"""

import random
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from posetok.body.body import FPS, Body
from posetok.body.kinematics import leftward
from posetok.body.rotations import Array, normalized

_CHOICE = re.compile(r"\[([^\[\]]*)\]")  # [one|of|these]
_SIDES = {1: "left", -1: "right"}
_WAYS = ("[forward|forwards|ahead|]", "[backward|backwards]", "to the left", "to the right")
_GAITS = ("[moves|travels]", "[walks|walks|steps]", "runs")
# For each gait, the speeds in m/s below which it is slow, and above which it is fast.
_PACES = ((0.6, 2.0), (0.95, 1.5), (2.4, 3.5))
_HEIGHTS = {0.3: "[above the head|high|overhead]", 0: "above the shoulder", -1: "to chest height"}


class _Event(NamedTuple):
    start: int
    stop: int
    words: str  # with choices, and with {} where a limb's name goes
    limb: str = ""
    side: int = 0


def describe(poses: Array, body: Body, seed: int = 0) -> str:
    """One sentence about (T, J, 3) poses with +y up, at 30 frames a second."""
    shown = np.flatnonzero(np.isfinite(poses).any(axis=(1, 2)))
    poses = poses[shown[0] : shown[-1] + 1] if len(shown) else poses
    with np.errstate(invalid="ignore", divide="ignore"):
        events = sorted(_paired(list(_Figure(poses, body).events())), key=_order)
    events = [next(alike) for _, alike in groupby(events, lambda event: event.words)]
    chance = random.Random(f"{seed} {len(poses)} {[event.start // 8 for event in events]}")
    text = "[A person|Someone|The person]" if body.is_human else "[The figure|The character]"
    for number, event in enumerate(events):
        follows = number and event.start >= events[number - 1].stop - FPS // 4
        link = "[, then|, and then]" if follows else " and" if event is events[-1] else ","
        text += f"{link if number else ''} {event.words}"
    is_calm = not (np.fmax.reduce(poses) - np.fmin.reduce(poses) > 0.15 * body.size).any()
    text += "." if events else " [hardly moves|moves little]." if is_calm else " moves."
    while "[" in text:
        text = _CHOICE.sub(lambda choice: chance.choice(choice[1].split("|")), text)
    return re.sub(r" +(?=[ ,.])", "", text)


def _order(event: _Event) -> tuple[int, int, str]:
    """By start, and the whole body before its limbs."""
    return event.start // 4, bool(event.limb), re.sub("left|right", "", event.words)


def _paired(events: list[_Event]) -> Iterator[_Event]:
    """Twins that do the same at the same time share an event."""
    for event in events:
        start, stop, words, limb, side = event
        twins = [e for e in events if side and e[2:] == (words, limb, -side)]
        if twin := next((e for e in twins if e.start < stop and start < e.stop), None):
            if side > 0:
                span = min(start, twin.start), max(stop, twin.stop)
                yield _Event(*span, words.format(f"both {limb}s".replace("foots", "feet")), limb)
        else:
            yield _Event(start, stop, words.format(f"the {_SIDES.get(side, '')} {limb}"), limb)


def _smooth(values: Array, seconds: float) -> Array:
    """A running mean, over fewer frames near the ends."""
    half = round(seconds * FPS / 2)
    padded = np.pad(values, [(half, half)] + [(0, 0)] * (values.ndim - 1))
    sums = sliding_window_view(padded, 2 * half + 1, axis=0).sum(axis=-1)
    counts = np.arange(len(values)).clip(max=half)
    return np.asarray(sums.T / (counts + counts[::-1] + 1)).T


def _size(values: Array) -> Array:
    """The root mean square over a second and a half, which is a stride or more."""
    return np.sqrt(_smooth(values**2, 1.5))


def _rate(values: Array) -> Array:
    return np.asarray(np.gradient(values, axis=0)) * FPS if len(values) > 1 else np.nan * values


def _spans(holds: Any, seconds: float) -> Iterator[tuple[int, int]]:
    """Where it holds for that long, or for the whole of a shorter clip."""
    for start, stop in np.flatnonzero(np.diff(holds, prepend=False, append=False)).reshape(-1, 2):
        if stop - start >= min(seconds * FPS, len(holds)):
            yield int(start), int(stop)


def _swings(values: Array, reach: float) -> int:
    """How often they cross from one side of their middle to the other, by `reach` each way."""
    apart = values - np.median(values)
    return int(np.count_nonzero(np.diff(np.sign(apart[np.abs(apart) > reach]))))


class _Figure:
    def __init__(self, poses: Array, body: Body) -> None:
        self.body, self.world = body, (world := poses.astype(np.float64) / body.size)
        z, _, x = (leftward(body, world) * (1, 0, -1)).T  # of where it faces
        self.heading, is_known = np.full(len(world), np.nan), np.hypot(x, z) > 0
        self.heading[is_known] = np.unwrap(np.arctan2(x, z)[is_known])
        self.velocity = self._faced(_smooth(_rate(world[:, :1]), 0.7))[:, 0]
        self.poses = self._faced(world)  # only differences between its joints mean anything
        self.is_person = body.is_human and body.heading and len(body.feet) == len(body.legs) == 2
        self.strides = np.zeros(len(world), np.bool_)

    def _faced(self, points: Array) -> Array:
        """With +z where the body faces, and +x to its left."""
        (x, y, z), angle = np.moveaxis(points, 2, 0), self.heading[:, None]
        sin, cos = np.sin(angle), np.cos(angle)
        return np.stack([x * cos - z * sin, y, z * cos + x * sin], axis=2)

    def events(self) -> Iterator[_Event]:
        body = self.body
        yield from self._travel()
        yield from self._turns()
        if self.is_person:
            yield from self._postures()
        for name, joints in body.limbs.items():
            base = next((joint for pair in body.heading for joint in pair if joint in joints), None)
            base, side = joints[0] if base is None else base, body.sides[joints[0]]
            ends = [joint for joint in body.below(base) if body.kinds[joint] != "finger"]
            feet = [foot for foot in body.feet if foot in joints]
            reaches = {j: sum(body.lengths[k] for k in body.line(j) if k > base) for j in ends}
            tip = max(feet or ends, key=lambda joint: reaches.get(joint, 0))
            limb = (self.poses[:, tip] - self.poses[:, base]) * (side or 1, 1, 1)
            if not self.is_person:
                words = [w for w in name.split("_") if w[1:] and w not in _SIDES.values()]
                noun, length = " ".join(words) or "limb", reaches.get(tip, 0) / body.size
                found = self._any_limb(limb / length, noun)
            else:
                found = self._leg(limb, tip) if feet else self._arm(limb)
            yield from (event._replace(side=side) for event in found)

    def _travel(self) -> Iterator[_Event]:
        """A pelvis that is fixed, as a lifter's is, tells no way, distance or speed."""
        (x, _, z), root = self.velocity.T, self.world[:, 0]
        speed, gaits = np.hypot(x, z), np.zeros(len(root), np.intp)
        moves = speed > 0.3
        if self.is_person:
            x_apart, lift, apart = np.subtract(*self.poses[:, self.body.feet].swapaxes(0, 1)).T
            sweep, stride = _size(np.hypot(_rate(x_apart), _rate(apart))), _size(apart)
            gap = np.hypot(x_apart, apart)
            gap, height = gap - _smooth(gap, 0.5), root[:, 1] - _smooth(root[:, 1], 0.5)
            # With the feet apart, a walker is lowest, and a runner is in the air.
            flies = _smooth(gap * height, 1.5) > 0.4 * _size(gap) * _size(height)
            runs = (speed > 2.1) | (flies & (speed > 1.2))
            if not (speed > 0).any():
                # Only the legs tell: a runner's heels rise higher, and more often.
                runs = _size(lift) * sweep / stride / np.pi > 0.25
                alternates = np.minimum(_size(apart.clip(min=0)), _size(apart.clip(max=0))) > 0.08
                moves = (sweep > 0.9) & alternates
            gaits = (sweep > 0.5) * (1 + (_smooth(np.where(runs, 1.0, -1.0) * moves, 3) > 0))
        ways = np.where(np.abs(z) >= np.abs(x), z < 0, 2 + (x < 0))
        kinds = _smooth(np.eye(13)[np.where(moves, 4 * gaits + ways, 12)], 1).argmax(axis=1)
        for kind in range(12):
            for start, stop in _spans((kinds == kind) & np.isfinite(speed), 0.5):
                (gait, way), pace = divmod(kind, 4), speed[start:stop].mean()
                self.strides[max(start - FPS // 3, 0) : stop + FPS // 3] |= gait > 0
                words, (slow, fast) = _GAITS[gait], _PACES[gait]
                if pace > 0.3:
                    metres = pace * (stop - start) / FPS * self.body.size
                    far = f"{metres:.0f}" if metres > 3 else f"{metres:.2g}"
                    far = f"about {far} metre{'s' * (far != '1')}"
                    how = "slowly" if pace < slow else "[quickly|fast]" if pace > fast else ""
                    rate = f"{pace * self.body.size:.2g} metres a second"
                    words += f" {_WAYS[way]} {how} [|{far}|for {far}|at {rate}]"
                if pace > 0.3 or gait:
                    yield _Event(start, stop, words)

    def _turns(self) -> Iterator[_Event]:
        heading = np.degrees(_smooth(self.heading, 1))  # hips swing with each stride
        for sign, side in _SIDES.items():
            for start, stop in _spans(sign * _rate(heading) > 5, 0.3):
                if (degrees := sign * (heading[stop - 1] - heading[start])) > 40:
                    far = f"about {round(degrees / 15) * 15} degrees"
                    yield _Event(start, stop, f"turns [{side}|to the {side}] [||{far}|by {far}]")

    def _trunk(self) -> Array:
        hips, shoulders = (self.poses[:, self.body.heading[end]].mean(axis=1) for end in (0, -1))
        return normalized(shoulders - hips)

    def _postures(self) -> Iterator[_Event]:
        body, poses = self.body, self.poses
        hips, trunk = poses[:, body.heading[0]].mean(axis=1), self._trunk()
        feet = (poses[:, body.feet] - hips[:, None]) / body.leg_length
        height, ahead = -feet[..., 1].min(axis=1), feet[..., 2].min(axis=1)
        is_up, lies = trunk[:, 1] > 0.5, (np.abs(trunk[:, 1]) < 0.4) & (np.abs(height) < 0.3)
        is_low = (height < 0.72) & (height > 0) & (trunk[:, 1] > 0.4)
        # Both feet rise above where they were and will be, as they do not on stairs.
        lowest = self.world[:, body.feet, 1].min(axis=1)
        around = sliding_window_view(np.pad(lowest, 15, "edge"), 16)
        floor = np.maximum(around[:-15].min(axis=1), around[15:].min(axis=1))
        root = self.world[:, 0, 1]
        jumps = (lowest - floor > 0.12 + 0.2 * self.strides) & (root - _smooth(root, 1) > 0.05)
        is_still = (np.hypot(*self.velocity.T[::2]) < 0.3) & ~self.strides
        stands = is_up & (height > 0.85) & is_still & ~(_smooth(jumps * 1.0, 0.7) > 0)
        for holds, seconds, words in (
            (stands, 1, "[stands|stands|stands in place]"),
            (jumps & is_up, 0.1, "[jumps|jumps up|leaps]"),
            (is_low & (ahead < 0.35) & ~self.strides, 0.2, "[crouches|crouches down|squats]"),
            (is_low & (ahead >= 0.35) & is_still, 1, "[sits|is seated]"),
            (lies & is_still, 1, "[lies|lies flat]"),
            ((trunk[:, 2] > 0.6) & (height > 0.75), 0.3, "[bends|leans] forward"),
        ):
            yield from (_Event(*span, words) for span in _spans(holds, seconds))

    def _arm(self, wrist: Array) -> Iterator[_Event]:
        """`wrist` is measured from the shoulder, with +x outwards."""
        is_raised = wrist[:, 1] > np.where(self.strides, 0.05, -0.2)
        # Beside a level trunk, a hand that hangs by the hip is as high as the shoulder.
        is_raised &= ~((wrist * self._trunk())[:, 1:].sum(axis=1) < -0.35)
        events = []
        for start, stop in _spans(is_raised, 0.25):
            held = wrist[start:stop]
            high = next(words for low, words in _HEIGHTS.items() if held[:, 1].max() > low)
            if max(_swings(axis, 0.03) for axis in held.T[:2]) > 3:
                events.append(_Event(start, stop, "waves {}", "hand"))
            elif start and np.isfinite(wrist[start - 1, 1]):
                events.append(_Event(start, stop, f"[raises|lifts] {{}} [|{high}]", "hand"))
            else:
                events.append(_Event(start, stop, "[holds|has] {} up", "hand"))
            if (wrist[stop : stop + FPS, 1] < -0.35).any():
                events.append(_Event(stop, stop + FPS // 2, "[lowers|drops] {}", "hand"))
        for start, stop in _spans(~is_raised & np.isfinite(wrist[:, 2]), 1):
            if _swings(wrist[start:stop, 2], 0.1) > 1:
                events.append(_Event(start, stop, "swings {}", "arm"))
        yield from events or self._stirs(wrist * ~self.strides.any(), 0.25, "arm")

    def _leg(self, ankle: Array, foot: int) -> Iterator[_Event]:
        lift = self.poses[:, foot, 1] - self.poses[:, self.body.mirror[foot], 1]
        reach = np.linalg.norm(ankle, axis=1) / self.body.leg_length
        kicks = (reach > 0.85) & (np.linalg.norm(_rate(ankle), axis=1) > 3) & (lift > 0.4)
        for start, stop in _spans((lift > np.where(self.strides, 0.8, 0.25)), 0.15):
            words = "kicks with {}" if kicks[start:stop].any() else "[raises|lifts] {}"
            yield _Event(start, stop, words, "foot")

    def _any_limb(self, tip: Array, noun: str) -> Iterator[_Event]:
        """`tip` is in lengths of the limb."""
        for start, stop in _spans(np.isfinite(tip[:, 0]), 0.5):
            own, events = tip[start:stop], []
            if max(_swings(axis, 0.1) for axis in own.T) > 2:
                events.append(_Event(start, stop, "[swings|keeps moving] {}", noun))
            for sign, words in () if events else ((1, "[raises|lifts] {}"), (-1, "lowers {}")):
                for first, last in _spans(sign * (own[:, 1] - own[0, 1]) > 0.4, 0.2):
                    events.append(_Event(start + first, start + last, words, noun))
            yield from events or self._stirs(own, 0.3, noun, start)

    def _stirs(self, tip: Array, reach: float, noun: str, start: int = 0) -> Iterator[_Event]:
        if (is_away := np.linalg.norm(tip - tip[:1], axis=1) > reach).any():
            yield _Event(start + int(is_away.argmax()), start + len(tip), "moves {}", noun)
