"""A run's yield so far, as plain data."""

import math
import shlex
from dataclasses import asdict
from typing import Any

from posetok.run.audit.advice import low_yield, tolerance_advice, under
from posetok.run.audit.findings import CORRECTED
from posetok.run.audit.survey import Survey


def summarize(survey: Survey) -> dict[str, Any]:
    counts, receipts = survey.counts, survey.receipts()
    meter = survey.errors
    error, reach = meter.summary(), survey.job.config.tokens.chosen.grammar.reach_m
    return {
        "output_dir": str(survey.job.out),
        "command": survey.plan.stage.name,
        "inputs": survey.inputs(),
        "videos": survey.videos(),
        "videos_without_presence": counts["videos.without_presence"],
        "videos_without_confidence": counts["videos.without_confidence"],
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
        "clipped": {key: counts[f"clipped.{key}"] for key in ("coordinates", "windows")},
        "clipped_beyond_m": reach if math.isfinite(reach) else None,
        "error_mm": error
        and asdict(error) | {"sampled": meter.measured_windows < counts["windows.kept"]},
        "always_missing_joints": [
            joint
            for joint in survey.job.config.body.joints
            if counts[f"joint_missing.{joint}"] >= counts["frames.timeline"] > 0
        ],
        "output": {
            "files": sum(r.output_files for r in receipts),
            "bytes": sum(r.output_bytes for r in receipts),
        },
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
            {"input": path, "warning": warning} for r in receipts for path, warning in r.warnings
        ],
        "low_yield": low_yield(counts),
        "tolerance_advice": tolerance_advice(counts, survey.job.config),
        "missing": [{"path": each.subject, "detail": each.detail} for each in survey.missing],
        "incomplete_inputs": [{"path": path, "detail": why} for path, why in survey.gaps.items()],
        "misread": [
            finding.subject
            for state in survey.states
            for finding in state.inputs.changed
            if finding.detail == CORRECTED
        ],
    }
