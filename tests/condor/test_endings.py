"""EC2 ends what it had accepted. Its own trouble is ridden out, and no such job completes."""

import pytest

from tests.condor.judge import LOW_BID
from tests.condor.pool import Status

pytestmark = pytest.mark.timeout(400)

EC2S_TROUBLE = [
    ("failed", "capacity-not-available"),
    ("closed", "system-error"),
    ("cancelled", "schedule-expired"),
]


def open_bids(box):
    """Each open request's id, by its price, which tells the jobs apart."""
    bids = [request for request in box.spot_requests() if request.state == "open"]
    assert len({request.price for request in bids}) == len(bids), "a job has two requests"
    return {request.price: request.id for request in bids}


def bid(judge, count):
    """Submit jobs whose bids stay open, and return them once the grid manager knows those."""
    prices = [f"0.001{number}" for number in range(count)]
    jobs = [judge.submit(ec2_spot_price=price)[0] for price in prices]
    judge.wait_until(lambda: len(open_bids(judge.box)) == count, "all bid")
    judge.polls()
    return jobs, [open_bids(judge.box)[price] for price in prices]


def test_spot_requests_that_ec2_ends_are_made_again(pool, box, judge):
    pool.start()
    jobs, requests = bid(judge, 3)
    for request, ending in zip(requests, EC2S_TROUBLE, strict=True):
        box.end_spot_request(request, *ending)
    judge.wait_until(lambda: len(open_bids(box)) == 3, "all bid again")
    judge.polls()
    assert {ad["JobStatus"] for ad in pool.queue().values()} == {Status.IDLE}
    for request in open_bids(box).values():
        box.fulfil(request)
    judge.finish(jobs, launches=3)


def test_jobs_whose_spot_requests_have_ended_are_held_released_and_removed(pool, box, judge):
    pool.start()
    jobs, requests = bid(judge, 6)
    box.fail("spot-ends")  # so that no job has a live request when its user acts
    for request, ending in zip(requests, EC2S_TROUBLE * 2, strict=True):
        box.end_spot_request(request, *ending)
    judge.wait_until(lambda: box.struck("spot-ends"), "a second request ends too")
    held, removed = jobs[:3], jobs[3:]
    pool.hold(held)
    judge.remove(removed)
    judge.let_go(held)
    box.heal()

    box.fail("spot-ends", times=2, code="bad-parameters")
    mistaken = judge.submit(2, **LOW_BID)
    assert all("bad-parameters" in reason for reason in judge.held(mistaken))
    judge.remove(mistaken[:1])

    released = held + mistaken[1:]
    pool.release(released)
    judge.wait_until(lambda: len(open_bids(box)) == 4, "the released jobs bid")
    for request in open_bids(box).values():
        box.fulfil(request)
    judge.finish(released, launches=4)


def test_instances_that_ec2_stops_or_kills_hold_their_jobs(pool, box, judge):
    pool.start()
    jobs = judge.submit(4)
    *stopped, killed = judge.running(jobs)
    judge.polls()
    for instance in stopped:
        box.stop(instance, "Server.ScheduledStop")
    box.shut_down(killed, "Server.InternalError")
    *retired, broken = judge.held(jobs)
    assert all("Server.ScheduledStop" in reason for reason in retired)
    assert "Server.InternalError" in broken
    judge.remove(jobs[:1])
    pool.release(jobs[1:])
    assert not set(judge.running(jobs[1:])) & set(stopped)
    judge.finish(jobs[1:], launches=7)
