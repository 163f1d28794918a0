"""The habits of EC2 that moto lacks."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ec2gahp.sandbox import IMAGE, Sandbox

UNKNOWN = "i-0123456789abcdef0"


def bid(ec2, price="0.1", **more):
    reply = ec2.request_spot_instances(
        SpotPrice=price, LaunchSpecification={"ImageId": IMAGE}, **more
    )
    return reply["SpotInstanceRequests"][0]["SpotInstanceRequestId"]


def spot_rows(ec2, **arguments):
    pages = ec2.get_paginator("describe_spot_instance_requests").paginate(**arguments)
    return [(row["State"], row["Status"]["Code"]) for row in pages.search("SpotInstanceRequests")]


def fleet_config(**changes):
    spec = {
        "ImageId": IMAGE,
        "TagSpecifications": [{"ResourceType": "instance", "Tags": [{"Key": "k", "Value": "v"}]}],
    }
    return {"IamFleetRole": "r", "TargetCapacity": 3, "LaunchSpecifications": [spec], **changes}


def test_a_token_launches_once_even_in_a_race(box, launch, listed):
    launch(ClientToken="other")
    with ThreadPoolExecutor(8) as pool:
        results = {tuple(ids) for ids in pool.map(lambda _: launch(2, ClientToken="t"), range(8))}
    [ids] = results
    assert len(box.alive()) == 3
    assert tuple(listed(Filters=[{"Name": "client-token", "Values": ["t"]}])) == ids


def test_a_token_is_refused_when_changed_ended_or_too_long(box, launch, refusal):
    [id] = launch(ClientToken="t" * 64)
    assert refusal(launch, 2, ClientToken="t" * 64)[0] == "IdempotentParameterMismatch"
    assert refusal(launch, ClientToken="t" * 65)[0] == "InvalidParameterValue"
    box.shut_down(id)
    assert refusal(launch, ClientToken="t" * 64)[0] == "IdempotentInstanceTerminated"
    assert len(box.instances()) == 1


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"ImageId": "ami-00000000"}, "InvalidAMIID.NotFound"),
        ({"ImageId": "debian"}, "InvalidAMIID.Malformed"),
        ({"UserData": b"x" * 16385}, "InvalidParameterValue"),
        ({"MinCount": 2}, "InvalidParameterValue"),
        ({"SubnetId": "subnet-0"}, "InvalidSubnetID.NotFound"),
        ({"SecurityGroups": ["none"]}, "InvalidGroup.NotFound"),
        ({"IamInstanceProfile": {"Name": "none"}}, "InvalidParameterValue"),
        ({"DryRun": True}, "DryRunOperation"),
    ],
)
def test_a_refused_launch_leaves_its_token_unused(box, launch, refusal, arguments, code):
    assert refusal(launch, ClientToken="t", **arguments)[0] == code
    assert launch(ClientToken="t") == box.alive()


def test_a_launch_keeps_what_it_was_given(box, ec2, launch):
    group = box.client("ec2").create_security_group(GroupName="g", Description="d")["GroupId"]
    data = bytes(range(256)) * 64
    launch(
        3,
        KeyName="a <key>",
        UserData=data,
        SecurityGroups=["g"],
        BlockDeviceMappings=[{"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"}],
    )
    [reservation] = ec2.describe_instances()["Reservations"]
    assert [each["AmiLaunchIndex"] for each in reservation["Instances"]] == [0, 1, 2]
    assert reservation["Instances"][2]["KeyName"] == "a <key>"
    assert reservation["Instances"][2]["SecurityGroups"] == [{"GroupId": group, "GroupName": "g"}]
    assert box.instances()[0].user_data == data


@pytest.mark.parametrize("seed", range(5))
def test_pages_hold_each_instance_once(box, ec2, launch, seed):
    draw = random.Random(seed)
    ids = [id for _ in range(4) for id in launch(draw.randint(1, 9))]
    size = draw.randint(1, 4)
    box.fail("pages", size=size)
    box.fail("empty-pages", times=2)
    pages = ec2.get_paginator("describe_instances").paginate(MaxResults=5)
    shown = [[i["InstanceId"] for r in p["Reservations"] for i in r["Instances"]] for p in pages]
    assert [id for page in shown for id in page] == ids
    assert shown[0] == []
    assert max(map(len, shown)) == size


def test_bad_paging_is_refused(ec2, launch, refusal):
    describe = ec2.describe_instances
    assert refusal(describe, InstanceIds=launch(), MaxResults=5)[0] == "InvalidParameterCombination"
    assert refusal(describe, MaxResults=1001)[0] == "InvalidParameterValue"
    assert refusal(describe, NextToken="junk")[0] == "InvalidPaginationToken"


def test_one_unknown_or_protected_instance_spoils_a_termination(box, ec2, launch, refusal):
    ids = launch(2)
    code, _, message = refusal(ec2.terminate_instances, InstanceIds=[*ids, UNKNOWN])
    assert code == "InvalidInstanceID.NotFound"
    assert message == f"The instance ID '{UNKNOWN}' does not exist"
    elsewhere = launch(Placement={"AvailabilityZone": "us-east-1b"})
    ec2.modify_instance_attribute(InstanceId=ids[1], DisableApiTermination={"Value": True})
    code, _, message = refusal(ec2.terminate_instances, InstanceIds=ids + elsewhere)
    assert code == "OperationNotPermitted"
    assert ids[1] in message
    assert box.alive() == ids


def test_it_looks_like_amazon_and_takes_lists_from_zero(box, launch, send):
    [id] = launch()
    tags = {"Tag.0.Key": "a", "Tag.0.Value": "1", "Tag.1.Key": "b", "Tag.1.Value": "é"}
    replies = [
        send(box.url, {"Action": "CreateTags", "ResourceId.0": id, **tags}),
        send(f"{box.url}?Action=DescribeKeyPairs"),
        send(f"{box.url}?Action=DescribeVolumes"),
    ]
    assert box.instances()[0].tags == {"a": "1", "b": "é"}
    for (status, body, headers), call in zip(replies, box.calls[1:], strict=True):
        assert (status, headers["Server"]) == (200, "AmazonEC2")
        assert headers["Date"].endswith("GMT")
        assert body.startswith(b'<?xml version="1.0" encoding="UTF-8"?>')
        assert f"<requestId>{call.request_id}</requestId>".encode() in body


def test_the_life_of_a_spot_request(box, ec2):
    id = bid(ec2, "0.001", ClientToken="t", LaunchGroup="job")
    assert bid(ec2, "0.001", ClientToken="t", LaunchGroup="job") == id
    assert (spot_rows(ec2), box.alive()) == ([("open", "price-too-low")], [])
    bid(ec2)
    mine = {"Filters": [{"Name": "launch-group", "Values": ["job"]}]}
    instance = box.fulfil(id)
    assert spot_rows(ec2, **mine) == [("active", "fulfilled")]
    ec2.terminate_instances(InstanceIds=[instance])
    assert spot_rows(ec2, **mine) == [("closed", "instance-terminated-by-user")]


def test_cancelled_requests_stay_listed_and_leave_their_instances(box, ec2):
    ec2.cancel_spot_instance_requests(SpotInstanceRequestIds=[bid(ec2), bid(ec2, "0.001")])
    box.fail("pages", size=1)
    assert spot_rows(ec2) == [
        ("cancelled", "request-canceled-and-instance-running"),
        ("cancelled", "canceled-before-fulfillment"),
    ]
    assert box.alive() == [box.spot_requests()[0].instance_id]


def test_a_fleet_is_made_once_and_ends_with_its_instances(box, ec2):
    config = fleet_config(ClientToken="t")
    [id] = {
        ec2.request_spot_fleet(SpotFleetRequestConfig=config)["SpotFleetRequestId"] for _ in "12"
    }
    assert [i.tags for i in box.instances()] == [{"k": "v", "aws:ec2spot:fleet-request-id": id}] * 3
    [row] = ec2.describe_spot_fleet_requests()["SpotFleetRequestConfigs"]
    assert row["SpotFleetRequestConfig"]["ClientToken"] == "t"
    reply = ec2.cancel_spot_fleet_requests(
        SpotFleetRequestIds=[id, "sfr-0"], TerminateInstances=True
    )
    assert [each["SpotFleetRequestId"] for each in reply["UnsuccessfulFleetRequests"]] == ["sfr-0"]
    assert box.alive() == []


def test_key_pairs(box, ec2, refusal):
    material = ec2.create_key_pair(KeyName="a b")["KeyMaterial"]
    assert refusal(ec2.create_key_pair, KeyName="a b")[0] == "InvalidKeyPair.Duplicate"
    assert box.key_pairs() == {"a b": material}
    assert "CreateTime" in ec2.describe_key_pairs(KeyNames=["a b"])["KeyPairs"][0]
    ec2.delete_key_pair(KeyName="a b")
    assert refusal(ec2.describe_key_pairs, KeyNames=["a b"])[0] == "InvalidKeyPair.NotFound"


def test_volumes_and_addresses_attach_until_the_instance_ends(box, ec2, launch):
    [id], truth = launch(), box.client("ec2")
    volume = truth.create_volume(Size=1, AvailabilityZone="us-east-1a")["VolumeId"]
    ec2.attach_volume(VolumeId=volume, InstanceId=id, Device="/dev/sdf")
    ec2.associate_address(InstanceId=id, AllocationId=truth.allocate_address()["AllocationId"])
    assert truth.describe_addresses()["Addresses"][0]["InstanceId"] == id
    [attachment] = truth.describe_volumes(VolumeIds=[volume])["Volumes"][0]["Attachments"]
    assert attachment["InstanceId"] == id
    box.shut_down(id)
    assert truth.describe_volumes(VolumeIds=[volume])["Volumes"][0]["State"] == "available"


def test_a_new_sandbox_starts_empty_whatever_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "no-such-profile")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "nowhere")
    for _ in range(2):
        with Sandbox() as box:
            assert box.client("s3").list_buckets()["Buckets"] == []
            box.client("s3").create_bucket(Bucket="bucket")
            box.client("ec2").create_security_group(GroupName="g", Description="d")
            box.client("ec2").run_instances(ImageId=IMAGE, MinCount=1, MaxCount=1)
            assert (len(box.alive()), box.calls) == (1, [])
