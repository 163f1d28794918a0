"""Every call passes here: pacing, time-outs, retries, classification and statistics."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog

from ec2gahp.aws import errors, retry
from ec2gahp.aws.calls import Call, ForeignReply, Transport
from ec2gahp.aws.pacing import Lane, Spacer
from ec2gahp.failures import Cause, Failure, Kind
from ec2gahp.model import Account, Reply
from ec2gahp.runtime import Runtime
from ec2gahp.settings import Settings

CONFIRMATIONS = 10
_ATTEMPT_SECONDS = 30.0  # doubled after each time-out, so that a slow service still gets through
_RESERVE_SECONDS = 5.0
_SUSPICION_SECONDS = 3.0

T = TypeVar("T")
log = structlog.get_logger()


@dataclass
class Statistics:
    attempts: int = 0
    calls: int = 0
    throttled: int = 0
    expired: int = 0


class Gateway:
    def __init__(
        self,
        transport: Transport,
        settings: Settings,
        runtime: Runtime,
        confirmations: int = CONFIRMATIONS,
    ) -> None:
        self.statistics = Statistics()
        self.runtime = runtime
        self._transport = transport
        self._settings = settings
        self._confirmations = confirmations
        self._lanes: dict[tuple[str, str, str], Lane] = {}
        self._rate_limit = Spacer(settings.rate_limit / 1000)
        self._suspected_at: dict[Account, float] = {}

    def caller(
        self, account: Account, seconds: float | None = None, fault_seconds: float = float("inf")
    ) -> "Caller":
        seconds = self._settings.deadline if seconds is None else seconds
        deadline = asyncio.get_running_loop().time() + seconds
        return Caller(
            self, account, retry.RetryBudget(deadline, self._confirmations, fault_seconds)
        )

    def suspects_keys(self, account: Account) -> bool:
        """Whether a refusal of these keys is being confirmed just now."""
        now = asyncio.get_running_loop().time()
        return now - self._suspected_at.get(account, float("-inf")) < _SUSPICION_SECONDS

    async def attempt(self, caller: "Caller", call: Call[T]) -> T:
        account = caller.account
        key = (account.url, account.access_key_file, call.operation)
        lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(call.operation))
        async with contextlib.AsyncExitStack() as under_way:
            try:
                # A call that left just before the deadline would be cut short, and so be in doubt.
                reserve = min(_RESERVE_SECONDS, self._settings.deadline / 10)
                async with asyncio.timeout(caller.budget.remaining - reserve):
                    epoch = await under_way.enter_async_context(lane.turn())
                    await self._rate_limit.wait()
            except TimeoutError:
                await asyncio.sleep(caller.budget.remaining)  # or the retries would spin
                message = f"{call.operation} did not get its turn in time: too many calls wait."
                raise Failure("E_CURL_IO", message, Kind.THROTTLED) from None
            began = asyncio.get_running_loop().time()
            try:
                value = await self._exchange(caller, call)
            except Failure as failure:
                self._take_note(failure, caller, began)
                if failure.kind is Kind.THROTTLED:
                    lane.throttled(epoch)
                raise
            lane.passed(epoch)
            return value

    async def _exchange(self, caller: "Caller", call: Call[T]) -> T:
        reply = caller.reply = await self._send(caller, call)
        caller.request_id = errors.request_id(reply)
        log.debug("reply", action=call.operation, status=reply.status, request=caller.request_id)
        if not 200 <= reply.status < 300:
            raise errors.refusal(reply, caller.account, call)
        try:
            return call.read(reply)
        except ForeignReply as cause:
            raise errors.foreign(call.operation, cause) from None

    async def _send(self, caller: "Caller", call: Call[Any]) -> Reply:
        self.statistics.attempts += 1
        url = caller.account.url
        seconds = min(call.timeout or caller.attempt_seconds, caller.budget.remaining)
        try:
            async with asyncio.timeout(seconds):
                return await self._transport.send(caller.account, call)
        except TimeoutError:
            caller.attempt_seconds *= 2
            message = f"No whole answer to {call.operation} from {url} in {seconds:.0f} s."
            raise Failure("E_CURL_IO", message, Kind.TRANSIENT, in_doubt=True) from None

    def _take_note(self, failure: Failure, caller: "Caller", began: float) -> None:
        now = asyncio.get_running_loop().time()
        self.statistics.throttled += failure.kind is Kind.THROTTLED
        self.statistics.expired += failure.aws_code in errors.EXPIRED
        if failure.kind is Kind.SUSPECT:
            self._suspected_at[caller.account] = now
        elif failure.kind is Kind.TRANSIENT:
            caller.budget.patience -= now - began


class Caller:
    """One request's dealings with AWS: whose keys, how long, and what has come of it so far."""

    def __init__(self, gateway: Gateway, account: Account, budget: retry.RetryBudget) -> None:
        self.account = account
        self.budget = budget
        self.attempt_seconds = min(_ATTEMPT_SECONDS, budget.remaining / 3)
        self.in_doubt = False  # an attempt may have changed something without telling us
        self.reply: Reply | None = None  # the latest
        self.request_id: str | None = None
        self.offload = gateway.runtime.offload
        self._gateway = gateway
        self._counted: dict[str, Call[Any]] = {}

    async def call(self, call: Call[T]) -> T:
        return await self.retry(lambda: self.attempt(call), call.awaits, call.repeatable)

    async def retry(
        self,
        work: Callable[[], Awaitable[T]],
        awaits: Mapping[Cause, float] | None = None,
        repeatable: bool = True,
    ) -> T:
        """Retry several steps as one, such as a look and a launch."""
        rng = self._gateway.runtime.random
        try:
            return await retry.persist(work, self.budget, rng, awaits or {}, repeatable)
        except Failure as failure:
            raise failure.replace(in_doubt=self.in_doubt) from None

    async def attempt(self, call: Call[T]) -> T:
        """A single try, for use inside `retry`."""
        if self._counted.get(call.operation) is not call:
            self._counted[call.operation] = call
            self._gateway.statistics.calls += 1
        try:
            return await self._gateway.attempt(self, call)
        except Failure as failure:
            self.in_doubt |= failure.in_doubt and call.changes_things
            raise
