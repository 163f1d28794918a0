"""The way to the service, step by step. A step that fails makes those that need it pointless."""

import asyncio
import contextlib
import email.utils
import ipaddress
import os
import socket
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from urllib.parse import urlsplit

from ec2gahp.app import Standalone
from ec2gahp.aws import endpoints
from ec2gahp.aws.calls import Call
from ec2gahp.aws.documents import nothing
from ec2gahp.aws.endpoints import Endpoint
from ec2gahp.aws.keys import FROM_INSTANCE
from ec2gahp.aws.transport.tls import tls_context
from ec2gahp.failures import Failure, Kind, describe
from ec2gahp.lifecycle import server_type
from ec2gahp.model import Account, Reply
from ec2gahp.settings import Settings
from ec2gahp.tools.doctor import permissions
from ec2gahp.tools.doctor.checks import (
    ATTEMPT_SECONDS,
    Check,
    Verdict,
    brief_caller,
    fail,
    note,
    ok,
    skip,
)
from ec2gahp.tools.terminal import duration

_SUBJECTS = ("region", "keys", "DNS", "connection", "TLS", "clock", "sign-in", "server type")
_NOTICEABLE_SKEW, _REFUSED_SKEW = 30, 300
_KEYS_SECONDS = 15
_TRUST = (
    "Set GAHP_SSL_CAFILE or GAHP_SSL_CADIR to the authority that signed the server's certificate,"
    " or unset both to use the system's; X509_CERT_FILE and X509_CERT_DIR win over them."
)


async def examine(parts: Standalone, account: Account, image: str | None) -> AsyncIterator[Check]:
    unchecked = dict.fromkeys((*_SUBJECTS, permissions.SUBJECT))
    async for check in _steps(parts, account, image):
        unchecked.pop(check.subject, None)
        yield check
    for subject in unchecked:
        yield skip(subject, "not until the above is mended")


async def _steps(parts: Standalone, account: Account, image: str | None) -> AsyncIterator[Check]:
    settings = parts.services.settings
    try:
        endpoint = endpoints.parse(account.url, settings.region)
    except Failure as failure:
        yield fail("URL", failure.message, "Give one like https://ec2.us-east-1.amazonaws.com/")
        return
    yield _region(account.url, endpoint, settings)
    await parts.transport.warm_up()  # or its loading would count against the time-outs
    proxy = _proxy(endpoint)
    yield (keys := await _keys(parts, account, endpoint))
    yield (dns := await _dns(endpoint, proxy))
    if distrust := _unloadable_trust(settings, endpoint):
        yield distrust
    elif Verdict.FAIL not in (keys.verdict, dns.verdict):
        async for check in _call(parts, account, endpoint, proxy, image):
            yield check


def _region(url: str, endpoint: Endpoint, settings: Settings) -> Check:
    if endpoints.parse(url, "other").region != "other":
        return ok("region", f"{endpoint.region}, from the URL")
    if settings.region:
        return ok("region", f"{endpoint.region}, from EC2_GAHP_REGION")
    return ok("region", f"{endpoint.region}, assumed; EC2_GAHP_REGION would set it")


async def _keys(parts: Standalone, account: Account, endpoint: Endpoint) -> Check:
    _, public, secret = account
    if endpoint.uses_certificate:
        found = "a client certificate and its key"
        remedy = "With x509://, name a PEM certificate and its unencrypted key, in that order."
    elif FROM_INSTANCE in (public, secret):
        found = "from this host's IAM role"
        remedy = "Run on an EC2 instance with an IAM role and IMDSv2, or name two key files."
    else:
        found = "both are readable and well formed"
        remedy = (
            "Name files that this user can read, with a key each or as an AWS credentials file."
        )
    try:
        await _load_keys(parts, account, endpoint)
    except Failure as failure:
        return fail("keys", failure.message, remedy)
    except TimeoutError:
        return fail("keys", f"No keys after {_KEYS_SECONDS} s.", remedy)
    with contextlib.suppress(OSError):
        if os.stat(secret).st_mode & 0o077:
            return note("keys", f"others than its owner can use '{secret}'", "chmod 600 that file.")
    return ok("keys", found)


async def _load_keys(parts: Standalone, account: Account, endpoint: Endpoint) -> None:
    async with asyncio.timeout(_KEYS_SECONDS):
        if endpoint.uses_certificate:
            pair = (account.access_key_file, account.secret_key_file)
            await asyncio.to_thread(tls_context, Settings(), pair)
        else:  # signing fetches the keys as a call would, and sends nothing
            await parts.transport.presign(account, Call("ec2", "DescribeKeyPairs", {}, nothing), 1)


def _proxy(endpoint: Endpoint) -> str | None:
    """Its host, without any password."""
    url = urlsplit(endpoint.url)
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.netloc):
        return None
    return urlsplit(proxy if "//" in proxy else f"//{proxy}").hostname


