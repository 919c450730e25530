"""What joblib.dump adds to a pickle: each array's bytes follow a note of its shape and type."""

import math
from functools import partial

import numpy as np

from posetok.readers.arrays.pickled import Unread, numpy_stand_ins
from posetok.readers.arrays.stored import Opener, Stored, check_shape, fortran_strides
from posetok.readers.arrays.unpickle import Metered, Pending, unpickle


def joblib_stand_ins(source: Metered, opener: Opener) -> dict[str, object]:
    array = partial(_array, source, opener)
    return {"joblib.numpy_pickle.NumpyArrayWrapper": lambda: Pending(array)}


def _array(source: Metered, opener: Opener, note: dict) -> object:
    shape, dtype = note["shape"], note["dtype"].value
    check_shape(shape)
    if isinstance(dtype, np.dtype) and dtype.hasobject:  # as a pickle of its own
        return unpickle(source, numpy_stand_ins(opener))
    if note.get("numpy_array_alignment_bytes") is not None:  # since joblib 1.2
        source.skip(source.read(1)[0])
    data = source.skip(math.prod(shape) * dtype.itemsize)
    if isinstance(dtype, Unread):
        return None
    strides = fortran_strides(shape) if note["order"] == "F" else None
    return Stored(shape, dtype, opener, data.offset, strides)
