"""At each poll: report progress, and deal with a routed job that the grid manager has held.

Its script always exits 0, since a failure would freeze the job. It prints only changes, and only
for a running job, because an update that the schedd rejects can fail another job's.
"""

import os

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
    try:
        messages = progress.receive(private, routed.integer("JobCurrentStartDate"))
    except OSError:
        return ""
    phase = progress.furthest(known, messages)
    return render({"EC2Progress": phase}) if phase != known else ""


def _unstick(routed: Ad) -> None:
    """The router mirrors this hold on the source job, where a release would not last."""
    from ec2gahp.enhanced import schedd
    from ec2gahp.failures import TRANSIENT_MARK

    source_id, reason = routed.string("RoutedFromJobId"), routed.string("HoldReason")
    if routed.integer("HoldReasonCode") == _ABNORMAL_END or TRANSIENT_MARK in reason:
        schedd.edit(source_id, {"EC2LastProblem": reason})
        schedd.remove(routed.job_id)  # the router then lifts the hold, and tries again
    elif (source := schedd.read(source_id)) and source.flag("HoldCopiedFromTargetJob"):
        # As the source's own hold, it ends the attempt, and a release starts another.
        attempts = routed.integer("EC2RunAttempts")
        schedd.edit(source_id, {"HoldCopiedFromTargetJob": False, "EC2AttemptsAtHold": attempts})
