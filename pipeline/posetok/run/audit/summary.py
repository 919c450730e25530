"""A run's yield so far, as plain data."""

import shlex
from collections import Counter
from dataclasses import asdict
from typing import Any

from posetok.run.audit.survey import Survey


def summarize(survey: Survey) -> dict[str, Any]:
    counts, outputs = survey.counts, survey.outputs()
    meter = survey.errors
    error = meter.summary()
    return {
        "output_dir": str(survey.job.out),
        "command": survey.plan.stage.name,
        "inputs": survey.inputs(),
        "videos": survey.videos(),
        "videos_without_presence": counts["videos.without_presence"],
        "videos_without_travel": counts["videos.without_travel"],
        "frames": {
            "read": counts["frames.read"],
            "clean": counts["frames.clean"],
            "filled": counts["frames.filled"],
            "dropped": under(counts, "frames.dropped"),
        },
        "windows": {
            "kept": counts["windows.kept"],
            "dropped": under(counts, "windows.dropped"),
            "over_tolerance": counts["windows.over_tolerance"],
            "made_canonical": counts["windows.made_canonical"],
            "out_of_order": counts["windows.out_of_order"],
        },
        "tokens": counts["tokens"],
        "knot_tiers": dict(sorted(under(counts, "knot_tier").items(), key=lambda t: int(t[0]))),
        "clipped": {key: counts[f"clipped.{key}"] for key in ("coordinates", "windows")}
        | {"beyond_m": survey.job.config.tokens.chosen.grammar.reach_m},
        "error_mm": error
        and asdict(error) | {"sampled": meter.measured_windows < counts["windows.kept"]},
        "always_missing_joints": [
            joint
            for joint in survey.job.config.body.joints
            if counts[f"joint_missing.{joint}"] >= counts["frames.timeline"] > 0
        ],
        "output": {"files": len(outputs), "bytes": sum(output.size for output in outputs)},
        "whole": survey.whole,
        "inputs_here": survey.job.inputs_here,
        "failures": [
            {
                "input": failure.member.path,
                "error": failure.error,
                "log": failure.log or None,
                "reproduce": shlex.join(
                    [
                        "posetok",
                        "inspect",
                        failure.member.path,
                        "--run",
                        str(survey.job.out),
                        "--debug",
                    ]
                ),
            }
            for failure in survey.failures
        ],
        "warnings": [
            {"input": member.path, "warning": warning}
            for member, result, _ in survey.results()
            for warning in result.warnings
        ],
    }


def under(counts: Counter[str], prefix: str) -> dict[str, int]:
    """The counts named `prefix.*`, largest first."""
    start = f"{prefix}."
    return {
        name.removeprefix(start): n for name, n in counts.most_common() if name.startswith(start)
    }
