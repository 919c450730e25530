"""Fills in the settings whose default depends on the command or on its input folder."""

import logging

from posetok.errors import UsageError
from posetok.run.config import Config
from posetok.run.planning.upstream import find_upstream
from posetok.run.stages import Stage
from posetok.run.state.plan import Plan
from posetok.run.worker.tokenizing import check_token_settings

log = logging.getLogger(__name__)

TOKENIZE_STRIDE = 8


def complete(stage: Stage, config: Config, named: list[str]) -> Config:
    if config.output.dir is None:
        raise UsageError("no output folder. Give --output-dir, or output.dir in the config")
    _, upstream = find_upstream(stage, config, named) or (None, None)
    if stage.reads == "frames" and config.source.presence_dir and not _has_presence(upstream):
        raise UsageError("presence scores travel with the frames. Give them to `posetok clean`")

    if stage.writes == "tokens":
        check_token_settings(config)
    if config.cleaning.travel and (config.clean.up or config.source.up or "+y") != "+y":
        raise UsageError("the travel is kept only in output that is +y up. Leave out clean.up")

    tokens = config.tokens
    for key in sorted(tokens.model_fields_set - tokens.in_effect().keys() - {"body"}):
        log.warning("tokens.%s has no effect with --method %s", key, tokens.method)

    filled: dict[str, object] = {}
    if config.window.stride is None:
        stride = TOKENIZE_STRIDE if stage.reads == "windows" else config.window.frames
        if upstream and upstream.stage.writes == "windows":
            stride = upstream.recipe["window"]["stride"]
        filled["window.stride"] = config.window.frames if config.writes_travel else stride
    if config.writes_travel and upstream and config.clean.up:
        filled["source.up"] = config.clean.up  # --up described the tracks, not what came of them
    if config.input.recursive is None:
        filled["input.recursive"] = stage.reads != "windows" or upstream is not None
    for key, path in config.side_paths.items():
        filled[f"source.{key}"] = path.expanduser().absolute()
    return config.changed(filled)


def _has_presence(upstream: Plan | None) -> bool:
    return bool(upstream and upstream.config.source.presence_dir)
