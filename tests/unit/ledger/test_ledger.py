"""The ledger on real files. Each Ledger stands for one process."""

import contextlib
import os
import sqlite3
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from ec2gahp.ledger import ledger as module
from ec2gahp.ledger.ledger import Ledger
from ec2gahp.ledger.records import KeyPair, Launch, Stop
from ec2gahp.ledger.store import FILE_NAME, SqliteStore
from ec2gahp.model import Account
from ec2gahp.runtime import Runtime

ACCOUNT = Account("https://ec2.example/", "/keys/\udcff a", "/keys/s")
LAUNCH = Launch(token="t \udcff'", call_token="t", launcher="schedd", began=1)
STOP = Stop(id="i-1", began=1)


class Clock(Runtime):
    time = 1000.0

    def now(self):
        self.time += 0.001
        return self.time


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def process(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(module, "_REST_SECONDS", 0)

    async def start(*records, folder=tmp_path / "state"):
        ledger = Ledger(SqliteStore(str(folder)), clock)
        for record in records:
            ledger.book(ACCOUNT).put(record)
        await ledger.sync()
        return ledger

    return start


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / FILE_NAME


def held(ledger):
    return {replace(record, changed=0) for record in ledger.book(ACCOUNT).records.values()}


async def test_records_outlive_the_process_in_a_private_file(process, file):
    records = {LAUNCH, STOP, KeyPair(key="k", began=1)}
    await process(*records)
    assert held(await process()) == records
    assert {stat.S_IMODE(path.stat().st_mode) for path in file.parent.iterdir()} == {0o600}
    assert stat.S_IMODE(file.parent.stat().st_mode) == 0o700


async def test_overlapping_processes_learn_from_each_other_and_never_forget_an_id(process):
    old, new = await process(LAUNCH), await process()
    found = replace(LAUNCH, instance="i-1")
    old.book(ACCOUNT).put(found)
    assert await old.sync()
    new.book(ACCOUNT).put(replace(LAUNCH, doubt_until=5))
    new.book(ACCOUNT).put(STOP)
    assert await new.sync()
    assert await old.sync()
    assert held(old) == held(new) == held(await process()) == {found, STOP}
    assert new.book(ACCOUNT).launch_of("i-1").token == LAUNCH.token


def overwrite(file):
    file.write_bytes(b"not a database, " * 100)


def spoil_a_record(file):
    with contextlib.closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE records SET facts = '{', revision = 99")
        connection.execute("UPDATE revision SET latest = 99")


def cut_short(file):
    os.truncate(file, 5000)


@pytest.mark.parametrize("spoil", [overwrite, spoil_a_record, cut_short])
async def test_a_corrupt_file_is_set_aside_and_what_is_in_memory_is_saved_anew(
    process, file, spoil
):
    ledger = await process(LAUNCH)
    spoil(file)
    spoiled = file.read_bytes()
    ledger.book(ACCOUNT).put(STOP)
    assert await ledger.sync()
    assert [path.read_bytes() for path in file.parent.glob("*.corrupt-*")] == [spoiled]
    assert held(await process()) == {LAUNCH, STOP}


async def test_a_deleted_file_is_made_again(process, file):
    ledger = await process(LAUNCH)
    file.unlink()
    assert await ledger.sync()
    assert held(await process()) == {LAUNCH}


async def test_without_a_folder_it_carries_on_in_memory_and_catches_up(process, tmp_path):
    (tmp_path / "state").write_text("in the way")
    ledger = await process(STOP)
    assert not await ledger.sync()
    assert held(ledger) == {STOP}
    (tmp_path / "state").unlink()
    assert await ledger.sync()
    assert held(await process()) == {STOP}


async def test_a_later_releases_file_is_left_alone(process, file):
    await process(LAUNCH)
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = file.read_bytes()
    ledger = await process(STOP)
    assert "later release" in ledger.problem
    assert file.read_bytes() == before


async def test_in_a_shared_folder_each_user_has_a_private_one(process, tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state").chmod(0o1777)
    await process(STOP)
    assert (tmp_path / "state" / f"user-{os.geteuid()}" / FILE_NAME).exists()


async def test_history_is_pruned_but_what_may_cost_money_stays(process, clock):
    by_hand = replace(LAUNCH, token="h", launcher="hand")
    await process(LAUNCH, STOP, by_hand, Stop(id="i-2", began=1, ended=clock.time))
    clock.time += 31 * 86_400
    assert await (await process()).sync()
    clock.time = 1000.0
    assert held(await process()) == {LAUNCH, STOP}


async def test_history_is_bounded_in_size(process, monkeypatch):
    monkeypatch.setattr(module, "MOST_ENDED", 10)
    ledger = await process(*(Stop(id=f"i-{n}", began=1, ended=n) for n in range(1500)))
    assert {record.ended for record in held(ledger)} == set(range(1490, 1500))


async def test_format_1_opens_whole(process, file):
    file.parent.mkdir()
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript((Path(__file__).parent / "version-1.sql").read_text())
    book = (await process()).book(Account("https://ec2.example/", "/keys/a", "/keys/s"))
    member, spot = book.launch("job-1"), book.launch("job-2", spot=True)
    assert (member.call_token, member.index, member.in_doubt) == ("batch-1", 3, True)
    assert (spot.request, spot.instance, spot.generation) == ("sir-1", "i-2", 1)
    assert book.stop("i-2").owed
    assert book.key_pair("key 1").ended is None
