"""The real condor_annex. It exits 0 on most failures, so the sandbox's state is the verdict."""

import io
import json
import re
import tarfile

import pytest

from ec2gahp.sandbox import IMAGE
from ec2gahp.wire import codec
from tests.condor.annex import Annex
from tests.condor.pool import HTCONDOR_SERVER, OUR_SERVER
from tests.condor.servers import started


@pytest.fixture
def annex(pool, box):
    return Annex(pool, box)


@pytest.mark.timeout(400)
def test_setup_both_launches_and_status(annex, box):
    said = annex.set_up()
    assert "Setup successful" in said
    assert len(box.client("cloudformation").describe_stacks()["Stacks"]) == 4
    private_key = (annex.folder / "HTCondorAnnex-KeyPair.pem").read_text()
    assert box.key_pairs() == {"HTCondorAnnex-KeyPair": private_key}
    assert "Your setup looks OK" in annex.check_setup()
    annex.let_aws_find_the_collector()

    said = annex.launch("demand", "-count", 2, "-tag", "my", "a b")
    assert [i.tags["my"] for i in annex.members("demand")] == ["a b"] * 2, said
    said = annex.launch_fleet("fleet", 3)
    made = [(i.tags["my"], i.user_data) for i in annex.members("fleet")]
    assert made == [("a b", b"x y" * 50)] * 3, said
    assert {i.type for i in annex.members("fleet")} == {"m4.large", "m5.large"}

    for name in ("demand", "fleet"):
        assert [lease["AnnexID"] for lease in annex.leases()[name]] == [name]
        stored = box.client("s3").get_object(Bucket="annexcfg", Key=f"config-{name}.tar.gz")
        with tarfile.open(fileobj=io.BytesIO(stored["Body"].read())) as archive:
            assert any("password" in member for member in archive.getnames())
    status = annex.run("status")
    assert [id for id in box.alive() if id not in status] == []

    [before] = annex.leases()["demand"]
    annex.launch("demand", "-duration", 5)
    [after] = annex.leases()["demand"]
    assert after["LeaseExpiration"] > before["LeaseExpiration"] + 3600


@pytest.mark.timeout(400)
def test_setup_can_be_repeated_and_what_is_missing_is_told(annex, box):
    assert "Setup successful" in annex.set_up()
    keys = box.key_pairs()
    assert "Setup successful" in annex.set_up()
    assert box.key_pairs() == keys
    annex.let_aws_find_the_collector()
    box.client("lambda").delete_function(FunctionName="odi")
    assert re.search("Function ARN .* not found", annex.launch("demand", "-count", 1))
    assert box.instances() == []
    box.client("cloudformation").delete_stack(StackName="HTCondorAnnex-SecurityGroup")
    assert "Missing security group" in annex.check_setup()


@pytest.mark.timeout(400)
def test_lost_replies_make_nothing_twice_and_a_refusal_leaves_nothing(annex, box):
    box.fail("reset-after", "CreateStack", times=2)
    box.fail("reset-after", "CreateKeyPair", times=1)
    assert "Setup successful" in annex.set_up()
    annex.let_aws_find_the_collector()
    for action in ("PutObject", "PutRule", "PutTargets", "RunInstances", "RequestSpotFleet"):
        box.fail("reset-after", action, times=2)
        box.fail("503", action, times=2)
    said = annex.launch("demand", "-count", 2) + annex.launch_fleet("fleet", 3)
    assert (len(box.fleets()), len(box.instances())) == (1, 5), said

    box.fail("error", "RequestSpotFleet", code="InvalidSpotFleetRequestConfig")
    assert "InvalidSpotFleetRequestConfig" in annex.launch_fleet("refused", 1)
    assert annex.leases().keys() == {"demand", "fleet"}
    assert len(box.instances()) == 5


SPECIFICATION = {
    "ImageId": IMAGE,
    "SpotPrice": "0.2",
    "KeyName": "key",
    "UserData": "eCB5",
    "InstanceType": "m4.large",
    "SubnetId": "subnet-1",
    "WeightedCapacity": "2",
    "IAMProfileARN": "arn:p",
    "IAMProfileName": "p",
    "AvailabilityZone": "us-east-1c",
    "Tags": "a=b,c=d",
    "SecurityGroupIDs": "sg-1, sg-2",
    "BlockDeviceMapping": "/dev/xvda=snap-1:8:true:gp2, ephemeral0:/dev/sdb",
}
FLEET = ["token", "0.1", "2", "role", "lowestPrice", "2040-01-01T00:00:00Z"]
STACK = ["stack", "https://s3.invalid/template", "CAPABILITY_IAM", "Name", "a b"]
# Not S3_UPLOAD, for which HTCondor's server needs wildcard DNS.
REQUESTS = [
    ("EC2_BULK_START", "ec2", *FLEET, json.dumps(SPECIFICATION), None),
    ("EC2_BULK_STOP", "ec2", "sfr-1"),
    ("EC2_BULK_QUERY", "ec2"),
    ("CWE_PUT_RULE", "events", "rule", "rate(5 minutes)", "ENABLED"),
    ("CWE_PUT_TARGETS", "events", "rule", "id", "arn", '{\n "a": "b"\n}'),
    ("CWE_REMOVE_TARGETS", "events", "same", "same"),  # it swaps the two
    ("CWE_DELETE_RULE", "events", "rule"),
    ("AWS_GET_FUNCTION", "lambda", "function"),
    ("AWS_CALL_FUNCTION", "lambda", "function", '{ "a": 1 }'),
    ("CF_CREATE_STACK", "cloudformation", *STACK, None),
    ("CF_DESCRIBE_STACKS", "cloudformation", "stack"),
]


def first_calls(pool, box, server):
    keys = str(pool.access_key_file), str(pool.secret_key_file)
    with started(pool, server) as ask:
        for number, (command, service, *arguments) in enumerate(REQUESTS, 1):
            url, before = f"http://{service}.us-east-1.lab.test:{box.port}/", len(box.calls)
            ask(codec.join([command, str(number), url, *keys, *arguments]).decode())
            yield box.calls[before].action, box.calls[before].params


def test_both_servers_send_the_same_parameters(pool, box):
    box.fail("error", code="Refused")
    theirs, ours = (dict(first_calls(pool, box, each)) for each in (HTCONDOR_SERVER, OUR_SERVER))
    # It has two names that EC2's API does not.
    for action, wrong in (
        ("RequestSpotFleet", "SpotPlacement"),
        ("CancelSpotFleetRequests", "SpotTerminate"),
    ):
        right = wrong.removeprefix("Spot")
        theirs[action] = {k.replace(wrong, right): v for k, v in theirs[action].items()}
    for action in ("CancelSpotFleetRequests", "DescribeSpotFleetRequests"):
        theirs[action]["Version"] = "2016-11-15"
    del ours["DescribeSpotFleetRequests"]["MaxResults"], ours["CreateStack"]["ClientRequestToken"]
    assert len(theirs) == len(REQUESTS)
    assert ours == theirs


def test_we_offer_every_command_that_htcondors_server_does(pool):
    def offered(server):
        lines = pool.run(server, input="COMMANDS\nQUIT\n").stdout.splitlines()
        return set(lines[1].split()[1:])

    pool.environment["CONDOR_CONFIG"] = "ONLY_ENV"
    theirs = offered(HTCONDOR_SERVER)
    assert "CF_CREATE_STACK" in theirs
    assert theirs - offered(OUR_SERVER) == set()
