"""Each IAM permission that jobs need, by dry run."""

import asyncio
import uuid
from collections.abc import Mapping
from typing import NamedTuple

from ec2gahp.app import Standalone
from ec2gahp.aws.calls import Call
from ec2gahp.aws.documents import xml_root
from ec2gahp.aws.errors import FORBIDDEN
from ec2gahp.failures import Failure, Kind
from ec2gahp.model import Account
from ec2gahp.tools.doctor.checks import Check, brief_caller, fail, note, ok, skip

SUBJECT = "permission"

_NOTHING = "0" * 17  # ids that name nothing, so that even a real call would change nothing
_INSTANCE = f"i-{_NOTHING}"
_WOULD_SUCCEED = "DryRunOperation"


class _Probe(NamedTuple):
    action: str
    purpose: str
    params: Mapping[str, str]
    is_needed: bool = True


_LOOKS = (
    _Probe("DescribeInstances", "every job", {"MaxResults": "5"}),
    _Probe("DescribeKeyPairs", "the ping, which works without", {}, is_needed=False),
    _Probe("DescribeSpotInstanceRequests", "spot jobs", {"MaxResults": "5"}),
)


def _changes(image: str) -> tuple[_Probe, ...]:
    key = {"KeyName": f"ec2gahp-doctor-{uuid.uuid4()}"}
    spot = {"LaunchSpecification.ImageId": image, "LaunchSpecification.InstanceType": "t3.micro"}
    tag = {"ResourceId.1": _INSTANCE, "Tag.1.Key": "Name", "Tag.1.Value": "doctor"}
    address = {"InstanceId": _INSTANCE, "AllocationId": f"eipalloc-{_NOTHING}"}
    volume = {"InstanceId": _INSTANCE, "VolumeId": f"vol-{_NOTHING}", "Device": "/dev/sdf"}
    request = {"SpotInstanceRequestId.1": "sir-00000000"}
    return (
        _Probe("RunInstances", "every job", {"ImageId": image, "MinCount": "1", "MaxCount": "1"}),
        _Probe("TerminateInstances", "every job", {"InstanceId.1": _INSTANCE}),
        _Probe("CreateTags", "every job's Name tag", tag),
        _Probe("RequestSpotInstances", "spot jobs", spot),
        _Probe("CancelSpotInstanceRequests", "spot jobs", request),
        _Probe("CreateKeyPair", "ec2_keypair_file", key),
        _Probe("DeleteKeyPair", "ec2_keypair_file", key),
        _Probe("AssociateAddress", "ec2_elastic_ip", address),
        _Probe("AttachVolume", "ec2_ebs_volumes", volume),
    )


async def examine(
    parts: Standalone, account: Account, server_type: str, image: str | None
) -> list[Check]:
    """A server that ignores `DryRun` would really act, so only a trusted one is asked to change."""

    async def dry_runs(probes: tuple[_Probe, ...]) -> list[Failure | None]:
        return await asyncio.gather(*(_dry_run(parts, account, probe) for probe in probes))

    answers = await dry_runs(_LOOKS)
    checks = list(map(_judge, _LOOKS, answers))
    if server_type != "Amazon" or None in answers:
        return [*checks, skip(SUBJECT, "all that change things: this server may ignore DryRun")]
    changes = _changes(image or f"ami-{_NOTHING}")
    return checks + list(map(_judge, changes, await dry_runs(changes)))


async def _dry_run(parts: Standalone, account: Account, probe: _Probe) -> Failure | None:
    """None if the server took it for a real call."""
    params = {**probe.params, "DryRun": "true"}
    call = Call("ec2", probe.action, params, lambda r: xml_root(r, f"{probe.action}Response"))
    try:
        await brief_caller(parts, account).call(call)
    except Failure as failure:
        return failure
    return None


def _judge(probe: _Probe, answer: Failure | None) -> Check:
    name = f"ec2:{probe.action}"
    if answer is None or answer.aws_code == _WOULD_SUCCEED:
        return ok(SUBJECT, name)
    if answer.aws_code in FORBIDDEN or answer.kind is Kind.DENIED:
        remedy = f"Allow {name} in the IAM policy of these keys; it is for {probe.purpose}."
        return (fail if probe.is_needed else note)(SUBJECT, f"{name} is denied", remedy)
    if answer.transient:
        return fail(SUBJECT, f"{name}: {answer.message}", "Try again later.")
    # EC2 may look at the arguments before the policy.
    hint = "; give a real image with --ami" if answer.aws_code.startswith("InvalidAMIID") else ""
    return skip(SUBJECT, f"{name} cannot be told: {answer.aws_code or answer.message}{hint}")
