"""A listing, joined with what we know. Pure: no clock, no I/O, and no argument is changed.

The grid manager completes a job whose instance one listing omits, and so leaks the instance.
The rules' numbers are those of docs/grid-manager.md.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar

from ec2gahp.ledger.records import GOING, Launch, Record, Stop
from ec2gahp.model import CONSISTENCY_WINDOW, Instance, SpotRequest

Row = TypeVar("Row", Instance, SpotRequest)


@dataclass(frozen=True)
class Knowledge:
    """One account's records, as they stood when the listing arrived."""

    records: Iterable[Record]
    launcher: str
    under_way: frozenset[str]  # launches whose result the client has yet to get from us
    asked: float  # when the listing was first asked of EC2
    now: float

    @cached_property
    def launches(self) -> list[Launch]:
        return [record for record in self.records if isinstance(record, Launch)]

    @cached_property
    def stops(self) -> dict[str, Stop]:
        return {r.id: r for r in self.records if isinstance(r, Stop) and not r.called_off}


@dataclass
class Memory(Generic[Row]):
    """What a process keeps from one listing to the next."""

    live: dict[str, Row] = field(default_factory=dict)
    missed_since: dict[str, float] = field(default_factory=dict)


@dataclass
class Merged(Generic[Row]):
    rows: dict[str, Row]
    memory: Memory[Row] = field(default_factory=Memory)
    changes: list[tuple[Record | None, Record]] = field(default_factory=list)  # before, after
    # The promises that are still open (rule 5).
    stopping: list[str] = field(default_factory=list)  # ids whose end is not certain yet
    doubted: list[str] = field(default_factory=list)  # tokens of launches that may turn up

    def change(self, before: Record | None, after: Record) -> None:
        if after != before:
            self.changes.append((before, after))


def find_instances(launches: Iterable[Launch], rows: Iterable[Instance]) -> dict[str, Instance]:
    """The instances, by launch name, of launches whose reply we never got.

    A job keeps its key pair's name from run to run, so `rows` must lack those of earlier runs.
    """
    wanted = list(launches)
    by_token = {(launch.call_token, launch.index or 0): launch for launch in wanted}
    by_key = {launch.key: launch for launch in wanted if launch.key_is_unique}
    found: dict[str, Instance] = {}
    for row in rows if wanted else ():
        launch = by_token.get((row.token or "", row.launch_index)) or by_key.get(row.key)
        if launch and (launch.name not in found or found[launch.name].state in GOING):
            found[launch.name] = row
    return found


def find_request(launch: Launch, rows: Iterable[SpotRequest]) -> SpotRequest | None:
    """A job keeps its token after a release, so a cancelled request is an earlier run's."""
    return next((r for r in rows if r.token == launch.token and r.state != "cancelled"), None)


def missed(launch: Launch, asked: float, now: float) -> Launch:
    """A launch in doubt, after a look that did not find it."""
    assert launch.doubt_until is not None
    if asked >= launch.doubt_until:
        return replace(launch, ended=now)
    # A process that was killed could only write down how long it might go on trying.
    return replace(launch, doubt_until=min(launch.doubt_until, now + CONSISTENCY_WINDOW))


def with_own_tokens(
    shown: Mapping[str, Instance], launches: Iterable[Launch]
) -> dict[str, Instance]:
    """EC2 knows the members of a batch only by the batch's token."""
    rows = dict(shown)
    for launch in launches:
        if launch.index is not None and (row := rows.get(launch.instance or "")):
            rows[row.id] = row._replace(token=launch.token)
    return rows


def merge_instances(
    shown: Mapping[str, Instance], known: Knowledge, memory: Memory[Instance]
) -> Merged[Instance]:
    lost = [x for x in known.launches if not x.spot and not x.found and x.doubt_until is not None]
    claimed = {x.instance for x in known.launches} if lost else ()
    found = find_instances(lost, (row for row in shown.values() if row.id not in claimed))
    launches = [
        replace(x, instance=found[x.name].id, unheard=True) if x.name in found else x
        for x in known.launches
    ]
    merged = Merged(with_own_tokens(shown, launches))
    expected = dict(memory.live)
    for launch in launches:
        if launch.instance and launch.ended is None and launch.instance not in expected:
            token = None if launch.spot else launch.token
            expected[launch.instance] = Instance(launch.instance, launch.state, token, launch.key)
    for stop in known.stops.values():
        if not stop.spot:
            _apply_stop(stop, known, expected, merged)
    _add_omitted(expected, known, memory, merged)
    merged.memory.live = {row.id: row for row in merged.rows.values() if row.state not in GOING}
    for before, launch in zip(known.launches, launches, strict=True):
        if launch.instance:
            merged.change(before, _as_listed(launch, merged.rows.get(launch.instance), known.now))
        elif not launch.spot:
            _weigh_doubt(launch, known, merged)
    return merged


