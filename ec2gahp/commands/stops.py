"""The two commands that end things."""

import asyncio
from dataclasses import dataclass

from ec2gahp.commands.base import Command, Context, Result
from ec2gahp.lifecycle import stops
from ec2gahp.wire.fields import Shape, wire


@dataclass(frozen=True, kw_only=True)
class StopInstances(Command):
    """Terminate instances."""

    NAME = "EC2_VM_STOP"

    instances: tuple[str, ...] = wire("the instances' ids", Shape.REST)

    def job_token(self, context: Context) -> str | None:
        return context.token_of(self.instances[0]) if len(self.instances) == 1 else None

    async def run(self, context: Context) -> Result:
        await stops.prepare(context)
        each = (context.policy.stop(context, x, spot=False) for x in dict.fromkeys(self.instances))
        for outcome in await asyncio.gather(*each, return_exceptions=True):
            if outcome:
                raise outcome
        return []


@dataclass(frozen=True, kw_only=True)
class StopSpot(Command):
    """Cancel a spot request; its instance, if it has one, runs on."""

    NAME = "EC2_VM_STOP_SPOT"

    request: str = wire("the spot request's id")

    def job_token(self, context: Context) -> str | None:
        return context.token_of(self.request)

    async def run(self, context: Context) -> Result:
        await stops.prepare(context)
        await context.policy.stop(context, self.request, spot=True)
        return []
