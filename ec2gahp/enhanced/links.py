"""The instance's presigned URLs, and how it gets fresh ones before they expire.

A URL dies with the keys that signed it. So the agent's URLs are in an object, `links`, that it
reads again and again, and one of them leads to that object itself. The status hook rewrites it in
time. The user data holds only the first URL, and is rewritten too for a launch that still waits.
"""

import asyncio
import json
import time

from ec2gahp.enhanced import manifest, notes, store, userdata
from ec2gahp.enhanced.attempt import URL_SECONDS, Attempt
from ec2gahp.enhanced.notes import Notes

_RETRY_SECONDS = 10  # of a renewal; the status hook tries again
_LONGEST_USE = 86_400  # which also keeps the object from the bucket's expiry
# Each allows one method on one object.
_GRANTS = {
    "GET": ("links", "manifest", "inputs"),
    "PUT": ("heartbeat", "outputs", "report"),
    "DELETE": ("heartbeat", "outputs", "report"),
}


async def issue(remote: store.Store, noted: Notes) -> None:
    """Call S3 before this, since only a reply can show that this host's clock is wrong."""
    account, settings = remote.attempt.account, remote.aws.services.settings
    files = notes.key_files(account.access_key_file, account.secret_key_file)
    keys, now = await remote.keys(), time.time()
    life = min(URL_SECONDS, keys.expires - now if keys.expires else URL_SECONDS)
    grants = _GRANTS | {"GET": (*_GRANTS["GET"], *noted.ad.string("Shared").split())}
    urls = {
        f"{method} {what}": await remote.link(method, what)
        for method, objects in grants.items()
        for what in objects
    }
    # Temporary keys may be replaced only just before they expire.
    pause = max(1, min(5, life / 20)) if keys.token else 30
    document = {"version": manifest.VERSION, "pause": pause, "urls": urls}
    user_data = userdata.build(urls["GET links"])
    await remote.put("links", json.dumps(document, indent=1).encode())
    noted.write(notes.USER_DATA, user_data)
    noted.update(
        HeartbeatUrl=await remote.link("GET", "heartbeat"),
        ReportUrl=await remote.link("GET", "report"),
        CaFile=settings.ca_file,
        CaDir=settings.ca_dir,
        KeyFiles=files,
        Expires=int(now + life),
        RenewAt=int(now + min(life / 3, _LONGEST_USE)),
    )


def renew(attempt: Attempt, noted: Notes) -> None:
    async def work() -> None:
        async with store.connect(attempt, _RETRY_SECONDS) as remote:
            if await remote.find("links"):  # without it, cleanup has been here
                await issue(remote, noted)

    asyncio.run(work())
