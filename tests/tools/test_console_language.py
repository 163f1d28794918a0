"""The short form, help and history, for every command in the table."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ec2gahp.commands.table import COMMANDS
from ec2gahp.tools.console import history, language, manual
from ec2gahp.tools.console.language import SHORT_COMMANDS, Mistake
from ec2gahp.wire import codec, fields
from ec2gahp.wire.fields import Shape

ACCOUNT = {"url": "http://127.0.0.1:1/", "access_key_file": "a", "secret_key_file": "s"}
EVERY_COMMAND = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
WORD = st.text("ab= '\"\\#é\t", min_size=1)


def read(text):
    return language.read_values(language.short_command(text.split()[0]), text)


def value_of(field):
    if field.shape is Shape.PAIRS:
        return st.lists(st.tuples(st.text("ab.", min_size=1), WORD), min_size=1).map(tuple)
    return st.lists(WORD, min_size=1).map(tuple) if language.is_repeated(field) else WORD


@given(st.data())
def test_any_values_survive_the_short_form(data):
    command = data.draw(st.sampled_from(list(COMMANDS.values())))
    values = {field.name: data.draw(value_of(field)) for field in fields.fields_of(command)}
    assert read(language.write_values(command, values)) == values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("stop i-1 i-2", {"instances": ("i-1", "i-2")}),
        ("start-spot 0.1 image=ami-1", {"image": "ami-1", "price": "0.1"}),
        ("start ami-1 groups=a groups=b", {"image": "ami-1", "groups": ("a", "b")}),
        ("start ami-1 parameters=A.1=b=c", {"image": "ami-1", "parameters": (("A.1", "b=c"),)}),
        ("start type=a, b, c ami-1 type=d,e", {"image": "ami-1", "type": "a,b,c,d,e"}),
        ("start zone='a, b' subnet=c, key=d", {"zone": "a, b", "subnet": "c,", "key": "d"}),
        ("start ami-1 token=", {"image": "ami-1", "token": None}),
        (
            "create-tags i-1 Name='a b' tags=url=x",
            {"resource": "i-1", "tags": ("url=x", "Name=a b")},
        ),
        ("STATUS_ALL tag-key Name", {"filter_name": "tag-key", "filter_value": "Name"}),
    ],
)
def test_reading(text, values):
    assert read(text) == values


@pytest.mark.parametrize(
    "text",
    [
        "start ami-1 data=two hush",
        "start ami-1 data='hush",
        "start ami-1 dat=hush",
        "start ami-1 data=hush data=hush",
        "start ami-1 parameters=hush",
    ],
)
def test_a_mistake_quotes_no_value_and_stays_out_of_history(text):
    with pytest.raises(Mistake) as caught:
        read(text)
    assert "hush" not in str(caught.value)
    assert history.without_secrets(text) is None


def test_each_service_gets_its_own_url_on_aws():
    account = {"url": "https://ec2.eu-west-1.amazonaws.com/"}
    services = {
        name: language.defaults(SHORT_COMMANDS[name], account)["url"].split(".")[0][8:]
        for name in ("start", "bulk-start", "s3-upload", "cwe-put-rule", "aws-get-function")
    }
    assert list(services.values()) == ["ec2", "ec2", "s3", "events", "lambda"]


@EVERY_COMMAND
def test_help_names_every_field(command):
    short = language.short_name(command.NAME)
    text = "\n".join(manual.explain(short))
    assert all(f"  {field.label}=" in text for field in language.own_fields(command))
    assert manual.explain(command.NAME) == manual.explain(short)
    assert any(line.startswith(f"{short} ") for line in manual.explain(""))


@pytest.mark.parametrize(
    "text",
    [
        "start ami-1 data=hush",
        "start ami-1 parameters=UserData=hush",
        "start-spot ami-1 0.1 data=hush",
        "aws-call-function f hush",
        """bulk-start 0.1 1 role lowestPrice '{"ImageId": "ami-1", "UserData": "hush"}'""",
        "cf-create-stack name url parameters=Password=hush",
    ],
)
def test_history_hides_secrets_in_both_forms(text):
    command = language.short_command(text.split()[0])
    request = language.build(command, ACCOUNT | read(text))
    raw = codec.join([command.NAME, "1", *fields.unparse(request)]).decode()
    for line in (text, raw):
        assert "hush" not in history.without_secrets(line)
        assert fields.REDACTED in history.without_secrets(line)
    assert history.without_secrets(f"{raw} surplus") is None


def test_history_drops_a_pasted_key():
    assert history.without_secrets("status-all access-key-file=AKIAMADEUPFORTESTS00") is None


def test_history_is_bounded_and_leaves_a_later_format_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MOST_LINES", 2)
    for number in range(3):
        history.PrivateHistory(tmp_path).store_string(f"status i-{number}")
    assert history.PrivateHistory(tmp_path).load_history_strings() == ["status i-2", "status i-1"]
    (tmp_path / history.FILE_NAME).write_text("# format 2\n")
    history.PrivateHistory(tmp_path).store_string("status-all")
    assert (tmp_path / history.FILE_NAME).read_text() == "# format 2\n"
