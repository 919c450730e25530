"""A row for each token, made from its geometry, so that near poses start near."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Grammar
from posetok.errors import UsageError

MAX_WIDTH = 32_768
# A row is a sum of parts, with these shares of its square.
_PLACE, _JOINT, _ROLE, _OWN = 0.7, 0.22, 0.07, 0.01
# Waves of many lengths, so that a model can tell both neighbours and far places apart.
_SHORTEST_M, _LONGEST_M = 0.04, 0.6
_BLOCK_ROWS = 1024


def embeddings(grammar: Grammar, width: int) -> NDArray[np.float32]:
    """(vocabulary, width), with a mean square of about 1. A longer window only appends rows."""
    if not 1 <= width <= MAX_WIDTH:
        raise UsageError(f"the width must be 1 to {MAX_WIDTH:,}, got {width}")
    joints, roles, places = grammar.meanings()
    waves, by_joint, by_role, own = map(np.random.default_rng, range(4))
    directions = waves.standard_normal((3, width))
    directions /= np.linalg.norm(directions, axis=0)
    frequencies = directions / np.geomspace(_SHORTEST_M, _LONGEST_M, width)
    # Each joint shifts the waves its own way, so that only its own places are near each other.
    phases = waves.uniform(0, 2 * np.pi, (joints.max() + 2, width))
    joint_rows = np.sqrt(_JOINT) * by_joint.standard_normal((joints.max() + 2, width))
    role_rows = np.sqrt(_ROLE) * by_role.standard_normal((roles.max() + 1, width))

    rows = np.empty((len(joints), width), np.float32)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        owners = joints[block] + 1
        part = np.sqrt(2 * _PLACE) * np.cos(places[block] @ frequencies + phases[owners])
        # A token without a place has only its own part to set it apart.
        has_place = places[block].any(axis=1) | (owners > 0)
        noise = own.standard_normal(part.shape)
        part = np.where(has_place[:, None], part + np.sqrt(_OWN) * noise, np.sqrt(_PLACE) * noise)
        rows[block] = part + joint_rows[owners] + role_rows[roles[block]]
    return rows
