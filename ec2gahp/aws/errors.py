"""An error reply as a Failure: its kind, whether the call may have acted, and one readable line."""

import contextlib
import re
from http import HTTPStatus

from ec2gahp.aws.calls import ForeignReply
from ec2gahp.aws.documents import json_object, local_name, parse_xml
from ec2gahp.failures import Cause, Failure, Kind
from ec2gahp.model import Reply

EXPIRED = frozenset({"RequestExpired", "RequestTimeTooSkewed"})
FORBIDDEN = frozenset({"UnauthorizedOperation", "AccessDenied", "AccessDeniedException"})

_CODES = {
    Kind.THROTTLED: {
        "RequestLimitExceeded",
        "RequestResourceCountExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
    },
    Kind.TRANSIENT: {
        "ConcurrentModificationException",
        "ConcurrentTagAccess",
        "InternalError",
        "InternalFailure",
        "RequestTimeout",
        "ServiceUnavailable",
        "Unavailable",
    },
    # Not TagLimitExceeded and the like, which waiting never clears.
    Kind.CAPACITY: {
        "InstanceLimitExceeded",
        "InsufficientAddressCapacity",
        "InsufficientCapacity",
        "InsufficientCapacityOnHost",
        "InsufficientFreeAddressesInSubnet",
        "InsufficientHostCapacity",
        "InsufficientInstanceCapacity",
        "InsufficientReservedInstanceCapacity",
        "InsufficientVolumeCapacity",
        "MaxSpotInstanceCountExceeded",
        "ReservationCapacityExceeded",
        "UnfulfillableCapacity",
        "VcpuLimitExceeded",
    },
    Kind.SUSPECT: {
        *EXPIRED,
        "AuthFailure",
        "ExpiredToken",
        "ExpiredTokenException",
        "InvalidAccessKeyId",
        "InvalidClientTokenId",
        "InvalidSignatureException",
        "SignatureDoesNotMatch",
        "UnrecognizedClientException",
    },
}
_KINDS = {code: kind for kind, codes in _CODES.items() for code in codes}
_CAUSES = {
    **dict.fromkeys(EXPIRED, Cause.EXPIRED_SIGNATURE),
    **dict.fromkeys(FORBIDDEN, Cause.FORBIDDEN),
    **dict.fromkeys(_CODES[Kind.CAPACITY], Cause.SOLD_OUT),
    "InstanceLimitExceeded": Cause.QUOTA,
    "VcpuLimitExceeded": Cause.QUOTA,
    "MaxSpotInstanceCountExceeded": Cause.QUOTA,
    "Unsupported": Cause.NOT_OFFERED,
    "InvalidInstanceID.NotFound": Cause.NOT_FOUND,
    "InstanceNotFound": Cause.NOT_FOUND,
    "InvalidSpotInstanceRequestID.NotFound": Cause.NOT_FOUND,
    "InvalidID": Cause.NOT_READY,
    "InvalidInstanceID": Cause.NOT_READY,
    "IncorrectInstanceState": Cause.NOT_READY,
    "IncorrectState": Cause.NOT_READY,
    "VolumeInUse": Cause.IN_USE,
    "InvalidKeyPair.NotFound": Cause.NO_KEY_PAIR,
    "InvalidGroup.NotFound": Cause.NO_GROUP,
    "InvalidKeyPair.Duplicate": Cause.DUPLICATE_KEY_PAIR,
    "KeyPairExists": Cause.DUPLICATE_KEY_PAIR,
    "IdempotentParameterMismatch": Cause.TOKEN_MISMATCH,
    "IdempotentInstanceTerminated": Cause.TOKEN_TERMINATED,
    "InvalidPaginationToken": Cause.STALE_PAGE,
    "InvalidNextToken": Cause.STALE_PAGE,
    "NextTokenExpired": Cause.STALE_PAGE,
}

_ADVICE = {
    "InvalidAMIID": "Check that the image exists in this region and is shared with the account.",
    "OperationNotPermitted": "If the instance is protected from termination, lift that.",
    "OptInRequired": "Accept the image's terms, or finish signing the account up.",
    "Blocked": "Ask AWS why the account is blocked.",
}
_REQUEST_ID = re.compile(rb"<(?:\w+:)?requestid>([\w+/=.-]{1,100})<", re.IGNORECASE)
_MAX_DOCUMENT = 2**20
_MAX_TEXT = 500  # leaves room in a hold reason for the request id and the advice


def request_id(reply: Reply) -> str | None:
    header = reply.headers.get("x-amzn-requestid") or reply.headers.get("x-amz-request-id")
    if header:
        return header
    match = _REQUEST_ID.search(reply.body[:512]) or _REQUEST_ID.search(reply.body[-512:])
    return match[1].decode() if match else None


def refusal(reply: Reply, operation: str) -> Failure:
    code, text = _code_and_text(reply)
    kind = _KINDS.get(code) or _kind_of_status(reply.status, code)
    said = f"{code}: {text}" if code else f"HTTP {reply.status} {_phrase(reply.status)}"
    parts = [said.rstrip(" .:") + "."]
    if reference := request_id(reply):
        parts.append(f"({operation}, request {reference})")
    if code in FORBIDDEN:
        parts.append(f"Allow {operation} in the IAM policy of these keys.")
    parts.append(_ADVICE.get(code.partition(".")[0], ""))
    return Failure(
        f"E_HTTP_RESPONSE_NOT_200 ({reply.status})",
        " ".join(parts),
        kind,
        aws_code=code,
        cause=_cause(code, text),
        reply=reply,
        in_doubt=kind is Kind.TRANSIENT,
    )


def foreign(operation: str, cause: ForeignReply) -> Failure:
    message = f"The reply to {operation} is not the expected document: {cause}."
    return Failure("E_CURL_IO", message, Kind.TRANSIENT, in_doubt=True)


def _cause(code: str, text: str) -> Cause | None:
    if "Invalid IAM Instance Profile" in text:
        return Cause.NO_ROLE
    return _CAUSES.get(code)


def _kind_of_status(status: int, code: str) -> Kind:
    if status == 429:
        return Kind.THROTTLED
    if status == 401:
        return Kind.SUSPECT
    if status >= 500 or status == 408:
        return Kind.TRANSIENT
    # A redirect without an error document is a portal or a proxy, not the service's verdict.
    return Kind.TRANSIENT if status < 400 and not code else Kind.FATAL


def _code_and_text(reply: Reply) -> tuple[str, str]:
    found: dict[str, object] = {}
    if len(reply.body) <= _MAX_DOCUMENT:
        with contextlib.suppress(ForeignReply):
            root = parse_xml(reply.body)
            found = {local_name(e).lower(): e.text for e in root.iter("{*}Code", "{*}Message")}
        with contextlib.suppress(ForeignReply):
            found = {name.lower(): value for name, value in json_object(reply).items()}
    code = found.get("code") or found.get("__type") or reply.headers.get("x-amzn-errortype", "")
    code = str(code).rpartition("#")[2].partition(":")[0].strip()[:100]
    # Signature errors go on to quote the whole request, headers included.
    text = re.split(r"\s*The Canonical String", str(found.get("message") or ""))[0]
    text = re.sub(r"<[^<>]*>|Encoded authorization failure message:\s*\S+", "", text)
    return re.sub(r"^(Client|Server)\.", "", code), text.strip()[:_MAX_TEXT]


def _phrase(status: int) -> str:
    try:
        return HTTPStatus(status).phrase
    except ValueError:
        return ""
