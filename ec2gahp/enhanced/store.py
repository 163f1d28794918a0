"""An attempt's objects in S3 and its queue in SQS, through the gateway."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import unquote

from ec2gahp import app
from ec2gahp.aws import documents
from ec2gahp.aws.calls import Call, ForeignReply
from ec2gahp.aws.endpoints import sibling_url
from ec2gahp.enhanced.attempt import KEY_PREFIX, URL_SECONDS, Attempt
from ec2gahp.failures import Failure
from ec2gahp.model import Account, Reply

T = TypeVar("T")

_SLOWEST_TRANSFER = 1_000_000  # bytes a second
_HURRIED_SECONDS = 30
_RESULT = ("report", "outputs")
_ABSENT = ("QueueDoesNotExist", "AWS.SimpleQueueService.NonExistentQueue", "NoSuchBucket")


@contextlib.asynccontextmanager
async def connect(attempt: Attempt, seconds: float) -> AsyncIterator["Store"]:
    """Each call is retried for `seconds`, plus the time that its bytes may take."""
    async with app.standalone() as aws:
        yield Store(aws, attempt, seconds)


def account_for(account: Account, service: str) -> Account:
    return account._replace(url=sibling_url(account.url, service))


@dataclass(frozen=True)
class Store:
    aws: app.Standalone
    attempt: Attempt
    seconds: float

    def hurried(self) -> "Store":
        return replace(self, seconds=min(self.seconds, _HURRIED_SECONDS))

    async def upload(self, what: str, path: str, size: int) -> None:
        await self._transfer(Call("s3", "PutObject", self._object(what), _stored, path), size)

    async def put(self, what: str, data: bytes) -> None:
        await self._call(Call("s3", "PutObject", {**self._object(what), "Body": data}, _stored))

    async def download(self, what: str, path: str, size: int) -> None:
        """No more than `size` bytes, whatever has become of the object."""
        if size:
            params = {**self._object(what), "Range": f"bytes=0-{size - 1}"}
            await self._transfer(Call("s3", "GetObject", params, _stored, download=path), size)

    async def size(self, what: str) -> int | None:
        """None if there is no such object. A listing says so with a document, unlike HEAD."""
        key = self.attempt.key(what)
        return (await self._list(key)).get(key)

    async def create_queue(self) -> str:
        call = Call("sqs", "CreateQueue", {"QueueName": self.attempt.queue}, _queue_url)
        return await self._call(call)

    async def link(self, operation: str, what: str) -> str:
        return await self._presign("s3", operation, self._object(what))

    async def send_link(self, queue: str, message: str) -> str:
        """The signature covers the message, so the instance can send no other."""
        params = {"QueueUrl": queue, "MessageBody": message}
        return await self._presign("sqs", "SendMessage", params)

    async def receive_link(self, queue: str) -> str:
        # A long poll asks all of SQS's servers; a short one may miss a message again and again.
        options = {"MaxNumberOfMessages": "10", "VisibilityTimeout": "0", "WaitTimeSeconds": "1"}
        return await self._presign("sqs", "ReceiveMessage", {"QueueUrl": queue, **options})

    async def sweep(self, keep: str = "") -> None:
        """Delete this attempt and the job's earlier ones, but for the result of attempt `keep`."""
        # Trouble with one service must not leave the other's leftovers.
        both = self._sweep_objects(keep), self._sweep_queues()
        for outcome in await asyncio.gather(*map(_unless_absent, both), return_exceptions=True):
            if outcome:
                raise outcome

    async def _sweep_objects(self, keep: str) -> None:
        # The manifest goes first. An agent that uploads after the listing finds it gone, and
        # deletes what it uploaded.
        await self._delete(self.attempt.key("manifest"))
        for key in await self._list(f"{KEY_PREFIX}{self.attempt.job}-"):
            name, _, what = key.removeprefix(KEY_PREFIX).partition("/")
            if name <= self.attempt.name and not (name == keep and what in _RESULT):
                await self._delete(key)

    async def _sweep_queues(self) -> None:
        own = self.attempt.queue
        params = {"QueueNamePrefix": own.rpartition("-")[0]}
        listed = await self._call(Call("sqs", "ListQueues", params, documents.json_object))
        names = {url.rpartition("/")[2] for url in listed.get("QueueUrls", [])}
        for name in sorted({own, *names}):  # a new queue may not be listed yet
            if name <= own:
                await _unless_absent(self._delete_queue(name))

    async def _delete_queue(self, name: str) -> None:
        url = await self._call(Call("sqs", "GetQueueUrl", {"QueueName": name}, _queue_url))
        await self._call(Call("sqs", "DeleteQueue", {"QueueUrl": url}, documents.nothing))

    async def _delete(self, key: str) -> None:
        params = {"Bucket": self.attempt.bucket, "Key": key}
        await self._call(Call("s3", "DeleteObject", params, documents.nothing))

    async def _list(self, prefix: str) -> dict[str, int]:
        """One page, of up to 1,000: an attempt has five objects."""
        params = {"Bucket": self.attempt.bucket, "Prefix": prefix, "EncodingType": "url"}
        return await self._call(Call("s3", "ListObjectsV2", params, _sizes))

    def _object(self, what: str) -> dict[str, str]:
        return {"Bucket": self.attempt.bucket, "Key": self.attempt.key(what)}

    async def _transfer(self, call: Call[None], size: int) -> None:
        extra = size / _SLOWEST_TRANSFER
        await self._call(replace(call, timeout=30 + extra), 2 * extra)

    async def _call(self, call: Call[T], extra_seconds: float = 0) -> T:
        account = account_for(self.attempt.account, call.service)
        return await self.aws.gateway.caller(account, self.seconds + extra_seconds).call(call)

    async def _presign(self, service: str, operation: str, params: dict[str, Any]) -> str:
        account = account_for(self.attempt.account, service)
        call = Call(service, operation, params, documents.nothing)
        # Signing reads the keys, and their file may be in the middle of being rewritten.
        caller = self.aws.gateway.caller(account, self.seconds)
        return await caller.retry(lambda _: self.aws.transport.presign(account, call, URL_SECONDS))


async def _unless_absent(work: Awaitable[None]) -> None:
    try:
        await work
    except Failure as failure:
        if failure.aws_code not in _ABSENT:
            raise


def _stored(reply: Reply) -> None:
    if "etag" not in reply.headers:
        raise ForeignReply("it has no ETag")


def _sizes(reply: Reply) -> dict[str, int]:
    objects = documents.items(documents.xml_root(reply, "ListBucketResult"), "Contents")
    field = documents.required_text
    return {unquote(field(each, "Key")): int(field(each, "Size")) for each in objects}


def _queue_url(reply: Reply) -> str:
    if not isinstance(url := documents.json_object(reply).get("QueueUrl"), str):
        raise ForeignReply("it lacks QueueUrl")
    return url
