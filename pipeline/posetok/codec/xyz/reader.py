"""Find `xyz` windows in text: the well-formed ones in bulk, and the broken ones one by one."""

from functools import cache
from itertools import chain, repeat

import numpy as np

from posetok.codec.parsing.parsed import Parsed, Section, TextReader
from posetok.codec.xyz import well_formed
from posetok.codec.xyz.salvage import salvage
from posetok.codec.xyz.vocabulary import JOINTS, TOKEN_IDS
from posetok.codec.xyz.well_formed import UNKNOWN, evaluate

_JOINT = "|".join(JOINTS)
_ALL_VALID = (True,) * len(JOINTS)


class XyzReader(TextReader):
    token = rf"<(?:(?:{_JOINT})_[txyz]_[^<>\s]*|fps_[^<>\s]*|/?(?:{_JOINT}))>"
    mark = "<fps_"
    opening = r"<fps_\d+>[^<]*+<pelvis>"
    boundary = rf"</r_wrist>(?=[^<]*+{opening})"

    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        tag_lists, id_lists = zip(*(self._tags(section.text) for section in sections), strict=True)
        tags = list(chain.from_iterable(tag_lists))
        ids = np.fromiter(chain.from_iterable(id_lists), np.int32, len(tags))
        firsts = np.cumsum([0, *map(len, id_lists)])
        begins = np.append(well_formed.begins_window(ids), True)
        begins[firsts] = True
        for at in np.flatnonzero(ids == UNKNOWN).tolist():
            begins[at] |= tags[at].startswith(self.mark)

        @cache
        def tag_starts(owner: int) -> list[int]:
            return [match.start() for match in self.any_token.finditer(sections[owner].text)]

        found: list[list[Parsed]] = [[] for _ in sections]
        offsets = np.flatnonzero(begins)
        owners = np.searchsorted(firsts, offsets[:-1], "right") - 1
        columns = (offsets[:-1], offsets[1:], owners, offsets[:-1] - firsts[owners])
        rows = zip(
            *(c.tolist() for c in (*columns, *well_formed.measure(ids, offsets))), strict=True
        )
        for start, end, owner, first, frames, fps in rows:
            if frames:
                at = first and tag_starts(owner)[first]
                whole = Parsed(self.of(frames), fps, evaluate, ids[start:end], _ALL_VALID, (), at)
                found[owner].append(whole)
                continue
            places = tag_starts(owner)[first : first + end - start]
            for window in salvage(tags[start:end], self.of):
                faults = [fault._replace(at=places[fault.at]) for fault in window.faults]
                found[owner].append(window._replace(faults=faults, start=places[window.start]))
        return found

    def _tags(self, text: str) -> tuple[list[str], list[int]]:
        tags = text.split(" ")
        try:  # as we write them, which is twice as quick to read
            return tags, list(map(TOKEN_IDS.__getitem__, tags))
        except KeyError:
            tags = [match[0] for match in self.any_token.finditer(text)]
            return tags, list(map(TOKEN_IDS.get, tags, repeat(UNKNOWN)))
