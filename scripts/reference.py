"""Writes protocol/commands.md from the command table; with --check, fails if it is out of date."""

import sys
from collections.abc import Iterator
from pathlib import Path

from ec2gahp.commands.base import Command
from ec2gahp.commands.table import COMMANDS
from ec2gahp.wire.fields import fields_of
from ec2gahp.wire.session import COMMON_COMMANDS

PAGE = Path(__file__).parent.parent / "protocol" / "commands.md"
INTRODUCTION = """\
# Command reference

`scripts/reference.py` writes this page from the command table. [README.md](README.md) has the
rules for lines, replies and failures.

| Notation | Meaning |
|---|---|
| `[x]` | The field is there, but may be `NULL` |
| `x… NULL` | Any number of fields, then `NULL` |
| `x…` | One or more fields, to the end of the line |
| `x?` | The line may end before these fields |
"""


def field_rows(fields) -> Iterator[str]:
    if fields:
        yield "\n| Argument | Meaning |\n|---|---|"
    for field in fields:
        yield f"| `{field.label}` | {field.help}{' (kept secret)' if field.secret else ''} |"


def lines() -> Iterator[str]:
    yield INTRODUCTION
    yield "## Common commands\n\n| Request | Meaning |\n|---|---|"
    for name, (arguments, meaning) in COMMON_COMMANDS.items():
        yield f"| `{' '.join([name, *arguments])}` | {meaning} |"
    shared = fields_of(Command)
    yield "\n## Commands that reach AWS\n"
    start = " ".join(field.usage for field in shared)
    yield f"Each starts `COMMAND id {start}`, shown as `COMMAND …`."
    yield from field_rows(shared)
    for name, command in COMMANDS.items():
        own = fields_of(command)[len(shared) :]
        yield f"\n### {name}\n\n{command.__doc__}\n"
        yield f"    {' '.join([name, '…', *(field.usage for field in own)])}"
        yield from field_rows(own)
        yield f"\nSuccess: {command.RESULT or 'no fields'}."


if __name__ == "__main__":
    page = "\n".join(lines()) + "\n"
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page:
        sys.exit("protocol/commands.md is out of date: run scripts/reference.py")
