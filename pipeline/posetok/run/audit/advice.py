"""Says why a run kept little or missed its tolerance, and which setting bears on that."""

from collections import Counter

from posetok.run.config import Config
from posetok.wording import counted

_MAPPING = "--skeleton and source.joints"
# A reason for dropping: what it means, and what to check.
_FRAME_REASONS = {
    "nan": ("a joint without a value", f"{_MAPPING}, or raise clean.max_gap_frames"),
    "zero": ("a joint at 0, 0, 0", f"clean.drop_zero_frames, {_MAPPING}"),
    "confidence": ("low confidence", "clean.min_confidence"),
    "proportions": ("a bone of an unlikely length", f"clean.max_bone_error, {_MAPPING}"),
    "zero_bone": (
        "a bone of no length",
        "source.joints, which can place that joint, or set clean.canonical_bones=false",
    ),
    "jump": ("jumps", "--fps, clean.max_jump, clean.max_joint_jump and clean.max_speed"),
    "frozen": ("a pose that repeats", "clean.drop_frozen"),
    "swapped": ("left and right changing sides", "clean.drop_swapped"),
}
_GAPS = ("gaps between the rows", "source.frame_key, source.time_key and clean.max_gap_frames")
_WINDOW_REASONS = {
    "missing": ("a missing frame or joint", "clean.max_gap_frames and --window-frames"),
    "absent": ("low presence scores", "window.min_presence and window.absent_share"),
    "off_stride": ("a window_id that is no multiple of the stride", "--stride"),
    "wrong_shape": ("another length or number of joints", "--window-frames and --body"),
    "nan": ("null or NaN values", "the tool that wrote them"),
    "zero_bone": ("a bone of no length", "the windows' joints, or use --method fit"),
}


def under(counts: Counter[str], prefix: str) -> dict[str, int]:
    """The counts named `prefix.*`, largest first."""
    start = f"{prefix}."
    return {
        name.removeprefix(start): n for name, n in counts.most_common() if name.startswith(start)
    }


def low_yield(counts: Counter[str]) -> str | None:
    """A warning, if under half of the frames or of the windows were kept."""
    frames, clean = counts["frames.timeline"], counts["frames.clean"]
    dropped = under(counts, "windows.dropped")
    kept, windows = counts["windows.kept"], counts["windows.kept"] + sum(dropped.values())
    if 2 * clean < frames:
        return f"only {_share(clean, frames, 'frame')} are clean. {_frame_cause(counts)}"
    if 2 * kept >= windows:
        return None
    reason = next(iter(dropped))
    cause, check = _WINDOW_REASONS.get(reason, (f"{reason} values", "`posetok inspect`"))
    why = f"The main reason is {cause} ({reason}). Check {check}"
    if reason == "missing" and frames:
        why = _frame_cause(counts)
    return f"only {_share(kept, windows, 'window')} were kept. {why}"


def _share(part: int, total: int, noun: str) -> str:
    return f"{part:,} of {counted(total, noun)} ({part / total:.1%})"


def _frame_cause(counts: Counter[str]) -> str:
    reason, dropped = next(iter(under(counts, "frames.dropped").items()), ("", 0))
    unclean = 1 - counts["frames.clean"] / counts["frames.timeline"]
    # Frames that no row describes are dropped for no reason.
    if 10 * dropped < unclean * counts["frames.read"] and reason != "jump":
        return "The main reason is {}. Check {}".format(*_GAPS)
    cause, check = _FRAME_REASONS.get(reason, (reason, "`posetok inspect`"))
    lacking = list(under(counts, "joint_missing").items())
    worst = [joint for joint, count in lacking if count >= 0.9 * lacking[0][1]]
    where = f", most often at {', '.join(worst)}" if 0 < len(worst) <= 6 else ", all over the body"
    return f"The main reason is {cause} ({reason}){where}. Check {check}"


def tolerance_advice(counts: Counter[str], config: Config) -> str | None:
    """What can be done about the windows that miss the tolerance."""
    if not (missed := counts["windows.over_tolerance"]):
        return None
    clipped, cures = counts["clipped.windows"], []
    if clipped:
        cures.append("no knot can reach a clipped joint, so check --units and clean.center")
    if missed > clipped and config.tokens.most_knots < config.window.frames:
        cures.append("raise --max-cps" + (" for the other windows" if clipped else ""))
    return "; ".join(cures) or "every frame may already be a knot, so raise --tolerance-mm"
