import json

import pytest

from ec2gahp.wire.codec import MAX_FIELD

pytestmark = pytest.mark.slow

CALL = {"function": "arn:aws:lambda:us-east-1:123456789012:function:f", "payload": '{ "a": "é" }'}


async def test_a_function_has_a_hash_and_a_missing_one_an_empty_field(gahp, box):
    template = "https://s3.amazonaws.com/condor-annex/template-11.json"
    box.client("cloudformation").create_stack(StackName="functions", TemplateURL=template)
    real = box.client("lambda").get_function(FunctionName="odi")["Configuration"]
    box.fail("foreign", "GetFunction", times=1)
    assert await gahp.ok("AWS_GET_FUNCTION", function=real["FunctionArn"]) == [real["CodeSha256"]]
    assert await gahp.ok("AWS_GET_FUNCTION", function="missing") == [""]


async def test_a_404_that_is_not_lambdas_does_not_say_that_the_function_is_missing(scripted):
    denied = {"status": 403, "headers": {"x-amzn-errortype": "AccessDeniedException"}}
    scripted.replies += [{"status": 404, "text": "<html>No such page</html>"}, denied]
    code, _ = await scripted.gahp.failed("AWS_GET_FUNCTION", function="f")
    assert code == "E_HTTP_RESPONSE_NOT_200 (403)"


async def test_a_reply_arrives_unchanged_up_to_the_limit(gahp, box):
    for reply in (b'{"a b": "\\\\"}\r\n', b"\xff not JSON", b"", b"x" * MAX_FIELD):
        box.script_function("f", reply)
        [field] = await gahp.ok("AWS_CALL_FUNCTION", **CALL)
        assert field.encode(errors="surrogateescape") == reply
    box.script_function("f", b"x" * (MAX_FIELD + 1))
    code, _ = await gahp.failed("AWS_CALL_FUNCTION", **CALL)
    assert code == "E_TOO_LARGE"
    assert [each.payload for each in box.invocations] == [CALL["payload"]] * 5


async def test_a_functions_error_is_a_failure(gahp, box):
    error = {"errorType": "KeyError", "errorMessage": "'host'", "stackTrace": ["its code"]}
    for reply, said in ((json.dumps(error), "KeyError: 'host'"), ("<html>", "Unhandled")):
        box.script_function("f", reply, error=True)
        code, message = await gahp.failed("AWS_CALL_FUNCTION", **CALL)
        assert code == "E_FUNCTION_ERROR"
        assert message.endswith(f"ran and failed: {said}")
    assert len(box.invocations) == 2


async def test_a_function_that_may_have_run_is_not_run_again(gahp, box, lose_replies):
    box.script_function("f", "null")
    for count, _ in enumerate(lose_replies("Invoke"), 1):
        _, message = await gahp.failed("AWS_CALL_FUNCTION", **CALL)
        assert message.endswith("The call may have taken effect.")
        assert len(box.invocations) == count


async def test_a_throttled_call_is_repeated(gahp, box):
    box.script_function("f", "1")
    box.fail("throttle", "Invoke", times=2)
    assert await gahp.ok("AWS_CALL_FUNCTION", **CALL) == ["1"]
    assert len(box.invocations) == 1


async def test_a_function_may_run_longer_than_an_ordinary_attempt(spawn, box):
    gahp = await spawn(box.url, GRIDMANAGER_GAHP_CALL_TIMEOUT=20)  # 16 s, a third for an attempt
    box.script_function("f", "1")
    box.fail("slow", "Invoke", seconds=6)
    assert await gahp.ok("AWS_CALL_FUNCTION", **CALL) == ["1"]
    assert len(box.invocations) == 1