async def _dns(endpoint: Endpoint, proxy: str | None) -> Check:
    name = f"the proxy {proxy}" if proxy else endpoint.host
    try:
        async with asyncio.timeout(ATTEMPT_SECONDS):
            resolve = asyncio.get_running_loop().getaddrinfo
            found = await resolve(proxy or endpoint.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        spelling = "HTTPS_PROXY and HTTP_PROXY" if proxy else "the URL and its region"
        remedy = f"Check the spelling of {spelling}, and this host's /etc/resolv.conf."
        return fail("DNS", f"Cannot resolve {name}: {describe(error)}.", remedy)
    address = str(found[0][4][0])
    return ok("DNS", f"{name} {'needs none' if name.endswith(address) else f'is {address}'}")


def _unloadable_trust(settings: Settings, endpoint: Endpoint) -> Check | None:
    try:
        if _is_secure(endpoint):
            tls_context(settings)
    except Failure as failure:
        return fail("TLS", failure.message, _TRUST)
    return None


async def _call(
    parts: Standalone, account: Account, endpoint: Endpoint, proxy: str | None, image: str | None
) -> AsyncIterator[Check]:
    """The grid manager's own ping shows all the rest."""
    context = parts.services.context(account, brief_caller(parts, account))
    refusal = None
    try:
        reply: Reply | None = await server_type.ping(context)
    except Failure as failure:
        refusal, reply = failure, failure.reply
    if reply is None:
        assert refusal
        yield _unreachable(refusal, endpoint)
        return
    for check in _reached(reply, endpoint, proxy, parts.services.settings):
        yield check
    if refusal:
        yield _refused(refusal, endpoint)
        return
    yield ok("sign-in", "the service accepts the keys")
    kind = context.state.server_type or ""
    caveat = "" if kind in server_type.HONOURING_TOKENS else "; it may ignore idempotency tokens"
    yield ok("server type", kind + caveat)
    for check in await permissions.examine(parts, account, kind, image):
        yield check


def _unreachable(failure: Failure, endpoint: Endpoint) -> Check:
    if "TLS:" in failure.message:
        return fail("TLS", failure.message, f"{_TRUST} Check this host's date, too.")
    if "SSL" in failure.message:
        remedy = "Check that the port speaks TLS, and whether it wants a certificate (x509://)."
        return fail("TLS", failure.message, remedy)
    remedy = "Check the URL's scheme and port, the firewall, and HTTPS_PROXY and NO_PROXY."
    if endpoint.uses_certificate:
        remedy += " A server that refuses the client certificate may just hang up."
    return fail("connection", failure.message, remedy)


def _reached(
    reply: Reply, endpoint: Endpoint, proxy: str | None, settings: Settings
) -> Iterator[Check]:
    yield ok("connection", f"{endpoint.url} answers{f' through {proxy}' if proxy else ''}")
    if _is_secure(endpoint):
        trust = " and ".join(filter(None, (settings.ca_file, settings.ca_dir)))
        yield ok("TLS", f"verified against {trust or 'the authorities of the system'}")
    elif _is_loopback(endpoint.host):
        yield ok("TLS", "not used, on loopback")
    else:
        yield note("TLS", "not used: user data and private keys travel in clear", "Use https://.")
    yield _clock(reply)


def _clock(reply: Reply) -> Check:
    try:
        skew = time.time() - email.utils.parsedate_to_datetime(reply.headers["date"]).timestamp()
    except (KeyError, ValueError, OverflowError):
        return skip("clock", "the service does not tell its time")
    if abs(skew) <= _NOTICEABLE_SKEW:
        return ok("clock", f"within {_NOTICEABLE_SKEW} s of the service's")
    text = f"{duration(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the service's"
    remedy = "Keep this host's time with NTP (chrony); AWS refuses signatures 5 minutes off."
    return (fail if abs(skew) > _REFUSED_SKEW else note)("clock", text, remedy)


def _refused(failure: Failure, endpoint: Endpoint) -> Check:
    if "region" in failure.message.partition("Check the keys")[0].lower():
        remedy = f"We sign for {endpoint.region}. Name the right one in the URL or EC2_GAHP_REGION."
        return fail("region", failure.message, remedy)
    if failure.kind is Kind.DENIED:
        remedy = (
            "Check that the keys are active, unexpired, of one pair and not swapped,"
            f" and that the account has the region {endpoint.region} enabled."
        )
    elif failure.transient:
        remedy = "Try again later. If it lasts, check that no proxy or portal answers for EC2."
    else:
        remedy = "Check that the URL, path included, is an EC2 endpoint, and the account is open."
    return fail("sign-in", failure.message, remedy)


def _is_secure(endpoint: Endpoint) -> bool:
    return endpoint.url.startswith("https:")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
