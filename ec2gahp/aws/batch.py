"""Gathers like requests over a short window, so that one call serves them all."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ec2gahp.aws.gateway import Caller
from ec2gahp.failures import Failure, Kind

_QUIET = 0.02  # a batch leaves after this long without a newcomer,
_LONGEST = 0.25  # or this long in all,
_BEHIND = 1.0  # but lets the one before it finish first, for up to this long

T = TypeVar("T")
Outcomes = Mapping[str, T | Failure]
Send = Callable[[Caller, list[str]], Awaitable[Outcomes[T]]]


@dataclass
class _Batch(Generic[T]):
    callers: list[Caller] = field(default_factory=list)
    members: dict[str, None] = field(default_factory=dict)
    task: "asyncio.Task[Outcomes[T]]" = field(init=False)


class Batcher(Generic[T]):
    def __init__(self, most: int) -> None:
        self._most = most
        self._gathering: dict[Hashable, _Batch[T]] = {}
        self._latest: dict[Hashable, _Batch[T]] = {}

    async def submit(self, caller: Caller, likeness: Hashable, member: str, send: Send[T]) -> T:
        """The first member's `send` and caller serve the batch: its deadline is the nearest."""
        key = (caller.account, likeness)
        batch = self._gathering.get(key)
        if batch is None or len(batch.members) >= self._most:
            batch = self._gathering[key] = _Batch()
            batch.task = asyncio.create_task(self._run(key, batch, self._latest.get(key), send))
            self._latest[key] = batch
        batch.callers.append(caller)
        batch.members[member] = None
        outcome = (await asyncio.shield(batch.task))[member]
        if isinstance(outcome, Failure):
            raise outcome.replace()  # a copy, or one traceback would grow with every member
        return outcome

    async def _run(
        self, key: Hashable, batch: _Batch[T], before: _Batch[T] | None, send: Send[T]
    ) -> Outcomes[T]:
        if before:
            await asyncio.wait([before.task], timeout=_BEHIND)
            before = None  # or each batch would keep all earlier ones alive
        await self._gather(batch)
        if self._gathering.get(key) is batch:
            del self._gathering[key]
        first = batch.callers[0]
        try:
            return await send(first, list(batch.members))
        except Failure as failure:
            return dict.fromkeys(batch.members, failure)
        finally:
            if self._latest.get(key) is batch:
                del self._latest[key]
            for caller in batch.callers:
                caller.request_id = first.request_id
                caller.in_doubt |= first.in_doubt
                caller.budget.patience = first.budget.patience

    async def _gather(self, batch: _Batch[T]) -> None:
        for _ in range(round(_LONGEST / _QUIET)):
            size = len(batch.members)
            await asyncio.sleep(_QUIET)
            if len(batch.members) in (size, self._most):
                return


async def isolating(send: Send[T], caller: Caller, ids: Sequence[str]) -> Outcomes[T]:
    """One bad id makes EC2 refuse the whole call: find it, and serve the others.

    Only a refusal splits a batch. Splitting a throttled one would spend more of the quota.
    """
    try:
        return await send(caller, list(ids))
    except Failure as failure:
        words = set(re.findall(r"[\w-]+", failure.message))
        bad = [name for name in ids if name in words]
        if failure.kind is not Kind.FATAL or not failure.aws_code or len(ids) == 1:
            bad = list(ids)
        outcomes: dict[str, T | Failure] = dict.fromkeys(bad, failure)
    rest = [name for name in ids if name not in outcomes]
    halves = [rest] if bad else [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
    for half in filter(None, halves):
        outcomes |= await isolating(send, caller, half)
    return outcomes
