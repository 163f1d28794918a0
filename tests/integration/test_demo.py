import subprocess
import sys
from pathlib import Path


def test_the_demo_shows_faults_survived_and_a_401_reported():
    script = Path(__file__).parents[2] / "scripts" / "demo_server.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    for shown in ("SSL", "InternalError", "would be: AuthFailure", "left running: 0."):
        assert shown in done.stdout
    assert "moving on from m5.large: InsufficientInstanceCapacity" in done.stdout
    assert "has launched: m5a.large." in done.stdout
