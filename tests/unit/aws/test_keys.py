import codecs
import json

import pytest

from ec2gahp.aws.keys import Keys, read_keys
from ec2gahp.failures import Failure
from ec2gahp.files import Files
from ec2gahp.model import Account

SAVED = {
    "plain": lambda text: text.encode(),
    "crlf and blanks": lambda text: (text + "\n\n").replace("\n", " \t\r\n").encode(),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 le": lambda text: codecs.BOM_UTF16_LE + (text + "\r\n").encode("utf-16-le"),
    "utf-16 be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
PROFILE = "aws_access_key_id = ID\naws_secret_access_key=hush/+=\naws_session_token = to%ken==\n"
JSON = {"AccessKeyId": "ID", "SecretAccessKey": "hush/+=", "SessionToken": "to%ken=="}


def read(tmp_path, access, secret=None):
    (tmp_path / "a").write_bytes(access)
    (tmp_path / "s").write_bytes(secret or b"")
    paths = str(tmp_path / "a"), str(tmp_path / ("a" if secret is None else "s"))
    return read_keys(Files(), Account("url", *paths))


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_bare_keys(tmp_path, save):
    assert read(tmp_path, save("ID"), save("hush/+=")) == Keys("ID", "hush/+=")


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    "text",
    [
        f"# mine\n[other]\naws_access_key_id=no\n[default]\nregion = x\n{PROFILE}",
        f"[the only one]\n{PROFILE}",
        PROFILE,
        json.dumps({"Version": 1, **JSON, "Expiration": "2030-01-01T00:00:00Z"}, indent=2),
        json.dumps({"Credentials": JSON}),
        "Access key ID,Secret access key,Session token\nID,hush/+=,to%ken==\n,,",
    ],
)
def test_one_file_with_temporary_keys(tmp_path, save, text):
    assert read(tmp_path, save(text)) == Keys("ID", "hush/+=", "to%ken==")


def test_a_bare_access_key_beside_a_credentials_file(tmp_path):
    assert read(tmp_path, b"ID", PROFILE.encode()) == Keys("ID", "hush/+=", "to%ken==")


@pytest.mark.parametrize(
    ("secret", "cause"),
    [
        (b" \n", "holds no secret key"),
        (b"hush\nhush", "several lines"),
        (b"hush hush", "not one word"),
        ("hush".encode("utf-16-le"), "not one word"),
        (b'{"SecretAccessKey": "hush', "not valid JSON"),
        (b"[a]\naws_secret_access_key=hush\n[b]\n", "several profiles"),
        (b"[default]\nhush\n", "no valid credentials file"),
        (b"[default]\nrole_arn = hush\n", "holds no secret key"),
        (b"hush" * 20_000, "more than 65,536 bytes"),
    ],
    ids=lambda value: repr(value)[:25],
)
def test_an_unusable_file_is_named_and_never_quoted(tmp_path, secret, cause):
    with pytest.raises(Failure) as caught:
        read(tmp_path, b"ID", secret)
    assert f"'{tmp_path / 's'}': " in caught.value.message
    assert cause in caught.value.message
    assert "hush" not in caught.value.message.replace(str(tmp_path), "")


def test_one_bare_key_cannot_be_both(tmp_path):
    with pytest.raises(Failure, match="holds no secret key"):
        read(tmp_path, b"ID")
