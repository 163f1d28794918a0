"""Put an instance's outputs where the job wants them, and nowhere else.

A destination has two parts. Its *base* comes from the job's ad and is trusted, links and all.
Its *tail* comes from the instance: it is checked against the job's list, and follows no link.

Every file is first written beside its destination, and none is renamed into place until all are
whole. The temporary names repeat, so a second delivery sweeps up after one that was killed.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from ec2gahp.enhanced.inputs import chunks
from ec2gahp.enhanced.job import Job
from ec2gahp.enhanced.manifest import BadReport, Bundle, Entry


class Undeliverable(Exception):
    """Something on this side is in the way. Once it is mended, the same result can be delivered."""


class Place(NamedTuple):
    base: str
    tail: list[str]

    @property
    def path(self) -> str:
        return os.path.join(self.base, *self.tail)


def deliver(job: Job, bundle: Bundle, source: BinaryIO, label: str) -> None:
    """`label` sets this job's temporary files apart from those of others in the same folder."""
    places = [_place(job, entry.name) for entry in bundle.files]
    digest = hashlib.sha256()
    staged: dict[str, str] = {}
    try:
        for number, (entry, place) in enumerate(zip(bundle.files, places, strict=True)):
            path = place.path
            content = _digested(chunks(source, entry.size or 0), digest)
            _make_way(place, entry)
            if path == os.devnull or entry.size is None:
                for _ in content:
                    pass
                continue
            temporary = os.path.join(os.path.dirname(path), f".ec2gahp-{label}-{number}")
            staged[temporary] = path
            _write(temporary, content, entry.mode)
        if digest.hexdigest() != bundle.sha256:
            raise EOFError
        for temporary, path in staged.items():
            os.replace(temporary, path)
    except EOFError:
        raise BadReport("the outputs in S3 do not match their checksum") from None
    except OSError as error:
        raise Undeliverable(f"cannot write {path}: {error.strerror}") from None
    finally:
        for temporary in staged:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _place(job: Job, name: str) -> Place:
    if name in job.streams:
        stream = job.streams[name]
        return Place(_resolve(job, job.remaps.get(stream, stream)), [])
    if job.outputs is None:
        expected = "/" not in name
    else:
        expected = any(not item.name or _within(name, item.name) for item in job.outputs)
    if not expected:
        raise BadReport(f"{name!a} is not among the job's outputs")
    place = _remapped(job, name.split("/"))
    named = not place.tail or any(item.name == name for item in job.outputs or ())
    if not named and os.path.realpath(place.path) in map(os.path.realpath, job.protected):
        raise Undeliverable(f"the output {name} would replace {place.path}")
    return place


def _within(name: str, folder: str) -> bool:
    return name == folder or name.startswith(f"{folder}/")


def _remapped(job: Job, parts: list[str]) -> Place:
    """The remap of the name itself, or else of the nearest folder above it."""
    for length in range(len(parts), 0, -1):
        if target := job.remaps.get("/".join(parts[:length])):
            base = _resolve(job, target)
            if base == os.devnull:
                return Place(base, [])
            return Place(base, parts[length - 1 :] if target.endswith("/") else parts[length:])
    return Place(_resolve(job, "."), parts)


def _resolve(job: Job, path: str) -> str:
    return os.path.realpath(os.path.join(job.iwd, path))


def _make_way(place: Place, entry: Entry) -> None:
    """Create the folders of the tail. Those above the base are the user's to create."""
    if place.path == os.devnull:
        return
    is_folder = entry.size is None
    for length in range(1 if place.tail else 0, len(place.tail) + is_folder):
        folder = os.path.join(place.base, *place.tail[:length])
        if os.path.islink(folder):
            raise Undeliverable(f"the link {folder} is where the job made a folder")
        if not os.path.isdir(folder):
            os.mkdir(folder)
    path = place.path
    if not is_folder and os.path.exists(path) and not os.path.isfile(path):
        raise Undeliverable(f"cannot write {path}: something other than a file is there")


def _digested(content: Iterable[bytes], digest: "hashlib._Hash") -> Iterable[bytes]:
    for chunk in content:
        digest.update(chunk)
        yield chunk


def _write(path: str, content: Iterable[bytes], mode: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o755 | 0o600)
    with open(descriptor, "wb") as file:
        file.writelines(content)
        file.flush()
        os.fsync(descriptor)  # the only other copy is deleted next
