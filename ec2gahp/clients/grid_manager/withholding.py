"""While a stop or launch is unconfirmed, listings fail, so that no wrong conclusion is drawn."""

from ec2gahp.failures import Failure, Kind
from ec2gahp.lifecycle.context import Context
from ec2gahp.lifecycle.merge import Merged, Row
from ec2gahp.model import CONSISTENCY_WINDOW, Account

# Each doubt ends by itself, and a listing that came sooner could let a removed job leak.
_LONGEST_DOUBTS = 3 * CONSISTENCY_WINDOW


class Withholding:
    def __init__(self) -> None:
        self._since: dict[tuple[Account, str], float] = {}

    def check(self, context: Context, listing: str, merged: Merged[Row]) -> None:
        """One listing gets through now and then, so that one stuck call cannot blind every job."""
        key = (context.records.account, listing)
        since = self._since.pop(key, context.now())
        reasons = [f"the end of {resource}" for resource in merged.stopping]
        reasons += [f"the launch with token {token}" for token in merged.in_doubt]
        longest = _LONGEST_DOUBTS if merged.in_doubt else CONSISTENCY_WINDOW
        if reasons and merged.asked - since < longest:
            self._since[key] = since
            first, more = reasons[0], len(reasons) - 1
            message = f"Withheld until EC2 confirms {first}{f' and {more} more' if more else ''}."
            raise Failure("E_PROMISE_OPEN", message, Kind.TRANSIENT)
