"""Find the windows of either grammar in any text."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from posetok.codec.compact import reader as parse_compact
from posetok.codec.parsing.parsed import ALL_VALID, Fault, Parsed
from posetok.codec.parsing.passages import TAG, Passage, Source, passage_batches
from posetok.codec.xyz import well_formed as parse_xyz
from posetok.codec.xyz.salvage import salvage
from posetok.codec.xyz.vocabulary import AGENT_CLOSE, AGENT_OPEN, TOKEN_IDS
from posetok.codec.xyz.well_formed import UNKNOWN

_AGENT_IDS = TOKEN_IDS[AGENT_OPEN], TOKEN_IDS[AGENT_CLOSE]
_NOTHING = Parsed(faults=[Fault(0, None, "the text holds no window of pose tokens")])

_EMPTY = Parsed(faults=[Fault(0, None, "<agent> holds no window of pose tokens")])


class Window(NamedTuple):
    passage: Passage
    origin: int  # the tag of the passage from which the parser's indices count
    parsed: Parsed


def find_windows(sources: Source | Iterable[Source]) -> Iterator[list[Window]]:
    """Batches of windows. A text without one counts as a window with no valid joint."""
    latest_source = -1
    for passages in passage_batches(sources):
        batch = []
        for passage, windows in zip(passages, _parse(passages), strict=True):
            if not windows and passage.is_last and passage.source != latest_source:
                windows = [Window(passage, 0, _NOTHING)]
            if windows:
                latest_source = passage.source
                batch += windows
        if batch:
            yield batch


def _tags(text: str) -> tuple[list[str], list[int]]:
    tags = text.split(" ")
    try:  # as we write them, which is twice as quick to read
        return tags, list(map(TOKEN_IDS.__getitem__, tags))
    except KeyError:
        tags = TAG.findall(text)
        return tags, list(map(TOKEN_IDS.get, tags, repeat(UNKNOWN)))


def _parse(passages: list[Passage]) -> list[list[Window]]:
    """Each passage's windows."""
    found: list[list[Window]] = [[] for _ in passages]
    tag_lists, id_lists = zip(*(_tags(passage.text) for passage in passages), strict=True)
    tags = list(chain.from_iterable(tag_lists))
    if not tags:
        return found
    ids = np.fromiter(chain.from_iterable(id_lists), np.int32, len(tags))
    firsts = np.cumsum([0, *map(len, id_lists)])

    begins = np.append(parse_xyz.begins_window(ids), True)
    begins[firsts] = True
    is_agent = np.isin(ids, _AGENT_IDS)
    begins[:-1] |= is_agent
    begins[1:] |= is_agent
    for at in np.flatnonzero(ids == UNKNOWN).tolist():
        if tags[at].startswith(("<fps_", parse_compact.HEADER_START)):
            begins[at] = True
        if tags[at].startswith((parse_compact.END_START, parse_compact.HEADER_START)):
            begins[at + 1] = True

    offsets = np.flatnonzero(begins)
    owners = np.searchsorted(firsts, offsets[:-1], "right") - 1
    columns = (offsets[:-1], offsets[1:], owners, firsts[owners], *parse_xyz.measure(ids, offsets))
    for start, end, owner, first, frames, fps in zip(*(c.tolist() for c in columns), strict=True):
        windows: Iterable[Parsed]
        if frames:
            windows = [Parsed(frames, fps, parse_xyz.evaluate, ids[start:end], ALL_VALID)]
        elif is_agent[start]:
            pair = tag_lists[owner][start - first : start - first + 2]
            windows = [_EMPTY] if pair == [AGENT_OPEN, AGENT_CLOSE] else []
        elif tags[start].startswith(parse_compact.HEADER_START):
            windows = [parse_compact.parse(tags[start])]
        elif ids[start:end].max() == UNKNOWN and (
            lost := parse_compact.parse_headless(tags[start])
        ):
            windows = [lost]
        else:
            windows = salvage(tags[start:end])
        found[owner] += [Window(passages[owner], start - first, parsed) for parsed in windows]
    return found
