"""One token, one instance: alone or in a batch, across lost replies and restarts."""

from dataclasses import replace
from typing import NamedTuple

from ec2gahp.aws import listing, replies
from ec2gahp.aws.batch import Batch
from ec2gahp.aws.calls import Call
from ec2gahp.failures import Cause, Failure
from ec2gahp.ledger.records import Launch, launch_name
from ec2gahp.ledger.states import Event, LaunchState
from ec2gahp.lifecycle import merge, write_ahead
from ec2gahp.lifecycle.context import Context
from ec2gahp.lifecycle.server_type import HONOURING_TOKENS, honours_tokens
from ec2gahp.lifecycle.specs import Params, Spec
from ec2gahp.model import CONSISTENCY_WINDOW, GOING, Instance

_TOKEN_IS_TAKEN = (Cause.TOKEN_TERMINATED, Cause.TOKEN_MISMATCH)
_ALONE, _LEFT_OVER = None, ""  # a batch's answers to a member that it did not serve


class _Member(NamedTuple):
    context: Context
    spec: Spec


async def launch(context: Context, spec: Spec) -> list[str]:
    """The instances' ids. They are in the ledger before they are returned."""
    async with context.turn(launch_name(spec.token, spot=False)):
        try:
            ids = await _recall(context, spec) or await _launch(context, spec)
        except Failure as failure:
            known = context.records.launch(spec.token)  # a listing may have found it meanwhile
            if not (failure.transient and known and known.instance and spec.count == 1):
                raise
            ids = [known.instance]
        if record := context.records.launch(spec.token):
            context.records.note(record, Event.REPORT)
        return ids


async def _recall(context: Context, spec: Spec) -> list[str]:
    known = context.records.launch(spec.token)
    if known is None or spec.count > 1:
        return []
    if known.index is not None and known.in_doubt:
        known = await _find_member(context, known)
    trusted = context.services.launcher.has_own_names or known.index is not None
    if known.instance and (trusted or not await honours_tokens(context)):
        return [known.instance]
    return []


async def _find_member(context: Context, member: Launch) -> Launch:
    """Sending the batch again could launch spares for jobs that have left, so we only look."""
    asked = context.now()
    rows = await listing.instances(context.caller, listing.only("client-token", member.call_token))
    member = context.records.latest(member)
    if row := merge.find_instances([member], rows.values()).get(member.name):
        return _note_launched(context, member, row)
    member = context.records.put(merge.missed(member, asked, context.now()))
    if member.in_doubt:
        raise write_ahead.unknown_outcome()
    return member


async def _launch(context: Context, spec: Spec) -> list[str]:
    spec = replace(spec, params=await spec.with_user_data(context, "UserData"))
    outcome = _LEFT_OVER if _may_batch(context, spec) else _ALONE
    while outcome == _LEFT_OVER:
        likeness, member = frozenset(spec.params.items()), _Member(context, spec)
        outcome = await context.state.launches.submit(likeness, spec.token, member, _launch_batch)
    return [outcome] if outcome else await _launch_alone(context, spec)


def _may_batch(context: Context, spec: Spec) -> bool:
    known = context.records.launch(spec.token)
    # Once EC2 may have heard the job's own token, only that token is safe.
    heard = known and known.index is None and known.state is not LaunchState.ABSENT
    return (
        context.services.settings.batch_launches
        and spec.count == 1
        and not heard
        and not any(name.endswith("PrivateIpAddress") for name in spec.params)
    )


