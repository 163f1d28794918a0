"""Lists of types and places, as submit files have them."""

import pytest

from ec2gahp.sandbox import SUBNETS, ZONES
from tests.condor.judge import SPOT

pytestmark = pytest.mark.timeout(400)

TYPES = {"ec2_instance_type": "m5.large, m5a.large, m6i.large"}


def test_lists_fail_over(pool, box, judge):
    """Meanwhile listings lag, replies are lost, and the server is killed."""
    box.fail("no-capacity", type="m5.large")
    box.fail("no-capacity", type="m5a.large", zone=ZONES[0], code="Unsupported")
    box.fail("lag", seconds=8)
    pool.start()
    zones = {"ec2_availability_zone": ", ".join(ZONES[:2])}
    jobs = judge.submit(2, **TYPES, **zones)
    jobs += judge.submit(4, **TYPES, ec2_vpc_subnet=",".join(SUBNETS))
    judge.wait_until(lambda: len(box.alive()) == 6, "all are launched")
    refusals = box.struck("no-capacity")
    box.fail("reset-after", "RunInstances", times=2)
    jobs += judge.submit(2, **TYPES, **zones)
    ids = judge.running(jobs)
    assert box.struck("no-capacity") == refusals, "the refusals were not remembered"
    assert {(each.type, each.zone) for each in box.instances()} == {("m5a.large", ZONES[1])}

    box.heal("no-capacity")  # a repeated START must not go back to the first choice
    judge.kill_server()
    judge.polls(4)
    assert judge.running(jobs) == ids

    box.fail("no-capacity", type="c5*", code="Unsupported")
    causes = {
        judge.submit(ec2_instance_type="c5.large,c5a.large")[0]: "Unsupported",
        judge.submit(ec2_instance_type="m5.large,,m5a.large")[0]: "m5.large,,m5a.large",
        judge.submit(**TYPES, **SPOT)[0]: "--direct-spot",
    }
    for cause, reason in zip(causes.values(), judge.held(list(causes)), strict=True):
        assert cause in reason
    judge.remove(list(causes))
    judge.finish(jobs, launches=8)
