import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_brings_a_job_home():
    demo = Path(__file__).parents[2] / "scripts/demo_enhanced.py"
    done = subprocess.run([sys.executable, demo], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line in ("ExitCode = 3", "left 0 objects, 0 instances", "Hello, wide world!"):
        assert line in done.stdout
