"""`FROM INSTANCE`: the keys of the host's IAM role, by IMDSv2 only."""

import asyncio
from urllib.parse import quote

import aiohttp

from ec2gahp.aws.keys import Keys, keys_from_json
from ec2gahp.failures import Failure, Kind, describe

_ROLES = "latest/meta-data/iam/security-credentials/"
_FRESH_FOR = 60.0  # new keys are served five minutes before the old ones expire


class InstanceRole:
    def __init__(self, url: str | None, http: aiohttp.ClientSession) -> None:
        self._url = url and url.rstrip("/")
        self._http = http
        self._keys: Keys | None = None
        self._stale_at = 0.0
        self._fetching = asyncio.Lock()

    async def keys(self) -> Keys:
        now = asyncio.get_running_loop().time
        async with self._fetching:
            if self._keys is None or now() >= self._stale_at:
                self._keys = await self._fetch()
                self._stale_at = now() + _FRESH_FOR
            return self._keys

    def forget(self) -> None:
        self._keys = None

    async def _fetch(self) -> Keys:
        if not self._url:
            raise _failure("AWS_EC2_METADATA_DISABLED is true", Kind.SUSPECT)
        try:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
            token = await self._ask("PUT", "latest/api/token", lifetime)
            headers = {"X-aws-ec2-metadata-token": token}
            role = (await self._ask("GET", _ROLES, headers)).partition("\n")[0]
            return keys_from_json(await self._ask("GET", _ROLES + quote(role), headers))
        except (ValueError, KeyError):
            raise _failure("the metadata service's reply holds no keys", Kind.TRANSIENT) from None
        except (aiohttp.ClientError, OSError) as error:
            raise _failure(describe(error), Kind.TRANSIENT) from None

    async def _ask(self, method: str, path: str, headers: dict[str, str]) -> str:
        async with self._http.request(
            method, f"{self._url}/{path}", headers=headers, allow_redirects=False
        ) as response:
            if response.status in (403, 404):
                cause = f"HTTP {response.status}; give this host an IAM role and enable IMDSv2"
                raise _failure(cause, Kind.SUSPECT)
            if response.status != 200:
                raise _failure(f"HTTP {response.status}", Kind.TRANSIENT)
            return (await response.text()).strip()


def _failure(cause: str, kind: Kind) -> Failure:
    return Failure("E_CURL_IO", f"Cannot get keys FROM INSTANCE: {cause}.", kind)
