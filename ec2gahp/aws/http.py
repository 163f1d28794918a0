"""One signed request over the network: TLS, proxies, and bodies that stream to and from files."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from ec2gahp.failures import Failure, Kind, describe
from ec2gahp.files import file_failure
from ec2gahp.model import Reply
from ec2gahp.runtime import Runtime
from ec2gahp.settings import Settings

MAX_REPLY = 2**30  # a server that does not page sends a whole listing at once
_IDLE_SECONDS = 12  # AWS closes idle connections after about 20
_CONNECT_SECONDS = 15  # under an attempt's time-out, after which it might have been sent
_CHUNK = 2**20

Certificate = tuple[str, str]  # the files of a client certificate and of its key
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
)


@dataclass
class Outgoing:
    method: str
    url: str
    headers: Mapping[str, str]
    body: Any
    proxy: str | None
    certificate: Certificate | None
    download: str | None


class Http:
    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._settings = settings
        self._runtime = runtime
        self._contexts: dict[Certificate | None, ssl.SSLContext] = {}
        self._loading = asyncio.Lock()
        # The gateway bounds the calls under way, before they are signed, and times them.
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Content-Type", "Accept-Encoding"],
            auto_decompress=False,
        )

    async def send(self, request: Outgoing) -> Reply:
        url = URL(request.url, encoded=True)
        secure = url.scheme == "https" or (request.proxy or "").startswith("https:")
        try:
            async with self.session.request(
                request.method,
                url,
                headers=request.headers,
                data=request.body,
                proxy=request.proxy,
                ssl=await self._context(request.certificate) if secure else True,
                allow_redirects=False,
            ) as response:
                return await self._read(response, request.download)
        except (aiohttp.ClientError, OSError) as error:
            # A refused client certificate can look like any other broken connection.
            if request.certificate or isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
                self.forget(request.certificate)
            raise _unreachable(url, error) from None

    def forget(self, certificate: Certificate | None) -> None:
        """Have the next attempt load the trusted authorities and the certificate afresh."""
        self._contexts.pop(certificate, None)

    async def _read(self, response: aiohttp.ClientResponse, download: str | None) -> Reply:
        headers = {name.lower(): value for name, value in response.headers.items()}
        if download and response.status < 300:
            await self._save(response, download)
            return Reply(response.status, headers, b"")
        chunks, size = [], 0
        async for chunk in response.content.iter_any():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_REPLY:
                raise OSError(f"the reply has more than {MAX_REPLY:,} bytes")
        return Reply(response.status, headers, b"".join(chunks))

    async def _save(self, response: aiohttp.ClientResponse, path: str) -> None:
        async def on_disk(work: Any, *arguments: Any) -> Any:
            try:
                return await self._runtime.offload(work, *arguments)
            except OSError as error:
                raise file_failure("write", path, error) from None

        file = await on_disk(open, path, "wb")
        try:
            async for chunk in response.content.iter_chunked(_CHUNK):
                await on_disk(file.write, chunk)
            await on_disk(file.flush)
        finally:
            with contextlib.suppress(OSError):
                file.close()

    async def _context(self, certificate: Certificate | None) -> ssl.SSLContext:
        async with self._loading:
            if certificate not in self._contexts:
                context = await self._runtime.offload(tls_context, self._settings, certificate)
                self._contexts[certificate] = context
            return self._contexts[certificate]


def tls_context(settings: Settings, certificate: Certificate | None = None) -> ssl.SSLContext:
    """Blocks. It always verifies: against the authorities that HTCondor names, or the system's."""
    try:
        if settings.ca_dir:
            os.listdir(settings.ca_dir)  # OpenSSL takes a missing folder for an empty one
        context = ssl.create_default_context(cafile=settings.ca_file, capath=settings.ca_dir)
    except OSError as error:
        path = "' and '".join(filter(None, (settings.ca_file, settings.ca_dir)))
        failure = file_failure("load the trusted authorities from", path, error)
        raise failure.replace(code="E_CURL_IO", kind=Kind.TRANSIENT) from None
    # As curl does, on every Python: 3.13's strictness refuses many private clouds' authorities.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    if certificate:
        try:
            context.load_cert_chain(*certificate, password="")  # never prompt for one
        except (OSError, ValueError) as error:
            failure = file_failure("load the certificate and key", "', '".join(certificate), error)
            raise failure.replace(kind=Kind.SUSPECT) from None
    return context


def _unreachable(url: URL, error: BaseException) -> Failure:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = f"TLS: {error.certificate_error}. Check GAHP_SSL_CAFILE and GAHP_SSL_CADIR"
    elif isinstance(error, aiohttp.ClientConnectorError):
        cause = f"{error.host}:{error.port}: {describe(error.os_error)}"
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"the proxy answered HTTP {error.status}"
    elif isinstance(error, aiohttp.ClientResponseError | aiohttp.ServerDisconnectedError):
        cause = "the connection ended without a valid reply"  # their own text quotes headers
    else:
        cause = describe(error)
    return Failure(
        "E_CURL_IO",
        f"No answer from {url.origin()}: {cause}.",
        Kind.TRANSIENT,
        in_doubt=not isinstance(error, _NEVER_SENT),
    )
