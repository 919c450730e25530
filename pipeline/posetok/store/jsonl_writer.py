"""Blocks as JSON lines, in bytes that are fixed for good.

Those bytes need two writers: the standard one for the spaces in token records, and orjson for
float32 numbers in frames and windows, which the others would write with a float64's digits.
"""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import orjson

from posetok.body.body import FPS, Body
from posetok.pose.track import Windows
from posetok.store import channels
from posetok.store.blocks import Block, Tokens


def token_line(record: Mapping[str, Any]) -> bytes:
    """One token record, in the bytes that `block_lines` gives it."""
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def block_lines(block: Block) -> bytes:
    if isinstance(block, Tokens):
        return _token_lines(block)
    rows: list[dict[str, Any]]
    if isinstance(block, Windows):
        rows = [
            {"video_id": block.video_id, "window_id": window_id, "states": states}
            for window_id, states in zip(block.window_ids.tolist(), block.poses, strict=True)
        ]
    else:
        rows = [
            {"video_id": block.video_id, "frame": frame, "joints": joints}
            for frame, joints in zip(block.frame_ids.tolist(), block.poses, strict=True)
        ]
        if "presence" in block.channels:
            for row, score in zip(rows, block.channels["presence"], strict=True):
                row["presence"] = score
    for name, values in channels.nested_channels(block).items():
        for row, value in zip(rows, channels.json_values(values), strict=True):
            row.setdefault(channels.COLUMN, {})[name] = value
    # orjson writes NaN as null, and a float32 in the fewest digits that read back the same.
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return b"".join([orjson.dumps(row, default=lambda a: a.copy(), option=options) for row in rows])


def _token_lines(block: Tokens) -> bytes:
    video_id = json.dumps(block.video_id, ensure_ascii=False).encode()
    if block.max_errors_mm is None:
        extras = [b""] * len(block.texts)
    else:
        extras = [b', "max_error_mm": %r' % error for error in block.max_errors_mm.tolist()]
    for name, values in block.side_columns.items():
        extras = [
            extra if value is None else b"%b, %b" % (extra, token_line({name: value})[1:-2])
            for extra, value in zip(extras, values, strict=True)
        ]
    line = _line_format(block.body)
    rows = zip(
        block.window_ids.tolist(), block.texts, block.knot_counts.tolist(), extras, strict=True
    )
    return b"".join(
        [line % (video_id, id_, text, *counts, extra) for id_, text, counts, extra in rows]
    )


@cache
def _line_format(body: Body) -> bytes:
    counts = ", ".join(f'"{joint}": %d' for joint in body.joints)
    return (
        f'{{"video_id": %b, "window_id": %d, "fps": {FPS}, "token_str": "%b", '
        f'"cp_counts": {{{counts}}}%b}}\n'
    ).encode()
