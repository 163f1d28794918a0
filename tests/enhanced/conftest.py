import pytest

from ec2gahp.sandbox import Sandbox
from tests.enhanced.bench import Bench
from tests.marks import classad_library

classad_library()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    with Sandbox(run_agents=True) as box:
        yield Bench(box, tmp_path, monkeypatch)
