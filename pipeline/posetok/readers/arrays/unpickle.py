"""Read a pickle as plain data. Nothing that it names is imported or called.

A name is only ever a key into the caller's table of our own functions. The `pickle` module is not
used even with `find_class` overridden: a few bytes can still make it set attributes on whatever
`find_class` returned, or allocate gigabytes for its memo.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.stored import damaged

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "NONE", "SHORT_BINBYTES"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
}
_EMPTY: dict[str, Callable[[], object]] = {
    **{"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_TUPLE": tuple},
    **{"NEWTRUE": lambda: True, "NEWFALSE": lambda: False},
}
_BLOB_SIZE_BYTES = {"BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}


@dataclass(frozen=True)
class Blob:
    """Bytes that were left in the file."""

    offset: int
    size: int


@dataclass(frozen=True)
class Named:
    """A class or function that the file names, and what stands in for it."""

    name: str
    stand_in: Any


@dataclass
class Pending:
    """An object that is only complete once the pickle has given its state."""

    finish: Callable[[Any], object]
    value: object = None


class Metered:
    """A stream that refuses to read more than a pickle's metadata may take."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.left = file, limits.MAX_METADATA_BYTES
        self.steps = iter(range(limits.MAX_PICKLE_STEPS))

    def read(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0:
            check_metadata(limits.MAX_METADATA_BYTES - self.left)
        return self.file.read(size)

    def read_line(self) -> str:
        return self.file.readline(1024).decode().rstrip("\n")

    def skip(self, size: int) -> Blob:
        limits.check_limit(size, limits.MAX_ARRAY_BYTES, "bytes in one array")
        blob = Blob(self.file.tell(), size)
        self.file.seek(size, 1)
        return blob


def check_metadata(size: int) -> None:
    if size > limits.MAX_METADATA_BYTES:
        raise DataError(
            f"its pickle has over {limits.MAX_METADATA_BYTES >> 20} MiB of metadata, which is the "
            "limit. Save the joint positions alone, as a tensor or a plain .npy"
        )


def unpickle(
    source: Metered, stand_ins: Mapping[str, object], persistent: Callable | None = None
) -> object:
    """Lists, tuples, dicts with text keys, numbers, text, Blobs, and what the stand-ins return."""
    machine = _Machine(stand_ins, persistent)
    try:
        for _ in source.steps:
            opcode = _OPCODES[source.read(1)[0]]
            if opcode.name == "STOP":
                return machine.stack.pop()
            if opcode.name in _BLOB_SIZE_BYTES:
                size = int.from_bytes(source.read(_BLOB_SIZE_BYTES[opcode.name]), "little")
                machine.stack.append(source.skip(size))
            elif opcode.name in _LITERALS:
                machine.stack.append(opcode.arg and opcode.arg.reader(source))  # type: ignore[arg-type]
            elif opcode.name in ("GLOBAL", "INST"):
                machine.stack += [source.read_line(), source.read_line()]
                machine.step("STACK_GLOBAL", None)
            else:
                size = max(0, opcode.arg.n) if opcode.arg else 0
                number = int.from_bytes(source.read(size), "little") if size else None
                machine.step(opcode.name, number)
    except DataError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged("its pickle is malformed") from error
    raise DataError(
        f"its pickle's metadata has over {limits.MAX_PICKLE_STEPS:,} items, which is the limit. "
        "Save arrays in place of lists"
    )


class _Machine:
    def __init__(self, stand_ins: Mapping[str, object], persistent: Any) -> None:
        self.stand_ins, self.persistent = stand_ins, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, object] = {}

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if name == "SETITEM" else None)
                for key, value in zip(items[::2], items[1::2], strict=True):
                    plain = isinstance(key, str | int | float)
                    stack[-1][str(key) if plain else f"#{len(stack[-1])}"] = value
            case "TUPLE" | "FROZENSET" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(name[-1]) if name[-1].isdigit() else None)))
            case "STACK_GLOBAL":
                stack.append(self._named(*self._pop(2)))
            case "REDUCE" | "NEWOBJ":
                named, arguments = self._pop(2)
                stack.append(named.stand_in(*arguments))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Pending):  # a state_dict's own attributes hold no poses
                    stack[-1].value = stack[-1].finish(state)
            case "BINPERSID":
                stack.append(self.persistent(*stack.pop()))
            case _ if name in _EMPTY:
                stack.append(_EMPTY[name]())
            case _ if name not in ("PROTO", "FRAME"):
                raise DataError(
                    f"its pickle uses {name}, which plain arrays and tensors never need. "
                    "Save them with the defaults of np.save, torch.save or pickle.dump"
                )

    def _pop(self, count: int | None) -> list:
        """The top items, or those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _named(self, module: str, attribute: str) -> Named:
        name = ".".join((module, attribute))
        if name not in self.stand_ins:
            raise DataError(
                f"its pickle names {name[:200]!r}, and posetok runs nothing that a file names. "
                "Save only arrays or tensors, in plain dicts and lists"
            )
        return Named(name, self.stand_ins[name])
