"""One thing that is wrong with a run, as `check` lists it."""

from dataclasses import dataclass

INPUTS_AWAY = "none of the run's inputs is here, so changes to them cannot be seen"
CORRECTED = "a corrected reader reads it differently"


@dataclass(frozen=True)
class Finding:
    kind: str
    subject: str  # a path, or a shard
    detail: str = ""
