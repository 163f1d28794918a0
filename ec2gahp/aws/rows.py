"""Reads EC2's listings: a page, and the few fields that we need of each row."""

import html
import re
from collections.abc import Callable, Iterator
from sys import intern
from typing import NamedTuple, TypeVar

from ec2gahp.aws.calls import ForeignReply
from ec2gahp.aws.documents import Element, items, parse_xml, required_text, text
from ec2gahp.model import Instance, Reply, SpotRequest

INSTANCES = "reservationSet/item/instancesSet/item"

_FLEET_TAG, _ANNEX_TAG = "aws:ec2spot:fleet-request-id", "htcondor:AnnexName"
_WANTED = [
    "{*}" + name
    for name in (
        *("instanceId", "instanceState", "stateName", "clientToken", "keyName"),
        *("stateReason", "dnsName", "tagSet", "amiLaunchIndex"),
    )
]
_NEXT_TOKEN = re.compile(rb"<(?:\w+:)?nextToken>([^<]+)</(?:\w+:)?nextToken>")
_EDGE = 2**14  # bytes; the token stands before or after all the rows
_LAST_TAG = rb"[</:]%sResponse(\s*|\s[^<>]*/|/)>\s*$"

Row = TypeVar("Row")


class Page(NamedTuple):
    body: bytes
    next_token: str | None


def glance(reply: Reply, operation: str) -> Page:
    """Enough of a look to retry a cut or foreign page, and to ask for the next one at once."""
    if not re.search(_LAST_TAG % operation.encode(), reply.body[-512:]):
        raise ForeignReply(f"it is cut short or is no {operation}Response")
    match = _NEXT_TOKEN.search(reply.body[-_EDGE:]) or _NEXT_TOKEN.search(reply.body[:_EDGE])
    token = html.unescape(match[1].decode(errors="replace")).strip() if match else ""
    return Page(reply.body, token or None)


def parse(page: Page, read: Callable[[Element], Iterator[Row]]) -> list[Row]:
    root = parse_xml(page.body)
    if (text(root, "nextToken") or "").strip() != (page.next_token or ""):
        raise ForeignReply("its next page cannot be told")
    return list(read(root))


def read_instances(root: Element) -> Iterator[Instance]:
    return map(read_instance, items(root, INSTANCES))


def read_instance(item: Element) -> Instance:
    found: dict[str, str | None] = {}
    for child in item.iterchildren(*_WANTED):
        name = str(child.tag).rpartition("}")[2]
        if name == "instanceState":
            found["stateName"] = _child_text(child, "{*}name")
        elif name == "stateReason":
            found[name] = _child_text(child, "{*}code")
        elif name == "tagSet":
            for key in child.iter("{*}key"):
                if key.text in (_FLEET_TAG, _ANNEX_TAG) and (tag := key.getparent()) is not None:
                    found[key.text] = _child_text(tag, "{*}value")
        else:
            found[name] = child.text
    if not (instance_id := found.get("instanceId")):
        raise ForeignReply("an instance has no id")
    index = found.get("amiLaunchIndex") or ""
    return Instance(
        instance_id,
        intern(found.get("stateName") or "pending"),  # EC2 has not said that it ended
        found.get("clientToken"),
        found.get("keyName"),
        found.get("stateReason"),
        found.get("dnsName"),
        found.get(_FLEET_TAG),
        found.get(_ANNEX_TAG),
        int(index) if index.isdecimal() else 0,
    )


def _child_text(element: Element, tag: str) -> str | None:
    for child in element.iterchildren(tag):
        return child.text
    return None


def read_spot_requests(root: Element) -> Iterator[SpotRequest]:
    for item in items(root, "spotInstanceRequestSet/item"):
        yield SpotRequest(
            required_text(item, "spotInstanceRequestId"),
            text(item, "state") or "open",
            text(item, "launchGroup"),
            text(item, "instanceId"),
            text(item, "status/code"),
        )
