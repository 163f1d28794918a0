"""Send a job's executable, standard input and input files to S3, as bundles.

What is large goes into a bundle of its own, named after its checksum, which all jobs of the owner
share. Only the bucket's expiry removes one, so no cleanup can take it from another job.
"""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from ec2gahp.enhanced import temporary
from ec2gahp.enhanced.attempt import shared_object
from ec2gahp.enhanced.job import Job, Unrunnable
from ec2gahp.enhanced.manifest import MAX_BUNDLE_BYTES, MAX_FILES, Bundle, Entry
from ec2gahp.enhanced.store import Store

CHUNK = 2**20
SHARED_BYTES = 2**18  # less is not worth its calls
MAX_SHARED = 64  # each needs a presigned URL
_YOUNG_SECONDS = 86_400


class Input(NamedTuple):
    path: str
    entry: Entry


class Plan(NamedTuple):
    own: list[Input]
    shared: list[list[Input]]

    @property
    def size(self) -> int:
        return sum(map(_size, (self.own, *self.shared)))


def plan(job: Job) -> Plan:
    """Each large file travels alone, and the small files of one listed folder together."""
    by_name: dict[str, tuple[str, Input]] = {}  # as in the pool, the last of a name wins
    try:
        for transfer in job.inputs:
            for path, entry in _walk(os.path.join(job.iwd, transfer.path), transfer.name):
                mode = 0o755 if entry.name == job.executable else entry.mode
                group = path if (entry.size or 0) >= SHARED_BYTES else transfer.path
                by_name[entry.name] = group, Input(path, entry._replace(mode=mode))
                if len(by_name) > MAX_FILES:
                    raise Unrunnable(f"the inputs are more than the limit of {MAX_FILES} files")
    except OSError as error:
        raise Unrunnable(f"cannot read the input {error.filename}: {error.strerror}") from None
    groups = defaultdict(list)
    for group, each in by_name.values():
        groups[group].append(each)
    ranked = sorted(groups.values(), key=_size, reverse=True)
    shared = [group for group in ranked[:MAX_SHARED] if _size(group) >= SHARED_BYTES]
    whole = Plan([each for group in ranked[len(shared) :] for each in group], shared)
    if whole.size > MAX_BUNDLE_BYTES:
        raise Unrunnable(f"the inputs take {whole.size} bytes, and the limit is {MAX_BUNDLE_BYTES}")
    return whole


async def send(remote: Store, inputs: Plan, owner: str, distrust: bool) -> list[tuple[str, Bundle]]:
    """Returns each bundle with its object. With `distrust`, nothing in S3 is used again."""
    sent = [await _upload(remote, inputs.own, lambda _: "inputs")]
    for group in inputs.shared:
        bundle = _read(group, lambda _: None)  # neither a name nor a date proves a file unchanged
        what = shared_object(owner, bundle.sha256)
        with temporary.turn(what):
            if not distrust and await _is_there(remote, what, bundle.size):
                sent.append((what, bundle))
            else:
                sent.append(await _upload(remote, group, lambda sum_: shared_object(owner, sum_)))
    return sent


async def _is_there(remote: Store, what: str, size: int) -> bool:
    """An old one is made young, or it could expire while the job waits for its instance."""
    found = await remote.find(what)
    if not found or found.size != size:
        return False
    return found.age < _YOUNG_SECONDS or await remote.refresh(what, size)


async def _upload(
    remote: Store, group: list[Input], name: Callable[[str], str]
) -> tuple[str, Bundle]:
    """From a copy, so that the checksum is that of the bytes sent, even if a file changes."""
    with temporary.spill_file() as (file, path):
        bundle = _read(group, file.write)
        file.flush()
        await remote.upload(name(bundle.sha256), path, bundle.size)
    return name(bundle.sha256), bundle


def _read(group: list[Input], write: Callable[[bytes], object]) -> Bundle:
    digest = hashlib.sha256()
    for path, entry in group:
        for chunk in _content(path, entry.size) if entry.size is not None else ():
            digest.update(chunk)
            write(chunk)
    return Bundle([entry for _, entry in group], digest.hexdigest())


def _content(path: str, size: int) -> Iterator[bytes]:
    try:
        with open(path, "rb") as source:
            yield from chunks(source, size)
    except EOFError:
        raise Unrunnable(f"the input {path} shrank while it was being read") from None
    except OSError as error:
        raise Unrunnable(f"cannot read the input {path}: {error.strerror}") from None


def chunks(source: BinaryIO, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, a little at a time."""
    while size:
        if not (chunk := source.read(min(size, CHUNK))):
            raise EOFError
        size -= len(chunk)
        yield chunk


def _size(group: list[Input]) -> int:
    return sum(entry.size or 0 for _, entry in group)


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
