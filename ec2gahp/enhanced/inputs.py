"""Pack a job's executable, standard input and input files into a bundle."""

import hashlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from ec2gahp.enhanced.job import Job, Unrunnable
from ec2gahp.enhanced.manifest import MAX_BUNDLE_BYTES, MAX_FILES, Bundle, Entry

CHUNK = 2**20


def pack(job: Job, target: BinaryIO) -> Bundle:
    digest = hashlib.sha256()
    try:
        found = _survey(job)
        for path, entry in found:
            if entry.size is not None:
                with open(path, "rb") as source:
                    for chunk in chunks(source, entry.size):
                        digest.update(chunk)
                        target.write(chunk)
        target.flush()
    except EOFError:
        raise Unrunnable(f"the input {path} shrank while it was being read") from None
    except OSError as error:
        what = f"read the input {error.filename}" if error.filename else "pack the inputs"
        raise Unrunnable(f"cannot {what}: {error.strerror}") from None
    return Bundle([entry for _, entry in found], digest.hexdigest())


def chunks(source: BinaryIO, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, a little at a time."""
    while size:
        if not (chunk := source.read(min(size, CHUNK))):
            raise EOFError
        size -= len(chunk)
        yield chunk


def _survey(job: Job) -> list[tuple[str, Entry]]:
    by_name: dict[str, tuple[str, Entry]] = {}  # as in the pool, the last of a name wins
    for transfer in job.inputs:
        for path, entry in _walk(os.path.join(job.iwd, transfer.path), transfer.name):
            mode = 0o755 if entry.name == job.executable else entry.mode
            by_name[entry.name] = path, entry._replace(mode=mode)
            if len(by_name) > MAX_FILES:
                raise Unrunnable(f"the inputs are more than the limit of {MAX_FILES} files")
    size = sum(entry.size or 0 for _, entry in by_name.values())
    if size > MAX_BUNDLE_BYTES:
        raise Unrunnable(f"the inputs take {size} bytes, and the limit is {MAX_BUNDLE_BYTES}")
    return list(by_name.values())


def _walk(path: str, name: str) -> Iterator[tuple[str, Entry]]:
    status = os.stat(path)
    mode = status.st_mode & 0o777
    if stat.S_ISREG(status.st_mode):
        yield path, Entry(name, mode, status.st_size)
        return
    if not stat.S_ISDIR(status.st_mode):
        raise Unrunnable(f"the input {path} is neither a file nor a folder")
    if name:
        yield path, Entry(name, mode, None)
    for child in sorted(os.scandir(path), key=lambda child: child.name):
        if child.is_symlink() and child.is_dir():
            raise Unrunnable(f"the input {child.path} is a link to a folder")
        yield from _walk(child.path, os.path.join(name, child.name))
