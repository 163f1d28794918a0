import json

import pytest

CHECK = "HTCondorAnnex-CheckConnectivity"


@pytest.fixture
def stacks(box, connect):
    return connect(box, "cloudformation")


def stack(family, **more):
    url = f"https://s3.amazonaws.com/condor-annex/{family}-11.json"
    return {"StackName": family, "TemplateURL": url, **more}


def test_the_four_stacks_make_what_their_outputs_name(box, stacks, launch):
    outputs = {}
    for family in ("bucket", "template", "role", "security-group"):
        stacks.create_stack(**stack(family))
        [made] = stacks.describe_stacks(StackName=family)["Stacks"]
        outputs |= {each["OutputKey"]: each["OutputValue"] for each in made["Outputs"]}
    assert box.client("s3").head_bucket(Bucket=outputs["S3BucketName"])
    for name in ("odiLeaseFunctionARN", "sfrLeaseFunctionARN"):
        assert box.client("lambda").get_function(FunctionName=outputs[name])["Configuration"]
    assert launch(
        SecurityGroupIds=[outputs["SecurityGroupID"]],
        IamInstanceProfile={"Arn": outputs["InstanceProfileARN"]},
    )


def test_a_token_makes_one_stack(stacks, refusal):
    first, second = (stacks.create_stack(**stack("role", ClientRequestToken="t")) for _ in "12")
    assert first["StackId"] == second["StackId"]
    other = stack("bucket", ClientRequestToken="t")
    assert refusal(stacks.create_stack, **other)[0] == "TokenAlreadyExistsException"
    assert refusal(stacks.create_stack, **stack("role"))[0] == "AlreadyExistsException"


def test_no_template_is_fetched_and_no_code_is_run(box, stacks, connect, refusal):
    url = f"{box.url}bucket/template.json"
    assert refusal(stacks.create_stack, StackName="s", TemplateURL=url)[0] == "ValidationError"
    assert [call.action for call in box.calls] == ["CreateStack"]
    custom = json.dumps({"Resources": {"R": {"Type": "Custom::Thing"}}})
    assert refusal(stacks.create_stack, StackName="s", TemplateBody=custom)[0] == "ValidationError"
    events = connect(box, "events")
    assert events.put_rule(Name="r", ScheduleExpression="rate(5 minutes)")["RuleArn"]
    assert refusal(events.put_rule, Name="r", EventPattern="{}")[0] == "UnsupportedOperation"
    assert refusal(events.put_events, Entries=[{}])[0] == "UnsupportedOperation"


def test_invocations_are_scripted_and_counted(box, connect, refusal):
    invoke = connect(box, "lambda").invoke
    assert json.load(invoke(FunctionName=CHECK, Payload="{}")["Payload"])["success"] == "1"
    box.script_function("f", '{"errorMessage": "no"}', error=True)
    reply = invoke(FunctionName="arn:aws:lambda:us-east-1:123456789012:function:f")
    assert reply["FunctionError"] == "Unhandled"
    assert reply["Payload"].read() == b'{"errorMessage": "no"}'
    assert refusal(invoke, FunctionName="g")[:2] == ("ResourceNotFoundException", 404)
    assert [(i.function, i.payload) for i in box.invocations] == [(CHECK, "{}"), ("f", "")]
