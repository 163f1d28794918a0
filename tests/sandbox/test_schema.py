"""The sandbox refuses what botocore's models and EC2's documented rules refuse."""

import json

import pytest

from ec2gahp.sandbox import IMAGE, SUBNETS

LAUNCH = {"Action": "RunInstances", "ImageId": IMAGE, "MinCount": 1, "MaxCount": 1}
SUBNET = next(iter(SUBNETS))
INTERFACE = {"NetworkInterface.1.DeviceIndex": 0}
TAGGED = {"TagSpecification.1.ResourceType": "instance", "TagSpecification.1.Tag.1.Key": "k"}
BID = {"Action": "RequestSpotInstances", "LaunchSpecification.ImageId": IMAGE}


@pytest.mark.parametrize(
    ("form", "code"),
    [
        (LAUNCH | {"Monitoring.Enabled": "true", "SecurityGroupIds.1": "sg-1"}, "UnknownParameter"),
        (LAUNCH | {"Placement": "us-east-1a"}, "UnknownParameter"),
        (LAUNCH | {"KeyName.1": "k"}, "UnknownParameter"),
        (LAUNCH | {"KeyName": "k", "KeyName.1": "k"}, "UnknownParameter"),
        (LAUNCH | {"SecurityGroup": "g"}, "UnknownParameter"),
        (LAUNCH | {"InstanceType": "m5.large,m5a.large"}, "InvalidParameterValue"),
        (LAUNCH | {"EbsOptimized": "yes"}, "InvalidParameterValue"),
        (LAUNCH | {"Placement.AvailabilityZone": "us-east-1"}, "InvalidParameterValue"),
        (LAUNCH | {"NetworkInterface.1.SubnetId": SUBNET}, "InvalidParameterValue"),
        (LAUNCH | INTERFACE | {"SubnetId": SUBNET}, "InvalidParameterCombination"),
        (LAUNCH | INTERFACE | {"SecurityGroupId.1": "sg-1"}, "InvalidParameterCombination"),
        (LAUNCH | {"SubnetId": SUBNET, "SecurityGroup.1": "g"}, "InvalidParameterCombination"),
        (
            LAUNCH | {"SubnetId": SUBNET, "Placement.AvailabilityZone": "us-east-1b"},
            "InvalidParameterValue",
        ),
        (LAUNCH | {"MaxCount": 2, "PrivateIpAddress": "10.0.0.5"}, "InvalidParameterCombination"),
        (LAUNCH | TAGGED | {"TagSpecification.1.Tag.2.Key": "k"}, "InvalidParameterValue"),
        (LAUNCH | TAGGED | {"TagSpecification.1.ResourceType": "vpc"}, "InvalidParameterValue"),
        (LAUNCH | {"TagSpecification.1.ResourceType": "volume"}, "InvalidParameterValue"),
        (BID | TAGGED, "InvalidParameterValue"),
        (BID | {"LaunchSpecification.MetadataOptions.HttpTokens": "required"}, "UnknownParameter"),
        ({"Action": "RunInstances", "ImageId": IMAGE, "MinCount": 1}, "MissingParameter"),
        ({"Action": "AttachVolume", "InstanceId": "i-1", "VolumeId": "vol-1"}, "MissingParameter"),
        ({"Action": "LaunchInstances"}, "InvalidAction"),
        ({"Action": "CreateStack", "Version": "2010-05-15"}, "MissingParameter"),
        (
            {"Action": "CreateStack", "Version": "2010-05-15", "StackName": "s"}
            | {"Capabilities.1": "CAPABILITY_IAM"},
            "UnknownParameter",
        ),
    ],
)
def test_a_wrong_call_is_refused(box, send, form, code):
    status, _, _ = send(box.url, form)
    assert (status, box.calls[0].code, box.instances()) == (400, code, [])


@pytest.mark.parametrize(
    ("document", "code"),
    [
        ({"Rule": "r", "Targets": [{"Id": "1"}]}, "MissingParameter"),
        ({"Rule": "r", "Targets": [{"Id": "1", "Arn": "a", "input": "x"}]}, "UnknownParameter"),
    ],
)
def test_json_is_checked_too(box, send, document, code):
    send(box.url, json.dumps(document), headers={"X-Amz-Target": "AWSEvents.PutTargets"})
    assert box.calls[0].code == code


def test_what_botocore_writes_passes(box, launch):
    launch(
        NetworkInterfaces=[{"DeviceIndex": 0, "SubnetId": SUBNET, "PrivateIpAddress": "10.0.0.5"}],
        BlockDeviceMappings=[{"DeviceName": "/dev/sdb", "Ebs": {"VolumeSize": 8}}],
        CpuOptions={"CoreCount": 2},
        EbsOptimized=True,
    )
    [instance] = box.instances()
    assert (instance.subnet, instance.zone) == (SUBNET, SUBNETS[SUBNET])
    assert instance.private_ip == "10.0.0.5"
