"""Tags, addresses and volumes. Nobody repeats these, so they wait out a new instance."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ec2gahp.aws import listing
from ec2gahp.aws.calls import numbered
from ec2gahp.aws.documents import acknowledged, items, text
from ec2gahp.aws.gateway import Caller, Once
from ec2gahp.aws.rows import INSTANCES
from ec2gahp.commands.base import Command, Context, Result
from ec2gahp.failures import Failure, Kind, bad_argument
from ec2gahp.wire.fields import Shape, wire


@dataclass(frozen=True, kw_only=True)
class CreateTags(Command):
    """Tag a resource."""

    NAME = "EC2_VM_CREATE_TAGS"

    resource: str = wire("the resource's id")
    tags: tuple[str, ...] = wire("`name=value`, split at the first `=`", Shape.LIST)

    def job_token(self, context: Context) -> str | None:
        return context.token_of(self.resource)

    async def run(self, context: Context) -> Result:
        async def send(caller: Caller, ids: list[str]) -> Mapping[str, str]:
            await caller.call(acknowledged("CreateTags", numbered("ResourceId", ids) | params))
            return dict.fromkeys(ids, "tagged")

        if params := self._params():
            awaits = context.policy.not_ready_yet(context, self.resource)
            await context.state.bulk.submit(context.caller, self.tags, self.resource, send, awaits)
        return []

    def _params(self) -> dict[str, str]:
        params: dict[str, str] = {}
        for number, tag in enumerate(self.tags, 1):
            name, equals, value = tag.partition("=")
            if not equals:
                raise bad_argument(f"The tag '{tag}' is not name=value.")
            params |= {f"Tag.{number}.Key": name, f"Tag.{number}.Value": value}
        return params


@dataclass(frozen=True, kw_only=True)
class AssociateAddress(Command):
    """Give an instance an Elastic IP address."""

    NAME = "EC2_VM_ASSOCIATE_ADDRESS"

    instance: str = wire("the instance's id")
    address: str = wire("`ip`, or `ip:allocation` in a VPC")

    def job_token(self, context: Context) -> str | None:
        return context.token_of(self.instance)

    async def run(self, context: Context) -> Result:
        ip, _, allocation = self.address.partition(":")
        address = {"AllocationId": allocation} if allocation else {"PublicIp": ip}
        call = acknowledged("AssociateAddress", {"InstanceId": self.instance} | address)
        awaits = context.policy.not_ready_yet(context, self.instance)
        await context.caller.call(replace(call, awaits=awaits))
        return []


@dataclass(frozen=True, kw_only=True)
class AttachVolume(Command):
    """Attach a volume to an instance."""

    NAME = "EC2_VM_ATTACH_VOLUME"

    volume: str = wire("the volume's id")
    instance: str = wire("the instance's id")
    device: str = wire("the device's name, such as `/dev/sdf`")

    def job_token(self, context: Context) -> str | None:
        return context.token_of(self.instance)

    async def run(self, context: Context) -> Result:
        params = {"VolumeId": self.volume, "InstanceId": self.instance, "Device": self.device}
        awaits = context.policy.not_ready_yet(context, self.instance)

        async def attach(once: Once) -> None:
            try:
                await once.call(acknowledged("AttachVolume", params))
            except Failure as failure:
                # After a lost reply, "in use" may mean that it worked.
                may_have_worked = once.in_doubt and failure.kind is Kind.FATAL
                if not (may_have_worked and await self._is_attached(once)):
                    raise

        await context.caller.retry(attach, awaits)
        return []

    async def _is_attached(self, caller: Caller) -> bool:
        volumes = await listing.pages(
            caller,
            "DescribeInstances",
            lambda page: (
                text(device, "ebs/volumeId")
                for device in items(page, f"{INSTANCES}/blockDeviceMapping/item")
            ),
            listing.only("instance-id", self.instance),
        )
        return self.volume in volumes
