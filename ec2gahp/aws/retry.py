"""The only retry layer: which failures are tried again, after how long, and for how long."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import structlog
import tenacity

from ec2gahp.failures import Cause, Failure, Kind

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_CONFIRMING_PAUSE = 1.0

T = TypeVar("T")
log = structlog.get_logger()


@dataclass
class RetryBudget:
    """What one request may spend, over all its calls."""

    deadline: float  # on the loop's clock
    confirmations: int  # refusals of the keys, a second apart, that make it certain
    patience: float = float("inf")  # seconds of faults; waiting for a turn is no fault
    waits_for_capacity: bool = False

    @property
    def remaining(self) -> float:
        return self.deadline - asyncio.get_running_loop().time()


async def persist(
    work: Callable[[], Awaitable[T]],
    budget: RetryBudget,
    rng: random.Random,
    awaits: Mapping[Cause, float],
    repeatable: bool = True,
) -> T:
    policy = _Policy(budget, rng, awaits, repeatable)

    async def attempt() -> T:
        return await work()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(policy.is_curable),
        wait=policy.pause,
        stop=policy.is_spent,
        before_sleep=policy.charge,
        reraise=True,
    )
    try:
        return await retrying(attempt)
    except Failure as failure:
        raise policy.verdict(failure) from None


class _Policy:
    def __init__(
        self,
        budget: RetryBudget,
        rng: random.Random,
        awaits: Mapping[Cause, float],
        repeatable: bool,
    ) -> None:
        self._budget = budget
        self._rng = rng
        self._awaits = awaits
        self._repeatable = repeatable
        self._now = asyncio.get_running_loop().time
        self._began = self._now()
        self._last: Failure
        self._refusals = 0
        self._faults = 0

    def is_curable(self, error: BaseException) -> bool:
        if not isinstance(error, Failure):
            return False
        self._last = error
        if error.kind is Kind.SUSPECT:
            self._refusals += 1
            return self._refusals < self._budget.confirmations
        if error.kind is not Kind.TRANSIENT:
            self._refusals = 0  # the service has accepted the keys, so those were strays
        if error.kind is not Kind.THROTTLED:
            self._faults += 1
        if error.kind is Kind.CAPACITY:
            return self._budget.waits_for_capacity
        if error.transient:
            return self._repeatable or not error.in_doubt
        return self._is_not_visible_yet(error)

    def pause(self, state: tenacity.RetryCallState) -> float:
        if self._last.kind is Kind.THROTTLED:
            return 0  # the lane has slowed down already
        if self._last.kind is Kind.SUSPECT:
            return _CONFIRMING_PAUSE
        longest = min(_FIRST_PAUSE * 2.0 ** min(self._faults - 1, 16), _LONGEST_PAUSE)
        return self._rng.uniform(longest / 2, longest)

    def is_spent(self, state: tenacity.RetryCallState) -> bool:
        if self._last.kind is Kind.TRANSIENT and self._budget.patience <= 0:
            return True
        return state.upcoming_sleep >= self._budget.remaining

    def charge(self, state: tenacity.RetryCallState) -> None:
        if self._last.kind is Kind.TRANSIENT:
            self._budget.patience -= state.upcoming_sleep
        log.info(
            "retry",
            attempt=state.attempt_number,
            kind=self._last.kind.value,
            pause=round(state.upcoming_sleep, 2),
            cause=self._last.message,
        )

    def verdict(self, failure: Failure) -> Failure:
        """What a failure means now that we have stopped trying."""
        if failure.kind is Kind.SUSPECT:
            # A deadline may cut the confirmation short; then only an unbroken run counts.
            certain = self._refusals >= self._budget.confirmations or (
                self._refusals > 1 and not self._faults
            )
            return failure.replace(kind=Kind.DENIED if certain else Kind.TRANSIENT)
        if self._is_not_visible_yet(failure):
            # In other words: the grid manager takes some of EC2's codes for a verdict.
            return Failure(failure.code, "EC2 does not know of it yet.", Kind.TRANSIENT)
        return failure

    def _is_not_visible_yet(self, failure: Failure) -> bool:
        waited = self._now() - self._began
        return failure.kind is Kind.FATAL and any(
            cause is failure.cause and waited < seconds for cause, seconds in self._awaits.items()
        )
