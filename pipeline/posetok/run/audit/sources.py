"""What a run's folders and lists hold now that its plan does not."""

from posetok.errors import UsageError
from posetok.run.audit.findings import Finding
from posetok.run.audit.survey import Survey
from posetok.run.planning.listing import list_again


def source_findings(survey: Survey) -> list[Finding]:
    plan = survey.plan
    try:
        listing = list_again(survey.job.out, plan).without(plan.pruned)
    except UsageError as error:
        return [Finding("new_input", "the inputs", str(error))]
    known, gaps = {member.path for member in plan.members()}, plan.gaps | listing.gaps
    return [Finding("new_input", m.path) for m in listing.members if m.path not in known] + [
        Finding("incomplete_inputs", path, reason) for path, reason in gaps.items()
    ]
