"""Launch, list, change and end instances."""

import base64
import dataclasses
import itertools
import re
import time

from ec2gahp.sandbox.ec2 import launches, listing
from ec2gahp.sandbox.ec2.cloud import USER_SHUTDOWN, Instance
from ec2gahp.sandbox.ec2.request import Document, Request, invalid, missing, timestamp
from ec2gahp.sandbox.ec2.tags import tag_set
from ec2gahp.sandbox.messages import ACCOUNT, Refusal

LISTED_AFTER_END = 3600
MAX_IDS = 1000

_STATE_CODES = {"pending": 0, "running": 16, "shutting-down": 32, "terminated": 48, "stopped": 80}
_FILTERS = {
    "availability-zone": "zone",
    "client-token": "token",
    "image-id": "image",
    "instance-id": "id",
    "instance-state-name": "state",
    "instance-type": "type",
    "key-name": "key",
    "private-ip-address": "private_ip",
    "reservation-id": "reservation",
    "spot-instance-request-id": "spot_request_id",
    "subnet-id": "subnet",
}


def run_instances(request: Request) -> Document:
    least, most = request.query.number("MinCount"), request.query.number("MaxCount")
    if not 1 <= least <= most:
        raise invalid("minCount", str(least), "It must be from 1 to maxCount.")
    token = request.token()

    def launch() -> list[str]:
        template = launches.template(request, request.query)
        count = launches.granted(request, least, most)
        return [each.id for each in request.cloud.launch(template, count, token=token)]

    launched = [request.cloud.instances[id] for id in request.once(token, launch)]
    if any(each.state == "terminated" for each in launched):
        message = f"The client token '{token}' belongs to an instance that has been terminated."
        raise Refusal("IdempotentInstanceTerminated", message)
    return _reservation([dataclasses.replace(each, state="pending") for each in launched])


def describe_instances(request: Request) -> Document:
    table = request.cloud.instances
    _check_ids(request.query.strings("InstanceId"))
    chosen = listing.select(request, table, "InstanceId", _FILTERS)
    recent = time.time() - LISTED_AFTER_END
    shown, token = listing.page(request, table, [each for each in chosen if each.ended > recent])
    groups = itertools.groupby(shown, lambda each: each.reservation)
    return {"reservationSet": [_reservation(list(g)) for _, g in groups], "nextToken": token}


def terminate_instances(request: Request) -> Document:
    named = _named(request)
    protected = [each for each in named if each.protected and each.state != "terminated"]
    # A protected instance shields the others in its zone; those elsewhere end all the same.
    shielded = {each.zone for each in protected}
    for each in named:
        if each.zone not in shielded:
            request.cloud.terminate(each.id, USER_SHUTDOWN)
    if protected:
        raise Refusal(
            "OperationNotPermitted",
            f"The instance '{protected[0].id}' may not be terminated. "
            "Modify its 'disableApiTermination' instance attribute and try again.",
        )
    return _transitions(named, "shutting-down")


def stop_instances(request: Request) -> Document:
    return _switch(request, "stopped", USER_SHUTDOWN)


def start_instances(request: Request) -> Document:
    return _switch(request, "running", None)


def modify_instance_attribute(request: Request) -> Document:
    query = request.query
    instance = named_instance(request)
    if query.get("Attribute") == "disableApiTermination":
        protected = query.flag("Value")
    elif "DisableApiTermination.Value" in query:
        protected = query.flag("DisableApiTermination.Value")
    else:
        raise Refusal("UnsupportedOperation", "The sandbox changes only disableApiTermination.")
    request.cloud.instances.change(instance.id, protected=protected)
    return {"return": True}


def describe_instance_attribute(request: Request) -> Document:
    instance = named_instance(request)
    attributes = {
        "disableApiTermination": instance.protected,
        "instanceInitiatedShutdownBehavior": instance.shutdown_behavior,
        "instanceType": instance.type,
        "userData": base64.b64encode(instance.user_data).decode() or None,
    }
    if (name := request.query.required("Attribute")) not in attributes:
        raise invalid("attribute", name, f"The sandbox knows {', '.join(attributes)}.")
    return {"instanceId": instance.id, name: {"value": attributes[name]}}


def named_instance(request: Request) -> Instance:
    return _find(request, [request.query.required("InstanceId")])[0]


def _named(request: Request) -> list[Instance]:
    if not (ids := request.query.strings("InstanceId")):
        raise missing("InstanceId")
    return _find(request, ids)


def _find(request: Request, ids: list[str]) -> list[Instance]:
    """Only a listing shows a stale state; a change meets the true one."""
    _check_ids(ids)
    table = request.cloud.instances
    return [table[each.id] for each in table.find(ids, request.view)]


def _check_ids(ids: list[str]) -> None:
    if len(ids) > MAX_IDS:
        raise invalid("InstanceId", f"{len(ids)} ids", f"The most is {MAX_IDS}.")
    for id in ids:
        if not re.fullmatch(r"i-[0-9a-f]{1,17}", id):
            raise Refusal("InvalidInstanceID.Malformed", f'Invalid id: "{id}"')


def _switch(request: Request, state: str, reason: str | None) -> Document:
    named = _named(request)
    for each in named:
        if each.state == "terminated":
            raise Refusal("IncorrectInstanceState", f"The instance '{each.id}' is terminated.")
    for each in named:
        request.cloud.instances.change(each.id, state=state, reason=reason)
    return _transitions(named, state)


def _transitions(before: list[Instance], state: str) -> Document:
    items = [
        {
            "instanceId": each.id,
            "currentState": _state("terminated" if each.state == "terminated" else state),
            "previousState": _state(each.state),
        }
        for each in before
    ]
    return {"instancesSet": items}


def _state(name: str) -> Document:
    return {"code": _STATE_CODES[name], "name": name}


def _reservation(members: list[Instance]) -> Document:
    return {
        "reservationId": members[0].reservation,
        "ownerId": ACCOUNT,
        "groupSet": [],
        "instancesSet": [_item(each) for each in members],
    }


def _item(instance: Instance) -> Document:
    reason = instance.reason
    public = instance.public_ip if instance.state == "running" else None
    private = instance.private_ip if instance.state != "terminated" else None
    return {
        "instanceId": instance.id,
        "imageId": instance.image,
        "instanceState": _state(instance.state),
        "privateDnsName": f"ip-{private.replace('.', '-')}.ec2.internal" if private else "",
        "dnsName": f"ec2-{public.replace('.', '-')}.compute-1.amazonaws.com" if public else "",
        "keyName": instance.key,
        "amiLaunchIndex": instance.launch_index,
        "instanceType": instance.type,
        "launchTime": timestamp(instance.created),
        "placement": {"availabilityZone": instance.zone},
        "subnetId": instance.subnet,
        "privateIpAddress": private,
        "ipAddress": public,
        "groupSet": [{"groupId": id, "groupName": name} for id, name in instance.groups.items()],
        "stateReason": {"code": reason, "message": reason} if reason else None,
        "instanceLifecycle": "spot" if instance.spot_request_id else None,
        "spotInstanceRequestId": instance.spot_request_id,
        "clientToken": instance.token or "",
        "tagSet": tag_set(instance),
        "iamInstanceProfile": {"arn": instance.profile} if instance.profile else None,
    }
