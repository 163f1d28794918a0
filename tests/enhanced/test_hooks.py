"""The hooks with the sandbox and the real agent. tests/condor has them under the real router."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from ec2gahp.aws.gateway import Gateway
from ec2gahp.enhanced import figures
from ec2gahp.enhanced.ads import REMOVED, RUNNING, Ad, split
from ec2gahp.enhanced.hooks import cleanup, finalize
from ec2gahp.enhanced.manifest import Run
from ec2gahp.failures import Failure
from tests.enhanced.bench import CAPTURES, ROUTE_AD, SOURCE, executable, wait_until


@pytest.fixture
def impatient(monkeypatch):
    """Give up at the first passing fault."""
    patient = Gateway.caller

    def caller(*arguments):
        made = patient(*arguments)
        made.budget.patience = 0
        return made

    monkeypatch.setattr(Gateway, "caller", caller)


def test_a_job_survives_faults_at_every_step(bench):
    for action in ("PutObject", "GetObject", "CreateQueue", "ListObjectsV2", "DeleteQueue"):
        for kind in ("500", "foreign", "reset-after"):
            bench.box.fail(kind, action, times=1)
    (bench.iwd / "in").write_text("input\n")
    bench.submit("cat; echo made >new; echo INPUT >in; exit 3", In="in", TransferIn=True)
    assert bench.translate()
    bench.box.fail("foreign", "PutObject", times=1)
    bench.launch()
    bench.complete()
    bench.box.fail("cut", "GetObject", times=1)
    assert bench.finalize()
    assert bench.leftovers() == []  # already: a router that dies now never runs cleanup
    bench.cleanup()
    arrived = {path.name: path.read_text() for path in bench.iwd.iterdir() if path.suffix != ".sh"}
    assert arrived == {"out": "input\n", "err": "", "new": "made\n", "in": "INPUT\n"}
    assert bench.source.value("ExitCode") == 3
    assert list(bench.temp.iterdir()) == []


def test_the_instance_gets_no_key_and_the_queue_no_url(bench):
    bench.submit("true")
    assert bench.translate()
    path = Path(bench.routed.string("EC2UserDataFile"))
    manifest = bench.box.client("s3").get_object(Bucket=bench.bucket, Key=bench.key("manifest"))
    assert b"made-up-secret" not in path.read_bytes() + manifest["Body"].read()
    assert "Signature" in path.read_text()
    assert "Signature" not in bench.routed.text
    assert path.parent.stat().st_mode & 0o077 == 0


def test_finalize_says_the_same_again_after_cleanup(bench):
    bench.submit("kill -TERM $$")
    bench.run_instance()
    first = finalize.run(bench.finalize_input(), "")
    bench.edit(SOURCE, first)
    bench.cleanup()
    again = finalize.run(bench.finalize_input(), "")
    assert sorted(again.splitlines()) == sorted(first.splitlines())
    assert {"ExitSignal = 15", "ExitCode = undefined"} <= set(first.splitlines())


def test_a_delivery_that_the_router_never_heard_of_is_not_run_again(bench):
    bench.submit("exit 6")
    bench.run_instance()
    finalize.run(bench.finalize_input(), "")
    bench.cleanup()
    assert "did not finish" in bench.hold_reason()
    bench.release()
    assert bench.translate()
    bench.complete()
    assert bench.finalize()
    assert (bench.source.value("ExitCode"), len(bench.box.instances())) == (6, 1)


def test_expired_keys_end_the_instance_at_once(bench):
    bench.submit("true")
    assert bench.translate()
    bench.box.fail("error", "s3", code="ExpiredToken", status=400)
    bench.launch()
    bench.complete()
    assert [call.action for call in bench.box.calls if call.status == 400] == ["GetObject"]


def test_cleanup_reaches_what_a_killed_router_left(bench):
    bench.submit("true")
    assert bench.translate()
    assert bench.translate()
    assert len(bench.leftovers()) == 8
    bench.cleanup()
    bench.cleanup()
    assert bench.leftovers() == []


def test_progress_only_goes_forward(bench):
    bench.box.fail("sqs-twice")
    bench.box.fail("sqs-shuffle")
    bench.box.fail("sqs-miss", times=2)
    bench.submit("sleep 600")
    assert bench.translate()
    bench.launch()
    wait_until(lambda: "running" in bench.status())
    queue = (bench.queues() - bench.queues_before).pop()
    for late_or_forged in ("fetching", 'x"\nOwner = "root'):
        bench.box.client("sqs").send_message(QueueUrl=queue, MessageBody=late_or_forged)
    assert bench.status() == ""
    bench.box.fail("500")
    assert bench.status() == ""


def test_the_result_needs_no_message(bench):
    bench.box.fail("403", "SendMessage")
    bench.submit("echo hello")
    bench.run_instance()
    assert bench.finalize()
    assert (bench.iwd / "out").read_text() == "hello\n"


def status_after(bench, seconds):
    """The routed job's status, after a poll so long into its run."""
    bench.edit(bench.routed_id, JobStatus=2, JobCurrentStartDate=int(time.time()) - seconds)
    bench.status()
    return bench.routed.integer("JobStatus")


