"""One-time spot requests."""

import math

from ec2gahp.sandbox.ec2 import launches, listing
from ec2gahp.sandbox.ec2.cloud import Cloud, SpotRequest, new_id
from ec2gahp.sandbox.ec2.request import Document, Query, Request, invalid, missing, timestamp
from ec2gahp.sandbox.ec2.tags import specified_tags, tag_set

SPOT_PRICE = 0.005

_FILTERS = {
    "instance-id": "instance_id",
    "launch-group": "launch_group",
    "spot-instance-request-id": "id",
    "state": "state",
    "status-code": "status",
}


def request_spot_instances(request: Request) -> Document:
    token = request.token()
    ids = request.once(token, lambda: _place_requests(request, token))
    return {"spotInstanceRequestSet": [_item(request.cloud.spot_requests[id]) for id in ids]}


def describe_spot_instance_requests(request: Request) -> Document:
    table = request.cloud.spot_requests
    chosen = listing.select(request, table, "SpotInstanceRequestId", _FILTERS)
    shown, token = listing.page(request, table, chosen)
    return {"spotInstanceRequestSet": [_item(each) for each in shown], "nextToken": token}


def cancel_spot_instance_requests(request: Request) -> Document:
    table = request.cloud.spot_requests
    if not (ids := request.query.strings("SpotInstanceRequestId")):
        raise missing("SpotInstanceRequestId")
    table.find(ids, request.view)
    for id in ids:
        if table[id].state == "open":
            table.change(id, state="cancelled", status="canceled-before-fulfillment")
        elif table[id].state == "active":
            table.change(id, state="cancelled", status="request-canceled-and-instance-running")
    items = [{"spotInstanceRequestId": id, "state": table[id].state} for id in ids]
    return {"spotInstanceRequestSet": items}


def fulfil(cloud: Cloud, id: str) -> str:
    request = cloud.spot_requests[id]
    if request.state != "open":
        raise ValueError(f"{id} is {request.state}, not open")
    [instance] = cloud.launch(request.template, spot_request_id=id)
    cloud.spot_requests.change(id, state="active", status="fulfilled", instance_id=instance.id)
    return instance.id


def bid_suffices(query: Query) -> bool:
    text = query.get("SpotPrice", "1")
    try:
        price = float(text)
    except ValueError:
        price = math.nan
    if not 0 < price < math.inf:
        raise invalid("spotPrice", text, "Expected a positive price.")
    return price >= SPOT_PRICE


def _place_requests(request: Request, token: str | None) -> list[str]:
    query, table = request.query, request.cloud.spot_requests
    template = launches.template(request, query.under("LaunchSpecification"))
    suffices = bid_suffices(query)
    count = query.number("InstanceCount", 1)
    ids = [new_id("sir") for _ in range(launches.granted(request, count, count))]
    for id in ids:
        table.put(
            SpotRequest(
                id=id,
                template=template,
                price=query.get("SpotPrice"),
                token=token,
                launch_group=query.get("LaunchGroup"),
                tags=specified_tags(query, "spot-instances-request"),
            )
        )
        if not suffices:
            table.change(id, status="price-too-low")
        elif not request.fault("spot-open"):
            fulfil(request.cloud, id)
    return ids


def _item(request: SpotRequest) -> Document:
    template = request.template
    return {
        "spotInstanceRequestId": request.id,
        "spotPrice": request.price,
        "type": "one-time",
        "state": request.state,
        "status": {"code": request.status, "message": request.status},
        "launchGroup": request.launch_group,
        "launchSpecification": {
            "imageId": template.image,
            "keyName": template.key,
            "instanceType": template.type,
        },
        "instanceId": request.instance_id,
        "createTime": timestamp(request.created),
        "tagSet": tag_set(request),
    }
