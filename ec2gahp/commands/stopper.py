"""Ending instances and spot requests: in batches, and as a debt when EC2 cannot be reached.

The grid manager never repeats a STOP that failed after `condor_hold`, so for it a stop that is
merely slow is written to the ledger, answered as a success, and kept at (rule 3).
"""

import asyncio
import functools
from dataclasses import replace

import structlog

from ec2gahp.aws.batch import Outcomes, isolating
from ec2gahp.aws.calls import Call, numbered
from ec2gahp.aws.documents import items, required_text, text, xml_root
from ec2gahp.aws.gateway import Caller
from ec2gahp.commands.context import Context, Services
from ec2gahp.failures import Cause, Failure, Kind
from ec2gahp.ledger.records import GOING, Stop
from ec2gahp.model import CONSISTENCY_WINDOW, Reply

ACKNOWLEDGE_AFTER = 4.0
_LONGEST_CONFIRMATION = 20.0
_AFTER_REFUSAL, _AFTER_FAULTS = 60.0, 1.0  # pauses of a keeper
_NOT_FOUND = "NotFound"

log = structlog.get_logger()


async def stop(context: Context, resource: str, spot: bool) -> None:
    record = context.book.stop(resource)
    if record is None or not record.owed:
        record = Stop(id=resource, spot=spot, began=context.now())
    trying = asyncio.create_task(try_to_end(context, record))
    try:
        if context.for_grid_manager and await _acknowledge(context, record, trying):
            _keep(context, resource, trying)
            return
        failure = await trying
    except asyncio.CancelledError:
        trying.cancel()
        raise
    if failure and context.for_grid_manager:
        _call_off(context, resource)
    # For a spot request that is gone, the grid manager has no reaction but a hold.
    if failure and not (spot and context.for_grid_manager and is_gone(failure)):
        raise failure


async def _acknowledge(
    context: Context, record: Stop, trying: "asyncio.Task[Failure | None]"
) -> bool:
    """True once the stop is a debt on disk; False if its real outcome is there to be told."""
    caller, now = context.caller, asyncio.get_running_loop().time
    latest = now() + min(_LONGEST_CONFIRMATION, caller.budget.remaining)
    await asyncio.wait([trying], timeout=min(ACKNOWLEDGE_AFTER, caller.budget.remaining / 2))
    # Bad keys must hold the job, so their confirmation is waited for.
    while not trying.done() and context.services.gateway.suspects_keys(caller.account):
        if now() >= latest:
            break
        await asyncio.wait([trying], timeout=1)
    if not trying.done() or _is_passing(trying.result()):
        context.book.put(replace(record, refused=False))
    while not trying.done():
        if await context.services.ledger.sync():
            return True
        await asyncio.wait([trying], timeout=ACKNOWLEDGE_AFTER)
    return _is_passing(trying.result()) and await context.services.ledger.sync()


def _is_passing(failure: Failure | None) -> bool:
    return failure is not None and failure.transient


def _call_off(context: Context, resource: str) -> None:
    """The job is told that the stop failed, so on release it expects to find its instance."""
    if (record := context.book.stop(resource)) and record.owed:
        context.book.put(replace(record, called_off=True, ended=context.now()))
    if keeper := context.desk.keepers.get(resource):
        keeper.cancel()


def resume_debts(services: Services) -> None:
    """Take up every stop that the ledger owes."""
    for book in services.ledger.books.values():
        keep_debts(services.context(book.account))


def keep_debts(context: Context) -> None:
    for record in context.book.all(Stop):
        if record.owed:
            _keep(context, record.id, None)


async def settle_debt(context: Context, resource: str) -> None:
    """Carry out a stop now if it is owed. Raises Failure."""
    record = context.book.stop(resource)
    failure = await try_to_end(context, record) if record and record.owed else None
    if failure and not is_gone(failure):
        raise failure


def _keep(context: Context, resource: str, trying: "asyncio.Task[Failure | None] | None") -> None:
    keepers = context.desk.keepers
    if resource in keepers:
        if trying:
            trying.cancel()
        return
    keepers[resource] = context.services.spawn(_keep_at_it(context, resource, trying))
    keepers[resource].add_done_callback(lambda _: keepers.pop(resource))


