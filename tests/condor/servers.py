"""Drives either GAHP server, ours or HTCondor's, by raw lines."""

import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.condor.pool import AS_ALICE

_RESULT = re.compile(rb"(?:\\.|[^\\\n])*\n", re.S)  # a backslash escapes a line's end too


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


def outcomes(pool, ec2, cases, *command):
    with started(pool, *command) as ask:
        for number, case in enumerate(cases, 1):
            ec2.reply, ec2.calls = case.reply, []
            # A path for each case, so that what our ledger learns in one stays out of the next.
            url = f"http://ec2.us-east-1.lab.test:{ec2.server_port}/case{number}/"
            name, *arguments = case.request.split(" ")
            head = f"EC2_VM_{name} {number} {url} {pool.access_key_file} {pool.secret_key_file}"
            result = ask(" ".join([head, *arguments]))
            key_file = pool.home / "private key"
            yield Outcome(result, ec2.calls, key_file.read_bytes() if key_file.exists() else None)
            key_file.unlink(missing_ok=True)
