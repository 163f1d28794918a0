"""A job's URL as an address to call and a region to sign for."""

import functools
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from ec2gahp.failures import Failure

DEFAULT_REGION = "us-east-1"

_SCHEMES = {"http": "http", "https": "https", "x509": "https", "euca3": "http", "euca3s": "https"}
_SERVICES = ("ec2", "s3", "sqs", "events", "lambda", "cloudformation")
_AWS_HOST = re.compile(r".+\.(amazonaws\.com|amazonaws\.com\.cn|amazonaws\.eu|api\.aws)")
_REGION = re.compile(r"(?:s3-)?([a-z]{2,4}(?:-[a-z]+)+-\d+)")
_HOST = re.compile(
    r"(?!-)[a-z0-9-]{1,63}(?<!-)(\.(?!-)[a-z0-9-]{1,63}(?<!-))*\.?|[0-9a-f.]*:[0-9a-f:.]+"
)


@dataclass(frozen=True)
class Endpoint:
    url: str  # http or https
    host: str
    region: str
    uses_certificate: bool  # x509://: the key files are a client certificate and its key
    is_eucalyptus: bool


@functools.lru_cache(maxsize=256)
def parse(url: str, default_region: str | None = None) -> Endpoint:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise _invalid(url, "its host or port is malformed") from None
    host = parts.hostname or ""
    if parts.scheme not in _SCHEMES:
        raise _invalid(url, "it must start with https://, http://, x509://, euca3:// or euca3s://")
    if "@" in parts.netloc:
        raise _invalid(url, "it must not hold a user name or password")
    if not _HOST.fullmatch(host) or port == 0:
        raise _invalid(url, "its host or port is malformed")
    if parts.query or parts.fragment or not re.fullmatch("[!-~]+", url):
        raise _invalid(url, "it must be plain ASCII, without spaces, a query or a fragment")
    return Endpoint(
        url=f"{_SCHEMES[parts.scheme]}://{parts.netloc.lower()}{parts.path or '/'}",
        host=host,
        region=_region(host.removesuffix("."), default_region),
        uses_certificate=parts.scheme == "x509",
        is_eucalyptus=parts.scheme.startswith("euca"),
    )


def sibling_url(url: str, service: str) -> str:
    """Another service of the same cloud: the region's own on AWS, otherwise the same URL."""
    endpoint = parse(url)
    aws = _AWS_HOST.fullmatch(endpoint.host.removesuffix("."))
    if not aws:
        return url
    domain = "amazonaws.com" if aws[1] == "api.aws" else aws[1]
    return f"https://{service}.{endpoint.region}.{domain}/"


def _region(host: str, configured: str | None) -> str:
    labels = host.split(".")
    on_aws = _AWS_HOST.fullmatch(host)
    for label in reversed(labels) if on_aws or "ec2" in labels[:2] else labels[1:2]:
        if match := _REGION.fullmatch(label):
            return match[1]
    if on_aws and len(labels) == 3:  # ec2.amazonaws.com
        return DEFAULT_REGION
    # A private cloud names its regions as it likes, so a setting wins over this guess.
    guess = labels[1] if labels[0] in _SERVICES and len(labels) > 3 and not on_aws else None
    return configured or guess or DEFAULT_REGION


def _invalid(url: str, cause: str) -> Failure:
    return Failure("E_INVALID_SERVICE_URL", f"Cannot use the URL '{url}': {cause}.")
