"""The sandbox's instances, which run real user data."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from ec2gahp.sandbox.agents import Machines
from tests.enhanced.bench import wait_until

# It leaves a daemon behind, in a session of its own.
LINGERS = """#!/bin/sh
setsid sleep 600 &
echo $! $PWD $(id -u) $(command -v shutdown) $(grep NoNewPrivs /proc/self/status) >{0}/new
mv {0}/new {0}/facts
"""


@pytest.fixture
def shared():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def facts(shared):
    wait_until((shared / "facts").exists)
    return (shared / "facts").read_text().split()


def is_gone(pid, folder):
    return not (os.path.exists(f"/proc/{pid}") or os.path.exists(folder))


@pytest.mark.parametrize("command", ["shutdown -h now", "poweroff", "systemctl poweroff"])
def test_a_shutdown_ends_only_the_machine(shared, command):
    machines, off = Machines(), threading.Event()
    # Should the stand-ins be missing, the script ends before it reaches a real command.
    guard = f'[ "$(command -v {command.split()[0]})" = "$PWD/bin/{command.split()[0]}" ] || exit\n'
    machines.boot("i-1", (LINGERS.format(shared) + guard + command).encode(), off.set)
    assert off.wait(60)
    pid, folder, uid, _, _, no_new_privileges = facts(shared)
    assert (uid != "0", no_new_privileges) == (True, "1")
    assert is_gone(pid, folder)
    machines.close()


def test_a_machine_runs_until_it_is_killed(shared):
    machines, off = Machines(), threading.Event()
    machines.boot("i-1", LINGERS.format(shared).encode(), off.set)
    machines.boot("i-2", b"#cloud-config\n", off.set)
    pid, folder, *_ = facts(shared)
    assert os.path.exists(f"/proc/{pid}")
    machines.kill("i-1")
    machines.kill("i-2")
    wait_until(lambda: is_gone(pid, folder))
    machines.close()
    assert not off.is_set()


def test_nothing_outlives_a_killed_sandbox(shared):
    code = (
        "import sys; from ec2gahp.sandbox.agents import Machines; machines = Machines();"
        "machines.boot('i-1', sys.argv[1].encode(), print); input()"
    )
    command = [sys.executable, "-c", code, LINGERS.format(shared)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as sandbox:
        pid, folder, *_ = facts(shared)
        sandbox.kill()
    wait_until(lambda: is_gone(pid, folder))
