"""The tools for people, beside the real schedd, grid manager and condor_q."""

import json
import os
import signal

import pytest

from tests.condor.pool import HTCONDOR_SERVER, OUR_SERVER

pytestmark = pytest.mark.timeout(400)

END = ("--terminate", "--yes", "--min-age", "0")


def audit(pool, *words):
    report = json.loads(pool.run(OUR_SERVER, "audit", "--json", *words, check=False).stdout)
    return {f["id"]: (f["kind"], f["job"]) for f in report["findings"]}, report["errors"]


def test_orphans_are_ended_and_queued_jobs_spared(pool, box, judge):
    """Stops that EC2 refuses hold their jobs, and removal without a GridJobId then leaks."""
    pool.start()
    assert audit(pool) == ({}, [])
    jobs = judge.submit(3) + judge.submit(2, ec2_spot_price=0.02)
    instances = dict(zip(jobs, judge.running(jobs), strict=True))
    assert audit(pool, *END) == ({}, [])

    running, held, leaked, running_spot, leaked_spot = jobs
    [request] = [r.id for r in box.spot_requests() if r.instance_id == instances[leaked_spot]]
    box.fail("403", "TerminateInstances")
    pool.rm([held, leaked, leaked_spot])
    judge.held([held, leaked, leaked_spot])
    pool.run("condor_qedit", leaked, leaked_spot, "GridJobId", "undefined")
    pool.rm([leaked, leaked_spot])
    judge.wait_until(lambda: len(pool.queue()) == 3, "two jobs have left")
    box.heal()
    assert audit(pool, *END) == (
        {
            instances[held]: ("held", held),
            instances[leaked]: ("orphan", None),
            instances[leaked_spot]: ("orphan", None),
            request: ("orphan", None),
        },
        [],
    )
    alive = {instances[job] for job in (running, held, running_spot)}
    assert set(box.alive()) == alive

    pool.run("condor_off", "-fast", "-daemon", "schedd")
    pool.wait_until(lambda: not pool.pids("condor_schedd"), "the schedd is down")
    found, [error] = audit(pool, *END)
    assert (found, set(box.alive())) == ({}, alive)
    assert "Cannot read the queue" in error


def test_a_stop_that_outlives_the_grid_manager_is_carried_out(pool, box, judge):
    pool.start()
    jobs = judge.submit()
    [instance] = judge.running(jobs)
    box.fail("503", "TerminateInstances")
    pool.rm(jobs)
    judge.wait_until(lambda: instance in audit(pool)[0], "the stop is owed")
    pool.run("condor_rm", "-forcex", *jobs)
    pool.wait_until(lambda: not pool.queue(), "the job has left")
    for manager in pool.pids("condor_gridmanager"):
        os.kill(manager, signal.SIGTERM)
    pool.wait_until(lambda: not pool.pids("ec2gahp -f"), "the server has exited")
    box.heal()
    assert audit(pool, *END) == ({instance: ("owed", None)}, [])
    assert (box.alive(), audit(pool)) == ([], ({}, []))


def test_the_doctor_reads_the_configuration(pool, box):
    def doctor():
        return pool.run(OUR_SERVER, "doctor", *pool.account(box.url), check=False)

    pool.start(EC2_GAHP=HTCONDOR_SERVER)
    done = doctor()
    assert f"{HTCONDOR_SERVER} is not ec2gahp" in done.stdout
    assert (done.returncode, done.stdout.count("note  HTCondor")) == (1, 2)
    with open(pool.environment["CONDOR_CONFIG"], "a") as configuration:
        configuration.write(pool.run(OUR_SERVER, "config").stdout)
    assert doctor().stdout.endswith("No findings.\n")


def test_the_console_drives_htcondors_server(pool, box):
    pool.start()
    url = box.url.replace("127.0.0.1", "ec2.us-east-1.lab.test")
    lines = "start ami-12c6146b type=t3.micro\nstatus-all\nEC2_VM_STOP 9\n"
    command = (OUR_SERVER, "console", "--server", HTCONDOR_SERVER, *pool.account(url))
    output = pool.run(*command, input=lines, check=False).stdout
    [instance] = box.alive()
    assert f"[1] start: {instance}" in output
    assert f"\n{instance}  running" in output
    assert "E EC2_VM_STOP: the line ends where it needs url" in output
