"""The flags that several of the `posetok export` commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.options import debug_option, executor_options, mapper_for

if TYPE_CHECKING:
    from posetok.export.corpus.options import CorpusOptions
    from posetok.run.plan import Mapper

FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FRACTION = click.FloatRange(0, 1, max_open=True)

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda wrapped, add: add(wrapped), reversed(options), command)


layout_options = _together(
    click.option(
        "--window-frames",
        type=click.IntRange(2, 256),
        default=8,
        show_default=True,
        help="frames in a window",
    ),
    click.option(
        "--method",
        metavar="NAME",
        default="curvature",
        show_default=True,
        help="the method that writes the tokens, as given to `run`",
    ),
    click.option(
        "--body", metavar="NAME", default="h36m17", show_default=True, help="as given to `run`"
    ),
    debug_option,
)

corpus_options = _together(
    click.option(
        "--captions",
        type=click.Path(exists=True, path_type=Path),
        help="a CSV, JSONL or Parquet table, or a folder of HumanML3D texts",
    ),
    click.option(
        "--template",
        metavar="TEXT",
        help="places the caption and the motion  [default: '{caption} {motion}']",
    ),
    click.option(
        "--splits",
        multiple=True,
        metavar="PATH",
        help="a list of video ids, as FILE or NAME=FILE, or a folder with train.txt and so on",
    ),
    click.option("--val-fraction", type=FRACTION, default=0.0, help="share of the videos for val"),
    click.option("--test-fraction", type=FRACTION, default=0.0, help="and for test"),
    click.option("--seed", default=0, show_default=True, help="of the split by fractions"),
    click.option("--mirror", is_flag=True, help="add each document's mirror image"),
    click.option(
        "--max-tokens", type=click.IntRange(1), metavar="N", help="split longer documents"
    ),
    executor_options,
    debug_option,
)


def corpus_and_mapper(out: Path, options: dict[str, Any]) -> tuple["CorpusOptions", "Mapper"]:
    from posetok.export.corpus.options import CorpusOptions

    mapper = mapper_for(out, *map(options.pop, ("workers", "executor", "assignments")))
    return CorpusOptions(**options), mapper


def agent_tags_option(default: bool) -> Decorator:
    return click.option(
        "--agent-tags/--no-agent-tags",
        default=default,
        show_default=True,
        help="wrap each window in <agent> and </agent>",
    )
