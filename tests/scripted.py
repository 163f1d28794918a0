"""A service that gives the very bytes which a test asks for."""

import contextlib
from collections import defaultdict

from aiohttp import web
from aiohttp.test_utils import TestServer


def document(action, body=""):
    """EC2's reply to an action, as the keyword arguments of a `web.Response`."""
    root = f"{action}Response"
    return {"text": f'<{root} xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">{body}</{root}>'}


def instances(*rows):
    """A listing. Each row is the inside of an `item`."""
    items = "".join(f"<item><instancesSet><item>{row}</item></instancesSet></item>" for row in rows)
    return document("DescribeInstances", f"<reservationSet>{items}</reservationSet>")


def running(name, more=""):
    return (
        f"<instanceId>{name}</instanceId><instanceState><name>running</name></instanceState>{more}"
    )


class Scripted:
    """Answers with `replies` in turn, and after those with its action's reply in `always`."""

    def __init__(self):
        self.url = None
        self.replies = []
        self.always = {}
        self.calls = defaultdict(int)

    async def answer(self, request):
        await request.read()
        action = (await request.post()).get("Action")
        self.calls[action] += 1
        return web.Response(**(self.replies.pop(0) if self.replies else self.always[action]))


@contextlib.asynccontextmanager
async def serve_script():
    script, app = Scripted(), web.Application()
    app.router.add_route("*", "/{path:.*}", script.answer)
    async with TestServer(app, host="127.0.0.1") as server:
        script.url = str(server.make_url("/"))
        yield script
    assert script.replies == []
