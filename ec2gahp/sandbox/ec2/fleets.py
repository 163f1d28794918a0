"""Spot fleets, filled at once from each launch specification in turn."""

import itertools

from ec2gahp.sandbox.ec2 import capacity, launches, listing
from ec2gahp.sandbox.ec2.cloud import FLEET_TAG, USER_SHUTDOWN, Cloud, Fleet, Instance, new_id
from ec2gahp.sandbox.ec2.request import Document, Request, missing, timestamp
from ec2gahp.sandbox.ec2.spot import bid_suffices
from ec2gahp.sandbox.ec2.tags import tag_set

_CONFIG = "SpotFleetRequestConfig"


def request_spot_fleet(request: Request) -> Document:
    token = request.token(f"{_CONFIG}.ClientToken")
    [id] = request.once(token, lambda: [_make_fleet(request, token)])
    return {"spotFleetRequestId": id}


def describe_spot_fleet_requests(request: Request) -> Document:
    table = request.cloud.fleets
    chosen = listing.select(request, table, "SpotFleetRequestId", {})
    shown, token = listing.page(request, table, chosen)
    return {"spotFleetRequestConfigSet": [_item(each) for each in shown], "nextToken": token}


def describe_spot_fleet_instances(request: Request) -> Document:
    id = request.query.required("SpotFleetRequestId")
    request.cloud.fleets.find([id], request.view)
    items = [{"instanceId": m.id, "instanceType": m.type} for m in _members(request.cloud, id)]
    return {"spotFleetRequestId": id, "activeInstanceSet": items}


def cancel_spot_fleet_requests(request: Request) -> Document:
    ids = request.query.strings("SpotFleetRequestId")
    errors = {id: _why_not_cancellable(request, id) for id in ids}
    return {
        "successfulFleetRequestSet": [_cancel(request, id) for id in ids if not errors[id]],
        "unsuccessfulFleetRequestSet": [
            {"spotFleetRequestId": id, "error": errors[id]} for id in ids if errors[id]
        ],
    }


def _why_not_cancellable(request: Request, id: str) -> Document | None:
    if not request.cloud.fleets.seen(id, request.view):
        return {"code": "fleetRequestIdDoesNotExist", "message": "The fleet does not exist."}
    if request.cloud.fleets[id].state == "cancelled_terminating":
        return {"code": "fleetRequestNotInCancellableState", "message": "The fleet has ended."}
    return None


def _make_fleet(request: Request, token: str | None) -> str:
    config = request.query.under(_CONFIG)
    if not (specs := list(config.structures("LaunchSpecifications"))):
        raise missing("LaunchSpecifications")
    templates = [launches.template(request, spec, market="spot") for spec in specs]
    wanted: float = config.number("TargetCapacity") if bid_suffices(config) else 0
    if wanted:
        templates = [capacity.place(request, t, int(wanted), int(wanted))[0] for t in templates]
    choices = zip(templates, map(_weight, specs), strict=True)
    fleet = request.cloud.fleets.put(Fleet(id=new_id("sfr"), token=token, params=config))
    for template, weight in itertools.cycle(choices):
        if wanted <= 0:
            break
        request.cloud.launch(template, tags=template.tags | {FLEET_TAG: fleet.id})
        wanted -= weight
    return fleet.id


def _weight(spec: dict[str, str]) -> float:
    return max(1.0, float(spec.get("WeightedCapacity", 1)))


def _members(cloud: Cloud, id: str) -> list[Instance]:
    alive = (each for each in cloud.instances.all() if each.state != "terminated")
    return [each for each in alive if each.tags.get(FLEET_TAG) == id]


def _cancel(request: Request, id: str) -> Document:
    cloud = request.cloud
    previous, state = cloud.fleets[id].state, "cancelled_running"
    if request.query.flag("TerminateInstances"):
        state = "cancelled_terminating"
        for member in _members(cloud, id):
            cloud.end(member.id, USER_SHUTDOWN)
    cloud.fleets.change(id, state=state)
    return {
        "spotFleetRequestId": id,
        "currentSpotFleetRequestState": state,
        "previousSpotFleetRequestState": previous,
    }


def _item(fleet: Fleet) -> Document:
    scalars = {k[:1].lower() + k[1:]: v for k, v in fleet.params.items() if k.isalpha()}
    return {
        "spotFleetRequestId": fleet.id,
        "spotFleetRequestState": fleet.state,
        "createTime": timestamp(fleet.created),
        "spotFleetRequestConfig": scalars,
        "tagSet": tag_set(fleet),
    }
