"""What on-demand and spot launches share: user data, the write-ahead record, and looking first."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ec2gahp.aws.calls import Call
from ec2gahp.commands.context import Context
from ec2gahp.commands.ping import honours_tokens
from ec2gahp.failures import Cause, Failure, Kind
from ec2gahp.ledger.records import Launch
from ec2gahp.model import CONSISTENCY_WINDOW
from ec2gahp.wire.codec import to_bytes

MAX_USER_DATA_FILE = 2**20  # EC2 takes 16,384 bytes, other clouds more
_NEW_THING_SECONDS = 8.0  # for a key pair, group or profile that somebody else may just have made
_LOOKS, _LOOK_PAUSE = 6, 3.0

T = TypeVar("T")


async def user_data(context: Context, text: str | None, path: str | None) -> str | None:
    data = to_bytes(text or "")
    if path:
        read = context.services.files.read
        data += await context.caller.offload(read, path, "user data file", MAX_USER_DATA_FILE)
    return base64.b64encode(data).decode() or None


def not_visible_yet(context: Context, key: str | None) -> dict[Cause, float]:
    """A typo has to hold its job soon, so we wait long only for what we know to exist."""
    made = context.book.key_pair(key or "")
    young = made.changed + CONSISTENCY_WINDOW - context.now() if made else 0
    brief = min(_NEW_THING_SECONDS, context.caller.budget.remaining / 4)
    return {
        Cause.NO_KEY_PAIR: max(young, brief),
        Cause.NO_GROUP: brief,
        Cause.NO_ROLE: brief,
    }


@contextlib.asynccontextmanager
async def written_ahead(context: Context, launches: Sequence[Launch]) -> AsyncIterator[bool]:
    """Put launches in doubt before EC2 can hear of them; yield whether that is on disk.

    The body records what it learns. Whatever it leaves unfound stays in doubt if an attempt may
    have taken effect, and otherwise goes back to what it was.
    """
    book, caller = context.book, context.caller
    latest = context.now() + caller.budget.remaining + CONSISTENCY_WINDOW
    for launch in launches:
        book.put(replace(launch, doubt_until=latest, ended=None))
    certain = True
    try:
        yield await context.services.ledger.sync()
    except Failure:
        certain = not caller.in_doubt
        raise
    except BaseException:
        certain = False
        raise
    finally:
        for launch in launches:
            current = book.launch(launch.token, launch.spot)
            if current and not current.found:
                book.put(launch if certain else _in_doubt(current, context.now()))


def _in_doubt(launch: Launch, now: float) -> Launch:
    return replace(launch, doubt_until=now + CONSISTENCY_WINDOW)


async def exactly_once(
    context: Context, call: Call[T], look: Callable[[], Awaitable[T | None]], doubted: bool
) -> T:
    """Make the call under its token; where the server ignores tokens, look before each repeat."""
    caller = context.caller
    unexplained = doubted

    async def attempt() -> T:
        nonlocal unexplained
        if unexplained and not await honours_tokens(context):
            if found := await _look_a_while(context, look):
                return found
            unexplained = False
        try:
            return await caller.attempt(call)
        except Failure as failure:
            unexplained |= failure.in_doubt
            raise

    return await caller.retry(attempt, call.awaits)


async def _look_a_while(context: Context, look: Callable[[], Awaitable[T | None]]) -> T | None:
    """One look is not enough, since listings lag."""
    for _ in range(_LOOKS - 1):
        if found := await look():
            return found
        await pause_between_looks(context)
    return await look()


async def pause_between_looks(context: Context) -> None:
    if context.caller.budget.remaining < _LOOK_PAUSE:
        raise unknown_outcome()
    await asyncio.sleep(_LOOK_PAUSE)


def unknown_outcome() -> Failure:
    message = "The reply to an earlier attempt was lost, and no listing shows its outcome yet."
    return Failure("E_CURL_IO", message, Kind.TRANSIENT, in_doubt=True)
