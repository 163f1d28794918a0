"""One token, one instance: alone or in a batch, across lost replies and restarts."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from ec2gahp.aws import listing
from ec2gahp.aws.batch import Outcomes
from ec2gahp.aws.calls import Call, ForeignReply
from ec2gahp.aws.documents import items, xml_root
from ec2gahp.aws.gateway import Caller
from ec2gahp.commands import launching
from ec2gahp.commands.context import Context
from ec2gahp.commands.ping import honours_tokens, is_known_to_honour_tokens
from ec2gahp.failures import Failure
from ec2gahp.ledger import merge
from ec2gahp.ledger.records import GOING, Launch, launch_name
from ec2gahp.model import CONSISTENCY_WINDOW, Instance, Reply

_TOKEN_IS_TAKEN = ("IdempotentInstanceTerminated", "IdempotentParameterMismatch")
_ALONE: list[str] = []  # a batch's answers to a member that it did not serve
_LEFT_OVER: list[str] = []

Params = dict[str, str]


@dataclass(frozen=True)
class Order:
    token: str
    count: int
    params: Callable[[], Awaitable[Params]]  # made late: a repeated START needs no user data file


async def launch(context: Context, order: Order) -> list[str]:
    """The instances' ids. They are in the ledger before they are returned."""
    ledger = context.services.ledger
    async with context.desk.alone_on(launch_name(order.token, spot=False)):
        await ledger.sync()
        try:
            ids = await _recall_or_launch(context, order)
            if (record := context.book.launch(order.token)) and record.unheard:
                context.book.put(replace(record, unheard=False))
            return ids
        finally:
            await ledger.sync()


async def _recall_or_launch(context: Context, order: Order) -> list[str]:
    try:
        return await _recall(context, order) or await _launch(context, order)
    except Failure as failure:
        # A listing may have found the instance meanwhile.
        known = context.book.launch(order.token)
        if not (failure.transient and known and known.instance and order.count == 1):
            raise
        return [known.instance]


async def _recall(context: Context, order: Order) -> list[str]:
    known = context.book.launch(order.token)
    if known is None or order.count > 1:
        return []
    if known.index is not None and known.in_doubt:
        known = await _find_member(context, known)
    # A person who reuses a token should hear EC2's own verdict, where it has one.
    trusted = context.for_grid_manager or known.index is not None
    if known.instance and (trusted or not await honours_tokens(context)):
        return [known.instance]
    return []


async def _find_member(context: Context, member: Launch) -> Launch:
    """Sending the batch again could launch spares for jobs that have left, so we only look."""
    asked = context.now()
    rows = await listing.instances(context.caller, listing.only("client-token", member.call_token))
    member = context.book.launch(member.token) or member
    if row := merge.find_instances([member], rows.values()).get(member.name):
        member = _launched(member, row, context.now())
    elif member.in_doubt:
        member = merge.missed(member, asked, context.now())
    context.book.put(member)
    if member.in_doubt:
        raise launching.unknown_outcome()
    return member


async def _launch(context: Context, order: Order) -> list[str]:
    params = await order.params()
    ids = _LEFT_OVER if _may_batch(context, order, params) else _ALONE

    async def send(caller: Caller, tokens: list[str]) -> Outcomes[list[str]]:
        return await _launch_batch(replace(context, caller=caller), params, tokens)

    while ids is _LEFT_OVER:
        likeness = frozenset(params.items())
        ids = await context.services.launch_batches.submit(
            context.caller, likeness, order.token, send
        )
    return ids or await _launch_alone(context, params, order.token, order.count)


def _may_batch(context: Context, order: Order, params: Params) -> bool:
    known = context.book.launch(order.token)
    # Once EC2 may have heard the job's own token, only that token is safe.
    heard = known and known.index is None and (known.found or known.doubt_until is not None)
    return (
        context.services.settings.batch_launches
        and order.count == 1
        and not heard
        and not any(name.endswith("PrivateIpAddress") for name in params)
    )