def _apply_stop(
    stop: Stop, known: Knowledge, expected: dict[str, Instance], merged: Merged[Instance]
) -> None:
    row = merged.rows.get(stop.id)
    if not stop.owed:
        if stop.is_fresh(known.now) or row is None:
            expected.pop(stop.id, None)
        if row and row.state not in GOING and stop.state in GOING and stop.is_fresh(known.now):
            merged.rows[stop.id] = row._replace(state=stop.state)  # EC2's reply is the newer word
    elif row and row.state in GOING:
        merged.change(stop, replace(stop, state=row.state, ended=known.now))
    elif not stop.refused:  # a refusal has to reach the job, through its next STOP
        merged.stopping.append(stop.id)


def _add_omitted(
    expected: Mapping[str, Row], known: Knowledge, memory: Memory[Row], merged: Merged[Row]
) -> None:
    """Rule 4."""
    for name, row in expected.items():
        if name not in merged.rows:
            since = memory.missed_since.get(name, known.now)
            if known.asked - since < CONSISTENCY_WINDOW:
                merged.rows[name] = row
                merged.memory.missed_since[name] = since


def _as_listed(launch: Launch, row: Instance | None, now: float) -> Launch:
    state = row.state if row else launch.state
    ended = (launch.ended or now) if row is None or state in GOING else None
    if (state, ended) == (launch.state, launch.ended):
        return launch
    return replace(launch, state=state, ended=ended)


def _weigh_doubt(launch: Launch, known: Knowledge, merged: Merged[Row]) -> None:
    if launch.in_doubt and launch.launcher == known.launcher and launch.name not in known.under_way:
        after = missed(launch, known.asked, known.now)
        merged.change(launch, after)
        if after.in_doubt:
            merged.doubted.append(launch.token)


def merge_spot_requests(
    shown: Mapping[str, SpotRequest], known: Knowledge, memory: Memory[SpotRequest]
) -> Merged[SpotRequest]:
    merged = Merged(dict(shown))
    launches = {x.name: x for x in known.launches if x.spot}
    expected = dict(memory.live)
    for launch in launches.values():
        if launch.request and launch.ended is None and launch.request not in expected:
            state = "active" if launch.instance else "open"
            expected[launch.request] = SpotRequest(
                launch.request, state, launch.token, launch.instance
            )
    for stop in known.stops.values():
        if stop.spot:
            _apply_cancellation(stop, known, expected, merged)
    _add_omitted(expected, known, memory, merged)
    merged.memory.live = {row.id: row for row in merged.rows.values() if not row.ended}
    unclaimed = [row for row in shown.values() if row.id not in known.stops]
    for launch in launches.values():
        if launch.request:
            merged.change(launch, _as_requested(launch, merged.rows.get(launch.request), known.now))
        elif launch.doubt_until is not None and (row := find_request(launch, unclaimed)):
            merged.change(launch, _as_requested(replace(launch, request=row.id), row, known.now))
        else:
            _weigh_doubt(launch, known, merged)
    return merged


def _apply_cancellation(
    stop: Stop, known: Knowledge, expected: dict[str, SpotRequest], merged: Merged[SpotRequest]
) -> None:
    row = merged.rows.get(stop.id)
    if stop.owed and not (row and row.ended):
        if not (stop.refused or (row and row.instance)):  # a fulfilled one can launch no more
            merged.stopping.append(stop.id)
        return
    last = row or expected.get(stop.id) or SpotRequest(stop.id, "open")
    expected.pop(stop.id, None)
    # Cancelling leaves an instance running, and only EC2's later view says whether there is one.
    forgotten = row is None and stop.state is None
    if last.ended or last.instance or forgotten:
        merged.change(stop, replace(stop, shown=True, ended=stop.ended or known.now))
    elif not stop.shown and stop.is_fresh(known.now):
        merged.stopping.append(stop.id)
    if not last.ended and (row or stop.is_fresh(known.now) or not stop.told):
        last = merged.rows[stop.id] = last._replace(state="cancelled")
    if stop.told and last.instance and stop.id in merged.rows:
        # Its job has moved on, so the instance is ours to end, and no job's to adopt.
        merged.rows[stop.id] = last._replace(instance=None)
        if last.instance not in known.stops:
            merged.change(None, Stop(id=last.instance, began=known.now))


def _as_requested(launch: Launch, row: SpotRequest | None, now: float) -> Launch:
    if launch.instance:  # from here on, the instance's listings tell its story
        return launch
    if row and row.instance:
        return replace(launch, instance=row.instance, ended=None)
    return replace(launch, ended=(launch.ended or now) if row is None or row.ended else None)
