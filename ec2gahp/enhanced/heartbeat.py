"""The object that the agent keeps rewriting: a line of JSON, then the ends of output and error.

The job can write it too, so it is as untrusted as a report.
"""

import json
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from ec2gahp.enhanced.presigned import Answer

PHASES = ("fetching", "running", "uploading")
HEAD_BYTES = 1024  # the line of JSON is shorter


class Tail(NamedTuple):
    end: int  # the size of the whole stream
    data: bytes


class Heartbeat(NamedTuple):
    """Both times are by S3's clock. An unreadable one is empty, but still a sign of life."""

    seen: int
    written: int | None  # None: the agent has sent none
    phase: str = ""
    user_cpu: int = 0
    system_cpu: int = 0
    memory_kib: int = 0
    stdout: Tail = Tail(0, b"")
    stderr: Tail = Tail(0, b"")


def read(answer: Answer) -> Heartbeat | None:
    """None unless S3 itself has answered."""
    try:
        seen = _time(answer.headers["date"])
        if not answer.found:
            return Heartbeat(seen, None) if answer.absent else None
        written = _time(answer.headers["last-modified"])
    except (KeyError, ValueError):
        return None
    line, _, streams = answer.body.partition(b"\n")
    try:
        fields = json.loads(line[:HEAD_BYTES])
        split = _number(fields["stdout"]["kept"])
        return Heartbeat(
            seen,
            written,
            PHASES[PHASES.index(fields["phase"])],
            _number(fields["user_cpu"]),
            _number(fields["system_cpu"]),
            _number(fields["memory_kib"]),
            Tail(_number(fields["stdout"]["size"]), streams[:split]),
            Tail(_number(fields["stderr"]["size"]), streams[split:]),
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        return Heartbeat(seen, written)


def _time(header: str) -> int:
    return int(parsedate_to_datetime(header).timestamp())


def _number(value: Any) -> int:
    if not 0 <= value < 2**48:
        raise ValueError
    return int(value)
