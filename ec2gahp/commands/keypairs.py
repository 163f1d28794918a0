"""Key pairs. CreateKeyPair has no token, so after a lost reply we delete and create again."""

from dataclasses import dataclass, replace

import structlog

from ec2gahp.aws.calls import Call
from ec2gahp.aws.documents import acknowledged, items, required_text, xml_root
from ec2gahp.commands.base import Command, Result
from ec2gahp.commands.context import Context
from ec2gahp.failures import Failure, Kind
from ec2gahp.ledger.records import KeyPair, key_pair_name
from ec2gahp.model import Reply
from ec2gahp.wire.fields import wire

_DUPLICATE = ("InvalidKeyPair.Duplicate", "KeyPairExists")

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class CreateKeyPair(Command):
    """Make a key pair and save its private key."""

    NAME = "EC2_VM_CREATE_KEYPAIR"

    name: str = wire("the key pair's name")
    file: str = wire("where the private key goes, with mode 0600; `/dev/null` drops it")

    async def run(self, context: Context) -> Result:
        ledger = context.services.ledger
        async with context.desk.alone_on(key_pair_name(self.name)):
            await ledger.sync()
            earlier = context.book.key_pair(self.name)
            doubted = earlier is not None and earlier.ended is None
            # The grid manager's names are its job's own. Another's pair must never be deleted.
            if not (doubted or context.for_grid_manager) and await self._may_exist(context):
                await self._save(context, await context.caller.call(self._creation()))
                return []
            file = self.file if context.for_grid_manager else None
            context.book.put(KeyPair(key=self.name, began=context.now(), file=file))
            await ledger.sync()
            await self._create_and_save(context, doubted)
        return []

    async def _create_and_save(self, context: Context, doubted: bool) -> None:
        try:
            material = await self._create(context, doubted)
        except Failure as failure:
            still_wanted = context.for_grid_manager and failure.transient
            if not (doubted or failure.in_doubt or still_wanted):
                await _close(context, self.name)
            raise
        await self._save(context, material)
        await _close(context, self.name)

    async def _create(self, context: Context, doubted: bool) -> str:
        caller = context.caller
        creation, deletion = self._creation(), _deletion(self.name)

        async def attempt() -> str:
            replacing = doubted or caller.in_doubt
            if replacing:
                await _delete(context, deletion)
            try:
                return await caller.attempt(creation)
            except Failure as failure:
                if not (replacing and failure.aws_code in _DUPLICATE):
                    raise
            # Not in EC2's words, which the grid manager takes for a success.
            message = "The key pair of an earlier attempt is not gone yet."
            raise Failure("E_CURL_IO", message, Kind.TRANSIENT)

        return await caller.retry(attempt)

    async def _save(self, context: Context, material: str) -> None:
        write = context.services.files.write_private_key
        try:
            await context.caller.offload(write, self.file, material.encode())
        except Failure as failure:
            try:
                await _delete(context, _deletion(self.name))
            except Failure as second:  # its record stays open, so a repeat replaces it
                log.warning("key pair left without its private key", cause=second.message)
            else:
                await _close(context, self.name)
            raise failure from None

    async def _may_exist(self, context: Context) -> bool:
        params = {"KeyName.1": self.name}
        try:
            return await context.caller.call(Call("ec2", "DescribeKeyPairs", params, _read_any))
        except Failure as failure:
            if failure.kind is not Kind.FATAL:
                raise
            return not failure.aws_code.endswith("NotFound")

    def _creation(self) -> Call[str]:
        return Call("ec2", "CreateKeyPair", {"KeyName": self.name}, _read_material)


@dataclass(frozen=True, kw_only=True)
class DestroyKeyPair(Command):
    """Delete a key pair."""

    NAME = "EC2_VM_DESTROY_KEYPAIR"

    name: str = wire("the key pair's name")

    async def run(self, context: Context) -> Result:
        async with context.desk.alone_on(key_pair_name(self.name)):
            try:
                await _delete(context, _deletion(self.name))
            except Failure:
                if context.for_grid_manager:  # it deletes the private key all the same
                    context.book.put(KeyPair(key=self.name, began=context.now()))
                    await context.services.ledger.sync()
                raise
            await _close(context, self.name)
        return []


async def finish_key_pair(context: Context, name: str) -> None:
    """After a hold or a restart, the grid manager does not ask for a spot job's key pair again."""
    record = context.book.key_pair(name)
    if context.for_grid_manager and record and record.ended is None and record.file:
        creation = CreateKeyPair(**context.caller.account._asdict(), name=name, file=record.file)
        await creation.run(context)


async def _delete(context: Context, deletion: Call[None]) -> None:
    try:
        await context.caller.call(deletion)
    except Failure as failure:
        if not failure.aws_code.endswith("NotFound"):
            raise


async def _close(context: Context, name: str) -> None:
    if (record := context.book.key_pair(name)) and record.ended is None:
        context.book.put(replace(record, ended=context.now()))
        await context.services.ledger.sync()


def _deletion(name: str) -> Call[None]:
    return acknowledged("DeleteKeyPair", {"KeyName": name})


def _read_material(reply: Reply) -> str:
    return required_text(xml_root(reply, "CreateKeyPairResponse"), "keyMaterial")


def _read_any(reply: Reply) -> bool:
    return bool(items(xml_root(reply, "DescribeKeyPairsResponse"), "keySet/item"))