async def _launch_alone(context: Context, spec: Spec) -> list[str]:
    record = context.records.launch(spec.token)
    if record is None or record.index is not None:
        record = _new_record(context, spec, spec.token, None)

    async def look(context: Context) -> list[Instance]:
        # Unfiltered: a server that ignores tokens may not know their filter either.
        rows = (await listing.instances(context.caller)).values()
        unique = context.services.launcher.has_own_names and record.key is not None
        ours = (x for x in rows if (context.records.launch_of(x.id) or record).token == spec.token)
        by_key = merge.find_instances([replace(record, key_is_unique=unique)], ours)
        return [row for row in rows if row.token == spec.token] or list(by_key.values())

    async with write_ahead.written_ahead(context, [record]):
        call = _call(context, spec.params, spec.token, spec.count)
        try:
            rows = await write_ahead.exactly_once(context, call, look, record.in_doubt)
        except Failure as failure:
            rows = await _instances_of_taken_token(context, failure, record)
        for sibling, row in enumerate(rows):
            _note_launched(context, replace(record, sibling=sibling), row)
    return [row.id for row in rows]


async def _instances_of_taken_token(
    context: Context, failure: Failure, record: Launch
) -> list[Instance]:
    """A job whose instance has ended, or whose user data has changed, still owns that instance."""
    if not context.services.launcher.has_own_names or failure.cause not in _TOKEN_IS_TAKEN:
        raise failure

    async def look(context: Context) -> list[Instance]:
        rows = await listing.instances(context.caller, listing.only("client-token", record.token))
        return list(rows.values())[:1]

    # After a lost reply the instance may be new, and so not listed yet.
    lag = CONSISTENCY_WINDOW if failure.in_doubt or record.in_doubt else 0
    if not (rows := await write_ahead.look_until(context, look, context.now() + lag)):
        raise failure.replace(in_doubt=True)
    return rows


async def _launch_batch(batch: Batch[_Member, str | None]) -> None:
    context, spec = min(batch.members.values(), key=lambda m: m.context.caller.budget.deadline)
    if len(batch.members) > 1 and await honours_tokens(context):
        token = f"batch-{context.services.runtime.new_token()}"
        specs = (member.spec for member in batch.members.values())
        members = [_new_record(context, each, token, index) for index, each in enumerate(specs)]
        outcomes: dict[str, str | None] = {}
        async with write_ahead.written_ahead(context, members) as durable:
            if durable:  # or after a crash, nobody could tell whose instance is whose
                outcomes = dict.fromkeys(batch.members, _LEFT_OVER)
                rows = await _call_batch(context, _call(context, spec.params, token, len(members)))
                for member, row in zip(members, rows, strict=False):
                    outcomes[member.token] = _note_launched(context, member, row).instance
        batch.answer(outcomes)
    batch.answer(dict.fromkeys(batch.members, _ALONE))


async def _call_batch(context: Context, call: Call[list[Instance]]) -> list[Instance]:
    try:
        return sorted(await context.caller.call(call), key=lambda row: row.launch_index)
    except Failure as failure:
        if failure.cause not in _TOKEN_IS_TAKEN:
            raise
    # A member has ended since a lost reply. Each finds its own instance in the listings.
    raise write_ahead.unknown_outcome()


def _call(context: Context, params: Params, token: str, count: int) -> Call[list[Instance]]:
    query = params | {"ClientToken": token, "MaxCount": str(count)}
    awaits = write_ahead.not_visible_yet(context, params.get("KeyName"))
    return Call("ec2", "RunInstances", query, replies.launched, awaits=awaits)


def _new_record(context: Context, spec: Spec, call_token: str, index: int | None) -> Launch:
    launcher, key = context.services.launcher, spec.params.get("KeyName")
    ignores_tokens = context.state.server_type not in (None, *HONOURING_TOKENS)
    return Launch(
        token=spec.token,
        call_token=call_token,
        index=index,
        launcher=launcher.name,
        type=spec.params.get("InstanceType"),
        key=key,
        key_is_unique=bool(launcher.has_own_names and ignores_tokens and key),
        began=context.now(),
    )


def _note_launched(context: Context, record: Launch, row: Instance) -> Launch:
    event = Event.ENDED if row.state in GOING else Event.LAUNCHED
    return context.records.note(record, event, instance=row.id, ec2_state=row.state)
