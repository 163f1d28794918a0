"""Whole listings. Only our few fields are read, in a thread, while the next page loads."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from ec2gahp.aws import errors
from ec2gahp.aws.calls import Call, ForeignReply
from ec2gahp.aws.documents import Element
from ec2gahp.aws.gateway import Caller
from ec2gahp.aws.rows import INSTANCES as INSTANCES
from ec2gahp.aws.rows import Page, glance, parse, read_instances
from ec2gahp.aws.rows import read_instance as read_instance
from ec2gahp.aws.rows import read_spot_requests as read_spot_requests
from ec2gahp.failures import Failure, Kind
from ec2gahp.model import Instance, SpotRequest

PAGE_SIZE = 1000
_STALE_PAGE = ("InvalidPaginationToken", "InvalidNextToken", "NextTokenExpired")
Row = TypeVar("Row")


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
    def fetch(token: str | None) -> "asyncio.Task[Page]":
        query = {**params, "MaxResults": str(PAGE_SIZE)} | ({"NextToken": token} if token else {})
        call = Call("ec2", operation, query, lambda reply: glance(reply, operation))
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
            rows += await caller.offload(parse, page, read)
            if not page.next_token:
                return rows
    finally:
        if not coming.cancel() and not coming.cancelled():
            coming.exception()  # seen, so that asyncio does not report it
