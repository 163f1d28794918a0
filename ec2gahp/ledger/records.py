"""What the ledger holds. The field names are the stored format: see `store.VERSION`.

Times are seconds since 1970. A record with `ended` set is history, kept only for a while.
"""

from dataclasses import dataclass
from typing import TypeAlias

from ec2gahp.model import CONSISTENCY_WINDOW

GOING = ("shutting-down", "terminated")  # states from which an instance never returns


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """An instance or a spot request that we asked for."""

    token: str  # the job's
    call_token: str  # what EC2 was given: the job's, a generation of it, or a batch's
    launcher: str  # a schedd, "annex" or "hand"
    began: float
    spot: bool = False
    generation: int = 0
    index: int | None = None  # its place in a batch
    sibling: int = 0  # counts the further instances of a launch that asked for several
    type: str | None = None
    key: str | None = None  # the key pair's name
    key_is_unique: bool = False  # so it identifies the instance where tokens do not
    request: str | None = None
    instance: str | None = None
    state: str = "pending"  # the instance's, as last known
    unheard: bool = False  # a listing found the instance, and its job has yet to hear of it
    doubt_until: float | None = None  # it may have happened, and EC2 would show it by then
    ended: float | None = None
    changed: float = 0

    @property
    def name(self) -> str:
        return launch_name(self.token, self.spot) + (f" {self.sibling}" if self.sibling else "")

    @property
    def found(self) -> bool:
        return bool(self.instance or self.request)

    @property
    def in_doubt(self) -> bool:
        return self.doubt_until is not None and not self.found and self.ended is None


@dataclass(frozen=True, slots=True, kw_only=True)
class Stop:
    """The end of an instance or a spot request: owed, or lately confirmed."""

    id: str
    began: float
    spot: bool = False
    refused: bool = False  # EC2's last answer was one that only a person can mend
    called_off: bool = False  # the job was told that it failed; the record says nothing more
    state: str | None = None  # what EC2's confirmation called it; None if it is gone altogether
    shown: bool = False  # a listing has shown the spot request ended, too
    told: bool = False  # the grid manager has heard that nothing is left of it
    ended: float | None = None
    changed: float = 0

    @property
    def name(self) -> str:
        return stop_name(self.id)

    @property
    def owed(self) -> bool:
        return self.ended is None

    def is_fresh(self, now: float) -> bool:
        """Whether listings may still lag behind its confirmation."""
        return self.ended is not None and now - self.ended < CONSISTENCY_WINDOW


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyPair:
    """A key pair that may exist although its private key was never saved."""

    key: str
    began: float
    file: str | None = None  # where the grid manager wants that key
    ended: float | None = None
    changed: float = 0

    @property
    def name(self) -> str:
        return key_pair_name(self.key)


Record: TypeAlias = Launch | Stop | KeyPair


def launch_name(token: str, spot: bool) -> str:
    return f"{'spot' if spot else 'launch'} {token}"


def stop_name(resource: str) -> str:
    return f"stop {resource}"


def key_pair_name(key: str) -> str:
    return f"key {key}"


def better(ours: Record, theirs: Record) -> Record:
    """Of two processes' versions of a record, the later one, unless it knows less."""

    def rank(record: Record) -> tuple[float, ...]:
        if isinstance(record, Launch):
            return (record.generation, record.found, bool(record.instance), record.changed)
        return (record.changed,)

    return max(ours, theirs, key=rank)
