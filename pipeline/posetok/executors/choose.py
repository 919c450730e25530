"""The executor that a run's settings name."""

from posetok.executors.local import Local
from posetok.run.config import Config
from posetok.run.executor import Executor


def executor_for(config: Config) -> Executor:
    if config.run.executor == "local":
        return Local()
    from posetok.executors.slurm.executor import Slurm  # It imports submitit.

    return Slurm()
