"""The ledger's SQLite file. Everything here blocks, and serves one thread at a time.

Each write gives its rows the next revision, so a process learns what the others have done by
reading the rows beyond the last revision that it saw.
"""

import contextlib
import json
import os
import sqlite3
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import structlog

from ec2gahp.failures import describe
from ec2gahp.files import open_private, private_folder
from ec2gahp.ledger.records import KeyPair, Launch, Record, Stop, better
from ec2gahp.model import Account

VERSION = 1
FILE_NAME = "ledger.sqlite3"

_BUSY_SECONDS = 3.0
_KINDS: dict[str, type[Record]] = {"launch": Launch, "stop": Stop, "key pair": KeyPair}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}
_SCHEMA = (
    # `account` and `name` are JSON, since paths and tokens need not be UTF-8.
    """CREATE TABLE records (
        account TEXT NOT NULL, name TEXT NOT NULL, kind TEXT NOT NULL, facts TEXT NOT NULL,
        revision INTEGER NOT NULL, PRIMARY KEY (account, name))""",
    "CREATE INDEX by_revision ON records (revision)",
    "CREATE TABLE revision (latest INTEGER NOT NULL)",
    "INSERT INTO revision VALUES (0)",
    f"PRAGMA user_version = {VERSION}",
)
# One statement for all rows: every step of a statement has to wait for the interpreter's lock.
_WRITE = """INSERT OR REPLACE INTO records SELECT json_extract(value, '$[0]'),
    json_extract(value, '$[1]'), json_extract(value, '$[2]'), json_extract(value, '$[3]'), ?
    FROM json_each(?)"""
_DELETE = """DELETE FROM records WHERE revision <= ? AND (account, name) IN
    (SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(?))"""

Key = tuple[Account, str]
log = structlog.get_logger()


class Unavailable(Exception):
    """Nothing was read or written."""


class _Corrupt(Exception):
    pass


@dataclass
class News:
    records: dict[Key, Record] = field(default_factory=dict)  # what other processes wrote
    is_whole: bool = False  # the file was opened anew, and these are all its records


class Store(Protocol):
    def exchange(self, writes: Mapping[Key, Record], deletions: Sequence[Key]) -> News:
        """Commit, and tell what is new. Raises Unavailable."""


class SqliteStore:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._connection: sqlite3.Connection | None = None
        self._seen = 0
        self._inode = 0
        self.path = os.path.join(folder, FILE_NAME)

    def exchange(self, writes: Mapping[Key, Record], deletions: Sequence[Key]) -> News:
        try:
            if self._connection:
                # Whatever went wrong, a fresh look decides: the file may have been replaced.
                with contextlib.suppress(_Corrupt, sqlite3.Error, OSError):
                    if os.stat(self.path).st_ino == self._inode:
                        return self._transact(self._connection, writes, deletions)
            try:
                return self._open_and_transact(writes, deletions)
            except _Corrupt as cause:
                self._set_aside(cause)
                return self._open_and_transact(writes, deletions)
        except (_Corrupt, sqlite3.Error, OSError, ValueError) as error:
            self.close()
            raise Unavailable(f"{self.path}: {describe(error)}") from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _open_and_transact(self, writes: Mapping[Key, Record], deletions: Sequence[Key]) -> News:
        self.close()
        self._seen = 0
        try:
            self._connection = self._open()
            self._prepare(self._connection)
            news = self._transact(self._connection, writes, deletions)
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            broken = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            if broken or "no such table" in str(error):
                raise _Corrupt(str(error)) from None
            raise
        news.is_whole = True
        return news

    def _open(self) -> sqlite3.Connection:
        self.path = os.path.join(private_folder(self._folder), FILE_NAME)
        os.close(open_private(self.path, os.O_RDONLY))
        self._inode = os.stat(self.path).st_ino
        return sqlite3.connect(
            self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _prepare(self, connection: sqlite3.Connection) -> None:
        # Not a write-ahead log, which breaks in a home folder that several hosts mount.
        connection.execute("PRAGMA journal_mode = TRUNCATE")
        if _version(connection) == 0:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                for statement in _SCHEMA if _version(connection) == 0 else ():
                    connection.execute(statement)
        if (version := _version(connection)) != VERSION:
            raise OSError(f"its format {version} is from a later release")

    def _transact(
        self, connection: sqlite3.Connection, writes: Mapping[Key, Record], deletions: Sequence[Key]
    ) -> News:
        with connection:
            connection.execute("BEGIN IMMEDIATE" if writes or deletions else "BEGIN")
            latest = _latest(connection)
            news = self._read(connection) if latest > self._seen else {}
            if writes:
                latest += 1
                rows = [_row(key, better(r, news.get(key, r))) for key, r in writes.items()]
                connection.execute(_WRITE, (latest, json.dumps(rows)))
                connection.execute("UPDATE revision SET latest = ?", (latest,))
            if deletions:
                keys = [[json.dumps(part) for part in key] for key in deletions]
                connection.execute(_DELETE, (self._seen, json.dumps(keys)))
        self._seen = latest
        return News(news)

    def _read(self, connection: sqlite3.Connection) -> dict[Key, Record]:
        query = "SELECT account, kind, facts FROM records WHERE revision > ?"
        news = {}
        for account, kind, facts in connection.execute(query, (self._seen,)).fetchall():
            try:
                record = _KINDS[kind](**json.loads(facts))
                news[Account(*json.loads(account)), record.name] = record
            except (KeyError, TypeError, ValueError):
                raise _Corrupt("a record is unreadable") from None
        return news

    def _set_aside(self, cause: _Corrupt) -> None:
        self.close()
        if os.stat(self.path).st_ino != self._inode:
            return  # another process was quicker
        folder, name = os.path.split(self.path)
        descriptor, aside = tempfile.mkstemp(dir=folder, prefix=f"{name}.corrupt-")
        os.close(descriptor)
        os.replace(self.path, aside)
        log.warning("ledger corrupt; set aside", path=aside, cause=str(cause))


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _latest(connection: sqlite3.Connection) -> int:
    row = connection.execute("SELECT latest FROM revision").fetchone()
    if row is None or not isinstance(row[0], int):
        raise _Corrupt("its revision is missing")
    return row[0]


def _row(key: Key, record: Record) -> list[str]:
    facts = {name: getattr(record, name) for name in record.__slots__}
    return [json.dumps(key[0]), json.dumps(key[1]), _KIND_NAMES[type(record)], json.dumps(facts)]
