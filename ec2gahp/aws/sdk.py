"""The real transport. aiobotocore's clients write each request; we sign it and take the raw reply.

The clients hold no keys and see no `AWS_*` setting, so nothing of the environment reaches a job's
calls, and one client serves every account on an endpoint.
"""

import asyncio
import contextlib
import email.utils
import functools
import hashlib
import os
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import urlencode

import botocore
import structlog
from aiobotocore.config import AioConfig
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from botocore.awsrequest import AWSRequest
from botocore.configprovider import BOTOCORE_DEFAUT_SESSION_VARIABLES
from botocore.exceptions import ParamValidationError
from botocore.httpsession import ProxyConfiguration
from botocore.utils import get_environ_proxies

from ec2gahp import __version__
from ec2gahp.aws import endpoints, signing
from ec2gahp.aws.calls import Call
from ec2gahp.aws.endpoints import Endpoint
from ec2gahp.aws.http import Certificate, Http, Outgoing
from ec2gahp.aws.keys import FROM_INSTANCE, Keys, read_keys
from ec2gahp.aws.role import InstanceRole
from ec2gahp.failures import Failure, bad_argument
from ec2gahp.files import Files, file_failure, open_regular
from ec2gahp.model import Account, Reply
from ec2gahp.runtime import Runtime
from ec2gahp.settings import Settings

MAX_QUERY = 2 * 2**20  # far more than EC2 takes, and still quick to encode on the loop
_HIDDEN = b"(hidden)"
_SHORTEST_SECRET = 8  # hiding a shorter one would mangle ordinary words
_TOLERATED_SKEW = 30.0

log = structlog.get_logger()


@dataclass
class _Attempt:
    """What the client's hooks need to know. They get it through a context variable."""

    http: Http
    call: Call[Any]
    region: str
    now: float
    proxy: str | None
    keys: Keys | None = None
    certificate: Certificate | None = None
    upload: BinaryIO | None = None
    digest: str | None = None
    reply: Reply | None = None


_attempt: ContextVar[_Attempt] = ContextVar("attempt")


class _Answered(Exception):
    """Leaves the client with the raw reply, before botocore can parse, follow or retry it."""


class _RawSession(AIOHTTPSession):  # type: ignore[misc]
    async def send(self, request: Any) -> None:
        await _send(request.method, request.url, request.headers, request.body)


async def _send_query(params: dict[str, Any], **_: Any) -> None:
    """EC2's calls leave the client early: its remaining steps only slow a launch down."""
    call = _attempt.get().call
    if sum(len(name) + len(value) for name, value in call.params.items()) > MAX_QUERY:
        raise bad_argument(f"The parameters of {call.operation} take over {MAX_QUERY:,} bytes.")
    query = {"Version": params["body"]["Version"], **call.params, "Action": call.operation}
    body = urlencode(query, errors="surrogateescape").encode()
    request = AWSRequest(params["method"], params["url"], params["headers"], body)
    _sign(request)
    await _send(request.method, request.url, request.headers, body)


async def _send(method: str, url: str, signed_headers: Any, body: Any) -> None:
    attempt = _attempt.get()
    headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in signed_headers.items()}
    if attempt.upload:
        headers["Content-Length"] = str(os.fstat(attempt.upload.fileno()).st_size)
    body, download = attempt.upload or body, attempt.call.download
    request = Outgoing(method, url, headers, body, attempt.proxy, attempt.certificate, download)
    attempt.reply = await attempt.http.send(request)
    raise _Answered


def _proxy_for(url: str) -> str | None:
    proxy: str | None = ProxyConfiguration(get_environ_proxies(url)).proxy_url_for(url)
    return proxy


def _sign(request: Any, **_: Any) -> None:
    attempt = _attempt.get()
    if attempt.keys:
        service = attempt.call.service
        signing.sign(request, attempt.keys, service, attempt.region, attempt.now, attempt.digest)


def isolated_session() -> Any:
    """A session that reads no environment variable and no file of the user's."""
    variables = {
        name: (None, None, default, convert)
        for name, (_, _, default, convert) in BOTOCORE_DEFAUT_SESSION_VARIABLES.items()
    }
    no_file = (None, None, os.devnull, None)
    return AioSession(variables | {"config_file": no_file, "credentials_file": no_file})


def load_model(session: Any, service: str) -> None:
    """Blocks for up to half a second; a client is quick to make afterwards."""
    loader = session.get_component("data_loader")
    loader.load_service_model(service, "service-2", api_version=None)
    loader.load_service_model(service, "endpoint-rule-set-1", api_version=None)
    for name in ("endpoints", "partitions", "sdk-default-configuration", "_retry"):
        loader.load_data(name)


