"""Decides what another attempt at a shard must do, given how the earlier ones ended."""

import logging
import multiprocessing
import signal
from collections import deque
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from typing import Any

from posetok.errors import DataError, PosetokError
from posetok.pose.track import Tally
from posetok.run.audit.findings import CORRECTED
from posetok.run.audit.shard_state import examine
from posetok.run.job import Job
from posetok.run.state.attempts import attempt_folders
from posetok.run.state.plan import PlannedInput, Shard
from posetok.run.state.receipts import InputResult
from posetok.run.worker.reading import read_input
from posetok.run.worker.shard import process_shard

log = logging.getLogger(__name__)

# Forking shares the loaded modules and compiled kernels. None of our threads is alive at a fork.
FORK = multiprocessing.get_context("fork")


def bring_up_to_date(job: Job, shard: Shard) -> None:
    state = examine(replace(job, compares_readers=True), shard, remember=True)
    for finding in state.inputs.missing[:1]:
        raise PosetokError(f"{finding.subject}: {finding.detail}")
    if state.held and not state.whole:
        raise PosetokError(state.inputs.unseen)
    if not state.to_do:
        return
    for finding in state.inputs.changed:
        if finding.detail == CORRECTED:
            log.warning("redoing %s: %s", finding.subject, CORRECTED)
    died = bool(attempt_folders(job.out, shard.index))
    if not state.receipt:
        process_shard(job, shard, _find_killers(job, shard.members) if died else {})
        return
    # Inputs that only fail again must not cost their shard's work at every rerun and requeue.
    failed = dict(state.receipt.failed)
    killers = _find_killers(job, shard.members if died else list(failed))
    if died or not all(
        result.killed_worker if member.id in killers else _error_of(job, member) == result.error
        for member, result in failed.items()
    ):
        process_shard(job, shard, killers)


def cause_of_death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"


def _find_killers(job: Job, members: list[PlannedInput]) -> dict[str, str]:
    """Read the inputs in a spare process. One that ends it twice in a row is to blame."""
    killers, position, last_death = {}, FORK.RawValue("i", 0), -1
    while position.value < len(members):
        probe = FORK.Process(target=_read_from, args=(job, members, position))
        probe.start()
        probe.join()
        if position.value == last_death:
            killers[members[last_death].id] = cause_of_death(probe)
            position.value += 1
        else:
            last_death = position.value
    return killers


def _read_from(job: Job, members: list[PlannedInput], position: Any) -> None:
    for member in members[position.value :]:
        with suppress(PosetokError, OSError):  # It is the death of a process that is sought.
            _error_of(job, member)
        position.value += 1


def _error_of(job: Job, member: PlannedInput) -> str:
    try:
        deque(read_input(job, member, Tally(), InputResult(member.id, "empty")), maxlen=0)
    except DataError as error:
        return str(error)
    return ""
