"""Tables of records: JSON Lines, plain or compressed; one JSON document; and Parquet."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip, parsing
from posetok.readers.keys import column_choices, marks_frames, named
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import check_side_names
from posetok.readers.tables.columns import Table
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.text import read_json
from posetok.store.blocks import damaged
from posetok.store.jsonl import CODECS, line_batches, parse_json

_BATCH_ROWS = 1024


def read_clips(path: Path, settings: SourceSettings, rows: range | None = None) -> Iterator[Clip]:
    return table_clips(record_tables(path, rows), settings, {})


def contents(path: Path) -> list[str]:
    return describe_table(record_tables(path))


def video_rows(
    path: Path, settings: SourceSettings, videos: Collection[str] | None = None
) -> list[range] | None:
    """The rows of each of these videos, or of all, in the file's order. Only the ids are read.

    None if the file must be read whole: rows lack an id, or a wanted video's lie apart.
    """
    if path.suffix.lower() != ".parquet":
        return None
    from posetok.store.parquet import open_parquet, row_batches

    spans: dict[str, range] = {}
    first, wanted = 0, set(videos or ())
    with open_parquet(path) as file:
        plain = [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        # An `id` or `name` is the video's only where a row is a whole video.
        own, of_rows = (column_choices(plain, role, settings) for role in ("video", "row"))
        if not (own or (of_rows and next(read_clips(path, settings, range(1))).video_id)):
            return None
        for batch in row_batches(file, 1 << 16, columns=(own or of_rows)[:1]):
            ids = batch.column(0)
            runs = pc.run_end_encode(ids.cast(getattr(ids.type, "value_type", ids.type)))
            stops = [first + end for end in runs.run_ends.to_pylist()]
            for video, stop in zip(Table({"id": runs.values}, ()).labels("id"), stops, strict=True):
                if video is None or spans.get(video, range(first)).stop != first:
                    return None
                if videos is None or video in wanted:
                    spans[video] = range(spans[video].start if video in spans else first, stop)
                first = stop
    check_side_names(spans, settings)
    return list(spans.values())


def record_tables(
    path: Path, rows: range | None = None, wanted: Callable | None = None
) -> Iterator[Table]:
    """Of a Parquet file, only these `rows`, and the columns that `wanted` picks from all."""
    if (suffix := path.suffix.lower()) == ".parquet":
        yield from _parquet_tables(path, rows, wanted)
    elif suffix == ".json":
        found = _mmpose_rows(document := read_json(path))
        records = _records(document) if found is None else found
        kind = "record" if found is None else "MMPose instance"
        for start in range(0, len(records), _BATCH_ROWS):
            batch = records[start : start + _BATCH_ROWS]
            yield Table.of_records(batch, range(start + 1, start + 1 + len(batch)), kind)
    else:
        if not (size := path.stat().st_size) and suffix in CODECS:
            raise damaged("it has no bytes")
        check_size = partial(limits.check_expansion, file_bytes=size)
        for lines in filter(None, line_batches(path, limits.MAX_JSON_BYTES, check_size)):
            yield Table.of_records([parse_json(lines[n], n) for n in lines], list(lines), "line")


def _parquet_tables(path: Path, rows: range | None, wanted: Callable | None) -> Iterator[Table]:
    # Imported late, as Parquet's library would cost a reader of JSON 10 MB.
    from posetok.store.parquet import checked_rows, open_parquet, overlap, row_batches, row_groups

    with open_parquet(path) as file:
        names = list(wanted(tuple(file.schema_arrow.names))) if wanted else None
        groups = row_groups(file)
        sizes = [sum(g.column(n).num_values for n in range(g.num_columns)) for _, g in groups]
        unpacked = max(4 * sum(sizes), sum(group.total_byte_size for _, group in groups))
        limits.check_expansion(unpacked, path.stat().st_size)
        ranges, rows = _named_ranges(file), checked_rows(file, rows)
        for (span, _), values in zip(groups, sizes, strict=True):
            own = overlap(span, rows)
            first, size = own.start, max(1, limits.BLOCK_VALUES * len(span) // max(1, values))
            for batch in row_batches(file, size, own, names):
                batch.validate(full=True)
                places = range(first + 1, (first := first + len(batch)) + 1)
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                for name, index in ranges.items():
                    columns.setdefault(name, list(index[places.start - 1 : first]))
                yield Table(columns, places, "row")


@parsing()
def _named_ranges(file: Any) -> dict[str, range]:
    """Each evenly spaced index, which pandas saves as metadata and not as a column."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] is not None
    }
    # Arrow keeps the metadata of a table that is later cut or joined to others.
    return {name: own for name, own in ranges.items() if len(own) == file.metadata.num_rows}


def _records(document: Any) -> list:
    """The rows of a JSON document: a list of them, bare or wrapped, or one alone."""
    if isinstance(document, list):
        return [{"joints": document}] if list in map(type, document) else document
    if not isinstance(document, dict):
        return [document]
    lists = [
        value
        for value in document.values()
        if isinstance(value, list)
        and set(map(type, value)) == {dict}
        and (any(map(marks_frames, value[0])) or named(value[0], "landmarks"))
        and any(isinstance(cell, list | dict) for row in value for cell in row.values())
    ]
    if len(lists) == 1:
        shared = {name: document[name] for name in named(document, "video", "person", "fps")}
        return [shared | row for row in lists[0]]
    is_nested = set(map(type, document.values())) == {dict}
    levels = [document, chain(*document.values())] if is_nested else []
    if document.keys() >= {"columns", "data"} or any("".join(k).isdecimal() for k in levels):
        raise DataError(
            "expected a list of rows, not an object of columns or of numbered rows. "
            'From pandas, save it with to_json(orient="records")'
        )
    return [document]


def _mmpose_rows(document: Any) -> list[dict] | None:
    """A row for each instance. MMPose saves no track ids, but sorts a frame's instances by them."""
    try:
        match document:
            case {"instance_info": frames}:  # of the demo script, which counts frames from 1
                first = int(all(frame["frame_id"] > 0 for frame in frames))
            case [{"instances": _}, *_]:  # of the inferencer
                frames, first = document, 0
            case _:
                return None
        return [
            {
                "frame": frame["frame_id"] - first,
                "person_id": instance.get("track_id", place) if frame["instances"] else None,
                "keypoints": instance["keypoints"],
                "keypoint_scores": instance.get("keypoint_scores"),
            }
            for frame in frames
            for place, instance in enumerate(frame["instances"] or [{"keypoints": None}])
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(
            "expected MMPose's results for a video, where each frame has a frame_id and "
            f"instances with keypoints ({type(error).__name__}: {error})"
        ) from error
