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


def fetch(inputs: Json) -> None:
    digest = hashlib.sha256()
    past = time.time() - 2  # so that even an instant rewrite counts as a change
    with web.request("GET", inputs["get"]) as reply:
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
    files = ((_text(entry.name), entry.stat()) for entry in os.scandir(SCRATCH) if entry.is_file())
    return {name: (status.st_size, status.st_mtime_ns) for name, status in files}


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def find(path: bytes, name: str) -> Iterator[Tuple[bytes, Json]]:
    """A file, or a folder and all in it. Links to files are followed; other oddities left."""
    status = os.stat(path)
    entry = {"name": name, "mode": status.st_mode & 0o777, "size": status.st_size}  # type: Json
    if stat.S_ISREG(status.st_mode):
        open(path, "rb").close()  # unreadable is the job's fault, not the upload's
        yield path, entry
    elif stat.S_ISDIR(status.st_mode):
        if name:
            yield path, dict(entry, size=None)
        for child in sorted(os.scandir(path), key=lambda child: child.name):
            if child.is_file() or child.is_dir(follow_symlinks=False):
                yield from find(child.path, os.path.join(name, _text(child.name)))


def upload(url: str, found: List[Tuple[bytes, Json]]) -> str:
    """Send the files' contents end to end, and return the checksum."""
    digest = hashlib.sha256()
    sizes = [(path, entry["size"]) for path, entry in found if entry["size"]]

    def body() -> Iterator[bytes]:
        for path, size in sizes:
            with open(path, "rb") as file:
                yield from _chunks(file, size, digest)

    web.put(url, body(), sum(size for _, size in sizes))
    return digest.hexdigest()
