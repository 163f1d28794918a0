"""Audits of what real servers launched, with a script in the place of condor_q."""

import contextlib
import json
import os
import time

import pytest

from ec2gahp import settings
from ec2gahp.ledger.records import Launch
from ec2gahp.ledger.states import LaunchState
from ec2gahp.ledger.store import SqliteStore
from ec2gahp.model import Account
from ec2gahp.runtime import Runtime
from ec2gahp.sandbox import IMAGE, Sandbox
from ec2gahp.tools.audit import queue
from tests.gahp import GRID_MANAGER, until

pytestmark = pytest.mark.timeout(400)  # each starts several processes

END = ("--terminate", "--yes", "--min-age", "0")
RUNNING, REMOVED, HELD = 2, 3, 5


class CondorQ:
    def __init__(self, folder):
        self.path = folder / "condor_q"
        self.runs("true")

    def runs(self, script):
        self.path.write_text(f"#!/bin/sh\n{script}\n")
        self.path.chmod(0o755)

    def shows(self, *ads):
        ads = [{"ClusterId": n, "ProcId": 0, "JobStatus": RUNNING} | ad for n, ad in enumerate(ads)]
        self.runs(f"echo '{json.dumps(ads)}'")


@pytest.fixture(autouse=True)
def condor_q(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return CondorQ(tmp_path)


@pytest.fixture
async def manager(spawn, box):
    return await spawn(box.url, *GRID_MANAGER)


@pytest.fixture
def audit(tool):
    def run(*words, **options):
        done = tool("audit", "--json", *words, **options)
        report = json.loads(done.stdout)
        return report | {
            "status": done.returncode,
            "by id": {f["id"]: f for f in report["findings"]},
        }

    return run


async def start(gahp, token):
    [instance] = await gahp.ok("EC2_VM_START", image=IMAGE, token=token, type="t3.nano")
    return instance


async def start_spot(gahp, token, price):
    [request] = await gahp.ok("EC2_VM_START_SPOT", image=IMAGE, token=token, price=price)
    return request


def job(token, status=RUNNING):
    return {"GridJobId": f"ec2 http://127.0.0.1/ {token}", "JobStatus": status}


def kinds(report):
    return {name: finding["kind"] for name, finding in report["by id"].items()}


def live_requests(box):
    return [request.id for request in box.spot_requests() if request.state in ("open", "active")]


def unnoticed_launch(box, token, count=1):
    reply = box.client("ec2").run_instances(
        ImageId=IMAGE, MinCount=count, MaxCount=count, ClientToken=token
    )
    return [instance["InstanceId"] for instance in reply["Instances"]]


def write_ledger(url, key_files, *facts):
    ours = settings.load()
    known = {"launcher": ours.schedd, "began": time.time() - 7200, "state": LaunchState.LIVE}
    launches = [Launch(**known | each) for each in facts]
    account = Account(url, *map(str, key_files))
    with contextlib.closing(SqliteStore(ours.state_dir, Runtime())) as store:
        store.exchange({(account, launch.name): launch for launch in launches}, [])


async def test_only_this_schedds_orphans_are_ended(manager, spawn, box, condor_q, audit, tool):
    orphan, held, *queued = [await start(manager, f"token-{n}") for n in range(5)]
    condor_q.shows(
        job("token-1", HELD), job("token-2"), job(f"other {queued[1]}"), job("token-4", REMOVED)
    )
    others = [
        await start(await spawn(box.url), "by-hand"),
        await start(await spawn(box.url, "-s", "ANNEX_GAHP"), "by-annex"),
        await start(await spawn(box.url, *GRID_MANAGER, SCHEDD_NAME="other"), "by-other"),
        *unnoticed_launch(box, "not-ours"),
    ]
    report = audit("--terminate", "--yes")
    assert kinds(report) == {orphan: "orphan", held: "held"}
    assert report["by id"][orphan]["spared"] == "younger than 600 s"
    assert (report["by id"][held]["job"], report["by id"][held]["type"]) == ("0.0", "t3.nano")
    assert (report["status"], report["version"], report["other_launches"]) == (1, 1, 3)

    text = tool("audit", "--min-age", "0").stdout
    assert f"orphan   {orphan}  running  t3.nano" in text
    assert len(box.alive()) == 9

    assert audit(*END)["by id"][orphan]["ended"]
    assert set(box.alive()) == {held, *queued, *others}
    assert kinds(audit()) == {held: "held"}


async def test_a_spot_orphans_instance_goes_with_it(manager, box, condor_q, audit):
    await start_spot(manager, "open", "0.001")
    await start_spot(manager, "fulfilled", "0.1")
    cancelled = await start_spot(manager, "cancelled", "0.001")
    box.fulfil(cancelled)
    await manager.ok("EC2_VM_STOP_SPOT", request=cancelled)
    kept = await start_spot(manager, "kept", "0.1")
    condor_q.shows({"EC2SpotRequestID": kept})
    report = audit(*END)
    resources = sorted(finding["resource"] for finding in report["findings"])
    assert resources == ["instance"] * 2 + ["spot-request"] * 2
    assert report["status"] == 0
    assert live_requests(box) == [kept]
    assert box.alive() == [
        request.instance_id for request in box.spot_requests() if request.id == kept
    ]


async def test_an_instance_that_the_survey_missed_goes_with_its_request(manager, box, audit):
    request = await start_spot(manager, "late", "0.001")
    instance = box.fulfil(request)
    box.fail("omit", id=instance)
    assert kinds(audit(*END)) == {request: "orphan", instance: "orphan"}
    assert box.alive() == []


def test_launches_of_unknown_outcome_are_found_by_token(box, key_files, condor_q, audit):
    doubt = LaunchState.IN_DOUBT
    now = time.time()
    [doubted], [expired] = unnoticed_launch(box, "doubted"), unnoticed_launch(box, "expired")
    kept, member = unnoticed_launch(box, "batch-1", 2)
    box.client("ec2").request_spot_instances(
        SpotPrice="0.001", LaunchGroup="spot", LaunchSpecification={"ImageId": IMAGE}
    )
    write_ledger(
        box.url,
        key_files,
        {"token": "doubted", "call_token": "doubted", "state": doubt, "until": now + 100},
        {"token": "expired", "call_token": "expired", "state": LaunchState.GIVEN_UP},
        {"token": "never", "call_token": "never", "state": doubt, "until": now + 100},
        {"token": "first", "call_token": "batch-1", "index": 0, "state": doubt, "until": now},
        {"token": "second", "call_token": "batch-1", "index": 1, "state": doubt, "until": now},
        {"token": "spot", "call_token": "spot-0", "spot": True, "state": doubt, "until": now},
    )
    condor_q.shows(job("first"))
    [request] = live_requests(box)
    report = audit("--terminate", "--yes")
    assert set(report["by id"]) == {doubted, expired, member, request}
    assert report["by id"][member]["age"] >= 7200
    assert (box.alive(), live_requests(box)) == ([kept], [])


async def test_owed_stops_are_carried_out(manager, box, condor_q, audit):
    gone, held, released = [await start(manager, token) for token in ("gone", "held", "released")]
    box.fail("503", "TerminateInstances")
    await manager.ok("EC2_VM_STOP", instances=(gone, held, released))
    await manager.kill()
    box.heal()
    condor_q.runs("exit 1")
    assert kinds(audit(*END)) == dict.fromkeys((gone, held, released), "owed")
    assert len(box.alive()) == 3
    condor_q.shows(job("held", HELD), job("released"))
    audit(*END)
    assert box.alive() == [released]
    assert kinds(audit()) == {released: "owed"}


@pytest.mark.parametrize(
    "script",
    [
        "exit 1",
        "echo 'Failed to fetch ads' >&2",
        "echo 'Total for query: 0 jobs'",
        """echo '[{"ClusterId": 1, "ProcId": 0, "JobStatus": 2},'""",
        "echo '[{}]'",
        "echo '{}'",
    ],
)
async def test_an_unreadable_queue_ends_nothing(manager, box, condor_q, audit, script):
    instance = await start(manager, "token")
    condor_q.runs(script)
    report = audit(*END)
    assert "Cannot read the queue" in report["errors"][0]
    assert (report["status"], report["findings"], box.alive()) == (1, [], [instance])


async def test_several_schedds_in_one_configuration_end_nothing(manager, box, audit):
    instance = await start(manager, "token")
    knobs = {"_CONDOR_DAEMON_LIST": "MASTER, SCHEDD, B", "_CONDOR_B": "/usr/sbin/condor_schedd"}
    assert "several schedds" in audit(*END, **knobs)["errors"][0]
    assert box.alive() == [instance]


def test_a_condor_q_that_is_sent_elsewhere_is_not_trusted():
    assert "SCHEDD_HOST" in queue.ambiguity({"TOOL.SCHEDD_HOST": "b", "HOSTNAME": "a"}, {})
    assert "ADDRESS_FILE" in queue.ambiguity({}, {"_condor_SCHEDD_ADDRESS_FILE": "other"})
    assert (
        queue.ambiguity({"SCHEDD_HOST": "a", "HOSTNAME": "a", "DAEMON_LIST": "SCHEDD"}, {}) is None
    )


async def test_a_job_submitted_while_the_queue_is_read_is_no_orphan(
    manager, box, condor_q, terminal, tmp_path
):
    await start(manager, "old")
    asked, go = tmp_path / "asked", tmp_path / "go"
    condor_q.runs(f"touch {asked}; until [ -e {go} ]; do sleep 0.1; done")
    screen = terminal("audit", *END)
    await until(asked.exists)
    new = await start(manager, "new")
    go.touch()
    assert screen.exit_status() == 0
    assert box.alive() == [new]


async def test_it_asks_first_and_then_looks_again(manager, box, condor_q, terminal, tool):
    orphan, returning = await start(manager, "orphan"), await start(manager, "returning")
    for answer in ("", "n\n", "\n"):
        assert tool("audit", "--terminate", "--min-age", "0", input=answer).returncode == 1
    assert len(box.alive()) == 2
    screen = terminal("audit", "--terminate", "--min-age", "0")
    screen.shows("End these 2? [y/N]")
    assert orphan in screen.text
    condor_q.shows(job("returning"))
    unseen = await start(manager, "unseen")
    screen.type("y\r")
    assert screen.exit_status() == 1
    assert set(box.alive()) == {returning, unseen}


async def test_one_failure_hides_nothing_else(manager, spawn, box, audit):
    protected, orphan = await start(manager, "protected"), await start(manager, "orphan")
    box.protect(protected)
    with Sandbox() as dead:
        await start(await spawn(dead.url, *GRID_MANAGER), "elsewhere")
        dead.fail("outage")
        report = audit(*END)
    unlisted, unended = report["errors"]
    assert dead.url in unlisted
    assert protected in unended
    assert {f["id"]: f["ended"] for f in report["findings"]} == {protected: False, orphan: True}
    assert (report["status"], box.alive()) == (1, [protected])


def test_a_missing_ledger_is_not_made_and_a_corrupt_one_is_not_all_clear(tool, tmp_path):
    done = tool("audit", *END)
    assert "There is no ledger" in done.stdout
    assert (done.returncode, (tmp_path / "state").exists()) == (0, False)
    ledger = tmp_path / "state/ec2gahp/ledger.sqlite3"
    ledger.parent.mkdir(parents=True)
    ledger.write_text("not a database" * 100)
    done = tool("audit", *END)
    assert "corrupt" in done.stdout
    assert (done.returncode, list(ledger.parent.iterdir())) == (1, [ledger])


@pytest.mark.parametrize("words", [["--yes"], ["--min-age", "-1"], ["--min-age", "nan"]])
def test_wrong_use(tool, words):
    assert tool("audit", *words).returncode == 2
