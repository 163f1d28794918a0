"""After `kill -9`, the next server keeps the promises of the last."""

import pytest

from tests.condor.judge import SPOT

pytestmark = pytest.mark.timeout(400)


def test_killed_mid_launch(pool, box, judge):
    """The launches have no reply yet, and the next server's first listings lack them."""
    box.fail("hang-after", "RunInstances")
    box.fail("hang-after", "RequestSpotInstances")
    box.fail("lag")
    pool.start()
    jobs = judge.submit(4) + judge.submit(2, **SPOT)
    judge.wait_until(lambda: len(box.alive()) == 6, "all are launched")
    judge.kill_server()
    box.heal("hang-after")
    judge.polls(6)
    box.heal()
    judge.finish(jobs, launches=6)


def test_killed_before_listings_show_the_instances(pool, box, judge):
    box.fail("lag")
    pool.start()
    jobs = judge.submit(4)
    judge.wait_until(lambda: all(judge.instances(jobs)), "the queue has the instances")
    judge.kill_server()
    judge.polls(6)
    box.heal()
    judge.finish(jobs, launches=4)


def test_killed_with_stops_owed(pool, box, judge):
    pool.start()
    jobs = judge.submit(3)
    judge.running(jobs)
    box.fail("503", "TerminateInstances")
    pool.rm(jobs)
    judge.wait_until(lambda: pool.log().count("-> GM_CANCEL_CHECK") >= 3, "the stops are accepted")
    judge.kill_server()
    judge.polls()
    box.heal()
    judge.left(jobs)
    judge.verdict(launches=3)
