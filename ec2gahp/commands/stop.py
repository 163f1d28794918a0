"""The two commands that end things. `stopper` does the work."""

import asyncio
from dataclasses import dataclass

from ec2gahp.commands import stopper
from ec2gahp.commands.base import Command, Result
from ec2gahp.commands.context import Context
from ec2gahp.wire.fields import Shape, wire


@dataclass(frozen=True, kw_only=True)
class StopInstances(Command):
    """Terminate instances."""

    NAME = "EC2_VM_STOP"

    instances: tuple[str, ...] = wire("the instances' ids", Shape.REST)

    async def run(self, context: Context) -> Result:
        await context.services.ledger.sync()
        stops = [stopper.stop(context, name, spot=False) for name in dict.fromkeys(self.instances)]
        for outcome in await asyncio.gather(*stops, return_exceptions=True):
            if outcome:
                raise outcome
        return []


@dataclass(frozen=True, kw_only=True)
class StopSpot(Command):
    """Cancel a spot request; its instance, if it has one, runs on."""

    NAME = "EC2_VM_STOP_SPOT"

    request: str = wire("the spot request's id")

    async def run(self, context: Context) -> Result:
        await context.services.ledger.sync()
        await stopper.stop(context, self.request, spot=True)
        await context.services.ledger.sync()  # the next request's generation depends on it
        return []
