"""`posetok export megatron`: a document for each unbroken run of windows."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from posetok.codec.vocabulary import AGENT_CLOSE, AGENT_OPEN
from posetok.errors import UsageError
from posetok.export.indexed import IndexedWriter, read_index
from posetok.export.publish import Figures, Published, ValidationFailed, publish
from posetok.export.tag_table import TagTable
from posetok.export.token_run import TokenRun

_READ_IDS = 1 << 22


def is_held_out(video_id: str, val_fraction: float, seed: int) -> bool:
    """Depends on no other video. Splits that people have trained on depend on this formula."""
    digest = hashlib.sha256(f"{seed}:{video_id}".encode()).digest()
    return int.from_bytes(digest[:8], "big") < val_fraction * 2**64


@dataclass
class _Split:
    """One pair of files."""

    prefix: Path
    table: TagTable
    steps: list[int]
    latest: tuple[str, int] | None = None  # the last window written; its document is still open
    samples: dict[int, str] = field(default_factory=dict)  # windows' texts by their place

    def __post_init__(self) -> None:
        self.writer = IndexedWriter(self.prefix, self.table.dtype)

    def add(self, rows: pa.Table) -> None:
        videos, window_ids = rows["video_id"].to_pylist(), rows["window_id"].to_numpy()
        video, window_id = self.latest or (videos[0], window_ids[0] - self.steps[0])
        breaks = np.array(videos, object) != np.array([video, *videos[:-1]], object)
        breaks |= ~np.isin(np.diff(window_ids, prepend=window_id), self.steps)
        self.latest = videos[-1], window_ids[-1]

        # Each window is <agent>, its tags and </agent>; at a break, the end token comes first.
        tags, counts = self.table.look_up(rows["token_str"])
        closes = np.cumsum(breaks + counts + 2) - 1
        opens = closes - counts - 1
        ids = np.empty(closes[-1] + 1, tags.dtype)
        is_tag = np.ones(len(ids), np.bool_)
        table = self.table
        for at, id_ in (
            (opens, table.open_id),
            (closes, table.close_id),
            (opens[breaks] - 1, table.eod_id),
        ):
            ids[at], is_tag[at] = id_, False
        ids[is_tag] = tags
        if len(self.samples) < 1000:
            self.samples[self.writer.tokens + int(opens[-1])] = rows["token_str"][-1].as_py()
        self.writer.write(ids, opens[breaks])

    def close(self) -> None:
        if not self.latest:
            raise ValidationFailed(
                f"no video falls into {self.prefix.name}, and Megatron cannot read an empty "
                "dataset. Change --val-fraction or --seed"
            )
        self.writer.write(np.array([self.table.eod_id]), np.array([1]))
        self.writer.close()

    def validate(self) -> dict[str, int]:
        """Read the files back, and hold a sample of their windows against the tokenizer."""
        table = self.table
        dtype, bounds = read_index(self.prefix)
        path, windows, ends = f"{self.prefix}.bin", 0, []
        for start in range(0, bounds[-1], _READ_IDS):
            ids = np.fromfile(path, dtype, _READ_IDS, offset=start * dtype.itemsize)
            windows += int(np.count_nonzero(ids == table.open_id))
            ends.append(np.flatnonzero(ids == table.eod_id) + start + 1)
        if not np.array_equal(np.concatenate(ends), bounds[1:]):
            raise ValidationFailed(f"{table.eod_token} does not stand at documents' ends alone")
        for start, text in self.samples.items():
            expected = table.encode(f"{AGENT_OPEN} {text} {AGENT_CLOSE}")
            ids = np.fromfile(path, dtype, len(expected), offset=start * dtype.itemsize)
            if ids.tolist() != expected:
                raise ValidationFailed(
                    f"the tokenizer gives {len(expected)} ids for {text.count(' ') + 3} tags, so a "
                    f"model would be prompted with other ids than it was trained on. {table.remedy}"
                )
        return {"documents": len(bounds) - 1, "windows": windows, "tokens": int(bounds[-1])}


def export_megatron(
    out: Path,
    tokenizer: Path,
    output_prefix: Path,
    val_fraction: float = 0.0,
    seed: int = 0,
    eod_token: str | None = None,
) -> Published:
    if output_prefix.name in ("", ".."):
        raise UsageError("--output-prefix is the start of a file name, such as data/poses")
    run = TokenRun.open(out)
    table = TagTable(tokenizer, run.layout, eod_token)
    splits: dict[str, _Split] = {}

    def write(folder: Path) -> None:
        for side in ("_train", "_val") if val_fraction else ("",):
            splits[side] = _Split(folder / (output_prefix.name + side), table, run.unbroken_steps)
        for rows in run.tables():
            parts = [rows]
            if val_fraction:
                videos = pc.unique(rows["video_id"]).to_pylist()
                held_out = [video for video in videos if is_held_out(video, val_fraction, seed)]
                is_val = pc.is_in(rows["video_id"], pa.array(held_out, pa.string()))
                parts = [rows.filter(pc.invert(is_val)), rows.filter(is_val)]
            for split, part in zip(splits.values(), parts, strict=True):
                if len(part):
                    split.add(part)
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
        "tokenizer": str(tokenizer),
        "vocabulary_size": table.vocabulary_size,
        "dtype": table.dtype.name,
        "eod_token": table.eod_token,
        "eod_id": table.eod_id,
        "val_fraction": val_fraction,
        "seed": seed,
    }
    return publish(Path(f"{output_prefix}.json"), description, write, validate)
