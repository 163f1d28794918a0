"""Stories of things that EC2 ends, each of a turn that once broke the promise."""

import asyncio

import pytest

from tests.simulation.cloud import INSTANCE_ENDINGS, LOW_PRICE, REQUEST_ENDINGS, now
from tests.simulation.stories import (
    alive,
    outage,
    put_on_hold,
    recovery,
    running,
    story,
    submit,
    until,
)


@pytest.mark.parametrize(
    ("price", "action", "ending"),
    [(None, "RunInstances", INSTANCE_ENDINGS[0]), (LOW_PRICE, "RequestSpot", REQUEST_ENDINGS[0])],
)
@story()
async def test_a_replacement_that_only_a_listing_shows_is_the_jobs(world, price, action, ending):
    job = submit(world, price=price)
    await until(lambda: job.ad.remote_status == "pending")
    (first,) = world.cloud.alive()
    world.cloud.end(first, ending, now())
    outage(world, action, "lost hang", seconds=900)
    await asyncio.sleep(1200)
    assert [thing.alive for thing in world.things_of(job)] == [False, True]
    await put_on_hold(world, job)
    assert not alive(world)


@story()
async def test_where_tokens_are_ignored_no_job_takes_up_a_run_that_the_ledger_forgot(world):
    world.habits.honours_tokens = False
    job = submit(world)
    await running(job)
    await put_on_hold(world, job)
    await asyncio.sleep(60)
    world.host.lose_ledger()
    outage(world, "RunInstances", "throttle")
    world.schedd.release(job)
    await asyncio.sleep(200)
    assert job.ad.instance is None
    recovery(world)
    await running(job)
    assert alive(world) == [job.ad.instance]
