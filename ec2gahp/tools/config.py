"""`ec2gahp config`: the HTCondor configuration that we recommend, each line with its reason."""

import argparse
import os
import shutil
import sys
import sysconfig

from ec2gahp.failures import TRANSIENT_MARK

EXAMPLE = "ec2gahp config > /etc/condor/config.d/60-ec2gahp && condor_reconfig"

_MOST_HOLDS = 10
_TEMPLATE = """\
# Use ec2gahp for EC2 jobs. condor_annex follows, unless ANNEX_GAHP is set.
EC2_GAHP = {path}

# Holds that waiting cures. A spot request or a key pair that met faults until the deadline is
# marked {mark}; 42/16 and 42/18 are stops that the grid manager grew tired of.
EC2_GAHP_PASSING_HOLD = (JobUniverse == 9 && substr(GridResource, 0, 4) =?= "ec2 " \\
  && (substr(HoldReason, 0, {mark_length}) =?= "{mark}" \\
      || (HoldReasonCode =?= 42 && (HoldReasonSubCode =?= 16 || HoldReasonSubCode =?= 18))))

# Release them, but at most this often, so that a job cannot circle for ever.
EC2_GAHP_MOST_HOLDS = {most_holds}
SYSTEM_PERIODIC_RELEASE_EC2GAHP = $(EC2_GAHP_PASSING_HOLD) \\
  && (NumSystemHolds ?: 0) <= $(EC2_GAHP_MOST_HOLDS)

# A named expression works beside the site's own SYSTEM_PERIODIC_RELEASE, and leaves it as it is.
SYSTEM_PERIODIC_RELEASE_NAMES = $(SYSTEM_PERIODIC_RELEASE_NAMES) EC2GAHP

# With 50 requests pending, the default, the grid manager sends no listing and no stop. Requests
# that wait out an outage or a quota would fill those places.
GRIDMANAGER_MAX_PENDING_REQUESTS = 1000

# The default of 20 jobs dates from EC2's old limit of instances. ec2gahp keeps to the account's
# quotas by itself; lower this if it is your guard against cost.
GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE_EC2 = 1000

# 1,000 launches take 498 s under EC2's quota, and a request may wait for 80% of this time-out.
# With the default of 600, the last ones would be put off for five minutes.
GRIDMANAGER_GAHP_CALL_TIMEOUT = 900
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    sys.stdout.write(
        _TEMPLATE.format(
            path=executable(),
            mark=TRANSIENT_MARK,
            mark_length=len(TRANSIENT_MARK),
            most_holds=_MOST_HOLDS,
        )
    )
    return 0


def executable() -> str:
    """The path of our own command."""
    if os.path.basename(sys.argv[0]) == "ec2gahp" and os.path.isfile(sys.argv[0]):
        return os.path.abspath(sys.argv[0])
    installed = os.path.join(sysconfig.get_path("scripts"), "ec2gahp")
    return installed if os.path.exists(installed) else shutil.which("ec2gahp") or installed
