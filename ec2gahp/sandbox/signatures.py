"""Signature Version 4, checked independently of the SDK that signs."""

import hashlib
import hmac
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qsl, quote

from ec2gahp.sandbox.messages import Call, Refusal

MAX_SKEW = 300

_FIELD = re.compile(r"(Credential|SignedHeaders|Signature)=([^,\s]+)")
_BAD_KEYS = {
    "ec2": ("AuthFailure", "AWS was not able to validate the provided access credentials", 401),
    "s3": ("SignatureDoesNotMatch", "The request signature does not match.", 403),
}
_BAD_KEYS_ELSEWHERE = ("InvalidClientTokenId", "The security token is invalid.", 403)


@dataclass(frozen=True)
class Keys:
    secret: str = field(repr=False)
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class Signature:
    access_key: str
    scope: tuple[str, ...]
    header_names: str
    digest: str
    timestamp: str
    token: str | None
    lifetime: str | None  # of a presigned URL

    @property
    def service(self) -> str:
        return self.scope[2]


def signature_of(call: Call) -> Signature | None:
    fields = {k.removeprefix("X-Amz-"): v for k, v in _query(call) if k.startswith("X-Amz-")}
    if "Authorization" in call.headers:
        fields = dict(_FIELD.findall(call.headers["Authorization"]))
        fields["Date"] = call.headers.get("X-Amz-Date", "")
        fields["Security-Token"] = call.headers.get("X-Amz-Security-Token", "")
    access_key, *scope = fields.get("Credential", "").rsplit("/", 4)
    if len(scope) != 4:
        return None
    return Signature(
        access_key,
        tuple(scope),
        fields.get("SignedHeaders", ""),
        fields.get("Signature", ""),
        fields.get("Date", ""),
        fields.get("Security-Token") or None,
        fields.get("Expires"),
    )


def bad_keys(call: Call) -> Refusal:
    return Refusal(*_BAD_KEYS.get(call.service, _BAD_KEYS_ELSEWHERE))


def check_keys(call: Call, known: dict[str, Keys]) -> None:
    if call.action == "PostObject":  # of its form, only the policy is checked
        return
    signature = signature_of(call)
    keys = known.get(signature.access_key) if signature else None
    if not signature or not keys or signature.token != keys.token:
        raise bad_keys(call)
    if signature.digest != _digest(call, signature, keys.secret):
        raise bad_keys(call)


def check_time(call: Call, now: float, *, check_skew: bool) -> None:
    signature = signature_of(call)
    if not signature or not (check_skew or signature.lifetime):
        return
    try:
        signed = datetime.strptime(signature.timestamp, "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
        lifetime = int(signature.lifetime or MAX_SKEW)
    except ValueError:
        raise bad_keys(call) from None
    age = now - signed.timestamp()
    if -MAX_SKEW <= age <= lifetime:
        return
    if call.service == "s3":
        code = "AccessDenied" if signature.lifetime else "RequestTimeTooSkewed"
        raise Refusal(code, "Request has expired", 403)
    if call.service == "ec2" and age < 0:  # EC2 does not say that the clock is to blame
        raise bad_keys(call)
    raise Refusal("RequestExpired", "Request has expired.")


def _query(call: Call) -> list[tuple[str, str]]:
    return parse_qsl(call.target.partition("?")[2], keep_blank_values=True)


def _digest(call: Call, signature: Signature, secret: str) -> str:
    request = hashlib.sha256(_canonical_request(call, signature).encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", signature.timestamp, "/".join(signature.scope), request])
    key = f"AWS4{secret}".encode()
    for part in (*signature.scope, text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def _canonical_request(call: Call, signature: Signature) -> str:
    path = call.target.partition("?")[0]
    pairs = sorted((quote(k, safe=""), quote(v, safe="")) for k, v in _query(call))
    headers = (
        f"{name}:{' '.join(','.join(call.headers.get_all(name, [])).split())}\n"
        for name in signature.header_names.split(";")
    )
    return "\n".join(
        [
            call.method,
            path if call.service == "s3" else quote(path),
            "&".join(f"{k}={v}" for k, v in pairs if k != "X-Amz-Signature"),
            "".join(headers),
            signature.header_names,
            _payload_hash(call),
        ]
    )


def _payload_hash(call: Call) -> str:
    if call.service == "s3":
        return call.headers.get("X-Amz-Content-SHA256", "UNSIGNED-PAYLOAD")
    return hashlib.sha256(call.content()).hexdigest()
