import pytest

from tests.replay.recordings import Recordings


@pytest.fixture
def recordings(spawn, tmp_path):
    return Recordings(spawn, tmp_path / "recordings")
