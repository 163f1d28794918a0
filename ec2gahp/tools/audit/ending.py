"""Ends what a survey has condemned."""

import asyncio
from dataclasses import replace

from ec2gahp.app import Standalone
from ec2gahp.aws import listing
from ec2gahp.failures import Failure
from ec2gahp.lifecycle import stops
from ec2gahp.tools.audit.judge import Finding
from ec2gahp.tools.audit.survey import Survey, context


async def end(parts: Standalone, survey: Survey, condemned: list[Finding]) -> None:
    """Requests go first, since one may gain an instance until it is cancelled."""
    if not condemned:
        return
    await parts.services.ledger.sync()
    requests = [finding for finding in condemned if finding.spot]
    await _end_all(parts, survey, requests)
    instances = [finding for finding in condemned if not finding.spot]
    jobless = [request for request in requests if request.token and not request.job]
    for account in {request.account for request in jobless}:
        instances += await _latecomers(parts, survey, [r for r in jobless if r.account == account])
    await _end_all(parts, survey, instances)
    await parts.services.ledger.sync()


async def _end_all(parts: Standalone, survey: Survey, findings: list[Finding]) -> None:
    failures = await asyncio.gather(*(_end(parts, finding) for finding in findings))
    ended = set()
    for finding, failure in zip(findings, failures, strict=True):
        if failure and not stops.is_gone(failure):
            survey.errors.append(f"Cannot end {finding.id}: {failure.message}")
        else:
            ended.add(finding)
    survey.findings = [replace(f, ended=True) if f in ended else f for f in survey.findings]


async def _end(parts: Standalone, finding: Finding) -> Failure | None:
    return await stops.end(context(parts, finding.account), finding.id, finding.spot)


async def _latecomers(parts: Standalone, survey: Survey, requests: list[Finding]) -> list[Finding]:
    """The instances that one account's requests have gained since the survey."""
    try:
        rows = await listing.spot_requests(context(parts, requests[0].account).caller)
    except Failure as failure:
        survey.errors.append(f"Cannot look for the requests' instances: {failure.message}")
        return []
    known = {finding.id for finding in survey.findings}
    late = [
        replace(request, id=row.instance, spot=False, state=None)
        for request in requests
        if (row := rows.get(request.id)) and row.instance and row.instance not in known
    ]
    survey.findings += late
    return late
