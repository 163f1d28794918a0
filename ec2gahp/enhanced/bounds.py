"""How many instances a job may use: so many attempts, and apart from them so many interruptions.

Both counts only grow, and translate puts both on the routed job. A hold notes where they stood, so
that a release grants as many again.
"""

import re

from ec2gahp.aws import endings
from ec2gahp.aws.endings import Blame
from ec2gahp.enhanced.ads import Ad, Value
from ec2gahp.enhanced.job import Unrunnable
from ec2gahp.enhanced.routes import Route


def check(source: Ad, route: Route) -> None:
    interruptions = source.integer("EC2Interruptions") - source.integer("EC2InterruptionsAtHold")
    launches = source.integer("EC2RunAttempts") - source.integer("EC2AttemptsAtHold")
    for count, limit, noun in (
        (interruptions, route.max_interruptions, "spot interruption"),
        (launches - interruptions, route.max_attempts, "attempt"),
    ):
        if count >= limit:
            cause = source.string("EC2LastProblem") or "the routed job was removed"
            raise Unrunnable(f"gave up after {count} {noun}{'s' * (count > 1)}; the last: {cause}")


def blame(routed: Ad) -> Blame | None:
    """For its instance's end. A hold terminates the instance, so the hold's own code goes first."""
    text = f"{routed.string('HoldReason')} {routed.string('EC2StatusReasonCode')}"
    code = re.search(r"\b(Server|Client)(\.\w+)+", text)
    ending = endings.of_instance("terminated", code[0]) if code else None
    return ending.blame if ending else None


def interruption(routed: Ad) -> dict[str, Value]:
    """For the source job, if EC2 took this attempt's spot instance back."""
    if blame(routed) is not Blame.INTERRUPTED:
        return {}
    return {"EC2Interruptions": routed.integer("EC2Interruptions") + 1}


def afresh(job: Ad) -> dict[str, Value]:
    return {
        "EC2AttemptsAtHold": job.integer("EC2RunAttempts"),
        "EC2InterruptionsAtHold": job.integer("EC2Interruptions"),
    }
