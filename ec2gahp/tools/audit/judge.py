"""From an account's records, EC2's listings and the queue to findings. Pure."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ec2gahp.ledger.account import Records
from ec2gahp.ledger.records import Launch, Stop
from ec2gahp.lifecycle import merge
from ec2gahp.model import GOING, Account, Instance, SpotRequest
from ec2gahp.tools.audit.queue import Job, Jobs, owner


class Kind(enum.Enum):
    ORPHAN = "orphan"
    HELD = "held"
    OWED = "owed"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    id: str
    spot: bool  # a spot request; its instance is a finding of its own
    account: Account
    age: float
    state: str | None
    type: str | None
    token: str | None
    job: str | None
    spared: str | None = None  # why it is not to be ended
    ended: bool = False


@dataclass(frozen=True)
class Terms:
    """What holds for every account."""

    schedd: str
    jobs: Jobs | None  # None if the queue is unreadable
    doubt: str | None  # a reason to end nothing at all
    min_age: float
    now: float


@dataclass(frozen=True)
class Listed:
    instances: Mapping[str, Instance] = field(default_factory=dict)
    requests: Mapping[str, SpotRequest] = field(default_factory=dict)


def suspects(records: Records, schedd: str) -> list[Launch]:
    """This schedd's launches that may be alive, even if we have given up on seeing them."""
    return [
        launch
        for launch in records.all(Launch)
        if launch.launcher == schedd
        and launch.ec2_state not in GOING
        and (launch.found or launch.may_turn_up)
    ]


def findings(records: Records, listed: Listed, terms: Terms) -> list[Finding]:
    alive = dict(_alive(suspects(records, terms.schedd), listed))
    owed = {stop.id: stop for stop in records.all(Stop) if stop.is_open}
    family: dict[str, list[str]] = defaultdict(list)  # a request and its instance share a fate
    for name, launch in alive.items():
        family[launch.name].append(name)
    found = []
    for name in alive | owed:
        if (stop := records.stop(name)) and stop.is_fresh(terms.now):
            continue  # EC2 has confirmed its end, and the listing lags
        origin = alive.get(name) or records.launch_of(name)
        names = [origin.token, origin.request, origin.instance] if origin else []
        job = owner(terms.jobs or {}, [name, *names, *family[origin.name if origin else ""]])
        if kind := _kind(name in owed, job, terms):
            row = listed.instances.get(name) or listed.requests.get(name)
            first = origin or owed[name]
            finding = Finding(
                kind=kind,
                id=name,
                spot=owed[name].spot if name in owed else name in listed.requests,
                account=records.account,
                age=max(0, terms.now - first.began),
                state=row.state if row else None,
                type=origin.type if origin else None,
                token=origin.token if origin else None,
                job=job.id if job else None,
            )
            found.append(replace(finding, spared=_reason_to_spare(finding, origin, job, terms)))
    return sorted(found, key=lambda finding: (-finding.age, not finding.spot, finding.id))


def _alive(launches: list[Launch], listed: Listed) -> Iterator[tuple[str, Launch]]:
    lost = merge.find_instances(
        (x for x in launches if not x.spot and not x.found), listed.instances.values()
    )
    groups = defaultdict(list)
    for request in listed.requests.values():
        groups[request.token].append(request)
    for launch in launches:
        instances = [lost[launch.name].id if launch.name in lost else launch.instance]
        for request in _requests(launch, listed, groups[launch.token]):
            instances.append(request.instance)
            if not request.ended:
                yield request.id, launch
        for name in instances:
            if (row := listed.instances.get(name or "")) and row.state not in GOING:
                yield row.id, launch


def _requests(launch: Launch, listed: Listed, in_group: list[SpotRequest]) -> list[SpotRequest]:
    if launch.request:
        return [listed.requests[launch.request]] if launch.request in listed.requests else []
    return in_group if launch.spot else []


def _kind(owed: bool, job: Job | None, terms: Terms) -> Kind | None:
    if owed:
        return Kind.OWED
    if job:
        return Kind.HELD if job.is_held else None
    return None if terms.jobs is None else Kind.ORPHAN


def _reason_to_spare(
    finding: Finding, launch: Launch | None, job: Job | None, terms: Terms
) -> str | None:
    # A stop is owed because the job was held or removed, so only a job that runs again saves it.
    if job and (job.is_active or finding.kind is Kind.HELD):
        return "its job is queued"
    if launch and launch.launcher != terms.schedd:
        return "not launched by this schedd"
    if finding.age < terms.min_age:
        return f"younger than {terms.min_age:.0f} s"
    return terms.doubt
