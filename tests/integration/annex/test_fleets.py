import json

import pytest

from ec2gahp.sandbox import IMAGE
from tests.gahp import until

pytestmark = pytest.mark.slow

CONFIG = "SpotFleetRequestConfig."
FLEET = {
    "price": "0.1",
    "capacity": "2",
    "role": "arn:aws:iam::123456789012:role/fleet",
    "strategy": "lowestPrice",
    "specifications": [json.dumps({"ImageId": IMAGE})],
}


def cancellation(code):
    item = f"<item><error><code>{code}</code><message>No.</message></error></item>"
    return {
        "text": "<CancelSpotFleetRequestsResponse><unsuccessfulFleetRequestSet>"
        f"{item}</unsuccessfulFleetRequestSet></CancelSpotFleetRequestsResponse>"
    }


async def test_a_fleet_is_made_listed_and_ended_with_its_instances(gahp, box, sent):
    specification = {
        "ImageId": IMAGE,
        "UserData": "eCB5",
        "AvailabilityZone": "us-east-1c",
        "Tags": "htcondor:AnnexName=one,my=a b=c",
    }
    more = {"token": "t", "valid_until": "2040-01-01T00:00:00Z"}
    [fleet] = await gahp.ok(
        "EC2_BULK_START", **FLEET | more | {"specifications": [json.dumps(specification)]}
    )
    [params] = sent("RequestSpotFleet")
    assert {k.removeprefix(CONFIG): v for k, v in params.items() if k.count(".") == 1} == {
        "ClientToken": "t",
        "SpotPrice": "0.1",
        "TargetCapacity": "2",
        "IamFleetRole": FLEET["role"],
        "AllocationStrategy": "lowestPrice",
        "ValidUntil": "2040-01-01T00:00:00Z",
        "Type": "request",
        "ExcessCapacityTerminationPolicy": "noTermination",
        "TerminateInstancesWithExpiration": "false",
    }
    made = [(i.user_data, i.zone, i.tags["my"]) for i in box.instances()]
    assert made == [(b"x y", "us-east-1c", "a b=c")] * 2
    rows = (await gahp.rows()).values()
    assert [(row["fleet"], row["annex"]) for row in rows] == [(fleet, "one")] * 2
    [row] = (await gahp.rows("EC2_BULK_QUERY")).values()
    assert (row["fleet"], row["created"][:2], row["token"]) == (fleet, "20", "t")
    assert await gahp.ok("EC2_BULK_STOP", fleet=fleet) == []
    assert box.alive() == []


async def test_lost_replies_make_one_fleet_and_still_end_it(gahp, box, lose_replies):
    made = [(await gahp.ok("EC2_BULK_START", **FLEET))[0] for _ in lose_replies("RequestSpotFleet")]
    assert [fleet.id for fleet in box.fleets()] == made
    for _ in lose_replies("CancelSpotFleetRequests"):
        await gahp.ok("EC2_BULK_STOP", fleet=made.pop())
        assert len(box.alive()) == 2 * len(made)


async def test_an_unknown_outcome_names_the_token_that_finds_the_fleet(spawn, gahp, box):
    hasty = await spawn(box.url, GRIDMANAGER_GAHP_CALL_TIMEOUT=6)
    await hasty.ok("EC2_BULK_QUERY")
    box.fail("reset-after", "RequestSpotFleet")
    code, message = await hasty.failed("EC2_BULK_START", **FLEET)
    [fleet] = box.fleets()
    assert code == "NEED_CHECK_BULK_START"
    assert fleet.token in message
    box.heal()
    assert await gahp.ok("EC2_BULK_START", **FLEET, token=fleet.token) == [fleet.id]
    assert len(box.fleets()) == 1


async def test_condor_annex_is_told_to_repeat_whatever_got_no_verdict(spawn, box, tmp_path):
    knobs = {"GRIDMANAGER_GAHP_CALL_TIMEOUT": 3, "ANNEX_GAHP_CALL_TIMEOUT": 3}
    annex = await spawn(box.url, "-s", "ANNEX_GAHP", "-l", str(tmp_path), **knobs)
    box.fail("throttle")
    code, _ = await annex.failed("EC2_BULK_START", **FLEET, token="t")
    assert code == "NEED_CHECK_BULK_START"


