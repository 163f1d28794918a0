"""HTCondor's user log, as data."""

import enum
import re
from dataclasses import dataclass

_EVENT = re.compile(r"^(\d{3}) \((\d+)\.(\d+)\.\d+\) \S+ \S+ (.*?)\n\.\.\.$", re.M | re.S)


class Code(enum.IntEnum):
    SUBMIT = 0
    EXECUTE = 1
    EVICTED = 4
    TERMINATED = 5
    ABORTED = 9
    HELD = 12
    RELEASED = 13
    RESOURCE_UP = 25
    RESOURCE_DOWN = 26
    GRID_SUBMIT = 27


@dataclass(frozen=True)
class Event:
    code: int
    job: str  # such as "12.0"
    text: str


def parse(text):
    return [
        Event(int(code), f"{int(cluster)}.{int(proc)}", body)
        for code, cluster, proc, body in _EVENT.findall(text)
    ]
