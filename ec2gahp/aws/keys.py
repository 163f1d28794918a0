"""Key files as people save them: a bare key, a credentials file, JSON, or the console's CSV."""

import codecs
import configparser
import csv
import json
import re
from dataclasses import dataclass, field

from ec2gahp.failures import Failure, Kind
from ec2gahp.files import Files, file_failure
from ec2gahp.model import Account

FROM_INSTANCE = "FROM INSTANCE"
MAX_KEY_FILE = 64 * 1024

_ACCESS, _SECRET, _TOKEN = "accesskeyid", "secretaccesskey", "sessiontoken"
_LABELS = {_ACCESS: "access key", _SECRET: "secret key", _TOKEN: "session token"}
_TOKEN_SYNONYMS = ("token", "securitytoken")


@dataclass(frozen=True)
class Keys:
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


def read_keys(files: Files, account: Account) -> Keys:
    """Blocks. A failure is only SUSPECT, since the file may be in the middle of being rewritten."""
    try:
        first = _read(files, account.access_key_file, _ACCESS)
        # Read once, so that keys renewed in between are not mixed.
        same_file = account.secret_key_file == account.access_key_file
        second = first if same_file else _read(files, account.secret_key_file, _SECRET)
        return Keys(
            _pick(first, _ACCESS, account.access_key_file),
            _pick(second, _SECRET, account.secret_key_file),
            first.get(_TOKEN) or second.get(_TOKEN) or None,
        )
    except Failure as failure:
        raise failure.replace(kind=Kind.SUSPECT) from None


def keys_from_json(text: str) -> Keys:
    """Raises ValueError or KeyError."""
    values = _checked(_from_json(text))
    return Keys(values[_ACCESS], values[_SECRET], values.get(_TOKEN))


def _read(files: Files, path: str, part: str) -> dict[str, str]:
    what = f"{_LABELS[part]} file"
    try:
        return _checked(_parse(_decode(files.read(path, what, MAX_KEY_FILE)).strip(), part))
    except ValueError as cause:
        raise file_failure(f"use the {what}", path, cause) from None


def _pick(values: dict[str, str], part: str, path: str) -> str:
    if not values.get(part):
        raise file_failure(f"use the {_LABELS[part]} file", path, f"it holds no {_LABELS[part]}")
    return values[part]


def _decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes of another encoding are harmless in a comment, and refused later in a key.
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


def _parse(text: str, part: str) -> dict[str, object]:
    """Errors never quote the text: it is a secret."""
    if text.startswith("{"):
        return _from_json(text)
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    if re.search(r"(?im)^\s*(\[.*\]|aws_\w+\s*=)", text.replace("\r", "\n")):
        return _from_credentials_file(lines)
    if lines and "access key id" in lines[0].lower():
        return _from_csv(lines)
    if len(lines) > 1:
        raise ValueError("it has several lines, but starts like no credentials file, JSON or CSV")
    return {part: text}


def _from_json(text: str) -> dict[str, object]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("it starts like JSON but is not valid JSON") from None
    for wrapper in ("Credentials", "AccessKey"):  # as `aws sts` and `aws iam` print them
        if isinstance(document, dict) and wrapper in document:
            document = document[wrapper]
    if not isinstance(document, dict):
        raise ValueError("its JSON is not an object with keys")
    return document


def _from_credentials_file(lines: list[str]) -> dict[str, object]:
    parser = configparser.RawConfigParser(inline_comment_prefixes=("#", ";"), default_section="")
    if not any(line.startswith("[") for line in lines):
        lines = ["[default]", *lines]
    try:
        parser.read_file(lines)
    except configparser.Error:
        raise ValueError("it is no valid credentials file, or repeats a profile or key") from None
    profiles = parser.sections()
    if "default" not in profiles and len(profiles) != 1:
        raise ValueError("it has several profiles and none is [default]")
    return dict(parser["default" if "default" in profiles else profiles[0]])


def _from_csv(lines: list[str]) -> dict[str, object]:
    if len(lines) != 2:
        raise ValueError("a CSV file must have a header and exactly one row")
    header, row = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    return dict(zip(header, row, strict=False))


def _checked(raw: dict[str, object]) -> dict[str, str]:
    values = {}
    for name, value in raw.items():
        name = re.sub("^aws|[^a-z]", "", name.lower())
        name = _TOKEN if name in _TOKEN_SYNONYMS else name
        if name in _LABELS and value is not None:
            values[name] = str(value).strip().strip("\"'")
            if not re.fullmatch("[!-~]*", values[name]):
                raise ValueError(f"its {_LABELS[name]} is not one word of plain ASCII")
    return values
