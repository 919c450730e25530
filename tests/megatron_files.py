"""Reads Megatron's .bin and .idx without megatron-core."""

import struct
from pathlib import Path

import numpy as np


def read_documents(prefix):
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, code, count, _ = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version) == (b"MMIDIDX\0\0", 1)
    ids = np.fromfile(f"{prefix}.bin", {8: "<u2", 4: "<i4"}[code])
    ends = np.frombuffer(index, "<i4", count, 34).cumsum()
    assert ends[-1] == len(ids)
    return [each.tolist() for each in np.split(ids, ends[:-1])]
