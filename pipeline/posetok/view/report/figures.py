"""The figures of `posetok report`: a run's summary, and more on quality, from receipts alone."""

import shlex
from dataclasses import asdict
from typing import Any

from posetok.run.audit.advice import under
from posetok.run.audit.summary import summarize
from posetok.run.audit.survey import Survey
from posetok.run.state.quality import ErrorMeter, Standout, WorstWindow


def report_figures(survey: Survey) -> dict[str, Any]:
    """Plain data, ready for JSON. What was not measured is None."""
    figures, counts, meter = summarize(survey), survey.counts, survey.errors
    config, paths = survey.job.config, {member.id: member.path for member in survey.plan.members()}
    sizes = dict(sorted(under(counts, "window_tokens").items(), key=lambda size: int(size[0])))
    encoded = sum(sizes.values())
    may_travel = sum(figures["videos"].values()) > figures["videos_without_travel"]
    may_travel = may_travel and config.source.travel
    figures["frames"]["timeline"] = counts["frames.timeline"]

    def command(video: Standout | WorstWindow, *flags: str) -> str:
        words = ["posetok", "inspect", paths[video.input_id], "--run", str(survey.job.out)]
        return shlex.join([*words, f"--video={video.video_id}", *flags])

    def videos(name: str, amount: str, kind: type) -> list[dict[str, Any]]:
        return [
            {"video_id": video.video_id, amount: kind(video.amount), "command": command(video)}
            for video in meter.standouts.get(name, [])
        ]

    return figures | {
        "recipe": survey.plan.recipe,
        "tolerance_mm": config.tokens.bound_mm if encoded else None,
        "carries_travel": config.tokens.chosen.grammar.continues and may_travel,
        "restores": config.tokens.chosen.grammar.continues,
        "tokens_per_window": counts["tokens"] / encoded if encoded else None,
        "windows_by_tokens": sizes,
        "measured_windows": meter.measured_windows,
        "end_to_end_error_mm": (whole := meter.end_to_end)
        and (_error(whole) or {}) | {"measured_windows": whole.measured_windows},
        "joints": {
            name: {
                "knots": counts[f"knots.{name}"] / encoded if encoded else None,
                "error_mm": _error(meter, joint),
                "end_to_end_error_mm": _error(meter.end_to_end, joint),
                "missing_frames": counts[f"joint_missing.{name}"],
            }
            for joint, name in enumerate(config.body.joints)
        },
        "worst_windows": [
            {
                "video_id": worst.video_id,
                "window_id": worst.window_id,
                "joint": config.body.joints[worst.joint],
                "error_mm": worst.error_mm,
                "command": command(worst, "--window", str(worst.window_id)),
            }
            for worst in meter.worst_windows
        ],
        "most_lost": {
            step: {
                reason: listed
                for reason in figures[step]["dropped"]
                if (listed := videos(f"{step}.dropped.{reason}", "lost", int))
            }
            for step in ("frames", "windows")
        },
        "costliest_videos": videos("tokens_per_window", "tokens_per_window", float),
    }


def _error(meter: ErrorMeter | None, joint: int | None = None) -> dict[str, float] | None:
    summary = meter.summary(joint) if meter else None
    return asdict(summary) if summary else None
