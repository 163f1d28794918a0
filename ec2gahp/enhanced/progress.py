"""How far the instance has got, from the attempt's SQS queue.

A message is just the name of a phase, and progress is the furthest phase seen. So it does not
matter that messages come twice, late or out of order, and nobody deletes one. The result does not
depend on them at all: finalize reads it from S3.
"""

import os
import re
import time

PHASES = ("booting", "fetching", "running", "uploading")
URL_FILE = "progress-url"  # in the attempt's private folder: a presigned ReceiveMessage
LONGEST_PAUSE = 30


def furthest(known: str, messages: list[str]) -> str:
    return max({PHASES[0], known, *messages} & set(PHASES), key=PHASES.index)


def receive(folder: str, started: int) -> list[str]:
    """One try, without the SDK, which costs ten times the whole hook. The next poll is the retry.

    Even HTTPS costs more than the rest of the hook, so SQS is asked ever less often as the
    instance ages. The file's modification time is that of the last question.
    """
    path = os.path.join(folder, URL_FILE)
    now = time.time()
    if 0 <= now - os.stat(path).st_mtime < min(LONGEST_PAUSE, (now - started) / 2):
        return []
    os.utime(path)
    import urllib.request

    with open(path) as file, urllib.request.urlopen(file.read(), timeout=3) as reply:
        return re.findall(r"<Body>(\w+)</Body>", reply.read(2**20).decode(errors="replace"))
