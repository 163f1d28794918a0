"""`ec2gahp audit`: what this schedd launched and no job answers for."""

import argparse
import asyncio
import sys
from collections.abc import Callable

from ec2gahp import app
from ec2gahp.failures import bad_argument
from ec2gahp.tools.audit import ending, report, survey
from ec2gahp.tools.audit.judge import Finding
from ec2gahp.tools.audit.survey import Survey

EXAMPLE = """ec2gahp audit
  ec2gahp audit --terminate --yes --min-age 3600 --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--terminate", action="store_true", help="end the orphans and carry out owed stops"
    )
    parser.add_argument("--yes", action="store_true", help="do not ask before --terminate acts")
    parser.add_argument(
        "--min-age",
        type=_seconds,
        default=600,
        metavar="SECONDS",
        help="spare what is younger than this; default 600",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.yes and not arguments.terminate:
        raise bad_argument("--yes goes with --terminate.")
    result = asyncio.run(_audit(arguments.min_age, lambda _: arguments.yes))
    if arguments.terminate and not arguments.yes and result.to_end and _confirm(result.to_end):
        # Looked at anew, since the question may have waited for hours.
        shown = {finding.id for finding in result.to_end}
        result = asyncio.run(_audit(arguments.min_age, lambda finding: finding.id in shown))
    print(report.as_json(result) if arguments.json else report.as_text(result))
    return 1 if result.errors or not all(finding.ended for finding in result.findings) else 0


async def _audit(min_age: int, is_approved: Callable[[Finding], bool]) -> Survey:
    async with app.standalone() as parts:
        result = await survey.take(parts, min_age)
        await ending.end(parts, result, list(filter(is_approved, result.to_end)))
    return result


def _confirm(findings: list[Finding]) -> bool:
    question = f"End {'this' if len(findings) == 1 else f'these {len(findings)}'}? [y/N] "
    print(*report.as_table(findings), question, sep="\n", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print("No answer, so nothing is ended; --yes skips the question.", file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")


def _seconds(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 12):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds")
    return int(text)
