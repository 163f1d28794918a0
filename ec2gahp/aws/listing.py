"""Whole listings. Only our few fields are read, in a thread, while the next page loads."""

import asyncio
import html
import re
from collections.abc import Callable, Iterator, Mapping
from sys import intern
from typing import NamedTuple, TypeVar

from ec2gahp.aws import errors
from ec2gahp.aws.calls import Call, ForeignReply
from ec2gahp.aws.documents import Element, items, parse_xml, required_text, text
from ec2gahp.aws.gateway import Caller
from ec2gahp.failures import Failure, Kind
from ec2gahp.model import Instance, Reply, SpotRequest

PAGE_SIZE = 1000
INSTANCES = "reservationSet/item/instancesSet/item"

_FLEET_TAG, _ANNEX_TAG = "aws:ec2spot:fleet-request-id", "htcondor:AnnexName"
_WANTED = [
    "{*}" + name
    for name in (
        *("instanceId", "instanceState", "stateName", "clientToken", "keyName"),
        *("stateReason", "dnsName", "tagSet", "amiLaunchIndex"),
    )
]
_STALE_PAGE = ("InvalidPaginationToken", "InvalidNextToken", "NextTokenExpired")
_NEXT_TOKEN = re.compile(rb"<(?:\w+:)?nextToken>([^<]+)</(?:\w+:)?nextToken>")
_EDGE = 2**14  # bytes; the token stands before or after all the rows
_LAST_TAG = rb"[</:]%sResponse(\s*|\s[^<>]*/|/)>\s*$"

Row = TypeVar("Row")


class _Page(NamedTuple):
    body: bytes
    next_token: str | None


async def instances(
    caller: Caller, params: Mapping[str, str] | None = None, earlier: Mapping[str, Instance] = {}
) -> dict[str, Instance]:
    """A row that equals its `earlier` one is that very object, so that it takes memory once."""

    def read(root: Element) -> Iterator[Instance]:
        return (old if (old := earlier.get(r.id)) and old == r else r for r in read_instances(root))

    return {row.id: row for row in await pages(caller, "DescribeInstances", read, params)}


async def spot_requests(caller: Caller) -> dict[str, SpotRequest]:
    rows = await pages(caller, "DescribeSpotInstanceRequests", read_spot_requests)
    return {row.id: row for row in rows}


def only(name: str, value: str) -> dict[str, str]:
    return {"Filter.1.Name": name, "Filter.1.Value.1": value}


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


async def pages(
    caller: Caller,
    operation: str,
    read: Callable[[Element], Iterator[Row]],
    params: Mapping[str, str] | None = None,
) -> list[Row]:
    """Every page's rows, or a Failure: never a part of them."""

    async def from_the_start() -> list[Row]:
        try:
            return await _all_pages(caller, operation, read, params or {})
        except ForeignReply as cause:
            raise errors.foreign(operation, cause) from None
        except Failure as failure:
            stale = failure.aws_code.startswith(_STALE_PAGE)
            raise (failure.replace(kind=Kind.TRANSIENT) if stale else failure) from None

    return await caller.retry(from_the_start)


async def _all_pages(
    caller: Caller,
    operation: str,
    read: Callable[[Element], Iterator[Row]],
    params: Mapping[str, str],
) -> list[Row]:
    def fetch(token: str | None) -> "asyncio.Task[_Page]":
        query = {**params, "MaxResults": str(PAGE_SIZE)} | ({"NextToken": token} if token else {})
        call = Call("ec2", operation, query, lambda reply: _glance(reply, operation))
        return asyncio.create_task(caller.call(call))

    rows: list[Row] = []
    tokens: set[str | None] = set()
    coming = fetch(None)
    try:
        while True:
            page = await coming
            if page.next_token in tokens:
                raise ForeignReply("its pages go round in a circle")
            tokens.add(page.next_token)
            if page.next_token:
                coming = fetch(page.next_token)
            rows += await caller.offload(_parse, page, read)
            if not page.next_token:
                return rows
    finally:
        if not coming.cancel() and not coming.cancelled():
            coming.exception()  # seen, so that asyncio does not report it


def _glance(reply: Reply, operation: str) -> _Page:
    """Enough of a look to retry a cut or foreign page, and to ask for the next one at once."""
    if not re.search(_LAST_TAG % operation.encode(), reply.body[-512:]):
        raise ForeignReply(f"it is cut short or is no {operation}Response")
    match = _NEXT_TOKEN.search(reply.body[-_EDGE:]) or _NEXT_TOKEN.search(reply.body[:_EDGE])
    token = html.unescape(match[1].decode(errors="replace")).strip() if match else ""
    return _Page(reply.body, token or None)


def _parse(page: _Page, read: Callable[[Element], Iterator[Row]]) -> list[Row]:
    root = parse_xml(page.body)
    if (text(root, "nextToken") or "").strip() != (page.next_token or ""):
        raise ForeignReply("its next page cannot be told")
    return list(read(root))
