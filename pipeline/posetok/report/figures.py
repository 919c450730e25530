"""The figures of `posetok report`: a run's summary, and more on quality, from receipts alone."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from posetok.pose.body import JOINTS
from posetok.run.audit.summary import summarize, under
from posetok.run.audit.survey import Survey
from posetok.run.state.plan import load_plan


def report_figures(out: Path) -> dict[str, Any]:
    """Plain data, ready for JSON. What was not measured is None."""
    out = out.absolute()
    survey = Survey.take(out, load_plan(out))
    figures, counts, meter = summarize(survey), survey.counts, survey.errors
    paths = {member.id: member.path for member in survey.plan.members()}
    sizes = dict(sorted(under(counts, "window_tokens").items(), key=lambda size: int(size[0])))
    encoded = sum(sizes.values())
    figures["frames"]["timeline"] = counts["frames.timeline"]
    return figures | {
        "recipe": survey.plan.recipe,
        "tokens_per_window": counts["tokens"] / encoded if encoded else None,
        "windows_by_tokens": sizes,
        "measured_windows": meter.measured_windows,
        "joints": {
            name: {
                "knots": counts[f"knots.{name}"] / encoded if encoded else None,
                "error_mm": (error := meter.summary(joint)) and asdict(error),
                "missing_frames": counts[f"joint_missing.{name}"],
            }
            for joint, name in enumerate(JOINTS)
        },
        "worst_windows": [
            {
                "video_id": worst.video_id,
                "window_id": worst.window_id,
                "joint": JOINTS[worst.joint],
                "error_mm": worst.error_mm,
                "command": shlex.join(
                    [
                        *("posetok", "inspect", paths[worst.input_id], "--run", str(out)),
                        *(f"--video={worst.video_id}", "--window", str(worst.window_id)),
                    ]
                ),
            }
            for worst in meter.worst_windows
        ],
    }
