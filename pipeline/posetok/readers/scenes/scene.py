"""What glTF and FBX share: a tree of nodes, some of them joints, and animations that move it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from posetok.body.body import Body
from posetok.body.hierarchy import rig_units
from posetok.body.rig import Axis, Rig, Units
from posetok.body.rotations import Array, aligning, cross, dot, norm, normalized, to_matrix
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import WITH_ROTATION, Clip
from posetok.readers.settings import SourceSettings

_LEAST_FPS = 30  # sparser keys are evaluated at this rate, so that their own curves count
_MOST_FPS = 240
Trs = tuple[Array, Array, Array]  # translation, quaternion xyzw and scale, against the parent


class Animation(NamedTuple):
    name: str
    fps: float
    times: Array  # of its frames, in seconds
    nodes: set[int]  # that it moves
    trs: Callable[[int], Trs]  # of one of those, in each frame


def frame_times(start: float, end: float, key_rate: float, nodes: int) -> tuple[float, Array]:
    """The rate at which an animation is evaluated, and the times."""
    fps = float(min(max(_LEAST_FPS, key_rate), _MOST_FPS))
    limits.check_frames((end - start) * fps)
    limits.check_limit((end - start) * fps * nodes, limits.MAX_ELEMENTS // 40, "poses of joints")
    return fps, start + np.arange(int((end - start) * fps + 1.01)) / fps


@dataclass
class Scene:
    """Sequences are indexed by node."""

    names: Sequence[str]
    parents: Sequence[int]  # -1 for none
    defaults: Sequence[Trs]
    joints: set[int]
    # Readings of where the joints stood when the skin was bound, as matrices in the world.
    binds: Sequence[Mapping[int, Array]] = ()
    animations: list[Animation] = field(default_factory=list)
    units: Units = "m"
    up: Axis = "+y"

    @cached_property
    def order(self) -> list[int]:
        """The nodes, each followed by those below it."""
        children = defaultdict(list)
        for node, parent in enumerate(self.parents):
            children[parent].append(node)
        order, waiting = [], children[-1][::-1]
        while waiting:
            order.append(node := waiting.pop())
            waiting += children[node][::-1]
        if len(order) < len(self.parents):
            raise DataError("its nodes hang from each other in a circle. Export it again")
        return order

    @cached_property
    def rest(self) -> Array:
        """(nodes, 4, 4) in the world: the bind pose, as the nodes may be left in any other."""
        default = self.pose({})
        if not (joints := sorted(self.joints)):
            return default
        above = [max(0, self.parents[joint]) for joint in joints]

        def sizes(pose: Array) -> Array:
            return norm(pose[joints, :3, 3] - pose[above, :3, 3])

        # A bind pose of another size is in the mesh's own units, and says nothing of the world.
        poses = [self.pose(bind) for bind in self.binds]
        slack = np.median(sizes(default)) / 20
        poses = [pose for pose in poses if np.median(np.abs(sizes(pose) - sizes(default))) <= slack]
        return min(poses, key=lambda pose: np.abs(pose - default)[joints].sum(), default=default)

    def pose(self, given: Mapping[int, Array]) -> Array:
        """Each node in the world: as given, or else where it hangs by default."""
        world = np.tile(np.eye(4), (len(self.parents) + 1, 1, 1))
        with np.errstate(all="ignore"):
            for node in self.order:
                own = product(world[self.parents[node]], matrix(*self.defaults[node]))
                world[node] = given.get(node, own)
        return world[:-1]

    def skeletons(self) -> list[list[int]]:
        """Each character's joints, parents first. A prop's few are left out."""
        tops = {-1: -1}
        for node in self.order:
            above = tops[self.parents[node]]
            tops[node] = node if above < 0 and node in self.joints else above
        sizes = Counter(tops[joint] for joint in self.joints)
        if not sizes or len(self.joints) < 2:
            raise DataError("it has no skeleton, only a mesh. Export the rigged character")
        limits.check_limit(len(self.joints), limits.MAX_POINTS, "joints")
        largest, trees = max(sizes.values()), defaultdict(list)
        alike = [top for top, size in sizes.items() if size >= max(10, 0.9 * largest)]
        for joint in filter(self.joints.__contains__, self.order):
            # Limbs that hang side by side from a plain node are one skeleton, with it as the root.
            holder = self.parents[tops[joint]]
            is_limb = not alike[1:] and holder >= 0 and bool(self.names[holder])
            is_limb = is_limb and sum(self.parents[top] == holder for top in sizes) > 1
            trees[holder if is_limb else tops[joint]].append(joint)
        found = [list(dict.fromkeys([root, *joints])) for root, joints in trees.items()]
        return [nodes for nodes in found if len(nodes) > max(map(len, found)) / 2]

    def rig(self, nodes: Sequence[int]) -> Rig:
        index, names = {node: joint for joint, node in enumerate(nodes)}, list[str]()
        parents = [
            next((index[n] for n in self._line(node)[1:] if n in index), -1) for node in nodes
        ]
        for node in nodes:
            name = self.names[node] or "node"
            names.append(f"{name}_{node}" if name in names else name)
        if not np.isfinite(rest := self.rest[list(nodes), :3, 3]).all():
            raise DataError("its skeleton's rest pose is not finite. Export it again")
        return Rig(tuple(names), tuple(parents), rest)

    def _line(self, node: int) -> list[int]:
        """The node and those above it."""
        line = [node]
        while self.parents[line[-1]] >= 0:
            line.append(self.parents[line[-1]])
        return line

    def clips(self, settings: SourceSettings, body: Body | None) -> Iterator[Clip]:
        """One for each character and animation. Without any, one of no frames gives the rig."""
        skeletons = self.skeletons()
        for person, nodes in enumerate(skeletons):
            rig, needed = self.rig(nodes), {n for node in nodes for n in self._line(node)}
            # Exporters often state a unit that the numbers are not in. A person's legs show it.
            is_person = body is not None and body.is_built_in and settings.units is None
            units = rig_units(rig) if is_person else self.units
            note = (
                f"it states {self.units}, which fits no person, so its units are taken as {units}"
            )
            own = [each for each in self.animations if each.nodes & needed]
            names = [re.sub(r'[\\/|:*?"<>\0-\x1f]', "_", each.name).strip() for each in own]
            for number, animation in enumerate(own or [None]):
                suffix = f"_{person}" * (len(skeletons) > 1)
                if animation:
                    name = names[number]
                    is_unique = name and [n.lower() for n in names].count(name.lower()) == 1
                    suffix += f"_{name}" if is_unique else f"_{number}_{name}".rstrip("_")
                yield Clip(
                    (len(animation.times) if animation else 0, len(nodes), WITH_ROTATION),
                    self._blocks(animation, nodes, needed) if animation else [],
                    suffix=suffix,
                    rig=rig,
                    units=units,
                    notes=(note,) * (units != self.units),
                    up=self.up,
                    fps=animation.fps if animation else _LEAST_FPS,
                    facts={"smooth": True, "animation": True},
                )

    def _blocks(self, animation: Animation, nodes: list[int], needed: set[int]) -> Iterator[Array]:
        rest, step = self.rest[nodes], limits.BLOCK_VALUES // (4 * len(needed)) + 1
        with np.errstate(all="ignore"):
            moved = {node: animation.trs(node) for node in needed & animation.nodes}
        for first in range(0, len(animation.times), step):
            rows = slice(first, first + step)
            world = {-1: np.tile(np.eye(4), (len(animation.times[rows]), 1, 1))}
            with np.errstate(all="ignore"):
                for node in filter(needed.__contains__, self.order):
                    parts = moved.get(node, self.defaults[node])
                    own = (part[rows] if part.ndim > 1 else part for part in parts)
                    world[node] = product(world[self.parents[node]], matrix(*own))
                pose = np.stack([world[node] for node in nodes], axis=1)
                # Two of a joint's axes give its rotation, however it is scaled or mirrored.
                turns = aligning(*(each[..., :3, axis] for each in (rest, pose) for axis in (1, 0)))
            yield np.concatenate([pose[..., :3, 3], turns], axis=2)

    def contents(self, kind: str) -> list[str]:
        rigs = list(map(self.rig, self.skeletons()))
        return [
            f"{kind}: {len(self.animations)} animations, in {self.units} with {self.up} up",
            *(f"{len(rig.names)} joints: {', '.join(rig.names)}" for rig in rigs),
            *(
                f"animation {a.name!r}: {len(a.times):,} frames at {a.fps:g} fps"
                for a in self.animations
            ),
        ]


def matrix(translation: Array, rotation: Array, scale: Array) -> Array:
    linear = to_matrix(normalized(rotation)) * scale[..., None, :]
    result = np.zeros((*np.broadcast_shapes(linear.shape[:-2], translation.shape[:-1]), 4, 4))
    result[..., :3, :3], result[..., :3, 3], result[..., 3, 3] = linear, translation, 1
    return result


def product(a: Array, b: Array) -> Array:
    """a @ b without BLAS, whose last bits depend on the CPU."""
    return dot(a[..., :, None, :], np.swapaxes(b, -1, -2)[..., None, :, :])


def inverted(affine: Array) -> Array:
    x, y, z, shift = affine[:3].T
    result = np.eye(4)
    result[:3, :3] = np.stack([cross(y, z), cross(z, x), cross(x, y)]) / dot(x, cross(y, z))
    result[:3, 3] = -dot(result[:3, :3], shift)
    return result
