"""`posetok export jsonl`: one token file for each video, as a JSONL run writes them."""

from itertools import groupby
from operator import itemgetter
from pathlib import Path

from posetok.export.publish import (
    Figures,
    Published,
    ValidationFailed,
    publish,
    require_outside_runs,
)
from posetok.export.token_run import TokenRun
from posetok.store.blocks import JSONL_SUFFIXES, check_file_name
from posetok.store.jsonl import token_line
from posetok.store.read import read_tokens

SUFFIX = JSONL_SUFFIXES["tokens"]


def export_jsonl(out: Path, output_dir: Path) -> Published:
    run = TokenRun.open(out)
    require_outside_runs(output_dir, out)

    def write(folder: Path) -> None:
        for batch in (batch for path in run.paths for batch in read_tokens(path)):
            for video_id, records in groupby(batch, itemgetter("video_id")):
                check_file_name(video_id, SUFFIX)
                path = folder / (video_id + SUFFIX)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(b"".join(map(token_line, records)))

    def validate(folder: Path) -> Figures:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        windows = 0
        for path in paths:
            name = path.relative_to(folder).as_posix()
            for batch in read_tokens(path):
                windows += len(batch)
                if any(record["video_id"] + SUFFIX != name for record in batch):
                    raise ValidationFailed(f"two video ids share the file name {name}")
        if windows != run.windows:
            raise ValidationFailed(f"the files hold {windows} records; the run has {run.windows}")
        return {"videos": len(paths), "windows": windows}

    description = run.layout.description("jsonl", run.recipe)
    return publish(output_dir / "posetok_jsonl.json", description, write, validate)
