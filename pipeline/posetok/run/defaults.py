"""Fills in the settings whose default depends on the command or on its input folder."""

import logging
from contextlib import suppress

from posetok.errors import PosetokError, UsageError
from posetok.run.config import Config, Stage
from posetok.run.plan import Plan, load_plan
from posetok.run.receipts import receipt_path
from posetok.run.recipe import INPUT_KINDS

log = logging.getLogger(__name__)

TOKENIZE_STRIDE = 8


def complete(stage: Stage, config: Config) -> Config:
    if config.output.dir is None:
        raise UsageError("no output folder. Give --output-dir, or output.dir in the config")
    upstream = _upstream(stage, config)
    if stage == "window" and config.source.presence_dir and not _has_presence(upstream):
        raise UsageError("presence scores travel with the frames. Give them to `posetok clean`")

    tokens = config.tokens
    for key in sorted(tokens.model_fields_set - tokens.in_effect().keys()):
        log.warning("tokens.%s has no effect with --method %s", key, tokens.method)

    filled: dict[str, object] = {}
    if config.window.stride is None:
        stride = TOKENIZE_STRIDE if stage == "tokenize" else config.window.frames
        if upstream and upstream.stage == "window":
            stride = upstream.recipe["window"]["stride"]
        filled["window.stride"] = stride
    if config.input.recursive is None:
        filled["input.recursive"] = stage != "tokenize" or upstream is not None
    for key in ("fps_json", "presence_dir"):
        if path := getattr(config.source, key):
            filled[f"source.{key}"] = path.expanduser().absolute()
    return config.changed(filled)


def _has_presence(upstream: Plan | None) -> bool:
    return bool(upstream and upstream.config.source.presence_dir)


def _upstream(stage: Stage, config: Config) -> Plan | None:
    """The run that wrote the input folder, if one did."""
    folder = config.input.dir
    if stage not in INPUT_KINDS or folder is None:
        return None
    with suppress(PosetokError):
        plan = load_plan(folder)
        if plan.stage == stage:
            return None
        if not all(receipt_path(folder, shard.index).exists() for shard in plan.shards):
            log.warning("the run in %s is unfinished; run this again once it has ended", folder)
        return plan
    return None
