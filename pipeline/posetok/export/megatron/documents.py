"""`posetok export megatron`: a document for each unbroken run of windows."""

import hashlib
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from posetok.codec.xyz.vocabulary import AGENT_CLOSE, AGENT_OPEN
from posetok.export.megatron.indexed import IndexedWriter, read_index
from posetok.export.megatron.tokenizer_ids import END_OF_DOCUMENT, TokenizerIds
from posetok.export.publish import Figures, Published, ValidationFailed, publish
from posetok.export.token_run import TokenRun

_BATCH_CHARS = 1 << 18  # keeps the lookup's arrays in the CPU's cache
_SAMPLES = 100
_READ_IDS = 1 << 22


def is_held_out(video_id: str, val_fraction: float, seed: int) -> bool:
    """Depends on no other video. Splits that people have trained on depend on this formula."""
    digest = hashlib.sha256(f"{seed}:{video_id}".encode()).digest()
    return int.from_bytes(digest[:8], "big") < val_fraction * 2**64


class _Split:
    """One pair of files."""

    def __init__(self, prefix: Path, tokenizer: TokenizerIds, steps: set[int]) -> None:
        self._prefix, self._tokenizer, self._steps = prefix, tokenizer, steps
        self._writer = IndexedWriter(prefix, tokenizer.dtype)
        self._held: list[str] = []
        self._held_chars = 0
        self._samples: dict[int, str] = {}  # the texts of some windows, by their place

    def add_video(self, records: Iterable[tuple[str, int, str]]) -> None:
        held, latest = self._held, None
        for _, window_id, text in records:
            if latest is not None and window_id - latest not in self._steps:
                held.append(END_OF_DOCUMENT)
            latest = window_id
            if self._held_chars >= _BATCH_CHARS:
                self._flush()
            if not held and len(self._samples) < _SAMPLES:
                self._samples[self._writer.tokens] = f"{AGENT_OPEN} {text} {AGENT_CLOSE}"
            held += AGENT_OPEN, text, AGENT_CLOSE
            self._held_chars += len(text)
        held.append(END_OF_DOCUMENT)

    def _flush(self) -> None:
        ids = self._tokenizer.table.look_up(self._held)
        self._writer.write(ids, np.flatnonzero(ids == self._tokenizer.eod_id) + 1)
        self._held.clear()
        self._held_chars = 0

    def close(self) -> None:
        if not self._held:
            raise ValidationFailed(
                f"no video falls into {self._prefix.name}, and Megatron cannot read an empty "
                "dataset. Change --val-fraction or --seed"
            )
        self._flush()
        self._writer.close()

    def validate(self) -> dict[str, int]:
        """Read the files back, and hold a sample of their windows against the tokenizer."""
        tokenizer = self._tokenizer
        dtype, bounds = read_index(self._prefix)
        path, windows, ends = f"{self._prefix}.bin", 0, []
        for start in range(0, bounds[-1], _READ_IDS):
            ids = np.fromfile(path, dtype, _READ_IDS, offset=start * dtype.itemsize)
            windows += int(np.count_nonzero(ids == tokenizer.open_id))
            ends.append(np.flatnonzero(ids == tokenizer.eod_id) + start + 1)
        if not np.array_equal(np.concatenate(ends), bounds[1:]):
            raise ValidationFailed(f"{tokenizer.eod_token} does not stand at documents' ends alone")
        for start, text in self._samples.items():
            expected = tokenizer.encode(text)
            ids = np.fromfile(path, dtype, len(expected), offset=start * dtype.itemsize)
            if ids.tolist() != expected:
                raise ValidationFailed(
                    f"the tokenizer gives {len(expected)} ids for {len(text.split())} tags, so a "
                    f"model would be prompted with other ids than it was trained on. "
                    f"{tokenizer.remedy}"
                )
        return {"documents": len(bounds) - 1, "windows": windows, "tokens": int(bounds[-1])}


def export_megatron(
    out: Path,
    folder: Path,
    output_prefix: Path,
    val_fraction: float = 0.0,
    seed: int = 0,
    eod_token: str | None = None,
) -> Published:
    run = TokenRun.open(out)
    tokenizer = TokenizerIds(folder, run.layout, eod_token)
    splits: dict[str, _Split] = {}

    def write(staged: Path) -> None:
        for side in ("_train", "_val") if val_fraction else ("",):
            splits[side] = _Split(
                staged / (output_prefix.name + side), tokenizer, run.unbroken_steps
            )
        sides = list(splits.values())
        for video_id, records in groupby(run.records(), itemgetter(0)):
            sides[is_held_out(video_id, val_fraction, seed)].add_video(records)
        for split in splits.values():
            split.close()

    def validate(_: Path) -> Figures:
        counts = {side: split.validate() for side, split in splits.items()}
        if (windows := sum(each["windows"] for each in counts.values())) != run.windows:
            raise ValidationFailed(f"the files hold {windows} windows; the run has {run.windows}")
        return {
            f"{side}_{name}".lstrip("_"): count
            for side, each in counts.items()
            for name, count in each.items()
        }

    description = run.layout.description("megatron", run.recipe) | {
        "tokenizer": str(folder),
        "vocabulary_size": tokenizer.vocabulary_size,
        "dtype": tokenizer.dtype.name,
        "eod_token": tokenizer.eod_token,
        "eod_id": tokenizer.eod_id,
        "val_fraction": val_fraction,
        "seed": seed,
    }
    return publish(Path(f"{output_prefix}.json"), description, write, validate)