async def _keep_at_it(
    context: Context, resource: str, trying: "asyncio.Task[Failure | None] | None"
) -> None:
    services, book = context.services, context.book
    structlog.contextvars.bind_contextvars(owed=resource)
    log.info("stop owed")
    if trying:
        await trying
    while (record := book.stop(resource)) and record.owed:
        failure = await try_to_end(services.context(context.caller.account), record)
        if failure and (record := book.stop(resource)) and record.owed:
            log.warning("stop still owed", cause=failure.message)
            if record.refused == failure.transient:
                book.put(replace(record, refused=not failure.transient))
            await asyncio.sleep(_AFTER_FAULTS if failure.transient else _AFTER_REFUSAL)
            await services.ledger.sync()  # another process may have done it
    log.info("stop done")


async def try_to_end(context: Context, record: Stop) -> Failure | None:
    """Try until the caller's deadline, and write down an end that EC2 confirms."""
    caller = context.caller
    send = functools.partial(isolating, functools.partial(_send, record.spot))
    submit = context.services.id_batches.submit
    try:
        state = await caller.retry(
            lambda: submit(caller, ("stop", record.spot), record.id, send),
            not_found_yet(context, record.id, record.began),
        )
    except Failure as failure:
        if is_gone(failure):
            _note_end(context, record, None)
        return failure
    _note_end(context, record, state)
    return None


def not_found_yet(context: Context, resource: str, since: float) -> dict[Cause, float]:
    """EC2 may deny for minutes that it knows something new."""
    if not context.desk.believes_live(resource):
        return {}
    return {Cause.NOT_FOUND: since + CONSISTENCY_WINDOW - context.now()}


def is_gone(failure: Failure) -> bool:
    return failure.kind is Kind.FATAL and failure.aws_code.endswith(_NOT_FOUND)


def _note_end(context: Context, record: Stop, state: str | None) -> None:
    book, now = context.book, context.now()
    current = book.stop(record.id)
    book.put(replace(current or record, state=state, called_off=False, ended=now))
    launch = book.launch_of(record.id)
    if launch is None or launch.ended is not None:
        return
    if record.spot and not launch.instance:
        book.put(replace(launch, ended=now))
    elif not record.spot and (state is None or state in GOING):
        book.put(replace(launch, state=state or launch.state, ended=now))


async def _send(spot: bool, caller: Caller, ids: list[str]) -> Outcomes[str]:
    """Each id's new state. Only the ids in the reply are believed."""
    if spot:
        params = numbered("SpotInstanceRequestId", ids)
        call = Call("ec2", "CancelSpotInstanceRequests", params, _read_cancelled)
    else:
        call = Call("ec2", "TerminateInstances", numbered("InstanceId", ids), _read_terminated)
    states = await caller.call(call)
    left_out = [name for name in ids if name not in states]
    if len(left_out) == len(ids):  # how Eucalyptus and Nimbus say that they know none of them
        return {name: _unknown(name, spot) for name in ids}
    if left_out:
        return {**states, **await isolating(functools.partial(_send, spot), caller, left_out)}
    return states


def _unknown(resource: str, spot: bool) -> Failure:
    code = f"Invalid{'SpotInstanceRequestID' if spot else 'InstanceID'}.{_NOT_FOUND}"
    return Failure(
        "E_NOT_FOUND",
        f"{code}: the reply does not name {resource}.",
        aws_code=code,
        cause=Cause.NOT_FOUND,
    )


def _read_terminated(reply: Reply) -> dict[str, str]:
    return {
        required_text(item, "instanceId"): text(item, "currentState/name") or "shutting-down"
        for item in items(xml_root(reply, "TerminateInstancesResponse"), "instancesSet/item")
    }


def _read_cancelled(reply: Reply) -> dict[str, str]:
    root = xml_root(reply, "CancelSpotInstanceRequestsResponse")
    return {
        required_text(item, "spotInstanceRequestId"): text(item, "state") or "cancelled"
        for item in items(root, "spotInstanceRequestSet/item")
    }
