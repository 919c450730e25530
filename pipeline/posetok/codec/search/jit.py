"""How kernels are compiled, and where the compiled code is kept.

Kernels use only + - * / and sqrt, which every CPU rounds alike, and never `fastmath`, which would
let the compiler reorder or fuse them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np

from posetok.codec.search.jit_cache import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Arguments for kernels, which numba would compile once more for each plain literal.
YES: Any = np.True_
NO: Any = np.False_
ZERO: Any = np.int64(0)
ONE: Any = np.int64(1)
TWO: Any = np.int64(2)

_numba: Any = numba  # its stubs lack the config and the options used here


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return _numba.njit(
        function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )


def entry(function: Function) -> Function:
    """Compile a function that Python calls, and cache it with all that it calls."""
    config, folder = _numba.config, cache_folder(Path(function.__code__.co_filename))
    users_folder, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        return _numba.njit(function, error_model="numpy", nogil=True, cache=folder is not None)
    finally:
        config.CACHE_DIR = users_folder
