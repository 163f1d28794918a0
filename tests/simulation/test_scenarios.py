"""Stories with the modelled grid manager, each of a turn that once broke the promise."""

import asyncio

import pytest

from tests.simulation.cloud import BRIEF_IMAGE, LOW_PRICE
from tests.simulation.jobs import HELD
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


@pytest.mark.parametrize("honours_tokens", [True, False])
@story()
async def test_a_held_job_never_hears_of_its_old_instance_again(world, honours_tokens):
    world.habits.honours_tokens, world.habits.lag = honours_tokens, 100
    job, other = submit(world), submit(world, "other")
    await running(job)
    await put_on_hold(world, job)
    world.schedd.release(job)
    await asyncio.sleep(1800)
    assert sorted(alive(world)) == sorted([job.ad.instance, other.ad.instance])


@story()
async def test_a_held_job_never_hears_of_an_instance_that_ended_unseen(world):
    await running(submit(world, "other"))
    outage(world, fault="lost reset", seconds=900)
    job = submit(world, image=BRIEF_IMAGE)
    await asyncio.sleep(200)
    await put_on_hold(world, job)
    await asyncio.sleep(300)
    assert [machine.alive for machine in world.things_of(job)] == [False]


@pytest.mark.parametrize(("price", "action"), [(None, "Terminate"), (LOW_PRICE, "CancelSpot")])
@story()
async def test_a_hold_waits_out_hours_in_which_only_stops_fail(world, price, action):
    job = submit(world, price=price)
    await until(lambda: job.ad.remote_status in ("running", "open"))
    (first,) = alive(world)
    outage(world, action, seconds=7200)
    world.schedd.hold(job)
    await asyncio.sleep(3600)
    world.schedd.release(job)
    await asyncio.sleep(4500)
    assert alive(world) == [job.ad.instance or job.ad.request] != [first]
    assert job.ad.system_holds == 0


@story()
async def test_a_removed_job_awaits_its_launch_although_listings_have_long_been_withheld(world):
    stuck = submit(world, "stuck")
    await running(stuck)
    outage(world, "Terminate", seconds=1200)
    world.schedd.remove(stuck)
    await asyncio.sleep(200)
    outage(world, "RunInstances", "lost reset", seconds=100)
    job = submit(world)
    await until(lambda: len(alive(world)) == 2)
    world.cloud.machines[alive(world)[1]].born += 280  # listings lag behind it
    await asyncio.sleep(75)  # for START to give its place back
    world.schedd.remove(job)
    await until(lambda: not world.schedd.queue)
    assert not alive(world)


@pytest.mark.parametrize("price", [None, "1"])
@pytest.mark.parametrize("point", ["during CreateKeyPair", "before saving a key"])
@story()
async def test_the_saved_key_is_the_live_one_after_a_kill(world, point, price):
    world.kills_at = lambda reached: reached == point and not world.kills
    job = submit(world, price=price, key_file="/key")
    await running(job)
    assert world.kills == 1
    assert world.host.files["/key"] == world.cloud.machines[job.ad.instance].fingerprint


@story()
async def test_a_spot_job_gets_the_key_pair_that_it_was_held_for(world):
    outage(world, "CreateKeyPair", "refused")
    job = submit(world, price="1", key_file="/key")
    await until(lambda: job.ad.status == HELD)
    recovery(world)
    await running(job)
    assert world.host.files["/key"] == world.cloud.machines[job.ad.instance].fingerprint


@story()
async def test_a_key_pair_that_outlived_its_private_key_is_replaced(world):
    job = submit(world, key_file="/key")
    await running(job)
    outage(world, "DeleteKeyPair")
    await put_on_hold(world, job)
    assert not world.host.files
    recovery(world)
    world.schedd.release(job)
    await running(job)
    assert world.host.files["/key"] == world.cloud.machines[job.ad.instance].fingerprint


@story()
async def test_a_spot_instance_that_outruns_the_cancellation_is_stopped(world):
    job = submit(world, price=LOW_PRICE)
    await until(lambda: job.ad.remote_status == "open")
    bid = world.cloud.bids[job.ad.request]
    world.habits.lag = 200
    world.cloud.race_rate = 1
    world.schedd.remove(job)
    await until(lambda: not world.schedd.queue)
    assert bid.machine
    assert not alive(world)
