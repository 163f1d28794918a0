"""The server's type, which is also the grid manager's ping."""

from dataclasses import dataclass

from ec2gahp.commands.base import Command, Context, Result
from ec2gahp.lifecycle import server_type


@dataclass(frozen=True, kw_only=True)
class ServerType(Command):
    """Tell what kind of server this is, and prove the keys."""

    NAME = "EC2_VM_SERVER_TYPE"
    RESULT = "Amazon, OpenStack, Nimbus, Eucalyptus or Unknown"

    async def run(self, context: Context) -> Result:
        await server_type.ping(context)
        return [context.state.server_type]
