"""The server's type, which is also the grid manager's ping."""

import re
from dataclasses import dataclass

from ec2gahp.aws.calls import Call
from ec2gahp.aws.documents import xml_root
from ec2gahp.aws.errors import FORBIDDEN
from ec2gahp.commands.base import Command, Result
from ec2gahp.commands.context import Context
from ec2gahp.failures import Failure
from ec2gahp.model import Reply

_HONOURS_TOKENS = ("Amazon", "Nimbus")


@dataclass(frozen=True, kw_only=True)
class ServerType(Command):
    """Tell what kind of server the URL leads to; this also proves the keys."""

    NAME = "EC2_VM_SERVER_TYPE"
    RESULT = "Amazon, OpenStack, Nimbus, Eucalyptus or Unknown"

    async def run(self, context: Context) -> Result:
        return [await ask_server_type(context)]

    def report(self, failure: Failure, context: Context) -> Failure | None:
        if failure.transient:
            # Only a bare failure marks the resource down, so that its jobs wait and resume.
            return None if context.for_grid_manager else failure
        if "(401)" in failure.code or not context.for_grid_manager:
            return failure
        # Without this mark the resource's jobs would sit idle, and nobody would learn why.
        return failure.replace(code=f"{failure.code} (401)")


async def honours_tokens(context: Context) -> bool:
    return (context.desk.server_type or await ask_server_type(context)) in _HONOURS_TOKENS


def is_known_to_honour_tokens(context: Context) -> bool:
    return context.desk.server_type in _HONOURS_TOKENS


async def ask_server_type(context: Context) -> str:
    try:
        found = await context.caller.call(Call("ec2", "DescribeKeyPairs", {}, _read))
    except Failure as failure:
        # A lack of permission proves the keys, and comes with the server's marks.
        if failure.aws_code not in FORBIDDEN or context.caller.reply is None:
            raise
        found = server_type(context.caller.reply)
    context.desk.server_type = found
    return found


def _read(reply: Reply) -> str:
    xml_root(reply, "DescribeKeyPairsResponse")
    return server_type(reply)


def server_type(reply: Reply) -> str:
    server = reply.headers.get("server", "")
    has_request_id = re.search(rb"<requestId>", reply.body, re.IGNORECASE)
    if server.startswith("AmazonEC2"):
        return "Amazon"
    if b"<euca:" in reply.body:
        return "Eucalyptus"
    if server.startswith("Jetty"):
        return "Unknown" if has_request_id else "Nimbus"
    if has_request_id and b'<?xml version="1.0" encoding="UTF-8"?>' not in reply.body:
        return "OpenStack"
    return "Unknown"
