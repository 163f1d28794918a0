"""Spot requests: making one, and looking at one."""

import hashlib
from dataclasses import dataclass, replace

from ec2gahp.aws import listing
from ec2gahp.aws.calls import Call, ForeignReply, given, numbered
from ec2gahp.aws.documents import xml_root
from ec2gahp.commands import launching, stopper
from ec2gahp.commands.base import Command, Result
from ec2gahp.commands.context import Context
from ec2gahp.commands.keypairs import finish_key_pair
from ec2gahp.commands.listings import SPOT_COLUMNS, spot_row_for_grid_manager
from ec2gahp.failures import Failure
from ec2gahp.ledger import merge
from ec2gahp.ledger.records import Launch, launch_name
from ec2gahp.model import Reply, SpotRequest
from ec2gahp.wire.codec import to_bytes
from ec2gahp.wire.fields import Shape, wire

_DEFAULT_TYPE = "m1.small"
_LONGEST_TOKEN = 64
_MOST_SKIPS = 50  # generations that a lost ledger may have forgotten


@dataclass(frozen=True, kw_only=True)
class StartSpot(Command):
    """Request a spot instance."""

    NAME = "EC2_VM_START_SPOT"
    RESULT = "request"

    image: str = wire("the image's id")
    price: str = wire("the most to pay, in dollars an hour")
    key: str | None = wire("a key pair's name", Shape.OPTIONAL)
    data: str | None = wire("user data", Shape.OPTIONAL, secret=True)
    data_file: str | None = wire("a file whose bytes follow the user data", Shape.OPTIONAL)
    type: str | None = wire(f"the instance type; `{_DEFAULT_TYPE}` by default", Shape.OPTIONAL)
    zone: str | None = wire("the availability zone", Shape.OPTIONAL)
    subnet: str | None = wire("the subnet's id", Shape.OPTIONAL)
    ip: str | None = wire("the private IP address", Shape.OPTIONAL)
    token: str | None = wire("the launch group; it has one live request at most", Shape.OPTIONAL)
    profile_arn: str | None = wire("an IAM instance profile's ARN", Shape.OPTIONAL)
    profile_name: str | None = wire("an IAM instance profile's name", Shape.OPTIONAL)
    groups: tuple[str, ...] = wire("security groups' names", Shape.LIST)
    group_ids: tuple[str, ...] = wire("security groups' ids", Shape.LIST)

    async def run(self, context: Context) -> Result:
        # The grid manager knows no "later" for this command: any failure holds the job.
        context.caller.budget.waits_for_capacity = context.for_grid_manager
        token = self.token or context.services.runtime.new_token()
        async with context.desk.alone_on(launch_name(token, spot=True)):
            await context.services.ledger.sync()
            try:
                return [await self._request(context, token)]
            finally:
                await context.services.ledger.sync()

    async def _request(self, context: Context, token: str) -> str:
        record = context.book.launch(token, spot=True)
        if record and record.request:
            await stopper.settle_debt(context, record.request)
            record = context.book.launch(token, spot=True)
        if record and record.request and record.ended is None:
            return record.request
        params = await self._params(context)
        if self.key:
            await finish_key_pair(context, self.key)
        if record is None or record.request:
            record = self._record(context, token, record.generation + 1 if record else 0)
        for _ in range(_MOST_SKIPS):
            row = await _request_once(context, params, record)
            if not _is_void(row):
                break
            record = self._record(context, token, record.generation + 1)
        return row.id

    def _record(self, context: Context, token: str, generation: int) -> Launch:
        """A job keeps its token after a release, so EC2 gets it with a generation."""
        call_token = f"{token}-{generation}"
        if len(call_token) > _LONGEST_TOKEN or not call_token.isascii():
            call_token = hashlib.sha256(to_bytes(call_token)).hexdigest()
        return Launch(
            token=token,
            call_token=call_token,
            spot=True,
            generation=generation,
            launcher=context.services.launcher,
            type=self.type or _DEFAULT_TYPE,
            key=self.key,
            began=context.now(),
            ended=context.now(),
        )

    async def _params(self, context: Context) -> dict[str, str]:
        specification = {
            "ImageId": self.image,
            "KeyName": self.key,
            "UserData": await launching.user_data(context, self.data, self.data_file),
            "InstanceType": self.type or _DEFAULT_TYPE,
            "Placement.AvailabilityZone": self.zone,
            "SubnetId": self.subnet,
            "NetworkInterface.1.PrivateIpAddress": self.ip,
            "IamInstanceProfile.Arn": self.profile_arn,
            "IamInstanceProfile.Name": self.profile_name,
            **numbered("SecurityGroup", self.groups),
            **numbered("SecurityGroupId", self.group_ids),
        }
        return given(
            {"InstanceCount": "1", "SpotPrice": self.price, "LaunchGroup": self.token}
            | {f"LaunchSpecification.{name}": value for name, value in specification.items()}
        )


async def _request_once(context: Context, params: dict[str, str], record: Launch) -> SpotRequest:
    async def look() -> SpotRequest | None:
        rows = (await listing.spot_requests(context.caller)).values()
        return merge.find_request(record, (row for row in rows if not context.book.stop(row.id)))

    query = params | {"ClientToken": record.call_token}
    awaits = launching.not_visible_yet(context, record.key)
    call = Call("ec2", "RequestSpotInstances", query, _read_new, awaits=awaits)
    async with launching.written_ahead(context, [record]):
        try:
            row = await launching.exactly_once(context, call, look, record.in_doubt)
        except Failure as failure:
            if failure.aws_code != "IdempotentParameterMismatch" or not (found := await look()):
                raise
            row = found
        ended = context.now() if _is_void(row) else None
        context.book.put(
            replace(record, request=row.id, instance=row.instance, doubt_until=None, ended=ended)
        )
    return row


def _is_void(row: SpotRequest) -> bool:
    return row.state == "cancelled" and not row.instance


def _read_new(reply: Reply) -> SpotRequest:
    for row in listing.read_spot_requests(xml_root(reply, "RequestSpotInstancesResponse")):
        return row
    raise ForeignReply("it names no request")


@dataclass(frozen=True, kw_only=True)
class StatusSpot(Command):
    """Show one spot request."""

    NAME = "EC2_VM_STATUS_SPOT"
    RESULT = "request state [launch-group] [instance] [status-code], or nothing"
    COLUMNS = SPOT_COLUMNS

    request: str = wire("the spot request's id")

    async def run(self, context: Context) -> Result:
        params = {"SpotInstanceRequestId.1": self.request}
        awaits = stopper.not_found_yet(context, self.request, context.now())
        call = Call("ec2", "DescribeSpotInstanceRequests", params, _read_rows, awaits=awaits)
        for row in await context.caller.call(call):
            if row.id == self.request:
                return spot_row_for_grid_manager(row) if context.for_grid_manager else row
        return []


def _read_rows(reply: Reply) -> list[SpotRequest]:
    return list(listing.read_spot_requests(xml_root(reply, "DescribeSpotInstanceRequestsResponse")))
