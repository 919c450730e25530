"""`posetok decode` without a timeline: every window in one `.npy`, a batch at a time."""

import io
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from posetok.codec.decoder import Decoded
from posetok.decoding.animation.gif import MAX_FRAMES, animate
from posetok.decoding.animation.save import write_npy_header
from posetok.decoding.sources import token_sources
from posetok.decoding.summary import Summary
from posetok.decoding.timeline import Decoding
from posetok.decoding.upright import up_hint
from posetok.store.atomic import replacing


def write_stack(path: Path, how: Decoding, output: Path | None, gif: Path | None) -> Summary:
    """Nothing is written unless all of `path` can be decoded."""
    summary, opening = Summary(), []
    with ExitStack() as stack:
        sources = stack.enter_context(token_sources(path, how.strict))
        npy = None
        if output:
            npy = stack.enter_context(stack.enter_context(replacing(output)).open("wb"))
            summary.written.append(str(output))
        for batch in how.batches(sources):
            if gif and summary.windows * summary.frames < MAX_FRAMES:
                opening.append(batch.poses.reshape(-1, *batch.shape[2:]))
            summary.add(batch)
            if npy:
                _append(npy, batch, summary.windows)
        summary.require_a_pose()
        if gif:
            poses = how.upright(np.concatenate(opening)[:MAX_FRAMES])
            frames = animate(gif, {"decoded": poses}, "+y", body=batch.body)
            summary.written.append(f"{gif}, with the first {frames} frames")
            summary.notes += filter(None, [up_hint(poses, batch.body, how.up)])
    return summary


def _append(npy: BinaryIO, batch: Decoded, total: int) -> None:
    # numpy pads the header so that the first axis can grow in place.
    npy.seek(0)
    write_npy_header(npy, (total, *batch.shape[1:]))
    npy.seek(0, io.SEEK_END)
    npy.write(batch.poses.data)
