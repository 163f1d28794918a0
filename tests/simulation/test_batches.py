"""Batched launches: whatever happens, each token gets one instance, and none is spare."""

import asyncio

import pytest

from tests.simulation.cloud import BRIEF_IMAGE
from tests.simulation.host import BROKEN, WORKING
from tests.simulation.stories import Gahp, alive, outage, recovery, story

TOKENS = ["one", "two", "three", "four"]


async def launch_all(gahp):
    return await asyncio.gather(*map(gahp.launched, TOKENS))


@story(batch_launches=True)
async def test_like_launches_share_a_call_and_keep_their_tokens(world):
    gahp = Gahp(world)
    instances, _ = await asyncio.gather(launch_all(gahp), gahp.launched("other", image=BRIEF_IMAGE))
    assert world.network.calls["RunInstances"] == 2
    assert [world.cloud.machines[instance].index for instance in instances] == [0, 1, 2, 3]
    rows = await gahp.listing()
    assert [rows[instance][1] for instance in instances] == TOKENS
    assert await gahp.launched("two") == instances[1]
    assert len(alive(world)) == 5


@story(batch_launches=True)
async def test_members_left_over_go_into_a_later_launch(world):
    gahp, world.habits.capacity = Gahp(world), 3
    results = await asyncio.gather(*map(gahp.start, TOKENS))
    assert [result[1] for result in results] == [*alive(world), "InstanceLimitExceeded"]
    world.habits.capacity = 9
    assert await launch_all(gahp) == alive(world)


@story(batch_launches=True)
async def test_replies_that_stay_lost_yield_the_same_instances(world):
    gahp = Gahp(world)
    outage(world, "RunInstances", "lost reset")
    results = await asyncio.gather(*map(gahp.start, TOKENS))
    assert {result[1] for result in results} == {"NEED_CHECK_VM_START"}
    recovery(world)
    launched = alive(world)
    assert await launch_all(gahp) == launched == alive(world)


@pytest.mark.parametrize("survived", range(8))
@story(batch_launches=True)
async def test_a_kill_at_any_point_leaves_no_spare(world, survived):
    gahp = Gahp(world)
    await gahp.request("EC2_VM_SERVER_TYPE")
    points = iter([False] * survived + [True])
    world.kills_at = lambda point: next(points, False)
    for token in TOKENS:
        gahp.start(token)
    await asyncio.sleep(20)
    gahp.kill()
    world.kills_at = lambda point: False
    gahp = Gahp(world)
    await gahp.listing()
    await asyncio.sleep(301)
    assert sorted(await launch_all(gahp)) == alive(world)


@pytest.mark.parametrize("lacking", ["ledger", "tokens"])
@story(batch_launches=True)
async def test_launches_go_singly_where_a_batch_could_not_be_traced(world, lacking):
    world.host.disk = BROKEN if lacking == "ledger" else WORKING
    world.habits.honours_tokens = lacking != "tokens"
    assert sorted(await launch_all(Gahp(world))) == alive(world)
    assert world.network.calls["RunInstances"] == len(TOKENS)
