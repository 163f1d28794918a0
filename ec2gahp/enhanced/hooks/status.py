"""At each poll: report progress, and deal with a routed job that is held or never boots.

Its script always exits 0, since a failure would freeze the job. It prints only changes, and only
for a running job, because an update that the schedd rejects can fail another job's.
"""

import os
import time

from ec2gahp.enhanced import progress
from ec2gahp.enhanced.ads import HELD, RUNNING, Ad, render

_ABNORMAL_END = 41  # the grid manager's hold code for an instance that EC2 itself ended


def run(text: str, folder: str) -> str:
    routed = Ad(text)
    if "EC2UserDataFile" not in routed or "EC2Attempt" not in routed:
        return ""
    status, known = routed.integer("JobStatus"), routed.string("EC2Progress")
    if status == HELD:
        _unstick(routed)
    if status != RUNNING or known == progress.PHASES[-1]:
        return ""
    private = os.path.dirname(routed.string("EC2UserDataFile"))
    started, limit = routed.integer("JobCurrentStartDate"), routed.integer("EC2BootTimeout")
    phase = progress.furthest(known, progress.receive(private, started))
    if phase == progress.PHASES[0] and started and 0 < limit < time.time() - started:
        booted = progress.has_booted(private, started)
        if booted:
            phase = progress.PHASES[1]
        elif booted is not None:
            instance, image = routed.string("EC2InstanceName"), routed.string("EC2AmiID")
            problem = f"the instance {instance} did not start the agent within {limit} s"
            _end_attempt(routed, f"{problem}; check that {image} has cloud-init and can reach S3")
    return render({"EC2Progress": phase}) if phase != known else ""


def _end_attempt(routed: Ad, problem: str) -> None:
    """The router then lifts any hold that it has mirrored, and tries again."""
    from ec2gahp.enhanced import schedd

    schedd.edit(routed.string("RoutedFromJobId"), {"EC2LastProblem": problem})
    schedd.remove(routed.job_id)


def _unstick(routed: Ad) -> None:
    """The router mirrors this hold on the source job, where a release would not last."""
    from ec2gahp.enhanced import schedd
    from ec2gahp.failures import TRANSIENT_MARK

    source_id, reason = routed.string("RoutedFromJobId"), routed.string("HoldReason")
    if routed.integer("HoldReasonCode") == _ABNORMAL_END or TRANSIENT_MARK in reason:
        _end_attempt(routed, reason)
    elif (source := schedd.read(source_id)) and source.flag("HoldCopiedFromTargetJob"):
        # As the source's own hold, it ends the attempt, and a release starts another.
        attempts = routed.integer("EC2RunAttempts")
        schedd.edit(source_id, {"HoldCopiedFromTargetJob": False, "EC2AttemptsAtHold": attempts})
