"""Marks the functions that numba compiles, and says where their builds are kept.

Kernels use only + - * / and sqrt, which every CPU rounds alike, and never `fastmath`, which would
let the compiler reorder or fuse them. They cannot allocate, and so count no references. numba is
slow to start, so it is imported when an entry is first called.
"""

import hashlib
import logging
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, update_wrapper
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# Arguments for kernels, which numba would compile once more for each plain literal.
YES: Any = np.True_
NO: Any = np.False_
ZERO: Any = np.int64(0)
ONE: Any = np.int64(1)
TWO: Any = np.int64(2)

_LONGEST_BUILD_S = 180
_fallbacks: list[Path] = []


class Record:
    """A typed value that kernels change in place, and pass as one pointer.

    A field is an int, a float, a bool, or an array whose default is its dtype and shape.
    """

    @classmethod
    def new(cls, length: int = 1, /, **values: Any) -> NDArray[Any]:
        """An array of records, for an entry to take."""
        fields = cls.__annotations__.items()
        layout = [(name, *getattr(cls, name, [kind])) for name, kind in fields]
        record = np.zeros(length, np.dtype(layout, align=True))
        for name, value in values.items():
            record[name] = value
        return record


def array_field(dtype: Any, *shape: int) -> Any:
    return dtype, shape


class Kernel:
    """Called from Python, it runs as plain Python, which helps in tests and in a debugger."""

    def __init__(self, function: Any, **options: bool) -> None:
        self.function, self.options = function, options
        update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @cached_property
    def compiled(self) -> Any:
        numba: Any = __import__("numba")
        options = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
        return numba.njit(self.function, **options, **self.options)

    @property
    def _numba_type_(self) -> Any:
        return self.compiled._numba_type_


class _Entry(Kernel):
    """It stands in as its dispatcher's cache.

    numba's own misses a change in another file, is unsafe between hosts, and takes 0.3 s to start.
    Here each build is one file, named after all that went into it.
    """

    def __call__(self, *arguments: Any) -> Any:
        self.compiled._cache = self
        return self.compiled(*arguments)

    def load_overload(self, signature: Any, context: Any) -> Any:
        from numba.core.compiler import CompileResult

        target = context.codegen().magic_tuple()
        own, generic = self._files(signature, target), (target[0], "generic", "")
        files = own if target == generic else own + self._files(signature, generic)
        while True:
            for file in files:
                with suppress(OSError, EOFError, pickle.UnpicklingError):
                    return CompileResult._rebuild(context, *pickle.loads(file.read_bytes()))
            if "SLURM_ARRAY_TASK_ID" not in os.environ or not _is_being_built(own):
                log.info("compiling %s, once; it may take half a minute", self.function.__name__)
                return None
            time.sleep(1)

    def save_overload(self, signature: Any, result: Any) -> None:
        from numba.core.serialize import dumps

        build = dumps(result._reduce())
        for file in self._files(signature, result.codegen.magic_tuple()):
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                (draft := file.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(build)
                draft.replace(file)
                return file.with_suffix(".building").unlink(missing_ok=True)

    def _files(self, signature: Any, target: Any) -> list[Path]:
        """The places of a build, in the order in which they are tried."""
        settings = {name: v for name, v in os.environ.items() if name.startswith("NUMBA_")}
        chosen = settings.pop("NUMBA_CACHE_DIR", None)
        for name in ("NUMBA_CPU_NAME", "NUMBA_NUM_THREADS"):  # the target has the first
            settings.pop(name, None)
        tools = [sys.modules[name].__version__ for name in ("numba", "llvmlite", "numpy")]
        parts = sys.version_info[:2], tools, sorted(settings.items()), target, *signature, self
        key = hashlib.sha256("\0".join(_contents(parts, set())).encode()).hexdigest()[:20]
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        # Its path is relative for a user without a home.
        folders = chosen, home.is_absolute() and home / "posetok", *_fallbacks
        return [Path(each, f"{self.function.__name__}-{key}.kernel") for each in folders if each]


def _is_being_built(files: list[Path]) -> bool:
    """Of an array's tasks, the first makes a mark and compiles, and the others wait for it."""
    for mark in (file.with_suffix(".building") for file in files):
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                mark.touch(exist_ok=False)
                return False
            return abs(time.time() - mark.stat().st_mtime) < _LONGEST_BUILD_S
    return False


def _contents(value: Any, seen: set[FunctionType]) -> Iterator[str]:
    """All that compiled code takes from a value: a function's code, callees and constants."""
    if hasattr(value, "__wrapped__"):  # a kernel, or one of numba's intrinsics
        yield from _contents((repr(getattr(value, "options", "")), value.__wrapped__), seen)
    elif isinstance(value, FunctionType):
        yield f"{value.__module__}.{value.__name__}"
        if value not in seen:
            seen.add(value)
            codes = value.__code__, *value.__code__.co_consts  # its own, and its inner functions'
            names = [name for code in codes for name in getattr(code, "co_names", ())]
            used = [value.__globals__.get(name) for name in names]
            ours = [m for m in used if isinstance(m, ModuleType) and "posetok." in m.__name__]
            used += [getattr(module, name, None) for module in ours for name in names]
            used += [cell.cell_contents for cell in value.__closure__ or ()]
            yield from _contents((value.__code__, value.__defaults__, used), seen)
    elif isinstance(value, CodeType):
        yield from _contents((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _contents(each, seen)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, type):  # such as an enum or a named tuple
        yield repr((value, getattr(value, "_fields", 0), getattr(value, "__members__", 0)))
    else:  # a number or a module, or numba's type of an argument
        yield getattr(value, "__name__", None) or repr(value)
        yield from _contents(getattr(value, "instance_class", ()), seen)
        yield from _contents(getattr(value, "__dict__", {}).get("types", ()), seen)


def share_between_hosts(fallback: Path | None) -> None:
    """Compile for any CPU of this architecture, so that all nodes load the login node's build."""
    if "numba" not in sys.modules:
        os.environ.setdefault("NUMBA_CPU_NAME", "generic")
    _fallbacks[:] = [fallback] if fallback else []


def kernel(function: Function) -> Function:
    """A function that other kernels call."""
    return cast(Function, Kernel(function, no_cpython_wrapper=True))


def inlined(function: Function) -> Function:
    """A kernel that is copied into each caller, whatever its size."""
    return cast(Function, Kernel(function, no_cpython_wrapper=True, forceinline=True))


def entry(function: Function) -> Function:
    """A function that Python calls, with numbers, arrays and named tuples of those."""
    return cast(Function, _Entry(function, nogil=True))
