"""The story that a seed tells: a storm, then calm, in which every promise has to come true."""

import asyncio
import random
from math import inf

from tests.simulation.cloud import BRIEF_IMAGE, ENDLESS_IMAGE, LOW_PRICE, now
from tests.simulation.manager import Knobs
from tests.simulation.network import HANG, Outage
from tests.simulation.schedd import BY_USER, HELD, IDLE, RUNNING, Job
from tests.simulation.world import play

_CALM_SECONDS = 3600  # for the queue to come to rest
_OUTAGE_FAULTS = (
    *("refused", "reset", "500", "throttle", "foreign", HANG),
    *("lost hang", "lost hang", "lost 500", "lost cut"),
)
_OUTAGE_ACTIONS = (
    *("", "", "", "", "Describe", *["RunInstances", "TerminateInstances"] * 3),
    *("RequestSpot", "CancelSpot", "DescribeSpot", "CreateKeyPair", "DeleteKeyPair"),
)


def run_seed(seed, trace=None):
    batching = random.Random(f"batch {seed}").random() < 0.4
    return play(_story, seed, trace, batch_launches=batching)


async def _story(world):
    await _storm(world)
    schedd = world.schedd
    await _come_to_rest(world)
    for job in list(schedd.queue):
        schedd.release(job)
    await _come_to_rest(world)
    for job in list(schedd.queue):
        schedd.remove(job)
    await _come_to_rest(world)
    world.judge_lives()
    world.manager.process.end()


async def _storm(world):
    draw = world.random
    _set_habits(world)
    seconds = draw.choice((120, 300, 600))
    outages = world.network.outages = [
        _outage(draw, seconds) for _ in range(draw.choice((0, 1, 1, 2, 3)))
    ]
    world.network.fault_rate = draw.choice((0, 0.1, 0.3, 0.3, 0.8))
    kill_rate = draw.choice((0, 0, 0.01, 0.04))
    world.kills_at = lambda point: now() < seconds and draw.random() < kill_rate
    ends = max([seconds, *(outage.ends for outage in outages)])
    world.trace("plan", f"{world.settings.batch_launches=} {world.habits} {world.knobs}")
    world.trace("plan", f"{world.network.fault_rate=} {kill_rate=} {seconds=} {outages}")
    acts = [_crash(world, draw.uniform(0, ends)) for _ in range(draw.choice((0, 0, 1)))]
    for cluster in range(draw.randint(1, 3)):
        submitted = draw.choice((0, draw.uniform(0, seconds)))
        acts += [_use(world, job, submitted, ends) for job in _cluster(world, cluster)]
    await asyncio.gather(asyncio.sleep(ends), *acts)
    world.network.fault_rate, world.habits.capacity = 0, inf
    world.trace("plan", "calm")


def _set_habits(world):
    draw, habits = world.random, world.habits
    habits.honours_tokens = draw.random() < 0.85
    habits.lag = draw.choice((0, 8, 60, 240) if habits.honours_tokens else (0, 8))
    habits.page_size = draw.choice((3, 1000, 1000))
    habits.capacity = draw.choice((0, 2, inf, inf, inf))
    habits.quotas = draw.random() < 0.5
    world.cloud.race_rate = 0.3
    world.knobs = draw.choice((Knobs(), Knobs(), Knobs(pending=3, submitted=2)))


def _outage(draw, within):
    begins = draw.choice((8, draw.uniform(0, within), draw.uniform(0, within)))
    seconds = draw.uniform(3600, 3 * 3600) if draw.random() < 0.02 else draw.choice((40, 200, 900))
    fault, action = draw.choice(_OUTAGE_FAULTS), draw.choice(_OUTAGE_ACTIONS)
    return Outage(begins, begins + seconds, fault, action)


def _cluster(world, number):
    draw = world.random
    image = draw.choice((BRIEF_IMAGE, ENDLESS_IMAGE, ENDLESS_IMAGE))
    price = draw.choice((None, None, None, "1", "1", LOW_PRICE))
    saves_key = draw.random() < 0.25
    for name in [f"job{number}{letter}" for letter in "abcd"[: draw.randint(1, 4)]]:
        key_file = f"/keys/{name}" if saves_key else None
        yield Job(name, image, price if world.habits.honours_tokens else None, key_file)


async def _use(world, job, submitted, ends):
    draw, schedd = world.random, world.schedd
    await asyncio.sleep(submitted)
    schedd.submit(job)
    hold, release, remove = schedd.hold, schedd.release, schedd.remove
    for act in draw.choice(([], [remove], [hold], [hold, release], [hold, release, remove])):
        moments = [now() + draw.uniform(0, most) for most in (20, 120, max(ends - now(), 1))]
        # The start of an outage is the worst time, so users like it.
        moments += [outage.begins + draw.uniform(0, 100) for outage in world.network.outages]
        await asyncio.sleep(draw.choice([at for at in moments if at >= now()]) - now())
        act(job)


async def _crash(world, seconds):
    await asyncio.sleep(seconds)
    if world.manager:
        world.manager.process.kill()


async def _come_to_rest(world):
    queue, latest = world.schedd.queue, now() + _CALM_SECONDS
    while not all(_is_at_rest(world, job) for job in queue) and now() < latest:
        await asyncio.sleep(30)
        for job in queue:
            world.judge_key(job)
    for job in queue:
        ad = job.ad
        if not _is_at_rest(world, job):
            world.report("stuck", job, f"{ad.status}, {ad.remote_status}")
        elif ad.status == HELD and ad.hold_code != BY_USER:
            world.report("held", job, f"{ad.hold_code} {ad.hold_reason}")
        elif ad.status == HELD and (alive := [t.id for t in world.things_of(job) if t.alive]):
            world.report("runs while held", job, " ".join(alive))


def _is_at_rest(world, job):
    ad = job.ad
    if ad.status == HELD:
        return not (ad.managed or world.schedd.will_release(job))
    if ad.status not in (IDLE, RUNNING):
        return False
    if world.manager.keeps_waiting(job):
        return True
    if job.price == LOW_PRICE and not ad.instance:
        thing, state = world.cloud.bids.get(ad.request), "open"
    else:
        thing, state = world.cloud.machines.get(ad.instance), "running"
    return bool(thing) and thing.stops == inf and ad.remote_status == state
