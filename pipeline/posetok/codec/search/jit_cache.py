"""Where compiled code is kept: a file for each entry, named after all that went into it."""

import ast
import hashlib
import os
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_CODEC = Path(__file__).parents[1]
_DIGEST_BYTES = 32
_fallbacks: list[Path] = []


def share_between_hosts(fallback: Path | None) -> None:
    """Compile for any CPU of this architecture, so that all nodes load the login node's build."""
    if "numba" not in sys.modules:
        os.environ.setdefault("NUMBA_CPU_NAME", "generic")
    _fallbacks[:] = [fallback] if fallback else []


def target_machine() -> Any:
    import llvmlite.binding as llvm

    triple, cpu, features = _target()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=3, jit=True)


def build_name(module: Path, function: str, signature: object) -> str:
    digest = hashlib.sha256(repr((_target(), signature)).encode())
    for source in (*compiled_sources(module), Path(__file__).with_name("jit_build.py")):
        digest.update(source.read_bytes())
    return f"posetok-{function}-{digest.hexdigest()[:16]}.bin"


def stored(name: str) -> bytes | None:
    """The code from any place that has it whole."""
    for place in _places():
        with suppress(OSError):
            data = (place / name).read_bytes()
            if hashlib.sha256(code := data[_DIGEST_BYTES:]).digest() == data[:_DIGEST_BYTES]:
                return code
    return None


def store(name: str, code: bytes) -> None:
    """Keep the code in the first place that can be written, if there is one."""
    for place in _places():
        staged = place / f"{name}.{uuid.uuid4().hex}"
        with suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
            staged.write_bytes(hashlib.sha256(code).digest() + code)
            staged.replace(place / name)
            return


def compiled_sources(module: Path) -> list[Path]:
    """The module and those of ours that it imports, whose code or constants it may hold."""
    sources = [module]
    for source in sources:
        sources += [path for path in _imported(source) if path not in sources]
    return sources


@cache
def _imported(source: Path) -> list[Path]:
    names = set()
    for node in ast.parse(source.read_bytes()).body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)}
    ours = sorted(name for name in names - {__name__} if name.startswith("posetok."))
    paths = (_CODEC.parents[1] / f"{name.replace('.', '/')}.py" for name in ours)
    return [path for path in paths if path.exists()]


def _places() -> list[Path]:
    home_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    places = [Path(chosen)] if chosen else []
    places.append(_CODEC / "__pycache__")
    if home_cache.is_absolute():  # it is not for a user without a home
        places.append(home_cache / "posetok")
    return places + _fallbacks


@cache
def _target() -> tuple[str, str, str]:
    """The system, CPU and features that code is emitted for. Commands and calls share a build."""
    import llvmlite.binding as llvm

    cpu = os.environ.get("NUMBA_CPU_NAME") or "generic"
    features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", features)
