"""For the same request and the same reply from EC2, both servers do and say the same.

Every difference that we allow is named here, or beside its case in differential_cases.py.
"""

import itertools
import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.condor import canned
from tests.condor.differential_cases import CASES
from tests.condor.pool import AS_ALICE, HTCONDOR_SERVER, OUR_SERVER

pytestmark = pytest.mark.timeout(300)

_RESULT = re.compile(rb"(?:\\.|[^\\\n])*\n", re.S)  # a backslash escapes a line's end too
_FAILURE = re.compile(r"(\d+ 1 (?:\\.|[^\\ ])+) (.*)", re.S)
_LISTS_FROM_ZERO = re.compile(r"^(SecurityGroup|ResourceId|Tag)\.(\d+)")


@dataclass
class Outcome:
    result: str
    calls: list
    private_key: bytes | None


@contextmanager
def started(pool, *command):
    """Yields a function from a request to its result. Raw lines: our own codec is under test."""
    environment = pool.environment | {"CONDOR_CONFIG": "ONLY_ENV"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=pool.home, env=environment, **pipes, **AS_ALICE) as server:

        def read():
            line = server.stdout.readline()
            while not _RESULT.fullmatch(line):
                line += server.stdout.readline() or pytest.fail(f"{command} ended")
            return line.decode().removesuffix("\n")

        def say(line):
            server.stdin.write(f"{line}\r\n".encode())
            return read()

        def ask(request):
            assert say(request) == "S", request
            while say("RESULTS") == "S 0":
                time.sleep(0.02)
            return read()

        read()
        try:
            yield ask
        finally:
            server.kill()


def outcomes(pool, ec2, *command):
    with started(pool, *command) as ask:
        for number, case in enumerate(CASES, 1):
            ec2.reply, ec2.calls = case.reply, []
            # A path for each case, so that what our ledger learns in one stays out of the next.
            url = f"http://ec2.us-east-1.lab.test:{ec2.server_port}/case{number}/"
            name, *arguments = case.request.split(" ")
            head = f"EC2_VM_{name} {number} {url} {pool.access_key_file} {pool.secret_key_file}"
            result = ask(" ".join([head, *arguments]))
            key_file = pool.home / "private key"
            yield Outcome(result, ec2.calls, key_file.read_bytes() if key_file.exists() else None)
            key_file.unlink(missing_ok=True)


def expected_call(theirs, ours):
    """HTCondor's parameters, with the differences that we allow."""
    # It numbers some lists from 0; EC2 documents them from 1.
    call = {
        _LISTS_FROM_ZERO.sub(lambda found: f"{found[1]}.{int(found[2]) + 1}", name): value
        for name, value in theirs.items()
    }
    ours_may_set = set()
    if call["Version"] == "2012-10-01":  # its default, which knows no paging
        call["Version"] = "2016-11-15"
    if call["Action"] in ("DescribeInstances", "DescribeSpotInstanceRequests"):
        ours_may_set.add("MaxResults")  # we page
    if call["Action"] in ("RunInstances", "RequestSpotInstances") and "ClientToken" not in call:
        assert ours.get("ClientToken"), "a launch without a token cannot be retried"
        ours_may_set.add("ClientToken")
    if data := call.get("LaunchSpecification.UserData"):
        call["LaunchSpecification.UserData"] = data.replace("\n", "")  # it wraps the base64
    return call | {name: ours[name] for name in ours_may_set & ours.keys()}


def assert_same_result(case, theirs, ours, for_grid_manager):
    if failure := _FAILURE.fullmatch(theirs):
        # The code is the same; the message is one readable line instead of EC2's XML.
        assert ours.startswith(f"{failure[1]} ")
        assert not re.search("[<\r\n]", ours)
        assert all(code in ours for code in re.findall("<Code>(.*?)</Code>", theirs))
        return
    for their_text, our_text in case.mended + (case.for_grid_manager if for_grid_manager else []):
        assert their_text in theirs
        theirs = theirs.replace(their_text, our_text)
    assert ours == theirs


def assert_same(case, theirs, ours, for_grid_manager):
    assert_same_result(case, theirs.result, ours.result, for_grid_manager)
    assert ours.private_key == theirs.private_key
    calls = ours.calls
    if case.reply.status == 401:  # we confirm a 401 by asking again
        calls = [call for call, _ in itertools.groupby(calls)]
    if not for_grid_manager:  # we look first, so that a retry never replaces another's key pair
        calls = [call for call in calls if not canned.is_key_look_up(call)]
    assert len(calls) == len(theirs.calls), calls
    for their_call, our_call in zip(theirs.calls, calls, strict=True):
        assert our_call == expected_call(their_call, our_call)


@pytest.mark.parametrize("client", ["person", "grid-manager"])
def test_same_results_and_parameters(pool, client):
    assert len({case.request.split()[0] for case in CASES}) == 14
    pool.write("user-data", bytes(range(256)))
    flags = ["-f", f"{pool.home}/server.log", "-w", "1", "-m", "5"] if client != "person" else []
    with canned.serve() as ec2:
        theirs = list(outcomes(pool, ec2, HTCONDOR_SERVER, *flags))
        ours = list(outcomes(pool, ec2, OUR_SERVER, *flags))
    differences = []
    for case, *both in zip(CASES, theirs, ours, strict=True):
        try:
            assert_same(case, *both, for_grid_manager=bool(flags))
        except AssertionError as difference:
            differences.append(f"{case.request}\n{difference}")
    if differences:
        pytest.fail("\n\n".join(differences), pytrace=False)