class Sdk:
    def __init__(self, session: Any, settings: Settings, runtime: Runtime, files: Files) -> None:
        self._session = session
        self._settings = settings
        self._runtime = runtime
        self._files = files
        self._http = Http(settings, runtime)
        self._role = InstanceRole(settings.metadata_url, self._http.session)
        self._clients: dict[tuple[str, Endpoint], Any] = {}
        self._readings: dict[Account, asyncio.Task[Keys]] = {}
        self._proxy_for = functools.cache(_proxy_for)
        self._skew: dict[str, float] = {}
        self._creating = asyncio.Lock()
        self._open = contextlib.AsyncExitStack()
        self._open.push_async_callback(self._http.session.close)

    async def send(self, account: Account, call: Call[Any]) -> Reply:
        endpoint = endpoints.parse(account.url, self._settings.region)
        client = await self._client(call.service, endpoint)
        now = time.time() + self._skew.get(account.url, 0)
        attempt = _Attempt(self._http, call, endpoint.region, now, self._proxy_for(endpoint.url))
        if endpoint.uses_certificate:
            attempt.certificate = (account.access_key_file, account.secret_key_file)
        else:
            attempt.keys = await self._keys(account)
        reply = await self._exchange(client, attempt)
        if reply.status < 300:
            return reply
        if reply.status in (400, 401, 403):  # the keys may have been renewed
            self._role.forget()
            self._correct_clock(account.url, reply)
            if attempt.certificate:
                self._http.forget(attempt.certificate)
        return reply._replace(body=_without_secrets(reply.body, attempt))

    async def presign(self, account: Account, call: Call[Any], seconds: int) -> str:
        """A URL that makes the call without keys. Except for S3, `params` are Query parameters."""
        endpoint = endpoints.parse(account.url, self._settings.region)
        client = await self._client(call.service, endpoint)
        model = client.meta.service_model
        if call.service == "s3":
            name = botocore.xform_name(call.operation)
            url = await client.generate_presigned_url(name, dict(call.params))
            request = AWSRequest(model.operation_model(call.operation).http["method"], url)
        else:
            query = {"Action": call.operation, "Version": model.api_version, **call.params}
            request = AWSRequest("GET", f"{endpoint.url}?{urlencode(query)}")
        signing.presign(request, await self._keys(account), call.service, endpoint.region, seconds)
        return str(request.url)

    async def close(self) -> None:
        await self._open.aclose()

    def _correct_clock(self, url: str, reply: Reply) -> None:
        with contextlib.suppress(ValueError, KeyError, OverflowError):
            theirs = email.utils.parsedate_to_datetime(reply.headers["date"]).timestamp()
            skew = theirs - time.time()
            if abs(skew - self._skew.get(url, 0)) > _TOLERATED_SKEW:
                log.warning("clock differs from the service's", url=url, seconds=round(skew))
                self._skew[url] = skew

    async def _exchange(self, client: Any, attempt: _Attempt) -> Reply:
        call = attempt.call
        if call.upload:
            attempt.upload, attempt.digest = await self._runtime.offload(_open_upload, call.upload)
        previous = _attempt.set(attempt)
        try:
            method = getattr(client, botocore.xform_name(call.operation))
            await method(**({} if call.service == "ec2" else call.params))
        except _Answered:
            pass
        except ParamValidationError as error:
            raise bad_argument(str(error)) from None
        except UnicodeEncodeError:
            raise bad_argument(f"An argument of {call.operation} is not UTF-8.") from None
        finally:
            _attempt.reset(previous)
            if attempt.upload:
                attempt.upload.close()
        reply, attempt.reply = attempt.reply, None  # a traceback may keep the attempt alive
        assert reply
        return reply

    async def _keys(self, account: Account) -> Keys:
        named = (account.access_key_file, account.secret_key_file).count(FROM_INSTANCE)
        if named == 1:
            raise Failure("E_FILE_IO", f"Both key files must be {FROM_INSTANCE}, or neither.")
        if named:
            return await self._role.keys()
        # Calls that leave together share one reading, since a thread for each is costly.
        if (reading := self._readings.get(account)) is None or reading.done():
            work = self._runtime.offload(read_keys, self._files, account)
            reading = self._readings[account] = asyncio.create_task(work)
        return await asyncio.shield(reading)

    async def _client(self, service: str, endpoint: Endpoint) -> Any:
        if (service, endpoint) not in self._clients:
            async with self._creating:
                if (service, endpoint) not in self._clients:
                    self._clients[service, endpoint] = await self._create(service, endpoint)
        return self._clients[service, endpoint]

    async def _create(self, service: str, endpoint: Endpoint) -> Any:
        await self._runtime.offload(load_model, self._session, service)
        config = AioConfig(
            http_session_cls=_RawSession,
            signature_version=botocore.UNSIGNED,
            retries={"total_max_attempts": 1},
            parameter_validation=service != "ec2",
            user_agent=f"ec2gahp/{__version__}",
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            # By path, because a private cloud may have no wildcard DNS for buckets.
            s3={"addressing_style": "path", "us_east_1_regional_endpoint": "regional"},
        )
        client = await self._open.enter_async_context(
            self._session.create_client(
                service, region_name=endpoint.region, endpoint_url=endpoint.url, config=config
            )
        )
        client.meta.events.register("before-call.ec2", _send_query)
        client.meta.events.register_last("request-created", _sign)
        return client


def _open_upload(path: str) -> tuple[BinaryIO, str]:
    try:
        with contextlib.ExitStack() as unless_it_works:
            file = unless_it_works.enter_context(open_regular(path))
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            unless_it_works.pop_all()
    except (OSError, ValueError) as error:
        raise file_failure("read", path, error) from None
    return file, digest


def _without_secrets(body: bytes, attempt: _Attempt) -> bytes:
    """Error documents sometimes quote the request, and they reach logs and hold reasons."""
    secrets = [value for name, value in attempt.call.params.items() if name.endswith("UserData")]
    if attempt.keys:
        secrets += [attempt.keys.token, attempt.keys.secret_key, attempt.keys.access_key]
    for secret in secrets:
        if secret and len(secret) >= _SHORTEST_SECRET:
            body = body.replace(secret.encode(errors="surrogateescape"), _HIDDEN)
    return body
