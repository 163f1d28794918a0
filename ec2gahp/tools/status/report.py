"""What `status` has found. The field names are those of `--json`; spans are in seconds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

VERSION = 1

JOB_ID = re.compile(r"([0-9]{1,10})(?:\.([0-9]{1,10}))?")
RUNNING, SILENT, ENDED, DIED = "running", "silent", "ended", "died"


@dataclass(kw_only=True)
class Entry:
    owner: str
    url: str
    access_key_file: str
    state: str

    @property
    def account(self) -> tuple[str, str, str]:
        return self.owner, self.url, self.access_key_file


@dataclass(kw_only=True)
class Row(Entry):
    age: float
    id: str | None = None  # an instance's or a spot request's
    job: str | None = None
    routed_from: str | None = None  # the job that EC2 Enhanced runs with it
    token: str | None = None
    type: str | None = None
    place: str | None = None
    spot: bool = False
    launcher: str | None = None  # if it is not this schedd
    orphan: bool = False  # this schedd's, and no job has it
    problem: str | None = None
    code: str | None = None
    next_attempt: float | None = None

    def is_of(self, job: str) -> bool:
        """`job` is a cluster's or a job's id."""
        return any(f"{own}.".startswith(f"{job}.") for own in (self.job, self.routed_from))


@dataclass(kw_only=True)
class Server(Entry):
    client: str
    host: str
    pid: int
    release: str
    age: float
    last_contact: float | None  # ago
    ledger_problem: str | None
    calls: dict[str, int]
    retries: dict[str, int]
    failures: dict[str, int]


@dataclass(kw_only=True)
class User:
    owner: str
    ledger: str | None
    ledger_usable: bool


@dataclass(kw_only=True)
class Report:
    version: int = VERSION
    time: float
    users: list[User] = field(default_factory=list)
    instances: list[Row] = field(default_factory=list)
    waiting: list[Row] = field(default_factory=list)
    stops: list[Row] = field(default_factory=list)
    inactive: list[Row] = field(default_factory=list)  # jobs that neither have nor want one
    servers: list[Server] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def tables(self) -> tuple[list[Row], ...]:
        return self.instances, self.waiting, self.stops, self.inactive

    def rows(self) -> Iterator[Row]:
        return (row for table in self.tables for row in table)

    def add(self, owner: str, other: "Report") -> None:
        """Whatever a user's process says, it is about that user."""
        entries: list[User | Entry] = [*other.users, *other.rows(), *other.servers]
        for entry in entries:
            entry.owner = owner
        for ours, theirs in zip(self.tables, other.tables, strict=True):
            ours += theirs
        self.users += other.users[:1]
        self.servers += other.servers
        self.errors += [f"{owner}: {error}" for error in other.errors]

    def narrow(self, jobs: Sequence[str]) -> list[str]:
        """Keep only these jobs and their accounts' servers. Returns those that are not there."""
        for table in self.tables:
            table[:] = [row for row in table if any(map(row.is_of, jobs))]
        accounts = {row.account for row in self.rows()}
        self.servers = [server for server in self.servers if server.account in accounts]
        return [job for job in jobs if not any(row.is_of(job) for row in self.rows())]


def job_order(row: Row) -> tuple[bool, int, int]:
    match = JOB_ID.fullmatch(row.job or "")
    return (False, int(match[1]), int(match[2] or 0)) if match else (True, 0, 0)
