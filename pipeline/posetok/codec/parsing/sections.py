"""Find the windows of every grammar in any text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from typing import NamedTuple

from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Grammar
from posetok.codec.parsing.parsed import Fault, Parsed, Section, TextReader
from posetok.codec.parsing.passages import Source, passage_batches
from posetok.codec.registry import grammars
from posetok.errors import DataError

_WRAPPER = re.compile(f"{AGENT_OPEN}|{AGENT_CLOSE}")
_NOTHING = Parsed(faults=[Fault(0, None, "the text holds no window of pose tokens")])
_EMPTY = Parsed(faults=[Fault(0, None, f"{AGENT_OPEN} holds no window of pose tokens")])


class Window(NamedTuple):
    section: Section
    parsed: Parsed


class WindowFinder:
    """Texts that are given one after the other may continue each other."""

    def __init__(self, restore: bool = False) -> None:
        self._token, self._opening, self._boundary = _patterns(grammars())
        self._readers = {k.name: k.reader(k, self._token, restore) for k in grammars()}
        self._numbers = count()

    def find(self, sources: Source | Iterable[Source]) -> Iterator[list[Window]]:
        """Batches of windows. A text without one counts as a window with no valid joint."""
        latest_source = -1
        for passages in passage_batches(sources, self._boundary):
            sections: list[tuple[TextReader | Parsed, Section]] = []
            for passage in passages:
                found = list(self._stretches(passage.text))
                if not found and passage.is_last and passage.source != latest_source:
                    found = [(_NOTHING, -1, 0)]
                for reader, start, end in found:
                    text, latest_source = passage.text[start:end].rstrip(), passage.source
                    sections.append((reader, Section(text, passage, start, next(self._numbers))))
            if sections:
                yield _read(sections)

    def _stretches(self, text: str) -> Iterator[tuple[TextReader | Parsed, int, int]]:
        """Who reads from where to where. A wrapper without tokens is read already."""
        start, opened = 0, False
        for wrapper in _WRAPPER.finditer(text) if AGENT_OPEN[1:] in text else ():
            found = list(self._by_grammar(text, start, wrapper.start()))
            if not found and opened and wrapper[0] == AGENT_CLOSE:
                yield _EMPTY, start - len(AGENT_OPEN), start
            yield from found
            start, opened = wrapper.end(), wrapper[0] == AGENT_OPEN
        yield from self._by_grammar(text, start, len(text))

    def _by_grammar(self, text: str, start: int, end: int) -> Iterator[tuple[TextReader, int, int]]:
        """The first token decides. Another grammar's tokens are strays until it opens a window."""
        if not (first := self._token.search(text, start, end)):
            return
        reader, start = self._readers[str(first.lastgroup)], first.start()
        marks = (other.mark for other in self._readers.values() if other is not reader)
        if any(text.find(mark, start, end) >= 0 for mark in marks):
            for opening in self._opening.finditer(text, start, end):
                if (other := self._readers[str(opening.lastgroup)]) is not reader:
                    yield reader, start, opening.start()
                    reader, start = other, opening.start()
        yield reader, start, end


def _read(sections: list[tuple[TextReader | Parsed, Section]]) -> list[Window]:
    shares: dict[TextReader, list[Section]] = defaultdict(list)
    for reader, section in sections:
        if isinstance(reader, TextReader):
            shares[reader].append(section)
    if any(reader.restore and not reader.restores for reader in shares):
        raise DataError(
            "these tokens have no side columns that say where the source was, so they cannot be "
            "restored. Tokenize with --method motion, or leave out --restore"
        )
    results = {reader: iter(reader.read(share)) for reader, share in shares.items()}
    return [
        Window(section, parsed)
        for reader, section in sections
        for parsed in (next(results[reader]) if isinstance(reader, TextReader) else [reader])
    ]


@cache
def _patterns(kinds: tuple[type[Grammar], ...]) -> tuple[re.Pattern[str], ...]:
    """Any grammar's token and opening, in groups named after the grammar; and any boundary."""
    tokens = "|".join(f"(?P<{kind.name}>{kind.reader.token})" for kind in kinds)
    openings = "|".join(f"(?P<{kind.name}>{kind.reader.opening})" for kind in kinds)
    boundaries = "|".join([AGENT_CLOSE, *(kind.reader.boundary for kind in kinds)])
    return re.compile(f"(?=<)(?:{tokens})"), re.compile(openings), re.compile(boundaries)
