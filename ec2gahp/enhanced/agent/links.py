"""The presigned URLs, which the hooks renew: see `ec2gahp.enhanced.links`."""
# ruff: noqa: UP035

from typing import Callable, TypeVar

from . import web

T = TypeVar("T")
VERSION = 2


class Abandoned(Exception):
    """The job was removed or held, or its URLs have expired: no result can arrive."""


class Links:
    def __init__(self, url: str) -> None:
        self.urls = {"GET links": url}
        self.pause = 1
        self.gone = False

    def load(self) -> None:
        document = web.get_json(self.urls["GET links"], 15)
        if document["version"] != VERSION:
            raise SystemExit("the job has another version than this agent")
        self.urls, self.pause = document["urls"], document["pause"]

    def refresh(self) -> None:
        """One try."""
        try:
            web.once(self.load)
        except web.Failed as failure:
            self.gone = self.gone or failure.status in web.GONE

    def check_wanted(self) -> None:
        if self.gone:
            raise Abandoned

    def use(self, name: str, seconds: float, attempt: Callable[[str], T]) -> T:
        """Each try takes the newest URL."""

        def with_newest() -> T:
            url = self.urls[name]
            try:
                return attempt(url)
            except OSError:
                if url != self.urls[name]:
                    raise web.Damaged("its URL was being renewed") from None
                raise

        return web.persist(name, seconds, with_newest)
