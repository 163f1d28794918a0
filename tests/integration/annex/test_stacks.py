from datetime import UTC, datetime

import pytest

from ec2gahp.commands.annex.stacks import CreateStack
from ec2gahp.wire.fields import REDACTED, redact

TEMPLATE = "https://s3.amazonaws.com/condor-annex/bucket-11.json"
STACK = {"name": "annex", "template_url": TEMPLATE}
EXISTS = "<ErrorResponse><Error><Code>AlreadyExistsException</Code></Error></ErrorResponse>"


def description(created, outputs=""):
    return {
        "text": "<DescribeStacksResponse><DescribeStacksResult><Stacks><member>"
        "<StackId>the-id</StackId><StackStatus>CREATE_IN_PROGRESS</StackStatus>"
        f"<CreationTime>{created}</CreationTime><Outputs>{outputs}</Outputs>"
        "</member></Stacks></DescribeStacksResult></DescribeStacksResponse>"
    }


@pytest.fixture
def stacks(box):
    return box.client("cloudformation")


async def test_a_stack_is_made_and_described(gahp, stacks, sent):
    parameters = [("S3BucketName", "a b"), ("Unset", "NULL")]
    made = await gahp.ok(
        "CF_CREATE_STACK", **STACK, capability="CAPABILITY_IAM", parameters=parameters
    )
    assert made == [stack["StackId"] for stack in stacks.describe_stacks()["Stacks"]]
    expected = {
        "OnFailure": "DELETE",
        "Capabilities.member.1": "CAPABILITY_IAM",
        "Parameters.member.1.ParameterKey": "S3BucketName",
        "Parameters.member.1.ParameterValue": "a b",
        "Parameters.member.2.ParameterValue": "",
    }
    assert expected.items() <= sent("CreateStack")[0].items()
    shown = await gahp.ok("CF_DESCRIBE_STACKS", name="annex")
    assert shown == ["CREATE_COMPLETE", "S3BucketName", "annexcfg"]


def test_parameters_values_are_secret():
    account = {"url": "u", "access_key_file": "a", "secret_key_file": "s"}
    request = CreateStack(**account, **STACK, parameters=(("Password", "open sesame"),))
    assert redact(request).parameters == (("Password", REDACTED),)


async def test_lost_replies_make_one_stack(gahp, stacks, lose_replies, sent):
    for kind in lose_replies("CreateStack"):
        made = await gahp.ok("CF_CREATE_STACK", **STACK | {"name": f"s-{kind}"})
        assert made == [stack["StackId"] for stack in stacks.describe_stacks()["Stacks"]]
        assert len({params["ClientRequestToken"] for params in sent("CreateStack")[-2:]}) == 1
        stacks.delete_stack(StackName=made[0])


async def test_after_a_lost_reply_only_a_new_stack_is_taken_for_ours(scripted):
    lost = [{"status": 500}, {"status": 400, "text": EXISTS}]
    scripted.replies += [*lost, description(datetime.now(UTC).isoformat())]
    assert await scripted.gahp.ok("CF_CREATE_STACK", **STACK) == ["the-id"]
    scripted.replies += [*lost, description("2020-01-01T00:00:00.000Z")]
    _, message = await scripted.gahp.failed("CF_CREATE_STACK", **STACK)
    assert message.startswith("AlreadyExistsException")


async def test_an_output_without_a_value_is_null(scripted):
    outputs = "<member><OutputKey>Key</OutputKey><OutputValue/></member>"
    scripted.replies += [description("2020-01-01T00:00:00Z", outputs)]
    shown = await scripted.gahp.ok("CF_DESCRIBE_STACKS", name="annex")
    assert shown == ["CREATE_IN_PROGRESS", "Key", "NULL"]


async def test_failures_hold_the_words_that_condor_annex_looks_for(annex, stacks):
    _, message = await annex.failed("CF_DESCRIBE_STACKS", name="annex")
    assert "<Code>ValidationError</Code>" in message
    await annex.ok("CF_CREATE_STACK", **STACK)
    _, message = await annex.failed("CF_CREATE_STACK", **STACK)
    assert "<Code>AlreadyExistsException</Code>" in message
