"""Loads the SDK in a thread, since importing it takes most of a second."""

import asyncio
import gc
from typing import TYPE_CHECKING, Any

from ec2gahp.aws.calls import Call
from ec2gahp.files import Files
from ec2gahp.model import Account, Reply
from ec2gahp.runtime import Runtime
from ec2gahp.settings import Settings

if TYPE_CHECKING:
    from ec2gahp.aws.sdk import Sdk


class SdkTransport:
    def __init__(self, settings: Settings, runtime: Runtime, files: Files) -> None:
        self._settings = settings
        self._runtime = runtime
        self._files = files
        self._loading: asyncio.Task[Sdk] | None = None

    def warm_up(self, *services: str) -> "asyncio.Task[Sdk]":
        if self._loading is None:
            self._loading = asyncio.create_task(self._load(services))
        return self._loading

    async def send(self, account: Account, call: Call[Any]) -> Reply:
        return await (await self._sdk()).send(account, call)

    async def presign(self, account: Account, call: Call[Any], seconds: int) -> str:
        return await (await self._sdk()).presign(account, call, seconds)

    async def close(self) -> None:
        if self._loading:
            await (await self._sdk()).close()

    async def _sdk(self) -> "Sdk":
        return await asyncio.shield(self.warm_up())

    async def _load(self, services: tuple[str, ...]) -> "Sdk":
        session = await self._runtime.offload(_import_sdk, services)
        from ec2gahp.aws.sdk import Sdk

        return Sdk(session, self._settings, self._runtime, self._files)


def _import_sdk(services: tuple[str, ...]) -> Any:
    from ec2gahp.aws import sdk

    session = sdk.isolated_session()
    for service in services:
        sdk.load_model(session, service)
    gc.set_threshold(20_000)  # at the usual 700, it keeps walking requests that are under way
    gc.freeze()  # or each full collection walks the SDK's models, and stalls the loop
    return session
