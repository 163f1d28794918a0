"""Check a launch specification, on demand or spot, and the capacity for it."""

import base64
import functools
import gzip
import importlib.util
import json
import re
from pathlib import Path

from ec2gahp.sandbox.backend import Backend
from ec2gahp.sandbox.ec2.cloud import Instance
from ec2gahp.sandbox.ec2.request import Query, Request, invalid
from ec2gahp.sandbox.ec2.tags import specified_tags
from ec2gahp.sandbox.messages import REGION, Refusal

IMAGE = "ami-12c6146b"
MAX_USER_DATA = 16384
MAX_LAUNCH = 10_000


def template(request: Request, spec: Query) -> Instance:
    """The instance that a specification describes, as yet without an id."""
    interface = spec.under("NetworkInterface.1")
    _check_devices(spec)
    return Instance(
        id="",
        image=_image(spec.required("ImageId")),
        type=spec.get("InstanceType", "m1.small"),
        key=spec.get("KeyName"),
        user_data=_user_data(spec.get("UserData", "")),
        zone=spec.get("Placement.AvailabilityZone", f"{REGION}a"),
        subnet=_subnet(request.backend, spec.get("SubnetId") or interface.get("SubnetId")),
        private_ip=spec.get("PrivateIpAddress") or interface.get("PrivateIpAddress"),
        groups=_groups(request.backend, spec, interface),
        profile=_profile(request.backend, spec.under("IamInstanceProfile")),
        shutdown_behavior=spec.get("InstanceInitiatedShutdownBehavior", "stop"),
        protected=spec.flag("DisableApiTermination"),
        tags=specified_tags(spec, "instance"),
    )


def granted(request: Request, least: int, most: int) -> int:
    """How many instances there is room for, if that is enough."""
    if least > MAX_LAUNCH:
        raise Refusal("InstanceLimitExceeded", f"One call launches at most {MAX_LAUNCH}.")
    if not (fault := request.fault("no-capacity")):
        return min(most, MAX_LAUNCH)
    alive = sum(each.state != "terminated" for each in request.cloud.instances.all())
    room: int = fault.details.get("capacity", 0) - alive
    if room >= least:
        return min(room, most)
    code = fault.details.get("code", "InsufficientInstanceCapacity")
    status = fault.details.get("status", 500 if code.endswith("Capacity") else 400)
    raise Refusal(code, "We currently do not have sufficient capacity.", status)


def _image(image: str) -> str:
    if not re.fullmatch(r"ami-([0-9a-f]{8}|[0-9a-f]{17})", image):
        raise Refusal("InvalidAMIID.Malformed", f'Invalid id: "{image}" (expecting "ami-...")')
    if image != IMAGE and image not in _catalogue():
        raise Refusal("InvalidAMIID.NotFound", f"The image id '[{image}]' does not exist")
    return image


@functools.cache
def _catalogue() -> set[str]:
    """moto's images, read without the seconds that importing it takes."""
    moto = importlib.util.find_spec("moto")
    if not moto or not moto.origin:
        return set()
    file = next(Path(moto.origin).parent.glob("ec2/resources/amis.json*"))
    text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return {image["ami_id"] for image in json.loads(text)}


def _user_data(encoded: str) -> bytes:
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise Refusal("InvalidParameterValue", "Invalid BASE64 encoding of user data.") from None
    if len(data) > MAX_USER_DATA:
        raise Refusal("InvalidParameterValue", f"User data is limited to {MAX_USER_DATA} bytes")
    return data


def _check_devices(spec: Query) -> None:
    for device in spec.structures("BlockDeviceMapping"):
        device.required("DeviceName")
        if not re.fullmatch(r"ephemeral\d+", name := device.get("VirtualName", "ephemeral0")):
            raise Refusal("InvalidBlockDeviceMapping", f"Invalid virtual name '{name}'")


def _subnet(backend: Backend, subnet: str | None) -> str | None:
    if subnet:
        with backend.models("ec2") as ec2:
            if not any(subnet in zone for zone in ec2.subnets.values()):
                message = f"The subnet ID '{subnet}' does not exist"
                raise Refusal("InvalidSubnetID.NotFound", message)
    return subnet


def _groups(backend: Backend, spec: Query, interface: Query) -> dict[str, str]:
    wanted = spec.strings("SecurityGroup") + spec.strings("SecurityGroupId")
    wanted += interface.strings("SecurityGroupId")
    wanted += [name for group in spec.structures("GroupSet") for name in group.values()]
    if not wanted:
        return {}
    with backend.models("ec2") as ec2:
        known = {group.id: group.name for group in ec2.describe_security_groups()}
    ids = {name: id for id, name in known.items()} | {id: id for id in known}
    for group in wanted:
        if group not in ids:
            raise Refusal("InvalidGroup.NotFound", f"The security group '{group}' does not exist")
    return {ids[group]: known[ids[group]] for group in wanted}


def _profile(backend: Backend, profile: Query) -> str | None:
    if not (wanted := profile.get("Arn") or profile.get("Name")):
        return None
    with backend.models("iam") as iam:
        for known in iam.instance_profiles.values():
            if wanted in (known.arn, known.name):
                return str(known.arn)
    raise invalid("iamInstanceProfile", wanted, "Invalid IAM Instance Profile")
