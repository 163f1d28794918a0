"""An instance's user data: the agent, the address of its links, and the way to shut down."""

import base64
import gzip
import io
import shlex
import zipfile
from importlib import resources

from ec2gahp.enhanced.job import Unrunnable

LIMIT = 16_384  # EC2's
BACKSTOP_SECONDS = 900

# The backstop is a shell loop, so that it outlives whatever happens to Python, and the job's
# user cannot end it. /var/tmp is on disk where /tmp is in memory.
_SCRIPT = """\
#!/bin/sh
end() {{ shutdown -h now || poweroff -f; }}
trap end EXIT
trap exit HUP INT TERM
cd "$(mktemp -d "${{TMPDIR:-/var/tmp}}/ec2gahp.XXXXXX" || echo /nonexistent)" || exit
(while sleep {backstop} && rm alive; do :; done; end) </dev/null >/dev/null 2>&1 &
python=$(command -v python3 || echo /usr/libexec/platform-python)
base64 -d <<'END' | "$python" -m gzip -d >agent.zip
{agent}
END
chmod 644 agent.zip
PYTHONPATH=$PWD/agent.zip "$python" -m agent {url}
"""


def build(links_url: str, backstop: int = BACKSTOP_SECONDS) -> bytes:
    # As a whole, the archive compresses far better than file by file.
    agent = base64.b64encode(gzip.compress(packed_agent(), mtime=0)).decode()
    data = _SCRIPT.format(agent=agent, url=shlex.quote(links_url), backstop=backstop).encode()
    if len(data) > LIMIT:
        raise Unrunnable(
            f"the user data would take {len(data)} bytes, and EC2 allows {LIMIT}; "
            "the session token of the keys is too long"
        )
    return data


def packed_agent() -> bytes:
    buffer = io.BytesIO()
    sources = resources.files("ec2gahp.enhanced").joinpath("agent").iterdir()
    with zipfile.ZipFile(buffer, "w") as archive:
        for source in sorted(sources, key=lambda source: source.name):
            if source.name.endswith(".py"):
                member = zipfile.ZipInfo(f"agent/{source.name}")
                archive.writestr(member, source.read_bytes())
    return buffer.getvalue()
