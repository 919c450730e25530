"""Find the folder for compiled kernels.

numba checks only the file of the function that it caches, not those of its callees, and processes
on unlike CPUs can overwrite each other's entries. So a module's kernels have a folder named
after the CPU, that module and all of ours that it imports.
"""

import ast
import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_CODEC = Path(__file__).parents[1]
_fallbacks: list[Path] = []


def share_between_hosts(fallback: Path | None) -> None:
    """Compile for any CPU of this architecture, so that all nodes load the login node's build."""
    if "numba" not in sys.modules:
        os.environ.setdefault("NUMBA_CPU_NAME", "generic")
    _fallbacks[:] = [fallback] if fallback else []


@cache
def cache_folder(module: Path) -> Path | None:
    """The first place that we can write this module's kernels to, or None."""
    name = f"posetok-{_build_key(module)}"
    passed_over = []
    for place in _places():
        folder = place / name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            passed_over.append(folder)
            continue
        # numba does not read a cache that it cannot write, such as a home seen from a node.
        for built in passed_over:
            with suppress(OSError), tempfile.TemporaryDirectory(dir=place) as staging:
                for source in built.glob("*/*.nb?"):
                    copy = folder / source.relative_to(built)
                    if not copy.exists():
                        copy.parent.mkdir(exist_ok=True)
                        os.replace(shutil.copyfile(source, Path(staging, "copy")), copy)
        return folder
    return None


def compiled_sources(module: Path) -> list[Path]:
    """The module and those of ours that it imports, whose code or constants it may hold."""
    sources = [module]
    for source in sources:
        sources += [path for path in _imported(source) if path not in sources]
    return sources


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


def _build_key(module: Path) -> str:
    import llvmlite.binding as llvm
    import numba

    config: Any = numba.config
    cpu = config.CPU_NAME or llvm.get_host_cpu_name() + llvm.get_host_cpu_features().flatten()
    build = (llvm.get_process_triple(), cpu, config.CPU_FEATURES, numba.__version__)
    digest = hashlib.sha256(repr(build).encode())
    for source in compiled_sources(module):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
