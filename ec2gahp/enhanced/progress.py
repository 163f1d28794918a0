"""How far the instance has got, from the attempt's SQS queue and its boot marker in S3.

A message is just the name of a phase, and progress is the furthest phase seen. So it does not
matter that messages come twice, late or out of order, and nobody deletes one. The result does not
depend on them at all: finalize reads it from S3.

Silence in the queue proves nothing, so an instance that never booted is told by the marker: an
object that the agent deletes before it fetches the job.
"""

import os
import re
import time

PHASES = ("booting", "fetching", "running", "uploading")
MARKER = b"The agent has not started.\n"
# In the attempt's private folder, each with a presigned URL.
QUEUE_URL_FILE, MARKER_URL_FILE = "progress-url", "marker-url"
LONGEST_PAUSE = 30


def furthest(known: str, messages: list[str]) -> str:
    return max({PHASES[0], known, *messages} & set(PHASES), key=PHASES.index)


def receive(folder: str, started: int) -> list[str]:
    _, body = _ask(os.path.join(folder, QUEUE_URL_FILE), started)
    return re.findall(r"<Body>(\w+)</Body>", body.decode(errors="replace"))


def has_booted(folder: str, started: int) -> bool | None:
    """None unless S3 itself has said so: a fault or a proxy's page must end no instance."""
    status, body = _ask(os.path.join(folder, MARKER_URL_FILE), started)
    if status == 404 and b"<Code>NoSuchKey<" in body:
        return True
    return False if body == MARKER else None


def _ask(url_file: str, started: int) -> tuple[int, bytes]:
    """One try, without the SDK, which costs ten times the whole hook. The next poll is the retry.

    Even HTTPS costs more than the rest of the hook, so we ask ever less often as the instance
    ages. The file's modification time is that of the last question. Status 0 is no answer.
    """
    now = time.time()
    try:
        if 0 <= now - os.stat(url_file).st_mtime < min(LONGEST_PAUSE, (now - started) / 2):
            return 0, b""
        os.utime(url_file)
        with open(url_file) as file:
            return _get(file.read())
    except OSError:
        return 0, b""


def _get(url: str) -> tuple[int, bytes]:
    import http.client
    import urllib.error
    import urllib.request

    try:
        try:
            reply = urllib.request.urlopen(url, timeout=3)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read(2**20)
    except http.client.HTTPException:
        return 0, b""
