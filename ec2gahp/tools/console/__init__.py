"""`ec2gahp console`: a person's end of the wire, in front of a real server process."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

from ec2gahp import client, settings
from ec2gahp.aws import endpoints
from ec2gahp.failures import bad_argument
from ec2gahp.tools import options
from ec2gahp.tools.console import script
from ec2gahp.tools.console.conversation import Conversation, converse
from ec2gahp.tools.console.language import ACCOUNT_FIELDS
from ec2gahp.tools.terminal import paint

EXAMPLE = """ec2gahp console --sandbox
  echo status-all | ec2gahp console --url https://ec2.us-east-1.amazonaws.com/ \\
      --access-key-file ~/.aws/credentials --secret-key-file ~/.aws/credentials"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_account(parser, required=False)
    parser.add_argument(
        "--sandbox", action="store_true", help="use a stand-in for AWS, which needs no URL or keys"
    )
    parser.add_argument("--server", metavar="PATH", help="drive another GAHP, such as HTCondor's")


def run(arguments: argparse.Namespace) -> int:
    account = {name: value for name in ACCOUNT_FIELDS if (value := getattr(arguments, name))}
    if account and arguments.sandbox:
        raise bad_argument("--sandbox has its own URL and keys; leave those options out.")
    if arguments.url:
        endpoints.parse(arguments.url)
    command = [arguments.server] if arguments.server else client.OUR_SERVER
    environ = os.environ | {"_CONDOR_EC2_GAHP_LOG_JSON": "true"}
    with contextlib.ExitStack() as stack:
        image = _enter_sandbox(stack, account, environ) if arguments.sandbox else None
        try:
            return asyncio.run(_run(converse(command, environ, account), image))
        except client.ServerError as error:
            print(paint(f"ec2gahp console: {error}"), file=sys.stderr)
            return 1
        except asyncio.CancelledError:
            return 1


async def _run(
    starting: contextlib.AbstractAsyncContextManager[Conversation], image: str | None
) -> int:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGHUP):  # restore the terminal, and clean up
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with starting as conversation:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            return await script.run(conversation)
        from ec2gahp.tools.console import prompt  # slow to import

        state_dir = (await asyncio.to_thread(settings.load)).state_dir
        return await prompt.run(conversation, state_dir, image)


def _enter_sandbox(
    stack: contextlib.ExitStack, account: dict[str, str], environ: dict[str, str]
) -> str:
    """Point the account and the server's environment at a sandbox, and return its image."""
    try:
        from ec2gahp.sandbox import IMAGE, Sandbox
    except ModuleNotFoundError as error:
        raise bad_argument(f"{error}; install ec2gahp with its extra [sandbox].") from None
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ec2gahp-")))
    account["url"] = stack.enter_context(Sandbox(keep_calls=False)).url
    for part in ("access", "secret"):
        (folder / part).write_text(f"made-up-{part}-key\n")
        account[f"{part}_key_file"] = str(folder / part)
    environ["_CONDOR_EC2_GAHP_STATE_DIR"] = str(folder)  # the real ledger must not hear of it
    bypassed = environ.get("no_proxy") or environ.get("NO_PROXY", "")
    environ["no_proxy"] = "*" if bypassed == "*" else f"127.0.0.1,{bypassed}"
    return IMAGE
