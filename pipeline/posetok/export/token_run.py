"""A finished run as the source of an export."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from posetok.errors import PosetokError, UsageError
from posetok.export.layout import Layout
from posetok.run.audit.survey import finished_run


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
    def unbroken_steps(self) -> set[int]:
        """The steps in `window_id` from a window to one that continues it."""
        window = self.recipe["window"]
        steps = {window["stride"] or window["frames"]}
        # The stride of `tokenize` only filters: 24-frame windows end to end pass its default of 8.
        return steps | {window["frames"]} if self.recipe["stage"] == "tokenize" else steps

    def records(self) -> Iterator[tuple[str, int, str]]:
        """Each window's video_id, window_id and token_str."""
        # The files have passed their checksums, so they need none of the general readers' care.
        for path in self.paths:
            yield from (_parquet_records if path.suffix == ".parquet" else _jsonl_records)(path)


class _Record(msgspec.Struct, gc=False):
    video_id: str
    window_id: int
    token_str: str


def _jsonl_records(path: Path) -> Iterator[tuple[str, int, str]]:
    with path.open("rb", buffering=1 << 18) as file:
        yield from map(msgspec.structs.astuple, map(msgspec.json.Decoder(_Record).decode, file))


def _parquet_records(path: Path) -> Iterator[tuple[str, int, str]]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for rows in file.iter_batches(256, columns=_Record.__struct_fields__, use_threads=False):
            yield from zip(*(column.to_pylist() for column in rows.columns), strict=True)
