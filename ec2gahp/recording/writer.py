"""A transcript's file, redacted and written by a thread so that a slow disk never holds the loop.

Whatever goes wrong ends the file, never the server. Since events are only ever left off its end,
what has been written still replays.
"""

import os
import queue
import threading
import time

import structlog

from ec2gahp.failures import describe
from ec2gahp.files import open_private, private_folder
from ec2gahp.recording import lines
from ec2gahp.recording.lines import Event
from ec2gahp.recording.redaction import Redactor

MAX_FILE = 64 * 2**20
_MAX_BACKLOG = 128 * 2**20
_OVERHEAD = 500  # bytes of memory for an event, beside its text
_FULL = b"# The recording stops here: the file has reached its limit.\n"

log = structlog.get_logger()


class Writer:
    """Keeps events until `start` says where they go."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._added = self._taken = 0
        self._is_open = True
        self._thread: threading.Thread | None = None

    def add(self, event: Event) -> None:
        self._added += _weight(event)
        if self._is_open and self._added - self._taken > _MAX_BACKLOG:
            log.warning("recording stopped", cause="the disk does not keep up")
            self.close(0)
        if self._is_open:
            self._events.put(event)

    def start(self, folder: str, header: Event) -> None:
        self._thread = threading.Thread(target=self._record, args=[folder, header], daemon=True)
        self._thread.start()

    def close(self, seconds: float) -> None:
        """Blocks until all is written, or the time is up."""
        self._is_open = False
        self._events.put(None)
        if self._thread:
            self._thread.join(seconds)

    def _record(self, folder: str, header: Event) -> None:
        name = time.strftime(f"%Y%m%dT%H%M%SZ-{os.getpid()}.transcript", time.gmtime())
        try:
            path = os.path.join(private_folder(folder), name)
            log.info("recording", path=path)
            with open(open_private(path, os.O_WRONLY | os.O_EXCL), "wb") as file:
                room = MAX_FILE - len(_FULL) - file.write(lines.TITLE + lines.render(header))
                redactor = Redactor()
                while event := self._events.get():
                    self._taken += _weight(event)
                    line = lines.render(redactor.clean(event))
                    if len(line) > room:
                        file.write(_FULL)
                        raise OSError(f"the file has reached its limit of {MAX_FILE:,} bytes")
                    room -= file.write(line)
                    if self._events.empty():
                        file.flush()
        except Exception as error:
            log.warning("recording stopped", folder=folder, cause=describe(error))
        self._is_open = False
        self._events = queue.SimpleQueue()


def _weight(event: Event) -> int:
    return len(event.text) + _OVERHEAD
