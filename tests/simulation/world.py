"""Everything around the server, on one virtual clock, and the judge of what happens in it."""

import asyncio
import itertools
import os
import random
import tempfile
from collections import Counter
from dataclasses import dataclass

import structlog

from ec2gahp.logs import discard_logs
from ec2gahp.runtime import VirtualLoop
from ec2gahp.settings import Settings
from tests.simulation.cloud import BY_A_CALL, Cloud, now
from tests.simulation.ec2 import Ec2, Habits
from tests.simulation.limits import limit_behind
from tests.simulation.manager import Knobs, Manager
from tests.simulation.network import Network
from tests.simulation.process import make_task
from tests.simulation.schedd import Job, Schedd

_MEMORY_DISK = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_SCHEDD_INTERVAL = 60


@dataclass(frozen=True)
class Finding:
    kind: str
    job: Job | None
    text: str

    def __str__(self):
        return f"{self.kind}: {self.job.name + ': ' if self.job else ''}{self.text}"


def play(story, seed=0, trace=None, **settings):
    """Run `await story(world)` in a new world, and return that world."""
    if not structlog.is_configured():
        discard_logs()
    with (
        tempfile.TemporaryDirectory(dir=_MEMORY_DISK) as folder,
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        world = World(seed, Settings(state_dir=folder, schedd="schedd", **settings), trace)
        runner.get_loop().set_task_factory(make_task)
        runner.get_loop().set_exception_handler(world.report_crash)
        runner.run(story(world))
        world.seconds = runner.get_loop().time()
    return world


class World:
    def __init__(self, seed, settings, trace):
        self.random = random.Random(seed)
        self.settings = settings
        self.trace = trace or (lambda source, text: None)
        self.habits = Habits()
        self.knobs = Knobs()
        self.cloud = Cloud(self.random, self.trace)
        self.network = Network(Ec2(self.cloud, self.habits, self.random), self.random, self.trace)
        self.schedd = Schedd(self.trace, self._call_manager)
        self.manager = None
        self.files = {}
        self.meant_for = {}  # jobs' tokens, by a batch's token and a launch index
        self.disk_works = True
        self.kills_at = lambda point: False
        self.findings = []
        self.limits_met = set()
        self.kills = self.seconds = 0
        self._tokens = itertools.count(1)
        self._restart_at = 0
        self._ticking = None

    def new_token(self, job):
        token = f"{job.name}-{next(self._tokens)}"
        job.names.add(token)
        return token

    def manager_died(self):
        self._restart_at = now() + self.random.choice((10, 10, 10, 400))

    def _call_manager(self):
        if self.manager and self.manager.alive:
            self.manager.contact_soon()
        elif now() >= self._restart_at and self.schedd.wanting_a_manager():
            self.trace("manager", "starts")
            self.manager = Manager(self, self.knobs)
        if not self._ticking:
            self._ticking = asyncio.get_running_loop().call_later(_SCHEDD_INTERVAL, self._tick)

    def _tick(self):
        self._ticking = None
        self.schedd.tidy()
        self._call_manager()

    def tally(self):
        batches = {m.token for m in self.cloud.machines.values() if m.index}
        return {
            "jobs": len(self.schedd.ever),
            "instances": len(self.cloud.machines),
            "spot requests": len(self.cloud.bids),
            "batches of several instances": len(batches),
            "calls": self.network.calls.total(),
            "faults": self.network.faults,
            "kills": self.kills,
            "hours": self.seconds / 3600,
        }

    def things_of(self, job):
        """Its instances and spot requests, dead or alive."""
        bids = [bid for bid in self.cloud.bids.values() if bid.token in job.names]
        names = job.names | {bid.machine.id for bid in bids if bid.machine}
        machines = self.cloud.machines.values()
        return bids + [m for m in machines if {m.id, self.token_of(m)} & names]

    def token_of(self, machine):
        return self.meant_for.get((machine.token, machine.index), machine.token)

    def report(self, kind, job, text):
        finding = Finding(kind, job, text)
        if limit := limit_behind(self, finding):
            self.trace("limit", f"{limit}: {finding}")
            self.limits_met.add((limit, job))
        elif finding not in self.findings:
            self.trace("FINDING", str(finding))
            self.findings.append(finding)

    def report_crash(self, loop, context):
        self.report("bug", None, f"{context['message']}: {context.get('exception')!r}")

    def judge_completion(self, job, instance):
        machine = self.cloud.machines[instance]
        if machine.alive:
            self.report("completed alive", job, f"{instance} still runs")
        elif machine.reason == BY_A_CALL:
            self.report("completed unfinished", job, f"{instance} was stopped, and never finished")

    def judge_key(self, job):
        machine = self.cloud.machines.get(job.ad.instance)
        if job.key_file and machine and machine.alive:
            saved = self.files.get(job.key_file)
            if saved != machine.fingerprint:
                self.report("wrong key", job, f"{machine.id} wants {machine.fingerprint}: {saved}")

    def judge_lives(self):
        """No two things of one job lived at the same time, and every instance had a job."""
        owners = {}
        for job in self.schedd.ever:
            things = sorted(self.things_of(job), key=lambda thing: thing.born)
            for first, second in itertools.pairwise(things):
                if second.born < first.stops - 1e-6:
                    self.report("duplicate", job, f"{second.id} began while {first.id} lived")
            tokens = Counter(self.token_of(t) for t in things if t.id in self.cloud.machines)
            for token in (token for token, count in tokens.items() if count > 1):
                self.report("launched again", job, f"{token} has had several instances")
            for thing in things:
                if owners.setdefault(thing.id, job) is not job:
                    self.report("shared", job, f"{thing.id} is another job's too")
        for thing in self.cloud.alive():
            self.report("leak", owners.get(thing.id), f"{thing.id} is alive at the end")
        for machine in self.cloud.machines.values():
            if machine.id not in owners and not machine.alive and machine.reason != BY_A_CALL:
                self.report("spare", None, f"{machine.id} ran for no job")
