"""The limits of the promise: findings that no server could avoid. Each is narrow, and counted.

A finding that none of these explains fails its seed. docs/faults.md tells them to users.
"""

from ec2gahp.failures import TRANSIENT_MARK
from tests.simulation.jobs import MOST_HOLDS

_LONG_OUTAGE = 3600
_LEAKS = ("leak", "runs while held")


def released_while_a_dead_manager_was_stopping_it(world, finding, job):
    """The next grid manager never hears of the hold, and finds the job's instance ended."""
    cancelled = finding.kind == "held" and job.ad.hold_code in ("37/20", "42/19")
    current = {job.ad.instance, job.ad.request}
    return (cancelled or finding.kind == "completed unfinished") and current & job.released_mid_stop


def key_pair_never_asked_for(world, finding, job):
    """A grid manager that recovers a spot job goes straight to the request."""
    missing = finding.kind == "held" and job.ad.hold_reason.startswith("InvalidKeyPair.NotFound")
    return missing and job.skipped_key_pair


def dropped_while_waiting_for_a_submit_slot(world, finding, job):
    """A restarted grid manager lets the job go without a word, although its START had worked."""
    tokens = {world.token_of(thing) for thing in world.things_of(job) if thing.alive}
    return finding.kind in _LEAKS and tokens == {job.dropped_for_want_of_a_slot}


def held_while_its_spot_request_was_in_doubt(world, finding, job):
    """START_SPOT ran into its deadline, and a user's hold is not released to look again."""
    code, reason = job.unrecorded_hold
    in_doubt = code == "40/17" and reason.startswith(TRANSIENT_MARK)
    return finding.kind == "runs while held" and in_doubt


def releases_used_up(world, finding, job):
    """The recommended configuration gives up on a job that one long outage holds too often."""
    spent = finding.kind == "held" and job.hold_passes and job.ad.system_holds > MOST_HOLDS
    return spent and any(
        outage.ends - outage.begins >= _LONG_OUTAGE
        and outage.begins < job.given_up[0] < outage.ends + world.settings.call_timeout
        for outage in world.network.outages
    )


def spot_request_forgotten_by_ec2(world, finding, job):
    """It was fulfilled, ran, ended and was purged, all while no listing could be had."""
    bid = world.cloud.bids.get(job.ad.request)
    gone = finding.kind == "held" and job.ad.hold_code == "42/19"
    return gone and bid and bid.machine and bid.purged


LIMITS = (
    released_while_a_dead_manager_was_stopping_it,
    key_pair_never_asked_for,
    dropped_while_waiting_for_a_submit_slot,
    held_while_its_spot_request_was_in_doubt,
    releases_used_up,
    spot_request_forgotten_by_ec2,
)


def limit_behind(world, finding):
    for limit in LIMITS if finding.job else ():
        if limit(world, finding, finding.job):
            return limit.__name__.replace("_", " ")
    return None
