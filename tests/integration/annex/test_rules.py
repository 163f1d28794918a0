import json

import pytest

ARN = "arn:aws:lambda:us-east-1:123456789012:function:lease"
RULE = {"rule": "annex", "schedule": "rate(5 minutes)", "state": "ENABLED"}
TARGET = {"rule": "annex", "id": "lease", "arn": ARN, "input": '{\n  "AnnexID": "a \\"b\\" é"\n}'}


@pytest.fixture
def events(box):
    return box.client("events")


def refused(code):
    entry = {"TargetId": "lease", "ErrorCode": code, "ErrorMessage": "Why not."}
    return {"text": json.dumps({"FailedEntryCount": 1, "FailedEntries": [entry]})}


async def test_a_lease_is_made_and_removed_although_replies_are_lost(gahp, events, lose_replies):
    for _ in lose_replies("PutRule"):
        [arn] = await gahp.ok("CWE_PUT_RULE", **RULE)
    [rule] = events.list_rules()["Rules"]
    assert (rule["Arn"], rule["ScheduleExpression"]) == (arn, "rate(5 minutes)")
    for _ in lose_replies("PutTargets"):
        assert await gahp.ok("CWE_PUT_TARGETS", **TARGET) == []
    targets = events.list_targets_by_rule(Rule="annex")["Targets"]
    assert targets == [{"Id": "lease", "Arn": ARN, "Input": TARGET["input"]}]
    _, message = await gahp.failed("CWE_DELETE_RULE", rule="annex")
    assert "it has targets" in message
    for _ in lose_replies("RemoveTargets"):
        assert await gahp.ok("CWE_REMOVE_TARGETS", rule="annex", id="lease") == []
    for _ in lose_replies("DeleteRule"):
        assert await gahp.ok("CWE_DELETE_RULE", rule="annex") == []
    assert events.list_rules()["Rules"] == []


async def test_a_missing_rule_takes_no_target_and_counts_as_removed(gahp):
    _, message = await gahp.failed("CWE_PUT_TARGETS", **TARGET)
    assert message.startswith("ResourceNotFoundException")
    assert await gahp.ok("CWE_REMOVE_TARGETS", rule="annex", id="lease") == []
    assert await gahp.ok("CWE_DELETE_RULE", rule="annex") == []


async def test_a_failed_entry_is_a_failure_and_a_passing_one_is_retried(scripted):
    gahp = scripted.gahp
    scripted.replies += [{"text": "{}"}, refused("InternalException"), refused("Forbidden")]
    assert await gahp.failed("CWE_PUT_TARGETS", **TARGET) == [
        "E_REFUSED",
        "Forbidden: EventBridge refused the target. Why not.",
    ]
    scripted.replies += [{"text": '{"FailedEntryCount": 1}'}]
    code, _ = await gahp.failed("CWE_REMOVE_TARGETS", rule="annex", id="lease")
    assert code == "E_REFUSED"
