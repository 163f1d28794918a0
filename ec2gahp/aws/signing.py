"""Signature version 4 by botocore, at a time that we choose, so a wrong clock can be mended."""

import time
from typing import Any

from botocore import auth
from botocore.credentials import Credentials

from ec2gahp.aws.keys import Keys


def sign(
    request: Any, keys: Keys, service: str, region: str, now: float, digest: str | None
) -> None:
    """`digest` is the SHA-256 of a body that will be streamed."""
    signer = (_S3Signer if service == "s3" else _Signer)(_credentials(keys), service, region)
    signer.now, signer.digest = now, digest
    signer.add_auth(request)


def presign(request: Any, keys: Keys, service: str, region: str, seconds: int) -> None:
    signer = auth.S3SigV4QueryAuth if service == "s3" else auth.SigV4QueryAuth
    signer(_credentials(keys), service, region, expires=seconds).add_auth(request)


def _credentials(keys: Keys) -> Any:
    return Credentials(keys.access_key, keys.secret_key, keys.token)


class _Signer(auth.SigV4Auth):  # type: ignore[misc]
    now: float
    digest: str | None
    _headers: Any = None

    def _modify_request_before_signing(self, request: Any) -> None:
        request.context["timestamp"] = time.strftime(auth.SIGV4_TIMESTAMP, time.gmtime(self.now))
        super()._modify_request_before_signing(request)

    def headers_to_sign(self, request: Any) -> Any:
        """Asked for twice, and botocore's kind of mapping is slow."""
        self._headers = self._headers or super().headers_to_sign(request)
        return self._headers

    def payload(self, request: Any) -> Any:
        return self.digest or super().payload(request)


class _S3Signer(_Signer, auth.S3SigV4Auth):  # type: ignore[misc]
    pass
