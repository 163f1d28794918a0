"""The configuration that `ec2gahp config` prints does what its comments say."""

import time

import pytest

from tests.condor.judge import SPOT
from tests.condor.pool import OUR_SERVER, Status
from tests.condor.userlog import Code

pytestmark = pytest.mark.timeout(400)


def test_transient_holds_are_released_a_bounded_number_of_times(pool, box, judge):
    box.fail("throttle", "RequestSpotInstances")
    printed = pool.run(OUR_SERVER, "config").stdout
    pool.start(printed, GRIDMANAGER_GAHP_CALL_TIMEOUT=10, EC2_GAHP_MOST_HOLDS=2)
    hopeless = judge.submit(**SPOT)
    fatal = judge.submit(ec2_ami_id="ami-00000000")
    pool.wait_for(Code.HELD, hopeless, times=3, timeout=200)

    box.heal()
    box.fail("reset-after", "RequestSpotInstances")
    lucky = judge.submit(**SPOT)
    pool.wait_for(Code.HELD, lucky)
    box.heal()
    pool.wait_for(Code.EXECUTE, lucky)

    queue = pool.queue()
    assert [queue[job]["JobStatus"] for job in hopeless + fatal] == [Status.HELD] * 2
    assert queue[hopeless[0]]["HoldReason"].startswith("[transient]")
    assert len(pool.events(Code.RELEASED, hopeless)) == 2
    assert pool.events(Code.RELEASED, fatal) == []
    assert len(box.spot_requests()) == len(box.instances()) == 1


def test_spent_stops_and_the_sites_own_holds_are_released(pool, judge):
    site = (
        'SYSTEM_PERIODIC_RELEASE = Cmd == "plain"',
        "SYSTEM_PERIODIC_RELEASE_NAMES = SITE",
        'SYSTEM_PERIODIC_RELEASE_SITE = Cmd == "named"',
    )
    pool.start(*site, pool.run(OUR_SERVER, "config").stdout)

    def held(code, subcode, label="label"):
        [job] = judge.submit(hold="true", executable=label)
        pool.run("condor_qedit", job, f"HoldReasonSubCode={subcode}", f"HoldReasonCode={code}")
        return job

    kept = [held(42, 15), held(40, 16)]
    released = [held(42, 16), held(42, 18), held(40, 12, "plain"), held(40, 12, "named")]
    pool.wait_for(Code.RELEASED, released)
    time.sleep(5)  # two more rounds of the periodic expressions
    assert pool.events(Code.RELEASED, kept) == []
