"""Run the job's program, and measure it."""
# ruff: noqa: UP035

import contextlib
import os
import resource
import signal
import subprocess
import threading
import time
from typing import Any, Callable

from . import pulse
from .files import SCRATCH, Json, Unfit, in_scratch, raw


def run(job: Json, live: Json, check: Callable[[], None]) -> Json:
    """Each second, `live` gets the usage so far, and `check` may end the job by raising."""
    started, clock = time.time(), time.monotonic()
    try:
        child = _start(job)
    except OSError as error:
        name = job["stdin"] if error.filename == in_scratch(job["stdin"] or "") else None
        what = f"read {name}" if name else "start " + job["executable"]
        raise Unfit(f"cannot {what}: {error.strerror}") from None
    ending = {}  # type: Json

    def reap() -> None:
        _, ending["status"], ending["usage"] = os.wait4(child.pid, 0)
        ending["duration"] = time.monotonic() - clock

    waiter = threading.Thread(target=reap, daemon=True)
    waiter.start()
    try:
        while waiter.is_alive():
            pulse.beat()
            _measure(child.pid, live)
            check()
            if 0 < job["seconds"] < time.monotonic() - clock:
                raise Unfit(f"the job exceeded its allowed_execute_duration of {job['seconds']} s")
            waiter.join(1)
    finally:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)  # stragglers would change the outputs
    status, usage, memory = ending["status"], ending["usage"], live["memory_kib"]
    # A child inherits our own peak, so the kernel's figure means something only above that.
    if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        memory = max(memory, usage.ru_maxrss)
    return {
        "exit_code": os.WEXITSTATUS(status) if os.WIFEXITED(status) else None,
        "signal": os.WTERMSIG(status) if os.WIFSIGNALED(status) else None,
        "started": started,
        "duration": ending["duration"],
        "user_cpu": usage.ru_utime,
        "system_cpu": usage.ru_stime,
        "memory_kib": memory,
    }


def _start(job: Json) -> "subprocess.Popen[bytes]":
    scratch = os.path.abspath(SCRATCH)
    environment = {b"PATH": os.environb.get(b"PATH", b"/usr/bin:/bin")}
    environment.update(dict.fromkeys(b"HOME TMPDIR TMP TEMP _CONDOR_SCRATCH_DIR".split(), scratch))
    environment.update((raw(name), raw(value)) for name, value in job["environment"].items())
    command = [os.path.abspath(in_scratch(job["executable"]))]
    with contextlib.ExitStack() as stack:

        def stream(path: bytes, mode: str) -> Any:
            return stack.enter_context(open(path, mode))

        return subprocess.Popen(
            command + [raw(word) for word in job["arguments"]],
            stdin=stream(in_scratch(job["stdin"] or os.devnull), "rb"),
            stdout=stream(raw(job["stdout"] or os.devnull), "ab"),
            stderr=stream(raw(job["stderr"] or os.devnull), "ab"),
            cwd=scratch,
            env=environment,
            start_new_session=True,
        )


def _measure(session: int, live: Json) -> None:
    """All of the job's processes together; the kernel's own peak is that of the largest."""
    pages = user = system = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if int(fields[3]) == session:
                pages += int(fields[21])
                user += int(fields[11]) + int(fields[13])  # with its children that have ended
                system += int(fields[12]) + int(fields[14])
    ticks, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    now = {"user_cpu": user / ticks, "system_cpu": system / ticks, "memory_kib": pages * page >> 10}
    live.update((name, max(live[name], value)) for name, value in now.items())
