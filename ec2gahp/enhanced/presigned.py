"""Read an object by its presigned URL, without the SDK, which costs ten times the status hook."""

import http.client
import ssl
import urllib.error
import urllib.request
from typing import NamedTuple


class Answer(NamedTuple):
    status: int  # 0: none came
    headers: dict[str, str]  # names in lower case
    body: bytes

    @property
    def found(self) -> bool:
        """Neither this nor `absent` is true of a fault, or of a proxy's page."""
        return self.status in (200, 206) and "etag" in self.headers

    @property
    def absent(self) -> bool:
        return self.status == 404 and b"<Code>NoSuchKey<" in self.body


def get(url: str, size: int | None = None, ca_file: str = "", ca_dir: str = "") -> Answer:
    """One try, since the next poll is the retry. With `size`, only so many bytes of the object."""
    request = urllib.request.Request(url, headers={"Range": f"bytes=0-{size - 1}"} if size else {})
    try:
        context = None
        if request.type == "https":
            context = ssl.create_default_context(cafile=ca_file or None, capath=ca_dir or None)
        try:
            reply = urllib.request.urlopen(request, timeout=5, context=context)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            body = reply.read(2**20)
            if reply.length:  # cut short
                return Answer(0, {}, b"")
            return Answer(reply.status, {k.lower(): v for k, v in reply.headers.items()}, body)
    except (OSError, http.client.HTTPException):
        return Answer(0, {}, b"")
