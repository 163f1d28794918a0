"""A look at the ledger that creates nothing, and sets nothing aside."""

import contextlib
import os
import sqlite3
from pathlib import Path
from typing import NoReturn

from ec2gahp.failures import describe
from ec2gahp.files import is_private
from ec2gahp.ledger.ledger import Book
from ec2gahp.ledger.store import FILE_NAME, SqliteStore, Unavailable
from ec2gahp.model import Account


class _ExistingStore(SqliteStore):
    def _open(self) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{Path(self.path).as_uri()}?mode=rw", uri=True, isolation_level=None
        )

    def _set_aside(self, cause: Exception) -> NoReturn:
        raise OSError(f"it is corrupt ({cause})")


def ledger_path(state_dir: str) -> str:
    """Where this user's servers keep the ledger, or will."""
    with contextlib.suppress(OSError):
        if not is_private(os.stat(state_dir)):
            return os.path.join(state_dir, f"user-{os.geteuid()}", FILE_NAME)
    return os.path.join(state_dir, FILE_NAME)


def read_books(path: str) -> list[Book] | None:
    """Each account's records, or None if there is no ledger yet. Raises Unavailable."""
    try:
        if os.stat(path).st_size == 0:
            return None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Unavailable(f"{path}: {error.strerror or describe(error)}") from None
    with contextlib.closing(_ExistingStore(os.path.dirname(path))) as store:
        records = store.exchange({}, []).records
    books: dict[Account, Book] = {}
    for (account, _), record in records.items():
        books.setdefault(account, Book(account, lambda: 0, lambda _: None)).hold(record)
    return list(books.values())
