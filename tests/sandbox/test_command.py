import os
import signal
import subprocess
import sys
import time

import pytest

from ec2gahp.sandbox import IMAGE, Sandbox

COMMAND = [sys.executable, "-m", "ec2gahp", "sandbox"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_with_faults_until_a_signal(send, stop):
    with subprocess.Popen(
        [*COMMAND, "--port", "0", "--fault", "error:DescribeKeyPairs,times=1,code=Odd,status=418"],
        env=os.environ | {"AWS_PROFILE": "no-such-profile"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().strip()
            statuses = [send(f"{url}?Action=DescribeKeyPairs")[0] for _ in range(2)]
        finally:
            process.send_signal(stop)
        _, hint = process.communicate(timeout=60)
    assert (statuses, process.returncode) == ([418, 200], 0)
    assert IMAGE in hint
    assert "Traceback" not in hint


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "Address already in use"),
        (["--port", "70000"], "not a port"),
        (["--fault", "quake"], "unknown fault"),
        (["--fault", "tls"], "add --tls"),
    ],
)
def test_wrong_use_is_explained(box, words, complaint):
    command = [*COMMAND, "--port", str(box.port), *words]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr


def test_an_instance_that_shuts_itself_down_is_terminated():
    with Sandbox(run_agents=True) as box:
        # The stand-in is named by its path, so the host's own command cannot be reached.
        script = '#!/bin/sh\n"$HOME/bin/poweroff"\n'
        box.client("ec2").run_instances(ImageId=IMAGE, MinCount=1, MaxCount=1, UserData=script)
        while box.alive():
            time.sleep(0.05)
        assert box.instances()[0].reason == "Client.InstanceInitiatedShutdown"
