"""Writes settings.md from the settings' own descriptions: python docs/settings.py"""

import json
from itertools import groupby
from pathlib import Path

from posetok.cli.options import FLAGS
from posetok.run.config import SETTINGS, describe_setting

INTRODUCTION = """\
# Settings

Give a setting in a TOML file (`--config FILE`), by its flag, or as `--set table.key=value`. Flags
win over the file, the file over a [stored run](run-state.md), and that over a `--source` preset.
[`[[sources]]` tables](many-sources.md) take any key of `[source]`. Relative paths start from the
folder that you run in. `python docs/settings.py` writes this page.
"""


def page() -> str:
    flags = {key: f"`{flag}`" for flag, (key, _) in FLAGS.items()}
    lines = [INTRODUCTION]
    for table, keys in groupby(SETTINGS, lambda key: key.partition(".")[0]):
        lines += [f"## [{table}]\n", "| key | flag | default | meaning |", "|---|---|---|---|"]
        for key in keys:
            value = SETTINGS[key].default
            default = "" if value in (None, (), {}) else f"`{json.dumps(value)}`"
            name = key.partition(".")[2]
            lines.append(
                f"| `{name}` | {flags.get(key, '')} | {default} | {describe_setting(key)} |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
