"""A finished run as the source of an export."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from posetok.errors import PosetokError, UsageError
from posetok.export.layout import Layout
from posetok.run.survey import finished_run

_BATCH_BYTES = 8 << 20
_SCHEMA = pa.schema({"video_id": pa.string(), "window_id": pa.int64(), "token_str": pa.string()})


class _Record(msgspec.Struct, gc=False):
    video_id: str
    window_id: int
    token_str: str


@dataclass(frozen=True)
class TokenRun:
    recipe: dict[str, Any]
    paths: list[Path]
    windows: int

    @classmethod
    def open(cls, out: Path) -> "TokenRun":
        survey = finished_run(out)
        if "tokens" not in survey.plan.recipe:
            raise UsageError(
                f"{out} holds the output of `posetok {survey.plan.stage}`, not tokens. "
                "Give the folder of `posetok run` or `posetok tokenize`"
            )
        if not (windows := sum(output.records for output in survey.outputs())):
            raise PosetokError(f"the run in {out} gave no window, so there is nothing to export")
        return cls(survey.plan.recipe, survey.output_paths(), windows)

    @property
    def layout(self) -> Layout:
        return Layout(self.recipe["tokens"]["method"], self.recipe["window"]["frames"])

    @property
    def unbroken_steps(self) -> list[int]:
        """The steps in `window_id` from a window to one that continues it."""
        window = self.recipe["window"]
        steps = [window["stride"] or window["frames"]]
        # The stride of `tokenize` only filters: 24-frame windows end to end pass its default of 8.
        return [*steps, window["frames"]] if self.recipe["stage"] == "tokenize" else steps

    def tables(self) -> Iterator[pa.Table]:
        """video_id, window_id and token_str, some megabytes at a time however small the files."""
        held, size = [], 0
        for path in self.paths:
            for batch in self._batches(path):
                held.append(batch)
                size += batch.nbytes
                if size >= _BATCH_BYTES:
                    yield pa.Table.from_batches(held)
                    held, size = [], 0
        if held:
            yield pa.Table.from_batches(held)

    def _batches(self, path: Path) -> Iterator[pa.RecordBatch]:
        # The files have passed their checksums, so they need none of the general readers' care.
        if path.suffix == ".parquet":
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
                rows = 8192 // self.layout.frames
                yield from parquet.iter_batches(rows, columns=_SCHEMA.names, use_threads=False)
            return
        decode = msgspec.json.Decoder(_Record).decode
        with path.open("rb", buffering=1 << 18) as file:
            while lines := file.readlines(_BATCH_BYTES // 8):
                columns = zip(*map(msgspec.structs.astuple, map(decode, lines)), strict=True)
                yield pa.record_batch(list(columns), _SCHEMA)
