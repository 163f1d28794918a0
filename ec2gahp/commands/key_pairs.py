"""Making and deleting key pairs."""

from dataclasses import dataclass

from ec2gahp.commands.base import Command, Context, Result
from ec2gahp.lifecycle import key_pairs
from ec2gahp.wire.fields import wire


@dataclass(frozen=True, kw_only=True)
class CreateKeyPair(Command):
    """Make a key pair and save its private key."""

    NAME = "EC2_VM_CREATE_KEYPAIR"

    name: str = wire("the key pair's name")
    file: str = wire("where the private key goes, with mode 0600; `/dev/null` drops it")

    def job_name(self, context: Context) -> str | None:
        return self.name

    async def run(self, context: Context) -> Result:
        await key_pairs.create(context, self.name, self.file)
        return []


@dataclass(frozen=True, kw_only=True)
class DestroyKeyPair(Command):
    """Delete a key pair."""

    NAME = "EC2_VM_DESTROY_KEYPAIR"

    name: str = wire("the key pair's name")

    async def run(self, context: Context) -> Result:
        await key_pairs.delete(context, self.name)
        return []
