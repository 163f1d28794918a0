"""Keys as people save them: bare, as JSON, or as the console's CSV.

Everything here raises ValueError, whose text never quotes the input: it is a secret.
"""

import contextlib
import csv
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from ec2gahp.aws.keys import Keys

# As a credentials file spells them.
ACCESS, SECRET, TOKEN = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
EXPIRY = "expiration"
LABELS = {ACCESS: "access key", SECRET: "secret key", TOKEN: "session token"}

Values = dict[str, str]

_SPELLINGS = {
    "accesskeyid": ACCESS,
    "secretaccesskey": SECRET,
    **dict.fromkeys(("sessiontoken", "securitytoken", "token"), TOKEN),
    **dict.fromkeys(("expiration", "credentialexpiration", "xsecuritytokenexpires"), EXPIRY),
}


def parse(text: str, part: str) -> Values:
    """`part` is what a bare word stands for."""
    if text.startswith("{"):
        return key_values(json_document(text))
    lines = meaningful_lines(text)
    if lines and "access key id" in lines[0].lower():
        return key_values(_from_csv([line.strip() for line in lines]))
    if len(lines) > 1:
        raise ValueError("it has several lines, but starts like no credentials file, JSON or CSV")
    return key_values({part: text})


def meaningful_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip(" \t,;")]


def json_document(text: str) -> dict[str, object]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    for wrapper in ("Credentials", "AccessKey"):  # as `aws sts` and `aws iam` print them
        if isinstance(document, dict) and wrapper in document:
            document = document[wrapper]
    if not isinstance(document, dict):
        raise ValueError("its JSON is not an object with keys")
    return document


def key_values(raw: Mapping[str, object]) -> Values:
    """The parts of the keys among other entries, however their names are spelled."""
    values = {}
    for spelling, value in raw.items():
        name = _SPELLINGS.get(re.sub("^aws|[^a-z]", "", spelling.lower()))
        if name and value is not None and (word := str(value).strip().strip("\"'")):
            values[name] = word
            if name in LABELS and not is_word(word):
                raise ValueError(f"its {LABELS[name]} is not one word of plain ASCII")
    return values


def is_word(text: str) -> bool:
    return bool(re.fullmatch("[!-~]+", text))


def to_keys(values: Mapping[str, str], origin: str) -> Keys:
    for part in (ACCESS, SECRET):
        if part not in values:
            raise ValueError(f"it holds no {LABELS[part]}")
    expires = timestamp(values.get(EXPIRY, ""))
    return Keys(values[ACCESS], values[SECRET], values.get(TOKEN), expires, origin)


def timestamp(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.removesuffix("UTC").strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _from_csv(lines: list[str]) -> dict[str, object]:
    if len(lines) != 2:
        raise ValueError("a CSV file must have a header and exactly one row")
    header, row = (next(csv.reader([x], delimiter=max(",;\t", key=lines[0].count))) for x in lines)
    return dict(zip(header, row, strict=False))