def test_an_instance_that_never_boots_is_ended_only_when_s3_says_so(bench):
    bench.submit("true")
    assert bench.translate()
    assert status_after(bench, 1700) == RUNNING
    for kind in ("500", "403", "foreign", "cut", "reset-after"):
        bench.box.fail(kind, "GetObject")
        assert status_after(bench, 1900) == RUNNING
        assert bench.routed.string("EC2Progress") == "booting"
        bench.box.heal()
    bench.box.fail("500", "ReceiveMessage")
    assert status_after(bench, 1900) == REMOVED
    assert "did not start the agent within 1800 s" in bench.source.string("EC2LastProblem")


def test_a_long_job_that_sends_no_message_is_not_taken_for_one_that_never_booted(bench):
    bench.box.fail("403", "SendMessage")
    bench.submit("sleep 600")
    assert bench.translate()
    for kind in ("foreign", "500"):
        bench.box.fail(kind, "DeleteObject", times=1)
    bench.launch()
    wait_until(lambda: any(call.action == "SendMessage" for call in bench.box.calls))
    assert status_after(bench, 1900) == RUNNING
    assert bench.routed.string("EC2Progress") == "fetching"


def test_an_agent_takes_back_what_it_uploads_after_cleanup(bench):
    bench.submit("echo hello")
    assert bench.translate()
    bench.box.fail("503", "PutObject")
    bench.launch()
    wait_until(lambda: any(call.status == 503 for call in bench.box.calls))
    bench.cleanup()
    bench.box.heal()
    bench.complete()
    assert bench.leftovers() == []


@pytest.mark.parametrize(
    ("script", "attributes", "reason", "ran"),
    [
        ("echo why >&2", {"TransferOutput": "x"}, "its outputs: x: No such file", True),
        ("true", {"Cmd": "/no/such", "TransferExecutable": False}, "cannot start /no/such", False),
        ("exit 2", {"OnExitHold": True, "OnExitHoldReason": "as asked"}, "as asked", True),
    ],
)
def test_holds_as_in_the_pool(bench, script, attributes, reason, ran):
    bench.submit(script, **attributes)
    bench.run_instance()
    assert not bench.finalize()
    bench.cleanup()
    assert reason in bench.hold_reason()
    assert bench.source.value("EC2JobSuccessful") is ran
    assert (bench.iwd / "err").exists() is ran
    assert bench.leftovers() == []


def test_max_retries_judges_the_jobs_own_exit_code(bench):
    bench.submit("exit 1", JobMaxRetries=1)
    bench.edit(SOURCE, "OnExitRemove = NumJobCompletions > JobMaxRetries || ExitCode =?= 0\n")
    bench.run_instance()
    assert not bench.finalize()
    assert bench.hold_reason() is None
    bench.run_instance()
    assert bench.finalize()
    assert bench.source.value("NumJobCompletions") == 2


def test_a_report_sets_only_what_is_allowed(bench):
    bench.submit("true")
    bench.run_instance()
    s3, where = bench.box.client("s3"), {"Bucket": bench.bucket, "Key": bench.key("report")}
    report = json.load(s3.get_object(**where)["Body"])
    report["Owner"] = report["run"]["Owner"] = "root"
    s3.put_object(**where, Body=json.dumps(report))
    printed = finalize.run(bench.finalize_input(), "")
    names = {line.split()[0] for line in printed.splitlines() if not line.startswith("EC2")}
    assert names == set(figures.of(Run(0, None, 0, 0, 0, 0, 0), Ad("")))