async def test_a_refusal_is_final_unless_the_token_has_a_fleet(annex, box):
    box.fail("reset-after", "RequestSpotFleet", times=1)
    box.fail("error", "RequestSpotFleet", times=3, code="InvalidSpotFleetRequestConfig")
    first = await annex.ok("EC2_BULK_START", **FLEET, token="t")
    assert await annex.ok("EC2_BULK_START", **FLEET, token="t") == first
    code, message = await annex.failed("EC2_BULK_START", **FLEET, token="other")
    assert code == "E_HTTP_RESPONSE_NOT_200 (400)"
    assert "InvalidSpotFleetRequestConfig" in message
    _, message = await annex.failed("EC2_BULK_START", **FLEET | {"capacity": "9"}, token="t")
    assert "IdempotentParameterMismatch" in message
    assert [fleet.id for fleet in box.fleets()] == first


async def test_a_listing_has_every_page_and_may_be_empty(gahp, box, sent):
    assert await gahp.ok("EC2_BULK_QUERY") == []
    made = [(await gahp.ok("EC2_BULK_START", **FLEET))[0] for _ in range(5)]
    box.fail("pages", size=2)
    assert sorted(await gahp.rows("EC2_BULK_QUERY")) == sorted(made)
    assert len(sent("DescribeSpotFleetRequests")) == 1 + 3


async def test_a_stop_waits_until_a_new_fleet_is_visible(annex, box, sent):
    await annex.ok("EC2_BULK_QUERY")
    box.fail("lag", seconds=3)
    [fleet] = await annex.ok("EC2_BULK_START", **FLEET)
    await annex.ok("EC2_BULK_STOP", fleet=fleet)
    assert box.alive() == []


async def test_stopping_an_unknown_fleet_fails(gahp):
    code, message = await gahp.failed("EC2_BULK_STOP", fleet="sfr-0")
    assert code == "E_REFUSED"
    assert message.startswith("fleetRequestIdDoesNotExist: sfr-0")


async def test_a_fleet_that_cannot_be_cancelled_and_still_runs_is_a_failure(scripted):
    listing = (
        "<DescribeSpotFleetRequestsResponse><spotFleetRequestConfigSet><item>"
        "<spotFleetRequestId>sfr-1</spotFleetRequestId>"
        "<spotFleetRequestState>cancelled_running</spotFleetRequestState>"
        "</item></spotFleetRequestConfigSet></DescribeSpotFleetRequestsResponse>"
    )
    scripted.replies += [
        {"text": "<CancelSpotFleetRequestsResponse/>"},
        cancellation("unexpectedError"),
        cancellation("fleetRequestNotInCancellableState"),
        {"text": listing},
    ]
    _, message = await scripted.gahp.failed("EC2_BULK_STOP", fleet="sfr-1")
    assert message.startswith("fleetRequestNotInCancellableState: sfr-1")


async def test_a_malformed_specification_fails_before_any_call(gahp, box):
    bad = json.dumps({"ImageId": IMAGE, "Tags": "nameless"})
    fleet = FLEET | {"specifications": [*FLEET["specifications"], bad]}
    assert await gahp.failed("EC2_BULK_START", **fleet) == [
        "E_INVALID_ARGUMENT",
        "Launch specification 2 has 'nameless' in Tags, which is not name=value.",
    ]
    assert box.calls == []


async def test_user_data_reaches_no_log_or_failure(spawn, box):
    gahp, secret = await spawn(box.url, "-d", "D_FULLDEBUG"), "c2VjcmV0IHBhc3N3b3Jk"
    box.fail("error", "RequestSpotFleet", code="InvalidParameterValue", message=f"Bad {secret}")
    whole = json.dumps({"ImageId": IMAGE, "UserData": secret})
    for text in (whole, whole[:-1], whole.replace("UserData", "userdata")):
        _, message = await gahp.failed("EC2_BULK_START", **FLEET | {"specifications": [text]})
        assert secret not in message
    await until(lambda: gahp.stderr.count("event=failed") == 3)
    assert secret not in gahp.stderr
