"""What SLURM's reasons for a pending job mean to someone who waits for it.

The names are those of https://slurm.schedmd.com/job_reason_codes.html.
"""

import re

_ASK_FOR_LESS = "ask for less time, memory or CPUs"
_ANOTHER = "set another slurm.partition, slurm.account or slurm.qos"

# Reasons that stay until someone changes the job, and what to change. Limits on a user's or a
# group's total, such as QOSMaxCpuPerUserLimit and AssocGrpCpuLimit, clear as other jobs end.
_NEVER_CLEARS = {
    r"Partition(Config|TimeLimit)|MaxMemPerLimit|\w+Per(Job|Node)(Limit)?": _ASK_FOR_LESS,
    r"QOSMin\w+": "ask for at least what the QOS requires, or set another slurm.qos",
    r"(Account|QOS)NotAllowed|InvalidQOS": _ANOTHER,
    r"BadConstraints|ReservationDeleted": "ask for nodes that the partition has",
    r"DependencyNeverSatisfied": "drop the dependency, whose job has failed",
    r"JobHoldMaxRequeue|launch.failed.requeued.held": "ask the site why the job's launch fails",
}
# These also show on healthy jobs: the first on SLURM 23.11 until the backfill scheduler has seen
# the job, the second while nodes are down.
_MAY_CLEAR = {"InvalidAccount": _ANOTHER, "PartitionNodeLimit": _ANOTHER}
PATIENCE_S = 900

ORDINARY = {"None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit", "Cleaning", "Prolog"}


def remedy(reason: str, lasted_s: float = 0) -> str | None:
    """What the user must do, or None if waiting may be enough."""
    for pattern, advice in _NEVER_CLEARS.items():
        if re.fullmatch(pattern, reason):
            return advice
    return _MAY_CLEAR.get(reason) if lasted_s > PATIENCE_S else None
