"""Progress of an attempt with a manifest of version 1, which release 1.0.0 started.

Its agent sends no heartbeat. It deletes a marker in S3 when it starts, and sends the name of each
phase to a queue in SQS, where messages may come twice, late, out of order or never.
"""

import os
import re
import time

from ec2gahp.enhanced import presigned

PHASES = ("booting", "fetching", "running", "uploading")
_MARKER = b"The agent has not started.\n"
_LONGEST_PAUSE = 30


def phase(folder: str, started: int, known: str) -> str:
    if known == PHASES[-1]:
        return known
    body = _ask(os.path.join(folder, "progress-url"), started).body
    messages = re.findall(r"<Body>(\w+)</Body>", body.decode(errors="replace"))
    return max({PHASES[0], known, *messages} & set(PHASES), key=PHASES.index)


def has_booted(folder: str, started: int) -> bool | None:
    """None unless S3 itself has said so."""
    answer = _ask(os.path.join(folder, "marker-url"), started)
    return False if answer.body == _MARKER else answer.absent or None


def _ask(url_file: str, started: int) -> presigned.Answer:
    """The file's modification time is that of the last question."""
    now = time.time()
    if 0 <= now - os.stat(url_file).st_mtime < min(_LONGEST_PAUSE, (now - started) / 2):
        return presigned.Answer(0, {}, b"")
    os.utime(url_file)
    with open(url_file) as file:
        return presigned.get(file.read())
