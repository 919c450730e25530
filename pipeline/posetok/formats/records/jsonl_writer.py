"""Blocks as JSON lines."""

import json
from collections.abc import Mapping
from typing import Any

import orjson

from posetok.formats.records.blocks import Block, Tokens
from posetok.pose.body import FPS, JOINTS
from posetok.pose.track import Windows

_COUNTS = ", ".join(f'"{joint}": %d' for joint in JOINTS)
_TOKEN_LINE = (
    f'{{"video_id": %b, "window_id": %d, "fps": {FPS}, "token_str": "%b", '
    f'"cp_counts": {{{_COUNTS}}}%b}}\n'
).encode()


def token_line(record: Mapping[str, Any]) -> bytes:
    """One token record, in the bytes that `block_lines` gives it."""
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def block_lines(block: Block) -> bytes:
    if isinstance(block, Tokens):
        return _token_lines(block)
    rows: list[dict[str, object]]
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
    # orjson writes NaN as null, and a float32 in the fewest digits that read back the same.
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return b"".join([orjson.dumps(row, default=lambda a: a.copy(), option=options) for row in rows])


def _token_lines(block: Tokens) -> bytes:
    video_id = json.dumps(block.video_id, ensure_ascii=False).encode()
    if block.max_errors_mm is None:
        extras = [b""] * len(block.texts)
    else:
        extras = [b', "max_error_mm": %r' % error for error in block.max_errors_mm.tolist()]
    rows = zip(
        block.window_ids.tolist(), block.texts, block.knot_counts.tolist(), extras, strict=True
    )
    return b"".join(
        [_TOKEN_LINE % (video_id, id_, text, *counts, extra) for id_, text, counts, extra in rows]
    )
