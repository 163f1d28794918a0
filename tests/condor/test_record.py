"""Sessions of the real HTCondor replay. These are also the sources of golden transcripts."""

import re
import time

import pytest

from ec2gahp.recording import lines
from tests.condor import canned
from tests.condor.annex import Annex
from tests.condor.differential_cases import CASES
from tests.condor.judge import SPOT
from tests.condor.pool import HTCONDOR_SERVER, OUR_SERVER
from tests.condor.servers import outcomes
from tests.replay.golden import keep

pytestmark = pytest.mark.timeout(400)


def version(pool):
    return "HTCondor " + pool.run("condor_version").stdout.split()[1]


def start(pool):
    pool.start(EC2_GAHP_RECORD_DIR=pool.home / "recordings", GRIDMANAGER_JOB_PROBE_INTERVAL=4)


def recorded(pool):
    """Each process's transcript, oldest first."""
    pool.wait_until(lambda: not pool.pids("ec2gahp -"), "the server exits")
    return [path.read_bytes() for path in sorted(pool.home.glob("recordings/*"))]


def keep_all(pool, name, story):
    transcripts = recorded(pool)
    assert transcripts
    origin = f"the grid manager of {version(pool)} and ec2gahp, against the sandbox. {story}"
    for number, transcript in enumerate(transcripts, 1):
        assert b"made-up-secret" not in transcript
        part = f" Server process {number} of {len(transcripts)}." * (len(transcripts) > 1)
        suffix = f"-{number}" * (len(transcripts) > 1)
        keep(f"grid-manager-{name}{suffix}", origin + part, transcript, pool.home)


def test_an_on_demand_job_with_everything(pool, box, judge):
    ec2 = box.client("ec2")
    volume = ec2.create_volume(AvailabilityZone="us-east-1b", Size=1)["VolumeId"]
    start(pool)
    jobs = judge.submit(
        ec2_keypair_file=pool.home / "job.pem",
        ec2_user_data="made-up-secret",
        ec2_user_data_file=pool.write("user-data", "made-up-secret too"),
        ec2_tag_names="Team",
        ec2_tag_Team="a b=c",
        ec2_availability_zone="us-east-1b",
        ec2_ebs_volumes=f"{volume}:/dev/sdf",
        ec2_elastic_ip=ec2.allocate_address(Domain="vpc")["PublicIp"],
    )
    jobs += judge.submit()
    judge.wait_until(lambda: judge.calls("AttachVolume"), "the volume is attached")
    judge.finish(jobs[::-1], launches=2)
    keep_all(pool, "on-demand", "A job with a key pair, address and volume ends; one is removed.")


def test_spot_jobs(pool, box, judge):
    start(pool)
    jobs, low_bid = judge.submit(2, **SPOT), judge.submit(ec2_spot_price=0.001)
    judge.running(jobs)
    judge.remove(low_bid)
    judge.finish(jobs, launches=2)
    keep_all(pool, "spot", "One spot job ends, one is removed, and a bid that waits is removed.")


def test_a_hold_and_a_release(pool, box, judge):
    start(pool)
    jobs = judge.submit() + judge.submit(**SPOT)
    judge.running(jobs)
    pool.hold(jobs)
    judge.let_go(jobs)
    recorded(pool)
    pool.release(jobs)
    judge.finish(jobs, launches=4)
    keep_all(pool, "hold-release", "An on-demand and a spot job are held, and released.")


def test_500(pool, box, judge):
    box.fail("500", "DescribeKeyPairs", times=1)
    box.fail("500-after", "RunInstances", times=2)
    start(pool)
    jobs = judge.submit()
    judge.running(jobs)
    box.fail("500", "TerminateInstances")
    pool.rm(jobs)
    judge.wait_until(lambda: judge.struck("TerminateInstances"), "the stop fails")
    time.sleep(10)
    box.heal()
    judge.left(jobs)
    judge.verdict(launches=1)
    keep_all(pool, "500", "The ping, the launch and the stop meet status 500; the stop is owed.")


def test_401(pool, box, judge):
    box.fail("401", "RunInstances")
    start(pool)
    jobs = judge.submit()
    assert "AuthFailure" in judge.held(jobs)[0]
    keep_all(pool, "401", "The launch meets status 401, which is confirmed and holds the job.")


def test_condor_annex(pool, box):
    pool.environment["_CONDOR_EC2_GAHP_RECORD_DIR"] = str(pool.home / "recordings")
    annex = Annex(pool, box)
    assert "Setup successful" in annex.set_up()
    annex.let_aws_find_the_collector()
    annex.launch_fleet("fleet", 2)
    assert len(box.alive()) == 2
    setup, *_, fleet = recorded(pool)
    origin = f"condor_annex of {version(pool)} and ec2gahp, against the sandbox."
    keep("annex-setup", f"{origin} It runs -setup.", setup, pool.home)
    keep("annex-fleet", f"{origin} It launches a fleet with a lease.", fleet, pool.home)


def test_the_results_of_htcondors_server(pool):
    """Our recording gives the calls and replies, and theirs are all the results in it."""
    # Where we differ on purpose, such as in the words of a failure, test_differential.py judges.
    alike = [c for c in CASES if c.reply.status == 200 and not c.mended]
    cases = [case for case in alike if " missing " not in case.request]
    pool.write("user-data", bytes(range(256)))
    pool.environment["_CONDOR_EC2_GAHP_RECORD_DIR"] = str(pool.home / "recordings")
    with canned.serve() as ec2:
        theirs = [outcome.result for outcome in outcomes(pool, ec2, cases, HTCONDOR_SERVER)]
        for number, _ in enumerate(outcomes(pool, ec2, cases, OUR_SERVER), 1):
            pool.wait_until(lambda n=number: f" < {n} ".encode() in _so_far(pool), "it is written")

    def their_result(ours):
        result = lines.Event(float(ours[1]), lines.OUTPUT, text=theirs[int(ours[2]) - 1].encode())
        return lines.render(result)

    transcript = re.sub(rb"(?m)^\S+ > RESULTS\n\S+ < S 0\n", b"", _so_far(pool))
    transcript, count = re.subn(rb"(?m)^(\S+) <\\? (\d+) .*\n", their_result, transcript)
    assert count == len(cases)
    origin = f"""every result is what ec2_gahp of {version(pool)} answered to the same request
        and the same prepared reply (tests/condor/differential_cases.py). The calls are ours."""
    keep("htcondor-results", origin, transcript, pool.home)


def _so_far(pool):
    return b"".join(path.read_bytes() for path in pool.home.glob("recordings/*"))
