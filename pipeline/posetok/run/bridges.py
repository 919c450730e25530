"""Calls that the exports and `inspect` still make."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from posetok.run.audit import open_run
from posetok.run.state import load_plan
from posetok.run.survey import Survey


def finished_run(out: Path) -> Any:
    open_run(out)
    survey = Survey.take(out, load_plan(out))
    receipts = [
        SimpleNamespace(
            outputs=lambda r=r: r.outputs, video_ids=lambda r=r: [i.videos for i in r.inputs]
        )
        for _, r in survey.receipts()
    ]
    return SimpleNamespace(
        plan=survey.plan, people=survey.people, outputs=survey.outputs, receipts=lambda: receipts
    )


def prepared_windows(batches: Any, config: Any, tally: Any, stored: bool) -> Any:
    source, tokenizer = config.source, config.tokenizer
    windows = tokenizer.windows(batches, tally, source.up or "+y", source.travel)
    return tokenizer.encoder().prepared(windows)


def check_token_settings(config: Any) -> Any:
    return config.tokenizer
