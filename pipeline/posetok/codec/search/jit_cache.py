"""Find the folder for compiled kernels.

numba checks only the file of the function that it caches, not those of its callees, and processes
on unlike CPUs can overwrite each other's entries. So the folder is named after all of those.
"""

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
def cache_folder() -> Path | None:
    """The first place that we can write to, or None."""
    name = f"posetok-{_build_key()}"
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


def compiled_sources() -> list[Path]:
    """The kernels, and the modules whose constants are compiled into them."""
    package = _CODEC.parent
    constants = [_CODEC / "compact" / "grid.py", package / "pose" / "body.py"]
    return sorted([*_CODEC.glob("search/*.py"), *package.glob("*/*/kernel*.py")]) + constants


def _places() -> list[Path]:
    home_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    places = [Path(chosen)] if chosen else []
    places.append(_CODEC / "__pycache__")
    if home_cache.is_absolute():  # it is not for a user without a home
        places.append(home_cache / "posetok")
    return places + _fallbacks


def _build_key() -> str:
    import llvmlite.binding as llvm
    import numba

    config: Any = numba.config
    cpu = config.CPU_NAME or llvm.get_host_cpu_name() + llvm.get_host_cpu_features().flatten()
    build = (llvm.get_process_triple(), cpu, config.CPU_FEATURES, numba.__version__)
    digest = hashlib.sha256(repr(build).encode())
    for source in compiled_sources():
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
