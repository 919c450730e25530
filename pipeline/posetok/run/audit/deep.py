"""`check --deep`: reads every output, in batches that any executor can take."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.run.audit.findings import Finding
from posetok.run.audit.survey import Survey
from posetok.run.executor import Mapper
from posetok.run.job import Job
from posetok.run.state.files import file_checksum
from posetok.run.state.receipts import Output
from posetok.store.read import read_frames, read_tokens, read_windows

_SMALLEST_BATCH = 2**20  # bytes; less is not worth another process
_MOST_BATCHES = 1024  # On SLURM, each one's result is a file.


def read_everything(survey: Survey, mapper: Mapper) -> tuple[Survey, list[Finding]]:
    """The survey as the checksums correct it, and the intact outputs that do not decode."""
    batches = list(_batches(survey.outputs()))
    found = list(chain.from_iterable(mapper(partial(_faults, survey.job), batches)))
    damage = chain(found, *(state.findings for state in survey.states))
    if any(finding.kind not in ("undecodable", "uncommitted") for finding in damage):
        # Rare, so it may read it all again to tell which shards and inputs are hit.
        survey = Survey.take(survey.job.out, survey.plan, checksums=True)
    return survey, [finding for finding in found if finding.kind == "undecodable"]


def _batches(outputs: list[Output]) -> Iterator[list[Output]]:
    enough = max(_SMALLEST_BATCH, sum(output.size for output in outputs) // _MOST_BATCHES)
    start = size = 0
    for stop, output in enumerate(outputs, 1):
        size += output.size
        if size >= enough or stop == len(outputs):
            yield outputs[start:stop]
            start, size = stop, 0


def _faults(job: Job, outputs: list[Output]) -> list[Finding]:
    return [finding for output in outputs if (finding := _fault(job, output))]


def _fault(job: Job, output: Output) -> Finding | None:
    path = job.out / output.name
    try:
        if file_checksum(path) != output.checksum:
            return Finding("altered", str(path))
        records = sum(_decoded_batches(job, path))
    except (DataError, OSError) as error:
        return Finding("undecodable", str(path), str(error))
    if records != output.records:
        return Finding("undecodable", str(path), f"{records} records, not {output.records}")
    return None


def _decoded_batches(job: Job, path: Path) -> Iterator[int]:
    from posetok.codec.decoder import decode_batches

    config = job.config
    if job.stage.writes == "tokens":
        # One stream, since a window may continue the one before it.
        return map(len, decode_batches(chain.from_iterable(read_tokens(path))))
    if job.stage.writes == "frames":
        blocks = read_frames(path, "", config.body)
        return (len(block.poses) for block in blocks)
    windows = read_windows(path, "", config.window, Tally(), config.body)
    return (len(block.poses) for block in windows)