def test_unusable_reports_use_up_the_attempts(bench):
    bench.submit("true")
    for _ in range(2):
        assert bench.translate()
        bench.box.client("s3").put_object(Bucket=bench.bucket, Key=bench.key("report"), Body="[")
        bench.complete()
        assert not bench.finalize()
        assert bench.hold_reason() is None
    assert not bench.translate()
    assert "after 2 attempts; the last: the instance's report is unusable" in bench.hold_reason()
    bench.release()
    assert bench.translate()


@pytest.mark.usefixtures("impatient")
def test_an_outage_keeps_the_result(bench):
    bench.submit("echo hello")
    bench.run_instance()
    bench.box.fail("503", "s3")
    assert not bench.finalize()
    assert bench.hold_reason().startswith("EC2 Enhanced: [transient] release the job")
    bench.box.heal()
    bench.cleanup()
    assert bench.leftovers() == ["outputs", "report"]
    bench.release()
    assert bench.translate()
    bench.complete()
    assert bench.finalize()
    assert (bench.iwd / "out").read_text() == "hello\n"
    assert bench.source.value("EC2RunAttempts") == len(bench.box.instances()) == 1


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(("fault", "held"), [("503", False), ("403", True)])
def test_only_a_lasting_refusal_holds_at_translation(bench, fault, held):
    bench.submit("true")
    bench.box.fail(fault, "CreateQueue")
    assert not bench.translate()
    assert bool(bench.hold_reason()) is held
    assert bench.leftovers() == []


@pytest.mark.usefixtures("impatient")
def test_an_outage_during_cleanup_does_not_keep_the_instance(bench):
    bench.submit("true")
    assert bench.translate()
    bench.box.fail("503", "s3")
    with pytest.raises(Failure):
        bench.cleanup()
    assert bench.routed.value("JobStatus") == 3
    bench.edit(SOURCE, EnteredCurrentStatus=int(time.time()) - cleanup.PATIENCE_SECONDS)
    bench.cleanup()
    assert bench.leftovers() == ["inputs", "manifest", "marker"]


def test_other_routes_are_left_alone(bench):
    for hook in ("translate", "status", "finalize", "cleanup"):
        text = (CAPTURES / f"{hook}.stdin").read_text()
        done = bench.script(hook, text)
        expected = split(text)[1] if hook == "translate" else ""
        assert (done.returncode, done.stdout, done.stderr) == (0, expected, "")


def test_the_scripts_exit_as_the_router_needs(bench):
    broken = 'EC2Attempt = "x"\nEC2UserDataFile = "x"\nJobStatus = 5\n'
    executable(bench.tools / "condor_q", "echo no schedd >&2; exit 1")
    for hook, code in {"status": 0, "translate": 1, "finalize": 1, "cleanup": 1}.items():
        done = bench.script(hook, broken)
        assert (done.returncode, done.stdout) == (code, "")
        assert done.stderr.startswith(f"ec2gahp {hook}: ")


def test_status_loads_no_library(bench):
    bench.submit("sleep 600")
    assert bench.translate()
    bench.launch()
    assert " -S " in (bench.hooks / "status").read_text()  # so none can be found
    done = wait_until(lambda: (done := bench.script("status", bench.routed.text)).stdout and done)
    assert Ad(done.stdout).string("EC2Progress") in ("fetching", "running")


def test_a_hook_does_not_outlive_its_router(bench):
    bench.submit("true")
    bench.box.fail("503")
    (bench.temp / "stdin").write_text(f"{ROUTE_AD}\n------\n{bench.source.text}")
    line = f"{bench.hooks}/translate <{bench.temp}/stdin; true"
    with subprocess.Popen(["sh", "-c", line], stderr=subprocess.PIPE, text=True) as router:
        wait_until(lambda: bench.box.calls)
        os.kill(router.pid, signal.SIGKILL)
        router.wait()
        assert "the router has gone" in router.stderr.read()
