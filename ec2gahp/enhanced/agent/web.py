"""Requests to presigned URLs, with retries. The URLs are secrets, so no error names one."""
# ruff: noqa: UP035

import contextlib
import http.client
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


def request(method: str, url: str, body: "Iterable[bytes] | None" = None, size: int = 0) -> Any:
    headers = {}
    if body is not None:
        headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
    return urllib.request.urlopen(
        urllib.request.Request(url, body, headers, method=method), None, 60
    )


def put(url: str, body: Iterable[bytes], size: int) -> None:
    with request("PUT", url, body, size) as reply:
        if not reply.headers.get("ETag"):
            raise Damaged("the reply is not from S3")


def delete(url: str) -> None:
    with request("DELETE", url) as reply:
        if reply.status != 204:
            raise Damaged("the reply is not from S3")


def touch(url: str) -> None:
    request("GET", url).close()


def _status(error: urllib.error.HTTPError) -> int:
    """410 stands for temporary keys that have expired, and all URLs with them."""
    with contextlib.closing(error), contextlib.suppress(OSError, http.client.HTTPException):
        if b"<Code>ExpiredToken<" in error.read(4096):
            return 410
    return error.code


def persist(what: str, seconds: float, attempt: Callable[[], T]) -> T:
    """Repeat `attempt` through passing faults, for about `seconds` after the first."""
    deadline = None
    pause = 0.2
    while True:
        pulse.beat()
        failure = Failed()
        try:
            return attempt()
        except urllib.error.HTTPError as error:
            failure.status, cause = _status(error), f"HTTP {error.code}"
        except (OSError, http.client.HTTPException, Damaged) as error:
            cause = f"{type(error).__name__}: {error}"
        deadline = deadline or time.monotonic() + seconds
        # S3 answers 400 to a stalled upload, so only these are final.
        if failure.status in (403, *GONE) or time.monotonic() >= deadline:
            failure.args = (f"could not {what}: {cause}",)
            raise failure
        time.sleep(random.uniform(pause / 2, pause))
        pause = min(2 * pause, 30)
