"""Marks the functions that are compiled, and calls their machine code.

Kernels use only + - * / and sqrt, which every CPU rounds alike, and never `fastmath`, which would
let the compiler reorder or fuse them. They do not allocate, and a raise aborts the process, so
their machine code runs without numba, which is slow to start and is imported only to build it.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import update_wrapper
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from posetok.codec.search import jit_cache

Function = TypeVar("Function", bound=Callable[..., Any])
# Each argument's type, and its number of dimensions: 0 for a plain number.
Signature = tuple[tuple[np.dtype, int], ...]

# Arguments for kernels, which numba would compile once more for each plain literal.
YES: Any = np.True_
NO: Any = np.False_
ZERO: Any = np.int64(0)
ONE: Any = np.int64(1)
TWO: Any = np.int64(2)

SYMBOL = "posetok_entry"
_loading = threading.Lock()


class Kernel:
    """Called from Python, it runs as plain Python, which helps in tests and in a debugger."""

    def __init__(self, function: Callable[..., Any], always_inline: bool = False) -> None:
        self.function, self.always_inline = function, always_inline
        update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class _Entry(Kernel):
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._loaded: dict[Signature, Any] = {}

    def __call__(self, *arguments: Any) -> None:
        arrays = list(map(np.asarray, arguments))
        if not all(array.flags.c_contiguous for array in arrays):
            raise TypeError(f"{self.function.__name__} takes only contiguous arrays")
        signature = tuple((array.dtype, array.ndim) for array in arrays)
        with _loading:
            if signature not in self._loaded:
                self._loaded[signature] = self._load(signature)
        words = [word for array in arrays for word in (array.ctypes.data, *array.shape)]
        self._loaded[signature](*words)

    def _load(self, signature: Signature) -> Any:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = Path(self.function.__code__.co_filename)
        name = jit_cache.build_name(module, self.function.__name__, signature)
        if (code := jit_cache.stored(name)) is None:
            from posetok.codec.search.jit_build import machine_code

            jit_cache.store(name, code := machine_code(self, signature))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), jit_cache.target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        words = [ctypes.c_void_p] * sum(1 + dimensions for _, dimensions in signature)
        function: Any = ctypes.CFUNCTYPE(None, *words)(engine.get_function_address(SYMBOL))
        function.engine = engine  # which owns the code
        return function


def kernel(function: Function) -> Function:
    """A function that other kernels call."""
    return cast(Function, Kernel(function))


def inlined(function: Function) -> Function:
    """A kernel that is copied into each caller, whatever its size."""
    return cast(Function, Kernel(function, always_inline=True))


def entry(function: Function) -> Function:
    """A function that Python calls, with numbers and contiguous arrays. It returns nothing."""
    return cast(Function, _Entry(function))
