"""Tags, addresses and volumes. Nobody repeats these, so they wait out a new instance."""

import functools
from dataclasses import dataclass, replace

from ec2gahp.aws import listing
from ec2gahp.aws.batch import Outcomes, isolating
from ec2gahp.aws.calls import numbered
from ec2gahp.aws.documents import acknowledged, items, text
from ec2gahp.aws.gateway import Caller
from ec2gahp.commands.base import Command, Result
from ec2gahp.commands.context import Context
from ec2gahp.failures import Cause, Failure, bad_argument
from ec2gahp.model import CONSISTENCY_WINDOW
from ec2gahp.wire.fields import Shape, wire

_NOT_READY = (Cause.NOT_FOUND, Cause.NOT_READY)
_UNKNOWN_RESOURCE_SECONDS = 5.0


def _not_ready(context: Context, resource: str) -> dict[Cause, float]:
    known = context.for_grid_manager or context.desk.believes_live(resource)
    seconds = CONSISTENCY_WINDOW if known else _UNKNOWN_RESOURCE_SECONDS
    return dict.fromkeys(_NOT_READY, seconds)


@dataclass(frozen=True, kw_only=True)
class CreateTags(Command):
    """Tag a resource."""

    NAME = "EC2_VM_CREATE_TAGS"

    resource: str = wire("the resource's id")
    tags: tuple[str, ...] = wire("`name=value`, split at the first `=`", Shape.LIST)

    async def run(self, context: Context) -> Result:
        caller, params = context.caller, self._params()

        async def send(caller: Caller, ids: list[str]) -> Outcomes[str]:
            await caller.call(acknowledged("CreateTags", numbered("ResourceId", ids) | params))
            return dict.fromkeys(ids, "tagged")

        if params:
            submit = context.services.id_batches.submit
            careful = functools.partial(isolating, send)
            await caller.retry(
                lambda: submit(caller, ("tag", self.tags), self.resource, careful),
                _not_ready(context, self.resource),
            )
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

    async def run(self, context: Context) -> Result:
        ip, _, allocation = self.address.partition(":")
        address = {"AllocationId": allocation} if allocation else {"PublicIp": ip}
        call = acknowledged("AssociateAddress", {"InstanceId": self.instance} | address)
        await context.caller.call(replace(call, awaits=_not_ready(context, self.instance)))
        return []


@dataclass(frozen=True, kw_only=True)
class AttachVolume(Command):
    """Attach a volume to an instance."""

    NAME = "EC2_VM_ATTACH_VOLUME"

    volume: str = wire("the volume's id")
    instance: str = wire("the instance's id")
    device: str = wire("the device's name, such as `/dev/sdf`")

    async def run(self, context: Context) -> Result:
        params = {"VolumeId": self.volume, "InstanceId": self.instance, "Device": self.device}
        call = acknowledged("AttachVolume", params)
        try:
            await context.caller.call(replace(call, awaits=_not_ready(context, self.instance)))
        except Failure as failure:
            # After a lost reply, "in use" may mean that it worked.
            if failure.transient or not failure.in_doubt or not await self._is_attached(context):
                raise
        return []

    async def _is_attached(self, context: Context) -> bool:
        volumes = await listing.pages(
            context.caller,
            "DescribeInstances",
            lambda page: (
                text(device, "ebs/volumeId")
                for device in items(page, f"{listing.INSTANCES}/blockDeviceMapping/item")
            ),
            listing.only("instance-id", self.instance),
        )
        return self.volume in volumes
