"""The ledger as the loop sees it: all records in memory, committed in groups by a thread."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import structlog

from ec2gahp.ledger import records
from ec2gahp.ledger.records import KeyPair, Launch, Record, Stop
from ec2gahp.ledger.store import Key, News, Store, Unavailable
from ec2gahp.model import Account, Peer
from ec2gahp.runtime import Runtime

_DAY = 86_400.0
KEEP_ENDED = _DAY
KEEP_ABANDONED = 30 * _DAY  # open records that no job can be waiting on
MOST_ENDED = 10_000
_PRUNE_EVERY_RECORDS, _PRUNE_EVERY_SECONDS = 1000, 3600.0
_SYNC_SECONDS = 5.0  # a disk that hangs counts as one that fails
_REST_SECONDS = 5.0  # between tries of a store that has failed

R = TypeVar("R", bound=Record)
log = structlog.get_logger()


class Book:
    """One account's records."""

    def __init__(
        self, account: Account, now: Callable[[], float], changed: Callable[[Key], None]
    ) -> None:
        self.account = account
        self.records: dict[str, Record] = {}
        self._launch_names: dict[str, str] = {}  # by the id of an instance or a spot request
        self._now = now
        self._changed = changed

    def launch(self, token: str, spot: bool = False) -> Launch | None:
        return self._get(records.launch_name(token, spot), Launch)

    def launch_of(self, resource: str) -> Launch | None:
        launch = self._get(self._launch_names.get(resource, ""), Launch)
        return launch if launch and resource in (launch.instance, launch.request) else None

    def stop(self, resource: str) -> Stop | None:
        stop = self._get(records.stop_name(resource), Stop)
        return None if stop and stop.called_off else stop

    def key_pair(self, key: str) -> KeyPair | None:
        return self._get(records.key_pair_name(key), KeyPair)

    def all(self, kind: type[R]) -> list[R]:
        return [record for record in self.records.values() if isinstance(record, kind)]

    def put(self, record: Record) -> None:
        """It is committed soon; `Ledger.sync` waits for that."""
        self.hold(replace(record, changed=self._now()))
        self._changed((self.account, record.name))

    def hold(self, record: Record) -> None:
        self.drop(record.name)
        self.records[record.name] = record
        self._launch_names |= dict.fromkeys(_resources(record), record.name)

    def drop(self, name: str) -> None:
        for resource in _resources(self.records.pop(name, None)):
            self._launch_names.pop(resource, None)

    def _get(self, name: str, kind: type[R]) -> R | None:
        record = self.records.get(name)
        return record if isinstance(record, kind) else None


def _resources(record: Record | None) -> Iterator[str]:
    if isinstance(record, Launch):
        yield from filter(None, (record.instance, record.request))


class Ledger:
    def __init__(self, store: Store, runtime: Runtime) -> None:
        self.books: dict[Account, Book] = {}
        self.problem: str | None = None  # why records are in memory only
        self._store = store
        self._runtime = runtime
        self._unsaved: dict[Key, None] = {}
        self._pruned: list[Key] = []
        self._next: asyncio.Task[bool] | None = None
        self._exchanging = asyncio.Lock()
        self._resting_until = 0.0
        self._prune_at_size = 0
        self._prune_at_time = 0.0

    def book(self, account: Account) -> Book:
        account = _anchored(account)
        if account not in self.books:
            self.books[account] = Book(account, self._runtime.now, self._note_change)
        return self.books[account]

    async def sync(self) -> bool:
        """Commit every change so far and learn other processes'. True if it is all on disk."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SYNC_SECONDS):
                return await asyncio.shield(self._schedule())
        return False

    async def flush(self) -> None:
        """Wait for commits that are due, without opening a file that we have not needed."""
        if self._next or self._exchanging.locked():
            await self.sync()

    def _note_change(self, key: Key) -> None:
        self._unsaved[key] = None
        self._schedule()

    def _schedule(self) -> "asyncio.Task[bool]":
        if self._next is None:
            self._next = asyncio.create_task(self._take_turn())
        return self._next

    async def _take_turn(self) -> bool:
        async with self._exchanging:
            self._next = None  # later changes go with the next commit
            self._prune()
            now = asyncio.get_running_loop().time
            if now() < self._resting_until:
                return False
            try:
                while await self._exchange():
                    pass
            except Unavailable as problem:
                if self.problem is None:
                    log.warning("ledger unusable; carrying on in memory", cause=str(problem))
                self.problem, self._resting_until = str(problem), now() + _REST_SECONDS
                return False
            if self.problem:
                log.info("ledger usable again")
            self.problem = None
            return True

    async def _exchange(self) -> bool:
        """True if the file turned out to lack records that we hold."""
        writes = {key: record for key in self._unsaved if (record := self._record(key))}
        deletions = [key for key in self._pruned if key not in writes]
        self._unsaved, self._pruned = {}, []
        try:
            news = await self._runtime.offload(self._store.exchange, writes, deletions)
        except Unavailable:
            self._unsaved |= dict.fromkeys(writes)
            raise
        self._learn(news)
        if not news.is_whole:
            return False
        stored = news.records | writes
        lacking = [key for key, record in self._everything() if stored.get(key) != record]
        self._unsaved |= dict.fromkeys(lacking)
        self._prune_at_size = 0
        return bool(lacking)

    def _learn(self, news: News) -> None:
        for key, theirs in news.records.items():
            ours = self._record(key)
            self.book(key[0]).hold(records.better(ours, theirs) if ours else theirs)

    def _record(self, key: Key) -> Record | None:
        return self.books[key[0]].records.get(key[1]) if key[0] in self.books else None

    def _everything(self) -> Iterator[tuple[Key, Record]]:
        for account, book in self.books.items():
            for name, record in book.records.items():
                yield (account, name), record

    def _prune(self) -> None:
        now = self._runtime.now()
        size = sum(len(book.records) for book in self.books.values())
        if size < self._prune_at_size and now < self._prune_at_time:
            return
        ended = sorted((r.ended, key) for key, r in self._everything() if r.ended is not None)
        surplus = len(ended) - MOST_ENDED
        stale = [key for n, (at, key) in enumerate(ended) if n < surplus or now - at > KEEP_ENDED]
        stale += [key for key, record in self._everything() if _is_abandoned(record, now)]
        for account, name in stale:
            self.books[account].drop(name)
            self._unsaved.pop((account, name), None)
        if self.problem is None:
            self._pruned += stale
        self._prune_at_size = size - len(stale) + _PRUNE_EVERY_RECORDS
        self._prune_at_time = now + _PRUNE_EVERY_SECONDS


def _is_abandoned(record: Record, now: float) -> bool:
    """A job's launch and an owed stop stay however old they are: somebody may be paying."""
    if record.ended is not None or now - record.changed < KEEP_ABANDONED:
        return False
    if isinstance(record, Launch):
        return record.launcher in (Peer.ANNEX.value, Peer.PERSON.value)
    return isinstance(record, KeyPair)


def _anchored(account: Account) -> Account:
    """With absolute paths, since the next process may run in another folder."""
    url, *paths = account
    keep = (os.sep, "FROM INSTANCE")
    return Account(url, *(p if p.startswith(keep) else os.path.abspath(p) for p in paths))
