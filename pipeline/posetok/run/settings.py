"""The settings that say where the inputs and the output are, and where the work is done."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from posetok.section import Section


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("a line break or control character cannot go in a batch script")
    return text


# Stored settings must mean the same from any folder.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
SbatchValue = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    AfterValidator(_one_line),
]


class InputSettings(Section):
    dir: AbsolutePath | None = Field(None, description="folder of inputs")
    file_list: AbsolutePath | None = Field(None, description="text file with an input on each line")
    files: tuple[AbsolutePath, ...] = Field((), description="inputs, as when named as arguments")
    pattern: str = Field("*", description="take only the folder's files whose path matches this")
    recursive: bool | None = Field(
        None,
        description="look in subfolders; on, but for `tokenize` only in posetok's own output",
    )


class OutputSettings(Section):
    dir: AbsolutePath | None = Field(None, description="folder for the output and the run's state")
    format: Literal["jsonl", "parquet"] = Field(
        "jsonl", description="jsonl is a file per video, parquet a file per shard"
    )
    shard_mb: float | None = Field(
        None, gt=0, description="MiB of input in a shard; 32, or up to 1024 for Parquet"
    )
    split_inputs: bool | None = Field(
        None, description="spread a large Parquet input over several shards; on for JSONL output"
    )


class RunSettings(Section):
    executor: Literal["local", "slurm"] = Field("local", description="where shards run")
    workers: int | None = Field(
        None, ge=1, le=4096, description="worker processes; one per CPU that the process may use"
    )
    wait: bool = Field(False, description="with slurm, stay until the run ends")
    array_share: bool = Field(
        True, description="inside a SLURM array task, process only that task's share of the inputs"
    )
    error_sample: int = Field(
        13, ge=1, description="with curvature, measure the error of one window in this many"
    )


class SlurmSettings(Section):
    partition: SbatchValue | None = Field(None, description="partition")
    account: SbatchValue | None = Field(None, description="account")
    qos: SbatchValue | None = Field(None, description="quality of service")
    time: int = Field(60, ge=1, description='limit per task: minutes, or as sbatch, "1-12:00:00"')
    cpus_per_task: int = Field(4, ge=1, description="CPUs, and so workers, of a task")
    mem: SbatchValue | None = Field(None, description='memory of a task, "8G"; 1 GB per CPU')
    tasks: int | None = Field(
        None, ge=1, description="tasks in the array; enough for a shard per CPU, at most 64"
    )
    throttle: int | None = Field(None, ge=1, description="most tasks running at once")
    setup: tuple[str, ...] = Field((), description="shell lines to run first, like `module load`")
    sbatch: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], bool | SbatchValue] = Field(
        {}, description='more sbatch options: {constraint = "zen4", exclusive = true}'
    )
    srun: bool = Field(True, description="start the task through srun")
    log_dir: AbsolutePath | None = Field(None, description="folder for logs; in the run's state")
    max_requeues: int = Field(10, ge=0, description="times a task may requeue at its time limit")
    max_resubmits: int = Field(2, ge=0, description="times that --wait resubmits lost shards")

    @field_validator("time", mode="before")
    @classmethod
    def _minutes(cls, time: object) -> object:
        match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))
        if not match:
            return time
        days, parts = match[1], [int(part) for part in match[2].split(":")]
        # As sbatch reads it: the first number is minutes, unless there are days or three numbers.
        scales = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = int(days or 0) * 86400 + sum(map(int.__mul__, parts, scales))
        return -(-seconds // 60)
