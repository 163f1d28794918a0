"""The options that name an account."""

import argparse

from ec2gahp.commands.dispatch import PASTED_KEY


def add_account(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--url", required=required, help="the service's URL, as in grid_resource")
    for part in ("access", "secret"):
        parser.add_argument(
            f"--{part}-key-file",
            required=required,
            type=_key_file,
            metavar="FILE",
            help=f"a file with the {part} key, PATH#NAME for an AWS profile, or 'FROM INSTANCE'",
        )


def looks_like_key(text: str) -> bool:
    return bool(PASTED_KEY.fullmatch(text))


def _key_file(text: str) -> str:
    if looks_like_key(text):
        raise argparse.ArgumentTypeError("this looks like a key; give the path of a file")
    return text
