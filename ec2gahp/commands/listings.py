"""The listings: EC2's rows, merged with what we know, in the form that the client can bear."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ec2gahp.aws import listing
from ec2gahp.aws.documents import Element, items, text
from ec2gahp.commands import stopper
from ec2gahp.commands.base import Command, Result
from ec2gahp.commands.context import Context
from ec2gahp.failures import Failure, Kind
from ec2gahp.ledger import merge
from ec2gahp.ledger.merge import Knowledge, Merged, Row
from ec2gahp.ledger.records import GOING, Launch, Stop
from ec2gahp.model import CONSISTENCY_WINDOW, Instance, SpotRequest
from ec2gahp.wire import codec
from ec2gahp.wire.fields import Shape, wire

INSTANCE_COLUMNS = ("instance", "state", "token", "key", "reason", "dns", "fleet", "annex")
SPOT_COLUMNS = ("request", "state", "launch-group", "instance", "status-code")

_NO_GROUP = "-"
_ROWS_AT_ONCE = 500
# Each doubt ends by itself, and a listing that came sooner could let a removed job leak.
_LONGEST_DOUBTS = 3 * CONSISTENCY_WINDOW
# The grid manager's own states for a job that awaits its stop. Seeing no change, it waits on;
# any other state would use up one of its three retries, after which it abandons the instance.
_STOPPING, _CANCELLING = "cancelling", "cancelling-spot"


@dataclass(frozen=True, kw_only=True)
class StatusAll(Command):
    """List all instances, or those that pass a filter."""

    NAME = "EC2_VM_STATUS_ALL"
    RESULT = "(instance state [token] [key] [reason] [dns] [fleet] [annex])…"
    COLUMNS = INSTANCE_COLUMNS

    filter_name: str | None = wire("a filter of DescribeInstances, such as `tag-key`", Shape.TAIL)
    filter_value: str | None = wire("its value; give both or neither", Shape.TAIL)

    async def run(self, context: Context) -> Result:
        desk, caller, asked = context.desk, context.caller, context.now()
        present = _instance_row_for_grid_manager if context.for_grid_manager else _instance_row
        if self.filter_name and self.filter_value:
            shown = await listing.instances(
                caller, listing.only(self.filter_name, self.filter_value)
            )
            await context.services.ledger.sync()
            rows = await caller.offload(merge.with_own_tokens, shown, context.book.all(Launch))
            return await caller.offload(_encode, rows.values(), present)
        shown = await listing.instances(caller, earlier=desk.instances.live)
        await context.services.ledger.sync()
        async with desk.reporting:
            known = _knowledge(context, asked)
            merged = await caller.offload(merge.merge_instances, shown, known, desk.instances)
            desk.instances = merged.memory
            _accept(context, merged, self.NAME, asked)
            if context.for_grid_manager:
                _show_as(_STOPPING, merged.stopping, merged.rows)
                _leave_out_abandoned(context, merged.rows)
            return await caller.offload(_encode, merged.rows.values(), present)


@dataclass(frozen=True, kw_only=True)
class StatusAllSpot(Command):
    """List all spot requests."""

    NAME = "EC2_VM_STATUS_ALL_SPOT"
    RESULT = "(request state [launch-group] [instance] [status-code])…"
    COLUMNS = SPOT_COLUMNS

    async def run(self, context: Context) -> Result:
        desk, caller, asked = context.desk, context.caller, context.now()
        shown = await listing.spot_requests(caller)
        await context.services.ledger.sync()
        async with desk.reporting:
            known = _knowledge(context, asked)
            merged = await caller.offload(
                merge.merge_spot_requests, shown, known, desk.spot_requests
            )
            desk.spot_requests = merged.memory
            _accept(context, merged, self.NAME, asked)
            if context.for_grid_manager:
                _show_as(_CANCELLING, merged.stopping, merged.rows)
            _note_what_is_told(context, merged.rows.values())
            await context.services.ledger.sync()  # the next process must know these instances
            present = spot_row_for_grid_manager if context.for_grid_manager else tuple
            return await caller.offload(_encode, merged.rows.values(), present)


def _knowledge(context: Context, asked: float) -> Knowledge:
    return Knowledge(
        list(context.book.records.values()),
        context.services.launcher,
        frozenset(context.desk.under_way),
        asked,
        context.now(),
    )


def _accept(context: Context, merged: Merged[Row], command: str, asked: float) -> None:
    """Write down what the listing taught us; then withhold it while a promise is open (rule 5)."""
    book = context.book
    for before, after in merged.changes:
        if before is None or book.records.get(after.name) is before:  # else it is outdated
            book.put(after)
    if context.for_grid_manager:
        stopper.keep_debts(context)
        _withhold(context, merged, command, asked)


def _withhold(context: Context, merged: Merged[Row], command: str, asked: float) -> None:
    """One listing gets through now and then, so that one stuck call cannot blind every job."""
    since = context.desk.withheld_since.pop(command, context.now())
    promises = [f"the end of {resource}" for resource in merged.stopping]
    promises += [f"the launch with token {token}" for token in merged.doubted]
    if promises and asked - since < (_LONGEST_DOUBTS if merged.doubted else CONSISTENCY_WINDOW):
        context.desk.withheld_since[command] = since
        first, more = promises[0], len(promises) - 1
        message = f"Withheld until EC2 confirms {first}{f' and {more} more' if more else ''}."
        raise Failure("E_PROMISE_OPEN", message, Kind.TRANSIENT)


def _show_as(state: str, ids: Iterable[str], rows: dict[str, Row]) -> None:
    for name in ids:
        if name in rows:
            rows[name] = rows[name]._replace(state=state)


def _leave_out_abandoned(context: Context, rows: dict[str, Instance]) -> None:
    """After a hold, the grid manager keeps a pointer from the ended instance to the freed job,
    and follows it whenever a row names that instance. It takes no row for an end, too."""
    book = context.book
    # Elsewhere, it does not believe `shutting-down`.
    gone = GOING if context.desk.server_type == "Amazon" else ("terminated",)
    for stop in book.all(Stop):
        if stop.spot or stop.owed or stop.called_off:
            continue
        row = rows.get(stop.id)
        if stop.told:
            rows.pop(stop.id, None)
        elif row is None or row.state in gone:  # the listing that its job is waiting for
            book.put(replace(stop, told=True))
    # A held job that first hears of its instance as ended sends no STOP. Any other sends START.
    for launch in book.all(Launch):
        if launch.unheard and (row := rows.get(launch.instance or "")):
            if row.state in gone:
                del rows[row.id]
            else:
                book.put(replace(launch, unheard=False))


def _note_what_is_told(context: Context, rows: Iterable[SpotRequest]) -> None:
    for row in rows:
        if row.instance and row.state == "active":
            # From now on, an instance listing without it would complete its job.
            context.desk.instances.live.setdefault(row.instance, Instance(row.instance, "pending"))
        elif row.state == "cancelled" and not row.instance and context.for_grid_manager:
            stop = context.book.stop(row.id)
            if stop and not stop.told:
                context.book.put(replace(stop, told=True))


def _instance_row(row: Instance) -> Sequence[str | None]:
    return row[:8]


def _instance_row_for_grid_manager(row: Instance) -> Sequence[str | None]:
    """A reason that it does not know holds the job, even on a live instance (rule 9)."""
    if row.reason is None:
        return row[:8]
    reason = row.reason.replace("SpotInstanceShutdown", "SpotInstanceTermination")
    return row._replace(reason=reason if row.ended else None)[:8]


def spot_row_for_grid_manager(row: SpotRequest) -> SpotRequest:
    """Rule 8. It matches a missing launch group to any job without a token, lets a released job
    adopt its cancelled request, and aborts on `active` without an instance."""
    if row.state == "active" and not row.instance:
        row = row._replace(state="open")
    void = row.state in ("cancelled", _CANCELLING) and not row.instance
    if void or row.token in (None, codec.NULL):
        row = row._replace(token=_NO_GROUP)
    return row


def _encode(rows: Iterable[Row], present: Callable[[Row], Sequence[str | None]]) -> bytes:
    """In slices, since one long join would keep the interpreter's lock from the loop."""
    remaining, pieces = iter(rows), [b""]
    while some := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        pieces.append(codec.join(field for row in some for field in present(row)))
    return b" ".join(pieces)


@dataclass(frozen=True, kw_only=True)
class Status(Command):
    """Show one instance."""

    NAME = "EC2_VM_STATUS"
    RESULT = (
        "instance state image [reason], and if it runs [dns] [private-dns] [key] group-id…"
        " (`NULL` for none); nothing if it is unknown"
    )

    instance: str = wire("the instance's id")

    async def run(self, context: Context) -> Result:
        found = await listing.pages(context.caller, "DescribeInstances", self._read)
        return found[0] if found else []

    def _read(self, page: Element) -> Iterator[list[str | None]]:
        for item in items(page, listing.INSTANCES):
            row = listing.read_instance(item)
            if row.id == self.instance:
                fields = [row.id, row.state, text(item, "imageId"), row.reason]
                if row.state == "running":
                    groups = [group.text for group in items(item, "groupSet/item/groupId")]
                    fields += [row.dns, text(item, "privateDnsName"), row.key, *(groups or [None])]
                yield fields
