"""A survey, for a person or as JSON."""

import json
from collections import Counter

from ec2gahp.tools.audit.judge import Finding, Kind
from ec2gahp.tools.audit.survey import Survey
from ec2gahp.tools.terminal import Style, counted, duration, paint, table

JSON_VERSION = 1

_HEADER = ("finding", "id", "state", "type", "age", "job", "url", "outcome")


def as_json(survey: Survey) -> str:
    document = {
        "version": JSON_VERSION,
        "ledger": survey.ledger if survey.has_ledger else None,
        "findings": [_entry(finding) for finding in survey.findings],
        "errors": survey.errors,
        "other_launches": survey.others,
    }
    return json.dumps(document, indent=2)


def _entry(finding: Finding) -> dict[str, object]:
    return {
        "kind": finding.kind.value,
        "id": finding.id,
        "resource": "spot-request" if finding.spot else "instance",
        "state": finding.state,
        "type": finding.type,
        "age": round(finding.age),
        "job": finding.job,
        "token": finding.token,
        "url": finding.account.url,
        "spared": finding.spared,
        "ended": finding.ended,
    }


def as_table(findings: list[Finding]) -> list[str]:
    return table(_HEADER, [_row(finding) for finding in findings])


def _row(finding: Finding) -> tuple[str | None, ...]:
    outcome = "ended" if finding.ended else finding.spared and f"spared: {finding.spared}"
    what = (finding.kind.value, finding.id, finding.state, finding.type)
    return (*what, duration(finding.age), finding.job, finding.account.url, outcome)


def as_text(survey: Survey) -> str:
    lines = [*as_table(survey.findings), *(paint(error, Style.BAD) for error in survey.errors)]
    if not survey.has_ledger:
        lines.append(paint(f"There is no ledger at {survey.ledger}. Is this the jobs' owner?"))
    if survey.others:
        lines.append(f"Not audited: {survey.others} launched by another schedd, annex or hand.")
    return "\n".join([*lines, _summary(survey)])


def _summary(survey: Survey) -> str:
    if not survey.findings:
        return "The audit is incomplete." if survey.errors else "No orphans, no owed stops."
    tally = Counter(finding.kind for finding in survey.findings)
    orphans, owed = counted(tally[Kind.ORPHAN], "orphan"), counted(tally[Kind.OWED], "owed stop")
    found = f"{orphans}, {owed}, {tally[Kind.HELD]} of held jobs"
    if ended := sum(finding.ended for finding in survey.findings):
        return f"{found}; ended {ended}."
    hint = f" `ec2gahp audit --terminate` ends {len(survey.to_end)}." if survey.to_end else ""
    return f"{found}.{hint}"
