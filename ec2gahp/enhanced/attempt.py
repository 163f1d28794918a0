"""One attempt at a job, and the names of all that it makes.

Every translation makes a new attempt, so none meets another's leftovers. Its name is a digest of
the job's global id and the time, which lets cleanup find the job's earlier attempts too: those of
a router that was killed before it had submitted them.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ec2gahp.enhanced.ads import Ad, Value
from ec2gahp.model import Account

KEY_PREFIX = "ec2gahp/"
URL_SECONDS = 7 * 86_400  # the longest that AWS honours a signature

_FOLDER_PREFIX = "ec2gahp-attempt-"


@dataclass(frozen=True, slots=True)
class Attempt:
    account: Account
    bucket: str
    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f]{24}-[0-9]{13}", self.name):
            raise ValueError(f"{self.name!r} is not the name of an attempt")

    @classmethod
    def new(cls, account: Account, bucket: str, source: Ad) -> "Attempt":
        digest = hashlib.sha256(os.fsencode(source.string("GlobalJobId"))).hexdigest()
        return cls(account, bucket, f"{digest[:24]}-{time.time_ns() // 10**6:013}")

    @classmethod
    def of(cls, routed: Ad) -> "Attempt":
        url = routed.string("GridResource").removeprefix("ec2 ")
        keys = routed.string("EC2AccessKeyId"), routed.string("EC2SecretAccessKey")
        return cls(Account(url, *keys), routed.string("EC2Bucket"), routed.string("EC2Attempt"))

    def attributes(self) -> dict[str, Value]:
        """What `of` reads back, so that a job in flight does not depend on its route's settings."""
        return {
            "GridResource": f"ec2 {self.account.url}",
            "EC2AccessKeyId": self.account.access_key_file,
            "EC2SecretAccessKey": self.account.secret_key_file,
            "EC2Bucket": self.bucket,
            "EC2Attempt": self.name,
        }

    @property
    def job(self) -> str:
        return self.name.partition("-")[0]

    @property
    def queue(self) -> str:
        return f"ec2gahp-{self.name}"

    def key(self, what: str) -> str:
        return f"{KEY_PREFIX}{self.name}/{what}"


def _temporary_root() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often memory, and lost at a reboot


@contextlib.contextmanager
def spill_file() -> Iterator[tuple[BinaryIO, str]]:
    """Disk space for a bundle, and a path to it. It has no name, so a kill leaves nothing."""
    with tempfile.TemporaryFile(dir=_temporary_root()) as file:
        yield file, f"/proc/self/fd/{file.fileno()}"


def new_private_folder() -> Path:
    """For the attempt's presigned URLs: in a job ad, every user of the schedd could read them."""
    return Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_temporary_root()))


def remove_private_folder(folder: Path) -> None:
    if folder.name.startswith(_FOLDER_PREFIX):
        shutil.rmtree(folder, ignore_errors=True)


def prune_private_folders() -> None:
    for folder in Path(_temporary_root()).glob(f"{_FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and status.st_mtime < time.time() - 2 * URL_SECONDS:
                remove_private_folder(folder)
