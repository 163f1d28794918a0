"""`ec2gahp enhanced setup`: prepare a route, and print HTCondor's configuration for all routes."""

import argparse
import asyncio
import importlib
import os
import re
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from ec2gahp.enhanced import bucket, install, routes
from ec2gahp.enhanced.routes import Route
from ec2gahp.failures import Failure, bad_argument

EXAMPLE = """\
ec2gahp enhanced setup --dir /etc/condor/ec2 --url https://ec2.us-east-1.amazonaws.com \\
    --access-key-file '~/.ec2/access' --secret-key-file '~/.ec2/secret' \\
    --ami ami-0123456789abcdef0 --instance-type t3.micro --bucket my-jobs \\
    > /etc/condor/config.d/60-ec2-enhanced.conf"""

# What HTCondor's configuration would expand, or a ClassAd string could not hold.
_PLAIN = r'[^\x00-\x1f"$\\]+'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = "write the hooks and a route, prepare the bucket, and print HTCondor's configuration"
    setup = parser.add_subparsers(required=True, metavar="ACTION").add_parser(
        "setup",
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=parser.epilog,
        formatter_class=parser.formatter_class,
        allow_abbrev=False,
    )
    path = _matching(_PLAIN, "a path without quotes, backslashes or $")
    word = _matching(r"[\w.:/-]+", "one word")
    url = _matching(r"https?://[\w.:/\[\]%~-]+", "an http or https URL")
    name = _matching(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "a bucket's name")
    for flag, metavar, kind, text in (
        ("--dir", "DIR", path, "the folder for the hooks and the routes' settings"),
        ("--url", "URL", url, "EC2's endpoint; those of S3 and SQS follow from it"),
        ("--access-key-file", "F", path, "each job's owner reads it; a quoted ~/ is their home"),
        ("--secret-key-file", "F", path, "likewise"),
        ("--ami", "ID", word, "a Linux image with cloud-init and Python 3.6 or later"),
        ("--instance-type", "T", word, "such as t3.micro"),
        ("--bucket", "NAME", name, "the S3 bucket for the jobs' files; created if needed"),
    ):
        setup.add_argument(flag, metavar=metavar, type=kind, required=True, help=text)
    setup.add_argument(
        "--route",
        metavar="NAME",
        type=_matching(r"[A-Za-z0-9_]{1,40}", "letters, digits and underscores"),
        default="default",
        help='add or replace this route, which jobs choose with +EC2Route = "NAME"; '
        "others take the first (default: %(default)s)",
    )
    setup.add_argument(
        "--max-attempts",
        metavar="N",
        type=_matching(r"[1-9][0-9]{0,3}", "a number from 1 to 9999"),
        default="5",
        help="hold a job after so many instances (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    importlib.import_module("classad2")  # the hooks need it: better to fail here than there
    folder = Path(arguments.dir).absolute()
    route = Route(
        name=arguments.route,
        url=arguments.url,
        access_key_file=_key_file(arguments.access_key_file),
        secret_key_file=_key_file(arguments.secret_key_file),
        ami=arguments.ami,
        instance_type=arguments.instance_type,
        bucket=arguments.bucket,
        max_attempts=int(arguments.max_attempts),
    )
    _make_folder(folder)
    # HTCondor's names ignore case.
    by_name = {each.name.lower(): each for each in (*routes.load(folder), route)}
    try:
        asyncio.run(bucket.prepare(route.account, route.bucket))
    except Failure as failure:
        message = f"cannot prepare the bucket {route.bucket}: {failure.message}"
        print(f"ec2gahp enhanced: {message}", file=sys.stderr)
        return 1
    install.write(folder, list(by_name.values()))
    print(install.configuration(folder, list(by_name.values())), end="")
    return 0


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        return text

    return check


def _key_file(path: str) -> str:
    return path if path == "FROM INSTANCE" or path.startswith("~/") else os.path.abspath(path)


def _make_folder(folder: Path) -> None:
    os.umask(0o022)  # the hooks run as each job's owner
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_mode & stat.S_IWOTH:
        raise bad_argument(f"anybody can write in {folder}, so the router would ignore its hooks")
