"""`scripted` gives replies that the sandbox never gives."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer


class Scripted:
    """Answers with `replies` in turn, each the keyword arguments of a `web.Response`."""

    def __init__(self):
        self.replies = []

    async def answer(self, request):
        await request.read()
        return web.Response(**self.replies.pop(0))


@pytest.fixture
async def scripted(spawn):
    """The script, with a server that talks to it as its `gahp`."""
    script, app = Scripted(), web.Application()
    app.router.add_route("*", "/{path:.*}", script.answer)
    async with TestServer(app, host="127.0.0.1") as server:
        script.gahp = await spawn(str(server.make_url("/")), GRIDMANAGER_GAHP_CALL_TIMEOUT=30)
        yield script
    assert script.replies == []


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
