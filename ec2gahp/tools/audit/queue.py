"""The schedd's queue, as far as it tells whose an instance is. Any doubt is an error."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ec2gahp import condor
from ec2gahp.failures import one_line

_SECONDS = 120
_IDLE, _RUNNING, _HELD = 1, 2, 5
_NUMBERS = ("ClusterId", "ProcId", "JobStatus")
_NAMES = ("GridJobId", "EC2SpotRequestID", "EC2InstanceName")
_QUERY = ("-allusers", "-json", "-attributes", ",".join(_NUMBERS + _NAMES))
_GRID_JOBS = ("-constraint", "JobUniverse == 9")


class Unreadable(Exception):
    pass


class Job(NamedTuple):
    id: str
    status: int

    @property
    def is_held(self) -> bool:
        return self.status == _HELD

    @property
    def is_active(self) -> bool:
        return self.status in (_IDLE, _RUNNING)


Jobs = Mapping[str, Job]  # by each token, instance id and spot request id that a job names


def owner(jobs: Jobs, names: Iterable[str | None]) -> Job | None:
    return next((jobs[name] for name in names if name and name in jobs), None)


def read() -> Jobs:
    """Blocks. Raises Unreadable."""
    try:
        # An empty queue is no output at all, so a complaint is all that tells a failure from it.
        return parse(condor.run("condor_q", *_QUERY, *_GRID_JOBS, seconds=_SECONDS, strict=True))
    except condor.ToolError as error:
        raise Unreadable(str(error)) from None


def parse(text: str) -> Jobs:
    try:
        ads = json.loads(text.strip() or "[]")
        if not isinstance(ads, list):
            raise ValueError
        return {name: job for ad in ads for name, job in _claims(ad)}
    except (ValueError, RecursionError):
        raise Unreadable(f"condor_q printed no list of jobs, but: {one_line(text[:80])}") from None


def _claims(ad: Any) -> Iterator[tuple[str, Job]]:
    if not isinstance(ad, dict):
        raise ValueError
    values = {name.lower(): value for name, value in ad.items()}  # ClassAds ignore case
    cluster, proc, status = numbers = [values.get(name.lower()) for name in _NUMBERS]
    if not all(isinstance(number, int) for number in numbers):
        raise ValueError
    assert isinstance(status, int)
    for attribute in _NAMES:
        # GridJobId is `ec2 URL TOKEN [INSTANCE]`; taking every word can only spare more.
        for name in str(values.get(attribute.lower()) or "").split():
            yield name, Job(f"{cluster}.{proc}", status)


def ambiguity(knobs: Mapping[str, str], environ: Mapping[str, str]) -> str | None:
    """Why condor_q might show another queue than the one that our launches came from.

    A GAHP is not told its schedd's name, so the ledger knows only the configuration's.
    """
    daemons = " ".join(text for name, text in knobs.items() if _is(name, "DAEMON_LIST"))
    schedds = {
        daemon
        for daemon in daemons.upper().replace(",", " ").split()
        if daemon == "SCHEDD" or os.path.basename(knobs.get(daemon, "")) == "condor_schedd"
    }
    if len(schedds) > 1:
        return f"this configuration runs several schedds ({', '.join(sorted(schedds))})"
    here = ("", knobs.get("FULL_HOSTNAME"), knobs.get("HOSTNAME"))
    for name, text in knobs.items():
        if _is(name, "SCHEDD_HOST") and text not in here:
            return f"{name} sends condor_q to {text}"
    for name in environ:
        if name.upper() == "_CONDOR_SCHEDD_ADDRESS_FILE":
            return f"{name} may send condor_q to another schedd"
    return None


def _is(name: str, knob: str) -> bool:
    """With or without a subsystem's prefix."""
    return name.rpartition(".")[2] == knob