async def _launch_alone(context: Context, params: Params, token: str, count: int) -> list[str]:
    record = context.book.launch(token)
    if record is None or record.index is not None:
        record = _new_record(context, params, token, token, None)

    async def look() -> list[Instance]:
        # Unfiltered: a server that ignores tokens may not know their filter either.
        rows = (await listing.instances(context.caller)).values()
        unique = context.for_grid_manager and record.key is not None
        unclaimed = (x for x in rows if (context.book.launch_of(x.id) or record).token == token)
        by_key = merge.find_instances([replace(record, key_is_unique=unique)], unclaimed)
        return [row for row in rows if row.token == token] or list(by_key.values())

    async with launching.written_ahead(context, [record]):
        call = _call(context, params, token, count)
        try:
            rows = await launching.exactly_once(context, call, look, record.in_doubt)
        except Failure as failure:
            rows = await _instances_of_taken_token(context, failure, record)
        for sibling, row in enumerate(rows):
            context.book.put(_launched(replace(record, sibling=sibling), row, context.now()))
    return [row.id for row in rows]


async def _instances_of_taken_token(
    context: Context, failure: Failure, record: Launch
) -> list[Instance]:
    """A job whose instance has ended, or whose user data has changed, still owns that instance."""
    if not context.for_grid_manager or failure.aws_code not in _TOKEN_IS_TAKEN:
        raise failure
    caller = context.caller
    # After a lost reply the instance may be new, and so not listed yet.
    latest = context.now() + (CONSISTENCY_WINDOW if caller.in_doubt or record.in_doubt else 0)
    caller.in_doubt = True
    while not (rows := await listing.instances(caller, listing.only("client-token", record.token))):
        if context.now() >= latest:
            raise failure
        await launching.pause_between_looks(context)
    return list(rows.values())[:1]


async def _launch_batch(context: Context, params: Params, tokens: list[str]) -> Outcomes[list[str]]:
    if len(tokens) == 1:
        return {tokens[0]: await _launch_alone(context, params, tokens[0], 1)}
    if not await honours_tokens(context):
        return dict.fromkeys(tokens, _ALONE)
    batch = f"batch-{context.services.runtime.new_token()}"
    members = [_new_record(context, params, t, batch, index) for index, t in enumerate(tokens)]
    outcomes = dict.fromkeys(tokens, _LEFT_OVER)
    async with launching.written_ahead(context, members) as durable:
        if not durable:  # after a crash, nobody could tell whose instance is whose
            return dict.fromkeys(tokens, _ALONE)
        rows = await _call_batch(context, _call(context, params, batch, len(tokens)), batch)
        for member, row in zip(members, _by_launch_index(rows), strict=False):
            context.book.put(_launched(member, row, context.now()))
            outcomes[member.token] = [row.id]
    return outcomes


async def _call_batch(context: Context, call: Call[list[Instance]], batch: str) -> list[Instance]:
    try:
        return await context.caller.call(call)
    except Failure as failure:
        if failure.aws_code not in _TOKEN_IS_TAKEN:
            raise
    # A member has ended since a lost reply. Each finds its own instance in the listings.
    context.caller.in_doubt = True
    raise launching.unknown_outcome()


def _by_launch_index(rows: Sequence[Instance]) -> list[Instance]:
    return sorted(rows, key=lambda row: row.launch_index)


def _call(context: Context, params: Params, token: str, count: int) -> Call[list[Instance]]:
    query = params | {"ClientToken": token, "MaxCount": str(count)}
    awaits = launching.not_visible_yet(context, params.get("KeyName"))
    return Call("ec2", "RunInstances", query, _read, awaits=awaits)


def _read(reply: Reply) -> list[Instance]:
    launched = items(xml_root(reply, "RunInstancesResponse"), "instancesSet/item")
    if not launched:
        raise ForeignReply("it names no instance")
    return [listing.read_instance(item) for item in launched]


def _new_record(
    context: Context, params: Params, token: str, call_token: str, index: int | None
) -> Launch:
    """One that has not happened, until `written_ahead` says otherwise."""
    now = context.now()
    distrusts_tokens = context.desk.server_type and not is_known_to_honour_tokens(context)
    return Launch(
        token=token,
        call_token=call_token,
        index=index,
        launcher=context.services.launcher,
        type=params.get("InstanceType"),
        key=params.get("KeyName"),
        # There, the grid manager makes a key pair for each job.
        key_is_unique=bool(context.for_grid_manager and distrusts_tokens and params.get("KeyName")),
        began=now,
        ended=now,
    )


def _launched(record: Launch, row: Instance, now: float) -> Launch:
    ended = now if row.state in GOING else None
    return replace(record, instance=row.id, state=row.state, doubt_until=None, ended=ended)
