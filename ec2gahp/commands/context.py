"""What handlers work with: the process's services, an account's desk, a request's context."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any

import structlog

from ec2gahp.aws.batch import Batcher
from ec2gahp.aws.gateway import Caller, Gateway
from ec2gahp.failures import describe
from ec2gahp.files import Files
from ec2gahp.ledger.ledger import Book, Ledger
from ec2gahp.ledger.merge import Memory
from ec2gahp.model import Account, Instance, Peer, SpotRequest
from ec2gahp.runtime import Runtime
from ec2gahp.settings import Settings

_MOST_IDS = 1000  # EC2's limit for one call
_MOST_LAUNCHES = 200  # a throttled batch waits for a token an instance, at two a second

log = structlog.get_logger()


@dataclass
class Desk:
    """An account's records, and what this process alone knows of it."""

    book: Book
    instances: Memory[Instance] = field(default_factory=Memory)
    spot_requests: Memory[SpotRequest] = field(default_factory=Memory)
    server_type: str | None = None
    withheld_since: dict[str, float] = field(default_factory=dict)  # by the listing's command
    under_way: dict[str, asyncio.Event] = field(default_factory=dict)  # by the record's name
    keepers: dict[str, "asyncio.Task[None]"] = field(default_factory=dict)  # of owed stops, by id
    # Held from a listing's merge until its result is queued, so that no result overtakes it.
    reporting: asyncio.Lock = field(default_factory=asyncio.Lock)

    def believes_live(self, resource: str) -> bool:
        if (stop := self.book.stop(resource)) and not stop.owed:
            return False
        if launch := self.book.launch_of(resource):
            return launch.ended is None
        return resource in self.instances.live or resource in self.spot_requests.live

    @contextlib.asynccontextmanager
    async def alone_on(self, name: str) -> AsyncIterator[None]:
        """Requests that would write the same record take turns."""
        while name in self.under_way:
            await self.under_way[name].wait()
        done = self.under_way[name] = asyncio.Event()
        try:
            yield
        finally:
            del self.under_way[name]
            done.set()


@dataclass
class Services:
    peer: Peer
    settings: Settings
    runtime: Runtime
    files: Files
    gateway: Gateway
    ledger: Ledger
    id_batches: Batcher[str] = field(default_factory=lambda: Batcher(_MOST_IDS))
    launch_batches: Batcher[list[str]] = field(default_factory=lambda: Batcher(_MOST_LAUNCHES))
    _desks: dict[Account, Desk] = field(default_factory=dict)
    _tasks: set["asyncio.Task[Any]"] = field(default_factory=set)

    @property
    def launcher(self) -> str:
        return self.settings.schedd if self.peer is Peer.GRID_MANAGER else self.peer.value

    def context(self, account: Account) -> "Context":
        book = self.ledger.book(account)
        desk = self._desks.get(book.account) or self._desks.setdefault(book.account, Desk(book))
        return Context(self, desk, self.gateway.caller(account))

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Start a task that nobody need wait for."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("background work failed", cause=describe(error))


@dataclass(frozen=True)
class Context:
    services: Services
    desk: Desk
    caller: Caller

    @property
    def book(self) -> Book:
        return self.desk.book

    @property
    def for_grid_manager(self) -> bool:
        return self.services.peer is Peer.GRID_MANAGER

    def now(self) -> float:
        return self.services.runtime.now()
