"""Stores a release's runs, and unpacks them as if they had been written where they land."""

import hashlib
import json
import os
import tarfile
from functools import cache
from pathlib import Path

import xxhash

HERE = Path(__file__).parent
WRITTEN_AT = Path("/tmp/posetok-released")
_MTIME = "POSETOK.mtime_ns"  # Receipts hold nanoseconds, which tarfile would round.


def pack(release, pins):
    (HERE / f"{release}.json").write_text(json.dumps(pins, indent=1) + "\n")
    with tarfile.open(HERE / f"{release}.tar.xz", "w:xz") as tar:
        for path in sorted(filter(Path.is_file, WRITTEN_AT.rglob("*"))):
            entry, stat = tarfile.TarInfo(str(path.relative_to(WRITTEN_AT))), path.stat()
            entry.size, entry.pax_headers = stat.st_size, {_MTIME: str(stat.st_mtime_ns)}
            with path.open("rb") as file:
                tar.addfile(entry, file)


def unpack(release, root, exports=False):
    """The exports are most of the bytes, and few tests need them."""
    for name, content, mtime_ns in _files(release):
        if exports or not name.startswith("exports/"):
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_moved_plan(content, root) if "/.posetok/plan/" in name else content)
            os.utime(path, ns=(mtime_ns, mtime_ns))
    return root


@cache
def _files(release):
    with tarfile.open(HERE / f"{release}.tar.xz") as tar:
        return [(e.name, tar.extractfile(e).read(), int(e.pax_headers[_MTIME])) for e in tar]


def _moved_plan(sealed, root):
    """A plan names its inputs by absolute paths. This is the release's seal, not today's code."""
    body = sealed.partition(b'"body":')[2][:-1].replace(bytes(WRITTEN_AT), bytes(root))
    checksum = xxhash.xxh3_64_hexdigest(body, seed=1).encode()
    return b'{"format":1,"checksum":"%s","body":%s}' % (checksum, body)


def pins(release):
    return json.loads((HERE / f"{release}.json").read_text())


def digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def digests(folder):
    """Of each output file. Parquet's bytes depend on pyarrow's version, so its contents count."""
    paths = (path for path in sorted(folder.rglob("*")) if ".posetok" not in path.parts)
    return {
        str(path.relative_to(folder)): digest(_contents(path)) for path in paths if path.is_file()
    }


def _contents(path):
    if path.suffix != ".parquet":
        return path.read_bytes()
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    columns = [(field.name, str(field.type)) for field in table.schema]
    return json.dumps([columns, table.to_pydict()]).encode()
