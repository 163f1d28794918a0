"""`scripted` gives replies that the sandbox never gives."""

import pytest

from tests.scripted import serve_script


@pytest.fixture
async def scripted(spawn):
    """The script, with a server that talks to it as its `gahp`."""
    async with serve_script() as script:
        script.gahp = await spawn(script.url, GRIDMANAGER_GAHP_CALL_TIMEOUT=30)
        yield script


@pytest.fixture
async def annex(spawn, box, tmp_path):
    """A server as condor_annex starts it."""
    return await spawn(box.url, "-s", "ANNEX_GAHP", "-l", str(tmp_path), "-w", "1", "-m", "1")


@pytest.fixture
def sent(box):
    """`sent(action)` lists the parameters of each such call."""
    return lambda action: [call.params for call in box.calls if call.action == action]


@pytest.fixture
def lose_replies(box):
    """`for _ in lose_replies(action)`: in each round one call takes effect and says nothing."""

    def rounds(action):
        for kind in ("reset-after", "500-after", "foreign-after"):
            box.fail(kind, action, times=1)
            yield kind
            assert (action, kind) in [(call.action, call.fault) for call in box.calls]

    return rounds
