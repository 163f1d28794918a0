"""Unpack the inputs and stream the outputs. Paths are bytes, since the locale may be ASCII."""
# ruff: noqa: UP006, UP035

import hashlib
import os
import stat
import time
from typing import Any, Dict, Iterator, List, Tuple

from . import pulse, web

SCRATCH = b"scratch"
CHUNK = 1 << 20
Json = Dict[str, Any]
Found = Tuple[bytes, Json]  # an output's path, and its entry in the report


class Unfit(Exception):
    """Something is wrong with the job, so another instance would fare no better."""


def raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def in_scratch(name: str) -> bytes:
    return os.path.join(SCRATCH, raw(name))


def _chunks(source: Any, size: int, digest: Any) -> Iterator[bytes]:
    while size:
        chunk = source.read(min(size, CHUNK))
        if not chunk:
            raise web.Damaged("the data ended early")
        pulse.beat()
        digest.update(chunk)
        size -= len(chunk)
        yield chunk


def fetch(inputs: Json, url: str) -> None:
    digest = hashlib.sha256()
    past = time.time() - 2  # so that even an instant rewrite counts as a change
    with web.request("GET", url) as reply:
        for entry in inputs["files"]:
            path = in_scratch(entry["name"])
            if entry["size"] is None:
                os.makedirs(path, exist_ok=True)
                continue
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.writelines(_chunks(reply, entry["size"], digest))
            os.chmod(path, entry["mode"] | 0o600)
            os.utime(path, (past, past))
    if digest.hexdigest() != inputs["sha256"]:
        raise web.Damaged("the checksum differs")


def stamps() -> Dict[str, Tuple[int, int]]:
    """The size and age of each file at the top of the scratch folder."""
    entries = (entry for entry in os.scandir(SCRATCH) if os.path.isfile(entry.path))
    files = ((_text(entry.name), entry.stat()) for entry in entries)
    return {name: (status.st_size, status.st_mtime_ns) for name, status in files}


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def find(path: bytes, name: str, missing: List[str]) -> Iterator[Found]:
    """A file, or a folder and all in it. What cannot be sent is added to `missing`."""
    try:
        status = os.stat(path)
        entry = {"name": name, "mode": status.st_mode & 0o777, "size": status.st_size}  # type: Json
        if stat.S_ISREG(status.st_mode):
            open(path, "rb").close()  # unreadable is the job's fault, not the upload's
            yield path, entry
        elif stat.S_ISDIR(status.st_mode):
            if name:
                yield path, dict(entry, size=None)
            for child in sorted(os.scandir(path), key=lambda child: child.name):
                if child.is_symlink() and os.path.isdir(child.path):
                    missing.append(_shown(child.path) + ": it is a link to a folder")
                else:
                    yield from find(child.path, os.path.join(name, _text(child.name)), missing)
        elif not stat.S_ISSOCK(status.st_mode):  # the pool too leaves sockets behind
            missing.append(_shown(path) + ": it is neither a file nor a folder")
    except OSError as error:
        missing.append(f"{_shown(path)}: {error.strerror}")


def _shown(path: bytes) -> str:
    return _text(path[len(SCRATCH) + 1 :] if path.startswith(SCRATCH) else path)


def upload(url: str, found: List[Found]) -> str:
    """Send the files' contents end to end, and return the checksum."""
    digest = hashlib.sha256()
    sizes = [(path, entry["size"]) for path, entry in found if entry["size"]]

    def body() -> Iterator[bytes]:
        for path, size in sizes:
            with open(path, "rb") as file:
                yield from _chunks(file, size, digest)

    web.put(url, body(), sum(size for _, size in sizes))
    return digest.hexdigest()
