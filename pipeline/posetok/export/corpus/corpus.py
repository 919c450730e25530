"""A run, its captions and its splits, planned as parts that can be written in any order."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from posetok.errors import DataError, UsageError
from posetok.export.corpus.documents import Cutter
from posetok.export.corpus.names import TrackNames, original_of
from posetok.export.corpus.options import CorpusOptions
from posetok.export.corpus.part import Form, Part, Written
from posetok.export.corpus.splits import hashed_split, listed_splits, split_lists
from posetok.export.corpus.template import Template
from posetok.export.publish import Figures, ValidationFailed
from posetok.export.token_run import TokenRun
from posetok.readers.captions import Caption, own_captions, read_captions
from posetok.run.plan import Mapper
from posetok.store.atomic import refresh
from posetok.wording import counted

log = logging.getLogger(__name__)


class Corpus:
    def __init__(self, run: TokenRun, options: CorpusOptions, by_track: bool = False) -> None:
        """With `by_track`, each track's own id is hashed, so a video's people may part."""
        self._run, self._options, self._grammar = run, options, run.layout.grammar
        self._tracks = [track for shard in run.shards for track in shard.tracks]
        self._names = TrackNames(self._tracks)
        self._template = Template.parse(options.template_in_effect, self._grammar.vocabulary[2:])
        if options.mirror:
            self._check_mirror()
        self._has_captions = bool(options.captions) or self._template.has_caption
        self._captions = self._read_captions() if self._has_captions else []
        self._unknown_ids: list[str] = []
        if lists := split_lists(options.splits):
            self.split_names = list(lists)
            self._splits, self._unknown_ids = listed_splits(lists, self._tracks, self._names)
        else:
            shares = {"train": 1, "val": options.val_fraction, "test": options.test_fraction}
            self.split_names = [name for name, share in shares.items() if share]
            self._splits = self._hashed_splits(by_track)

    def write(self, form: Form, staged: Path, mapper: Mapper) -> Written:
        """Write the pieces beside an export's staging folder, where they will not be published."""
        options, scratch = self._options, staged.absolute().with_name("pieces")
        cutter = Cutter(
            self._grammar,
            self._run.unbroken_steps,
            self._template,
            options.agent_tags,
            options.mirror,
            options.max_tokens,
            form.count_prose,
        )
        captions = self._captions_by_track()
        parts = []
        for index, (paths, tracks) in enumerate(self._run.shards):
            names = [track.name for track in tracks]
            splits = {name: self._splits[name] for name in names if name in self._splits}
            own = {name: captions[name] for name in names if name in captions}
            parts.append(Part(paths, splits, own, cutter, form, scratch / str(index)))
        written = Written()
        for each in mapper(Part.write, [part for part in parts if part.paths]):
            written.add(each)
        refresh(scratch)
        if (windows := written.counts["windows_read"]) != self._run.windows:
            raise ValidationFailed(f"{windows} windows were read; the run has {self._run.windows}")
        if not written.pieces:
            self.leftovers(written)
            raise DataError(
                "there is no document to write: no track has tokens, a caption and a split. "
                f"The run's ids are {_some(track.name for track in self._tracks)}"
            )
        return written

    def leftovers(self, written: Written) -> Figures:
        """Count what gave no document, and name some of it in warnings."""
        figures: Figures = {}

        def count(name: str, noun: str, fault: str, examples: Sequence[str]) -> None:
            figures[name] = len(examples)
            if examples:
                log.warning(
                    "warning: %s %s: %s", counted(len(examples), noun), fault, _some(examples)
                )

        if self._has_captions:
            empty = [each.video_id for each in self._captions if not each.text.strip()]
            unused = [
                each.video_id
                for each in self._captions
                if each.text.strip() and each not in written.captions_used
            ]
            figures["captions"] = len(self._captions)
            count("empty_captions", "caption", "without text", empty)
            count("captions_without_tokens", "caption", "without tokens", unused)
            overlong = [c.video_id for c in self._captions if c in written.captions_overlong]
            fault = "ending far beyond the video's tokens (start and end must be in seconds)"
            count("captions_beyond_tokens", "caption", fault, overlong)
            bare = written.left_out["without_captions"]
            count("videos_without_captions", "video", "with tokens but no caption", bare)
            figures["windows_without_captions"] = written.counts["windows_without_captions"]
        if self._options.splits:
            unlisted = written.left_out["in_no_split"]
            count("videos_in_no_split", "video", "in none of the lists", unlisted)
            count("listed_ids_not_in_the_run", "listed id", "not in the run", self._unknown_ids)
        return figures

    def _read_captions(self) -> list[Caption]:
        if path := self._options.captions:
            if not (captions := read_captions(path, self._names)):
                raise DataError(f"{path} holds no caption")
        elif not (captions := own_captions(self._run.inputs)):
            raise UsageError(
                f"no input of {self._run.out} has a `text` or `caption` column. Give --captions, "
                "or --template '{motion}' for documents without captions"
            )
        return captions

    def _captions_by_track(self) -> dict[str, list[Caption]]:
        if not self._has_captions:
            return {track.name: [Caption(track.name, "")] for track in self._tracks}
        by_track = defaultdict(list)
        for caption in self._captions:
            for track in self._names.find(caption.video_id) if caption.text.strip() else ():
                if caption.person is None or track.suffix in ("", f"_{caption.person}"):
                    by_track[track.name].append(caption)
        if not by_track and (
            ids := [each.video_id for each in self._captions if each.text.strip()]
        ):
            raise DataError(
                f"no caption names a video of the run. The captions' ids are {_some(ids)}; "
                f"the run's are {_some(track.name for track in self._tracks)}"
            )
        return by_track

    def _hashed_splits(self, by_track: bool) -> dict[str, str]:
        def split(key: str) -> str:
            options = self._options
            return hashed_split(key, options.val_fraction, options.test_fraction, options.seed)

        together = {track.name: split(original_of(track.video)) for track in self._tracks}
        if not by_track:
            return together
        apart = {name: split(name) for name in together}
        if apart != together:
            log.warning(
                "warning: the people or mirror images of one video may fall on both sides. "
                "To keep them together, add --template '{motion}'"
            )
        return apart

    def _check_mirror(self) -> None:
        self._grammar.mirrored([])  # refuses early if it cannot
        if self._run.recipe.get("clean", {}).get("up") in ("+x", "-x"):
            raise UsageError(
                "--mirror reflects x, which is this run's up axis. Tokenize with another clean.up"
            )
        if mirrored := [t.video for t in self._tracks if original_of(t.video) != t.video]:
            log.warning(
                "warning: the run holds mirror images already (%s), so --mirror repeats them",
                _some(mirrored),
            )


def join_pieces(pieces: Iterable[Path], target: Path) -> None:
    """Move the pieces, in a row, into one file."""
    first, *rest = pieces
    with first.rename(target).open("ab") as whole:
        for path in rest:
            with path.open("rb") as piece:
                shutil.copyfileobj(piece, whole, 1 << 22)
            path.unlink()


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(map(repr, distinct[:3])) + (" and others" if distinct[3:] else "")
