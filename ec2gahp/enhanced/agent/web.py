"""Requests to presigned URLs, with retries. The URLs are secrets, so no error names one."""
# ruff: noqa: UP035

import contextlib
import http.client
import json
import random
import time
import urllib.error
import urllib.request
from typing import Any, Callable, Iterable, TypeVar

from . import pulse

T = TypeVar("T")
GONE = (404, 410)


class Damaged(Exception):
    """A reply that is cut short or is not from S3."""


class Failed(Exception):
    status = 0


def request(method: str, url: str, seconds: int = 60, body: Any = None, size: int = 0) -> Any:
    headers = {}
    if body is not None:
        headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
    asking = urllib.request.Request(url, body, headers, method=method)
    return urllib.request.urlopen(asking, None, seconds)


def get_json(url: str, seconds: int = 60) -> Any:
    with request("GET", url, seconds) as reply:
        try:
            return json.loads(reply.read().decode())
        except ValueError:
            raise Damaged("the reply is not JSON") from None


def put(url: str, body: Iterable[bytes], size: int, seconds: int = 60) -> None:
    with request("PUT", url, seconds, body, size) as reply:
        if not reply.headers.get("ETag"):
            raise Damaged("the reply is not from S3")


def delete(url: str) -> None:
    with request("DELETE", url) as reply:
        if reply.status != 204:
            raise Damaged("the reply is not from S3")


def _status(error: urllib.error.HTTPError) -> int:
    """410 stands for a URL that has expired. A 404 that is not S3's own means nothing."""
    body = b""
    with contextlib.closing(error), contextlib.suppress(OSError, http.client.HTTPException):
        body = error.read(4096)
    if b"<Code>ExpiredToken<" in body or b"Request has expired" in body:
        return 410
    return 0 if error.code in GONE and b"<Code>NoSuch" not in body else error.code


def once(attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except urllib.error.HTTPError as error:
        failure = Failed(f"HTTP {error.code}")
        failure.status = _status(error)
        raise failure from None
    except (OSError, http.client.HTTPException, Damaged) as error:
        raise Failed(f"{type(error).__name__}: {error}") from None


def persist(what: str, seconds: float, attempt: Callable[[], T]) -> T:
    """Repeat `attempt` through transient faults, for about `seconds` after the first."""
    deadline = None
    pause = 0.2
    while True:
        pulse.beat()
        try:
            return once(attempt)
        except Failed as failure:
            deadline = deadline or time.monotonic() + seconds
            # S3 answers 400 to a stalled upload, so only these are final.
            if failure.status in (403, *GONE) or time.monotonic() >= deadline:
                failure.args = (f"the agent could not {what}: {failure}",)
                raise
        time.sleep(random.uniform(pause / 2, pause))
        pause = min(2 * pause, 30)
