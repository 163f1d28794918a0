"""One token, one live spot request at most."""

import hashlib

from ec2gahp.aws import listing, replies
from ec2gahp.aws.calls import Call
from ec2gahp.failures import Cause, Failure
from ec2gahp.ledger.records import Launch, launch_name
from ec2gahp.ledger.states import Event
from ec2gahp.lifecycle import key_pairs, merge, stops, write_ahead
from ec2gahp.lifecycle.context import Context
from ec2gahp.lifecycle.specs import Params, Spec
from ec2gahp.model import SpotRequest
from ec2gahp.wire.codec import to_bytes

_LONGEST_TOKEN = 64
_MOST_SKIPS = 50  # generations that a lost ledger may have forgotten


async def request(context: Context, spec: Spec) -> str:
    """The request's id. It is in the ledger before it is returned."""
    async with context.turn(launch_name(spec.token, spot=True)):
        record = context.records.launch(spec.token, spot=True)
        if record and record.request:
            await stops.finish(context, record.request)
            record = context.records.latest(record)
        if record and record.request and record.is_open:
            return record.request
        params = await spec.with_user_data(context, "LaunchSpecification.UserData")
        await key_pairs.finish(context, params.get("LaunchSpecification.KeyName"))
        if record is None or record.request:
            record = _new_record(context, spec, record.generation + 1 if record else 0)
        for _ in range(_MOST_SKIPS):
            row = await _request_once(context, params, record)
            if not _is_void(row):
                break
            record = _new_record(context, spec, record.generation + 1)
        return row.id


def _new_record(context: Context, spec: Spec, generation: int) -> Launch:
    """A job keeps its token after a release, so EC2 gets it with a generation."""
    call_token = f"{spec.token}-{generation}"
    if len(call_token) > _LONGEST_TOKEN or not call_token.isascii():
        call_token = hashlib.sha256(to_bytes(call_token)).hexdigest()
    return Launch(
        token=spec.token,
        call_token=call_token,
        spot=True,
        generation=generation,
        launcher=context.services.launcher.name,
        type=spec.params.get("LaunchSpecification.InstanceType"),
        key=spec.params.get("LaunchSpecification.KeyName"),
        began=context.now(),
    )


async def _request_once(context: Context, params: Params, record: Launch) -> SpotRequest:
    async def look(context: Context) -> SpotRequest | None:
        rows = (await listing.spot_requests(context.caller)).values()
        return merge.find_request(record, (x for x in rows if not context.records.stop(x.id)))

    query = params | {"ClientToken": record.call_token}
    awaits = write_ahead.not_visible_yet(context, record.key)
    call = Call("ec2", "RequestSpotInstances", query, replies.requested, awaits=awaits)
    async with write_ahead.written_ahead(context, [record]):
        try:
            row = await write_ahead.exactly_once(context, call, look, record.in_doubt)
        except Failure as failure:
            if failure.cause is not Cause.TOKEN_MISMATCH or not (found := await look(context)):
                raise
            row = found
        event = Event.LAUNCHED if row.instance else Event.REQUESTED
        event = Event.ENDED if _is_void(row) else event
        context.records.note(record, event, request=row.id, instance=row.instance)
    return row


def _is_void(row: SpotRequest) -> bool:
    return row.state == "cancelled" and not row.instance
