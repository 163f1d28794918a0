"""Gathers the ledger, the queue and EC2's listings, in the one order that is safe."""

import asyncio
import os
from dataclasses import dataclass, field, replace

from ec2gahp.app import Standalone
from ec2gahp.aws import listing
from ec2gahp.failures import Failure
from ec2gahp.ledger.account import Records, read_only
from ec2gahp.ledger.records import Launch, Stop
from ec2gahp.ledger.store import Unavailable, ledger_path
from ec2gahp.lifecycle.context import Context
from ec2gahp.model import Account
from ec2gahp.settings import Settings
from ec2gahp.tools.audit import judge, queue
from ec2gahp.tools.audit.judge import Finding, Listed, Terms

_SECONDS = 90.0  # for one listing or stop; a third of it for one attempt
_FAULT_SECONDS = 5.0


@dataclass
class Survey:
    ledger: str
    has_ledger: bool = False
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # each means that findings may be missing
    others: int = 0  # open launches of other schedds, of annex and by hand

    @property
    def to_end(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.spared]


async def take(parts: Standalone, min_age: float) -> Survey:
    """A job's token is in the queue before its launch is in the ledger, so with the ledger read
    first no new job can look gone. With EC2 read last, no job that has just ended looks leaked."""
    settings = parts.services.settings
    survey = Survey(ledger_path(settings.state_dir))
    try:
        accounts = await asyncio.to_thread(read_only, survey.ledger, parts.services.runtime)
    except Unavailable as problem:
        survey.errors.append(f"Cannot read the ledger {problem}.")
        accounts = []
    survey.has_ledger = accounts is not None
    launches = (launch for records in accounts or () for launch in records.all(Launch))
    survey.others = sum(x.is_open and x.launcher != settings.schedd for x in launches)
    jobs, doubt = await asyncio.to_thread(_read_queue, settings, survey.errors)
    terms = Terms(settings.schedd, jobs, doubt, min_age, parts.services.runtime.now())
    for found in await asyncio.gather(*(_audit(parts, b, terms, survey) for b in accounts or ())):
        survey.findings += found
    return survey


def _read_queue(settings: Settings, errors: list[str]) -> tuple[queue.Jobs | None, str | None]:
    try:
        jobs = queue.read()
    except queue.Unreadable as cause:
        errors.append(f"Cannot read the queue, so nothing is ended: {cause}.")
        return None, "the queue is unreadable"
    if reason := settings.unreadable or queue.ambiguity(settings.knobs, os.environ):
        errors.append(
            f"Cannot tell which launches are this queue's, so nothing is ended: {reason}."
        )
        return jobs, "it may be another queue's"
    return jobs, None


async def _audit(
    parts: Standalone, records: Records, terms: Terms, survey: Survey
) -> list[Finding]:
    wanted: list[Launch | Stop] = [stop for stop in records.all(Stop) if stop.is_open]
    wanted += judge.suspects(records, terms.schedd) if terms.jobs is not None else []
    listed = Listed()
    try:
        # Requests first, so that the instances which they name can be listed.
        if any(record.spot for record in wanted):
            requests = await listing.spot_requests(context(parts, records.account).caller)
            listed = replace(listed, requests=requests)
        if wanted:
            instances = await listing.instances(context(parts, records.account).caller)
            listed = replace(listed, instances=instances)
    except Failure as failure:
        survey.errors.append(f"Cannot list {records.account.url}: {failure.message}")
        listed = Listed()
    return judge.findings(records, listed, terms)


def context(parts: Standalone, account: Account) -> Context:
    """With a small retry budget, so that a dead account delays the others little."""
    caller = parts.gateway.caller(account, _SECONDS, _FAULT_SECONDS)
    return parts.services.context(account, caller)
