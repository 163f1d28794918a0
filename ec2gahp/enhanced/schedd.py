"""Read and edit jobs in the queue, for what a hook cannot do by printing.

HTCondor's own tools do it: they match the schedd's version, and one `condor_qedit` is one
transaction.
"""

import subprocess

from ec2gahp.enhanced.ads import REMOVED, Ad, Value, literal
from ec2gahp.failures import one_line


class Unreachable(Exception):
    pass


def read(job_id: str) -> Ad | None:
    text = _run("condor_q", "-long", job_id)
    return Ad(text) if text.strip() else None


def edit(job_id: str, changes: dict[str, Value]) -> None:
    """A job that has been removed meanwhile stays removed."""
    cluster, _, proc = job_id.partition(".")
    job = f"ClusterId == {int(cluster)} && ProcId == {int(proc)} && JobStatus != {REMOVED}"
    words = [word for name, value in changes.items() for word in (name, literal(value))]
    _run("condor_qedit", "-constraint", job, *words, harmless="No jobs matching")


def remove(job_id: str) -> None:
    _run("condor_rm", job_id)


def hold_request(job_id: str, reason: str, attempts: int) -> dict[str, Value]:
    """The attributes that make the schedd hold a source job, once the router has let go of it.

    A direct hold would not last: the router sets a job Idle after a failed finalize. The request
    names the number of holds so far, so that it lapses when the hold has happened.
    """
    current = read(job_id)
    return {
        "EC2HoldAt": current.integer("NumHolds") if current else 0,
        # The schedd drops the whole of a policy's reason that has a double quote in it.
        "EC2HoldReason": one_line(f"EC2 Enhanced: {reason}").replace('"', "'"),
        "EC2AttemptsAtHold": attempts,  # a release grants a fresh set of attempts
    }


def _run(*command: str, harmless: str | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreachable(f"{command[0]} failed: {error}") from None
    if done.returncode and not (harmless and harmless in done.stderr + done.stdout):
        raise Unreachable(f"{command[0]} failed: {done.stderr or done.stdout}")
    return done.stdout
