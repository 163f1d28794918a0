"""A session with one task for each request. It knows nothing of where its bytes come from."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import astuple

import structlog

from ec2gahp.aws.gateway import Statistics
from ec2gahp.clients.plain import Policy
from ec2gahp.commands.base import Command
from ec2gahp.commands.dispatch import execute
from ec2gahp.commands.table import COMMANDS
from ec2gahp.wire.session import Rejected, Request, Session

# Whose work a task does, and so do the tasks that it starts. Transcripts go by it.
REQUEST_ID: ContextVar[int | None] = ContextVar("request_id", default=None)

log = structlog.get_logger()


class Server:
    def __init__(
        self,
        policy: Awaitable[Policy],
        write: Callable[[bytes], None],
        explain: Callable[[str], None] | None = None,
    ) -> None:
        """Lines are answered at once; only their work waits for `policy`."""
        self._policy = asyncio.ensure_future(policy)
        self._write = write
        self._explain = explain
        self._session = Session(COMMANDS, self._statistics)
        self._requests: set[asyncio.Task[None]] = set()

    @property
    def has_quit(self) -> bool:
        return self._session.has_quit

    def feed(self, data: bytes) -> None:
        for event in self._session.receive(data):
            if isinstance(event, Rejected):
                log.warning("line rejected", cause=event.reason)
                if self._explain:
                    self._explain(event.reason)
            else:
                task = asyncio.create_task(self._work(event))
                self._requests.add(task)
                task.add_done_callback(self._requests.discard)
        self._flush()

    def finish(self, request_id: int, result: bytes) -> None:
        self._session.finish(request_id, result)
        self._flush()

    async def _work(self, request: Request[Command]) -> None:
        REQUEST_ID.set(request.id)
        self.finish(request.id, await execute(await self._policy, request))

    def _flush(self) -> None:
        if data := self._session.drain():
            self._write(data)

    def _statistics(self) -> Sequence[int]:
        ready = self._policy.done()
        return astuple(self._policy.result().services.gateway.statistics if ready else Statistics())
