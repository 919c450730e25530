"""This process's share of the work, when it is one task of a plain sbatch array."""

import logging
import os
import random
from dataclasses import dataclass

from posetok.errors import UsageError
from posetok.run.state.plan import Shard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArrayShare:
    task_id: int
    tasks: int
    rank: int | None  # None if the environment does not tell this task's place among the others

    @classmethod
    def from_environment(cls) -> "ArrayShare | None":
        task_id, tasks, low, high, step = map(_variable, ("ID", "COUNT", "MIN", "MAX", "STEP"))
        if task_id is None or tasks is None or tasks < 2:
            return None
        step = step or 1
        if low is None:
            # Any unbroken range of ids has one id of each remainder.
            known = task_id // step <= tasks
            return cls(task_id, tasks, task_id // step % tasks if known else None)
        evenly_spaced = high is None or (high - low) // step + 1 == tasks
        return cls(task_id, tasks, (task_id - low) // step if evenly_spaced else None)

    def select(self, shards: list[Shard]) -> list[Shard]:
        if self.rank is not None:
            log.info("array task %d of %d: taking its share", self.rank + 1, self.tasks)
            return [shard for shard in shards if shard.lane % self.tasks == self.rank]
        # Workers skip finished shards, and overlap is safe, so this only costs some double work.
        log.info("array task without a fixed share: taking whichever shards are unfinished")
        return random.Random(self.task_id).sample(shards, len(shards))


def _variable(name: str) -> int | None:
    value = os.getenv(f"SLURM_ARRAY_TASK_{name}")
    if value and not value.strip().isdecimal():
        raise UsageError(f"SLURM_ARRAY_TASK_{name} is {value!r}, not a whole number")
    return int(value) if value else None
