"""Lists of types and places, tokens that are used up, and tags in the launch."""

import asyncio
import shutil

import pytest

from ec2gahp.sandbox import IMAGE, SUBNETS
from tests.gahp import GRID_MANAGER, until

TYPES = "m5.large, c5.large"
NET_A, NET_B, *_ = SUBNETS
SPOT = (("InstanceMarketOptions.MarketType", "spot"),)


@pytest.fixture
def serve(spawn, box):
    return lambda **knobs: spawn(box.url, *GRID_MANAGER, **knobs)


def launches(box):
    return [call.params for call in box.calls if call.action == "RunInstances"]


def start(gahp, token="job", **arguments):
    return gahp.ask("EC2_VM_START", image=IMAGE, token=token, **arguments)


async def test_the_first_type_is_tried_in_each_place_and_then_the_next(serve, box):
    box.fail("no-capacity", type="m5.*", zone=SUBNETS[NET_A])
    box.fail("no-capacity", type="m5.*", code="VcpuLimitExceeded")
    box.fail("no-capacity", zone=SUBNETS[NET_A], code="Unsupported")
    gahp = await serve()
    [instance] = (await start(gahp, type=TYPES, subnet=f"{NET_A},{NET_B}")).fields
    tried = [(call["InstanceType"], call["SubnetId"]) for call in launches(box)]
    assert tried == [(kind, net) for kind in ("m5.large", "c5.large") for net in (NET_A, NET_B)]
    assert len({call["ClientToken"] for call in launches(box)}) == 4
    assert box.alive() == [instance]
    assert (await gahp.rows())[instance]["token"] == "job"


async def test_a_job_waits_if_any_candidate_may_work_and_is_held_if_none_can(serve, box):
    box.fail("no-capacity", type="c5.*")
    box.fail("no-capacity", code="Unsupported")
    gahp = await serve()
    code, message = (await start(gahp, "waits", type=TYPES)).fields
    assert (code, "InsufficientInstanceCapacity" in message) == ("InstanceLimitExceeded", True)
    code, message = (await start(gahp, "held", type="m5.large,m5.xlarge")).fields
    assert (code, message.split(":")[0]) == ("E_HTTP_RESPONSE_NOT_200 (400)", "Unsupported")
    assert len(launches(box)) == 3  # the second job knew of m5.large


async def test_no_other_candidate_is_tried_while_one_is_in_doubt(serve, box):
    box.fail("reset-before", "RunInstances", times=1)
    box.fail("no-capacity", type="m5.*")
    code, _ = (await start(await serve(), type=TYPES)).fields
    assert code == "NEED_CHECK_VM_START"
    assert {call["InstanceType"] for call in launches(box)} == {"m5.large"}


@pytest.mark.parametrize("later", [{"type": TYPES}, {"type": "t3.micro,m5.large"}])
async def test_a_repeated_start_finds_its_instance_without_the_ledger(serve, box, tmp_path, later):
    box.fail("no-capacity", type="m5.*")
    gahp = await serve()
    [instance] = (await start(gahp, type=TYPES)).fields
    await gahp.kill()
    shutil.rmtree(tmp_path / "state")
    box.heal()
    gahp = await serve()
    assert (await start(gahp, **later)).fields == box.alive() == [instance]


async def test_spot_falls_back_to_on_demand_only_when_asked(serve, box):
    box.fail("no-capacity", market="spot")
    gahp = await serve()
    assert not (await start(gahp, "stays", type=TYPES, parameters=SPOT)).ok
    asked = (*SPOT, ("Ec2gahp.OnDemandFallback", "true"))
    assert (await start(gahp, "falls", type=TYPES, parameters=asked)).ok
    assert [(each.type, each.market) for each in box.instances()] == [("m5.large", "on-demand")]


async def test_renewed_user_data_does_not_collide_with_a_refused_attempt(serve, box, tmp_path):
    data, gahp = tmp_path / "proxy", await serve()
    box.fail("no-capacity")
    for text in ("first", "second"):
        data.write_text(text)
        assert (await start(gahp, data_file=str(data))).fields[0] == "InstanceLimitExceeded"
    box.heal()
    data.write_text("third")
    [instance] = (await start(gahp, data_file=str(data))).fields
    assert box.alive() == [instance]
    assert [call.code for call in box.calls].count("IdempotentParameterMismatch") == 2
    assert (await gahp.rows())[instance]["token"] == "job"


async def test_a_launch_in_doubt_is_not_repeated_in_another_zone(serve, box):
    box.fail("reset-after", "RunInstances")
    gahp = await serve(GRIDMANAGER_GAHP_CALL_TIMEOUT=4)
    assert (await start(gahp, subnet=NET_A)).fields[0] == "NEED_CHECK_VM_START"
    await gahp.kill()
    box.heal()
    assert (await start(await serve(), subnet=NET_B)).fields == box.alive()


async def test_a_legacy_spot_request_refuses_a_list(gahp):
    _, message = await gahp.failed("EC2_VM_START_SPOT", image=IMAGE, price="1", type=TYPES)
    assert "--direct-spot" in message


def tagged(number):
    return (
        ("Ec2gahp.Tags", f"&Name=run%26{number}&Project=a=b+c&Empty=&"),
        ("ec2gahp.owner", "alice"),
        ("Ec2gahp.JobId", f"7.{number}"),
    )


def tags(number):
    own = {"Name": f"run&{number}", "Project": "a=b+c", "Empty": ""}
    return own | {"htcondor:Owner": "alice", "htcondor:JobId": f"7.{number}"}


async def test_the_launch_carries_the_tags_beside_a_raw_specification(serve, box):
    raw = {"ResourceType": "volume", "Tag.1.Key": "Disk", "Tag.1.Value": "yes"}
    raw = tuple((f"TagSpecification.1.{name}", value) for name, value in raw.items())
    [instance] = (await start(await serve(), parameters=tagged(0) + raw)).fields
    assert box.instances()[0].tags == tags(0)
    assert box.volume_tags(instance) == tags(0) | {"Disk": "yes"}
    assert [call.action for call in box.calls] == ["RunInstances"]


@pytest.mark.parametrize("demanded", ["Project", "Name"])
async def test_a_batch_fails_over_and_each_member_gets_its_own_tags(serve, box, demanded):
    box.fail("no-capacity", type="m5.*")
    box.fail("demand-tags", keys=demanded)
    gahp = await serve(EC2_GAHP_BATCH_LAUNCHES="true")
    each = (start(gahp, f"job-{n}", type=TYPES, parameters=tagged(n)) for n in range(12))
    ids = [result.fields[0] for result in await asyncio.gather(*each)]
    assert sorted(ids) == sorted(box.alive())
    assert any(int(call["MaxCount"]) > 1 for call in launches(box))
    wanted = {instance: tags(number) for number, instance in enumerate(ids)}
    await until(lambda: {each.id: each.tags for each in box.instances()} == wanted)
    assert {instance: box.volume_tags(instance) for instance in ids} == wanted
    rows = await gahp.rows()
    assert [rows[instance]["token"] for instance in ids] == [f"job-{n}" for n in range(12)]
