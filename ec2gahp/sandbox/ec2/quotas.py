"""EC2's documented request quotas: a token bucket for each action."""

import time
from collections.abc import Callable

from ec2gahp.sandbox.ec2.request import Query
from ec2gahp.sandbox.messages import Refusal

# A bucket's burst, and its refill a second.
_CALLS = {"RunInstances": (5, 2), "TerminateInstances": (100, 5), "CreateTags": (100, 10)}
_INSTANCES = {"RunInstances": (1000, 2), "TerminateInstances": (1000, 20)}
_NARROW_LISTING = (100, 20)
_WHOLE_LISTING = (50, 10)
_OTHER_CHANGE = (50, 5)


class Quotas:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._levels: dict[tuple[str, int, int], tuple[float, float]] = {}

    def charge(self, action: str, query: Query) -> None:
        """Take from each bucket that the call draws on, or from none."""
        costs = {(action, *_call_bucket(action, query)): 1}
        if action in _INSTANCES:
            count = query.number("MaxCount", len(query.strings("InstanceId")))
            costs[(action, *_INSTANCES[action])] = count
        now = self._clock()
        left = {bucket: self._level(bucket, now) - cost for bucket, cost in costs.items()}
        if min(left.values()) < 0:
            raise Refusal("RequestLimitExceeded", "Request limit exceeded.", 503)
        self._levels |= {bucket: (level, now) for bucket, level in left.items()}

    def _level(self, bucket: tuple[str, int, int], now: float) -> float:
        _, burst, refill = bucket
        level, then = self._levels.get(bucket, (burst, now))
        return min(burst, level + (now - then) * refill)


def _call_bucket(action: str, query: Query) -> tuple[int, int]:
    if not action.startswith("Describe"):
        return _CALLS.get(action, _OTHER_CHANGE)
    return _NARROW_LISTING if query.keys() - {"Action", "Version"} else _WHOLE_LISTING
