"""`ec2gahp replay`: run the server against recorded transcripts, and show what differs."""

import argparse
import os
import sys

from ec2gahp.logs import discard_logs
from ec2gahp.tools.replay.differences import Report
from ec2gahp.tools.replay.player import replay
from ec2gahp.tools.replay.script import Script
from ec2gahp.transcript.lines import Unreadable
from ec2gahp.transcript.writer import MAX_FILE

EXAMPLE = "ec2gahp replay protocol/transcripts/*.transcript"

_MOST_BYTES = 4 * MAX_FILE  # room for comments and another encoding
_MOST_DIFFERENCES = 10
_COLOURS = {"-": "\x1b[31m", "+": "\x1b[32m"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a transcript from EC2_GAHP_RECORD_DIR"
    )


def run(arguments: argparse.Namespace) -> int:
    discard_logs()
    return max(map(_replay_file, arguments.files))


def _replay_file(path: str) -> int:
    try:
        script = Script(_read(path))
    except (OSError, Unreadable) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        print(_printable(f"ec2gahp replay: {path}: {cause or error}"), file=sys.stderr)
        return 2
    report = replay(script)
    if report.differences:
        _show(path, report)
        return 1
    remark = "" if script.has_end else "; the recording has no end"
    print(_printable(f"{path}: ok, {report.results} result(s), {report.calls} call(s){remark}"))
    return 0


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise OSError(f"it has more than {_MOST_BYTES:,} bytes")
    return data


def _show(path: str, report: Report) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for difference in report.differences[:_MOST_DIFFERENCES]:
        print(_printable(f"{path}:{difference.line}: {difference.what}"))
        for row in map(_printable, difference.diff()):
            colour = _COLOURS.get(row[0]) if coloured else None
            print(f"  {colour}{row}\x1b[0m" if colour else f"  {row}")
    count = len(report.differences)
    print(_printable(f"{path}: FAILED, {count} difference(s); - is recorded, + is replayed"))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)
