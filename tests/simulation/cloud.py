"""What exists in the modelled EC2. Every thing knows its own past, so that a view of it can lag."""

import asyncio
import itertools
from dataclasses import dataclass, field
from math import inf

BRIEF_IMAGE, ENDLESS_IMAGE = "ami-brief", "ami-endless"  # only the first shuts itself down
LOW_PRICE = "0.001"  # never fulfilled
BY_ITSELF, BY_A_CALL = "Client.InstanceInitiatedShutdown", "Client.UserInitiatedShutdown"
BY_THE_MARKET = "Server.SpotInstanceShutdown"

_PURGE_SECONDS = 3600


def now():
    return asyncio.get_running_loop().time()


@dataclass
class Machine:
    id: str
    token: str | None
    key: str | None
    index: int
    born: float
    runs: float
    stops: float
    reason: str
    shutdown_seconds: float
    fingerprint: str | None  # of the key pair that it was launched with

    def state(self, at):
        if at < self.stops:
            return "pending" if at < self.runs else "running"
        return "shutting-down" if at < self.stops + self.shutdown_seconds else "terminated"

    @property
    def alive(self):
        return now() < self.stops

    @property
    def purged(self):
        return now() > self.stops + _PURGE_SECONDS


@dataclass
class Bid:
    id: str
    token: str | None  # its launch group
    image: str
    key: str | None
    born: float
    fulfilled: float = inf
    cancelled: float = inf
    machine: Machine | None = None

    def view(self, at):
        """Its state, instance and status code."""
        if self.machine is None or at < self.fulfilled:
            if at >= self.cancelled:
                return "cancelled", None, "canceled-before-fulfillment"
            return "open", None, "pending-fulfillment"
        if at >= self.cancelled:
            return "cancelled", self.machine.id, "request-canceled-and-instance-running"
        if self.machine.state(at) == "terminated":
            return "closed", self.machine.id, "instance-terminated-by-user"
        return "active", self.machine.id, "fulfilled"

    @property
    def stops(self):
        """When it can launch no more."""
        return min(self.cancelled, self.fulfilled)

    @property
    def alive(self):
        return now() < self.stops

    @property
    def purged(self):
        return self.machine.purged if self.machine else now() > self.stops + _PURGE_SECONDS


@dataclass
class Pair:
    material: str
    born: float


@dataclass
class Cloud:
    random: object
    trace: object
    machines: dict = field(default_factory=dict)
    bids: dict = field(default_factory=dict)
    pairs: dict = field(default_factory=dict)
    race_rate: float = 0  # the share of cancellations that a fulfilment just outruns
    _numbers: object = field(default_factory=lambda: itertools.count(1))

    def alive(self):
        return [thing for thing in (*self.machines.values(), *self.bids.values()) if thing.alive]

    def launch(self, image, token, key, index=0, reason=BY_ITSELF):
        runs = now() + self.random.uniform(1, 40)
        machine = Machine(
            id=f"i-{next(self._numbers)}",
            token=token,
            key=key,
            index=index,
            born=now(),
            runs=runs,
            stops=runs + self.random.choice((5, 90, 400)) if image == BRIEF_IMAGE else inf,
            reason=reason,
            shutdown_seconds=self.random.uniform(1, 50),
            fingerprint=self.pairs[key].material if key in self.pairs else None,
        )
        self.machines[machine.id] = machine
        self.trace("ec2", f"{machine.id} launched for {token}, to end at {machine.stops:.0f}")
        return machine

    def terminate(self, machine):
        if machine.alive:
            machine.stops, machine.reason = now(), BY_A_CALL
            self.trace("ec2", f"{machine.id} terminated")

    def bid(self, image, group, key, price):
        bid = Bid(f"sir-{next(self._numbers)}", group, image, key, now())
        self.bids[bid.id] = bid
        self.trace("ec2", f"{bid.id} requested for {group}")
        if price != LOW_PRICE:
            wait = self.random.uniform(0, self.random.choice((5, 300)))
            asyncio.get_running_loop().call_later(wait, self._fulfil, bid)
        return bid

    def _fulfil(self, bid):
        if bid.alive:
            bid.fulfilled = now()
            reason = self.random.choice((BY_ITSELF, BY_THE_MARKET))
            bid.machine = self.launch(bid.image, f"for-{bid.id}", bid.key, reason=reason)

    def cancel(self, bid):
        if self.random.random() < self.race_rate:
            self._fulfil(bid)
        bid.cancelled = min(bid.cancelled, now())
        self.trace("ec2", f"{bid.id} cancelled")

    def create_pair(self, name):
        pair = self.pairs[name] = Pair(f"private-key-{next(self._numbers)}", now())
        self.trace("ec2", f"key pair {name} made with {pair.material}")
        return pair
