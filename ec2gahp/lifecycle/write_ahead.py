"""What all launches share: the record before the call, and looking before a repeat."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from ec2gahp.aws.calls import Call
from ec2gahp.aws.gateway import Once
from ec2gahp.aws.retry import Awaits
from ec2gahp.failures import Cause, Failure, Kind
from ec2gahp.ledger.records import Launch
from ec2gahp.ledger.states import Event, LaunchState
from ec2gahp.lifecycle.context import Context
from ec2gahp.lifecycle.server_type import honours_tokens
from ec2gahp.model import CONSISTENCY_WINDOW

_NEW_THING_SECONDS = 8.0  # for a key pair or group that somebody else may just have made
_NEW_ROLE_SECONDS = 120.0  # IAM is slower
_LOOKS, _LOOK_PAUSE, _LONGEST_LOOK_PAUSE = 6, 3.0, 20.0

T = TypeVar("T")
Look = Callable[[Context], Awaitable[T | None]]


def not_visible_yet(context: Context, key: str | None) -> Awaits:
    """A typo has to hold its job soon, so we wait long only for what may well exist."""
    made = context.records.key_pair(key or "")
    quarter = context.caller.budget.remaining / 4
    brief = min(_NEW_THING_SECONDS, quarter)
    return {
        Cause.NO_KEY_PAIR: max(made.until - context.now() if made else 0, brief),
        Cause.NO_GROUP: brief,
        Cause.NO_ROLE: min(_NEW_ROLE_SECONDS, quarter),
    }


@contextlib.asynccontextmanager
async def written_ahead(context: Context, launches: Sequence[Launch]) -> AsyncIterator[bool]:
    """Record launches before EC2 can hear of them; yield whether that is on disk.

    The body records what it learns. The rest stay in doubt if the body's failure is.
    """
    records = context.records
    # If we are killed, the next process can only know how long we might have gone on trying.
    latest = context.now() + context.caller.budget.remaining + CONSISTENCY_WINDOW
    for launch in launches:
        records.note(launch, Event.SEND, until=latest)
    in_doubt = True
    try:
        yield await context.services.ledger.sync()
        in_doubt = False
    except Failure as failure:
        in_doubt = failure.in_doubt
        raise
    finally:
        for launch in launches:
            _note_outcome(context, launch, in_doubt)


def _note_outcome(context: Context, before: Launch, in_doubt: bool) -> None:
    records, sent = context.records, context.records.latest(before)
    if in_doubt or before.in_doubt:  # a refusal now says nothing of an earlier attempt
        until = context.now() + CONSISTENCY_WINDOW if in_doubt else before.until
        records.note(sent, Event.UNANSWERED, until=until)
    else:
        records.note(sent, Event.GIVE_UP if before.state is LaunchState.GIVEN_UP else Event.REFUSED)


async def exactly_once(context: Context, call: Call[T], look: Look[T], in_doubt: bool) -> T:
    """Make the call under its token; where the server ignores tokens, look before each repeat."""
    looks = _LOOKS if in_doubt else 0

    async def attempt(once: Once) -> T:
        nonlocal looks
        while looks and not await honours_tokens(context.using(once)):
            if found := await look(context.using(once)):
                return found
            if looks := looks - 1:  # one look is not enough, since listings lag
                await _pause(context, _LOOK_PAUSE)
        try:
            return await once.call(call)
        except Failure as failure:
            looks = _LOOKS if failure.in_doubt else looks
            raise

    return await context.caller.retry(attempt, call.awaits)


async def look_until(context: Context, look: Look[T], until: float) -> T | None:
    """What an earlier attempt made, or None if a look after that time shows nothing."""
    pause = _LOOK_PAUSE
    try:
        while True:
            asked = context.now()
            if (found := await look(context)) or asked >= until:
                return found
            await _pause(context, pause)
            pause = min(1.5 * pause, _LONGEST_LOOK_PAUSE)
    except Failure as failure:
        raise failure.replace(in_doubt=True) from None


async def _pause(context: Context, seconds: float) -> None:
    if context.caller.budget.remaining < seconds:
        raise unknown_outcome()
    await asyncio.sleep(seconds)


def unknown_outcome() -> Failure:
    message = "The reply to an earlier attempt was lost, and no listing shows its outcome yet."
    return Failure("E_CURL_IO", message, Kind.TRANSIENT, in_doubt=True)
