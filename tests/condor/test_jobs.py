"""Existing submit files run unchanged."""

from types import SimpleNamespace

import pytest

from ec2gahp.sandbox import Sandbox
from tests.condor.faults import assert_faults_struck
from tests.condor.judge import LOW_BID, SPOT, Judge
from tests.condor.pool import Status

pytestmark = pytest.mark.timeout(300)

TEXT = 'a b  c\\d "q" é&=+%'
BINARY = bytes(range(256))


@pytest.fixture
def account(box):
    """What the submit commands refer to."""
    ec2, iam = box.client("ec2"), box.client("iam")
    vpc = ec2.create_vpc(CidrBlock="10.1.0.0/16")["Vpc"]["VpcId"]
    ec2.create_key_pair(KeyName="mine")
    profile = iam.create_instance_profile(InstanceProfileName="worker")["InstanceProfile"]
    return SimpleNamespace(
        ec2=ec2,
        subnet=ec2.create_subnet(VpcId=vpc, CidrBlock="10.1.0.0/24")["Subnet"]["SubnetId"],
        groups={
            ec2.create_security_group(GroupName=name, Description=name, VpcId=vpc)["GroupId"]: name
            for name in ("one", "two")
        },
        volume=ec2.create_volume(AvailabilityZone="us-east-1b", Size=1)["VolumeId"],
        addresses=[ec2.allocate_address(Domain="vpc") for _ in range(2)],
        profile=profile["Arn"],
    )


@pytest.mark.parametrize("market", [{}, SPOT], ids=["on-demand", "spot"])
def test_every_submit_command(pool, box, judge, account, market):
    pool.start()
    key_file = pool.home / "key one.pem"
    plain_ip, allocated = account.addresses
    jobs = judge.submit(
        ec2_keypair="mine",
        ec2_instance_type="m5.large",
        ec2_user_data=TEXT,
        ec2_user_data_file=pool.write("user data", BINARY),
        ec2_availability_zone="us-east-1b",
        ec2_security_groups="one, two",
        ec2_iam_profile_arn=account.profile,
        ec2_block_device_mapping="ephemeral0:/dev/sdb,ephemeral1:/dev/sdc",
        ec2_parameter_names="Monitoring.Enabled",
        ec2_parameter_Monitoring_Enabled="true",
        ec2_ebs_volumes=f"{account.volume}:/dev/sdf",
        ec2_elastic_ip=plain_ip["PublicIp"],
        ec2_tag_names="Team",
        ec2_tag_Team="a b=c",
        **market,
    ) + judge.submit(
        ec2_keypair_file=key_file,
        ec2_vpc_subnet=account.subnet,
        ec2_vpc_ip="10.1.0.50",
        ec2_security_ids=", ".join(account.groups),
        ec2_iam_profile_name="worker",  # HTCondor 23.9.6 never sends it on
        ec2_elastic_ip="{PublicIp}:{AllocationId}".format(**allocated),
        **market,
    )
    ids = judge.running(jobs)

    def attached():
        addresses = account.ec2.describe_addresses()["Addresses"]
        [volume] = account.ec2.describe_volumes(VolumeIds=[account.volume])["Volumes"]
        found = {address["PublicIp"]: address.get("InstanceId") for address in addresses}
        return found | {each["Device"]: each["InstanceId"] for each in volume["Attachments"]}

    wanted = {plain_ip["PublicIp"]: ids[0], allocated["PublicIp"]: ids[1], "/dev/sdf": ids[0]}
    judge.wait_until(lambda: attached() == wanted, "addresses and the volume are attached")
    judge.wait_until(lambda: any(each.tags for each in box.instances()), "one is tagged")
    first, second = sorted(box.instances(), key=lambda instance: ids.index(instance.id))
    assert (first.key, first.type, first.zone) == ("mine", "m5.large", "us-east-1b")
    assert first.user_data == TEXT.encode() + BINARY
    assert first.profile == account.profile
    assert first.tags == {"Team": "a b=c"}
    assert first.groups == second.groups == account.groups
    assert (second.subnet, second.private_ip) == (account.subnet, "10.1.0.50")
    assert key_file.read_text().strip() == box.key_pairs()[second.key].strip()
    assert key_file.stat().st_mode & 0o777 == 0o600
    assert pool.queue()[jobs[0]]["EC2RemoteVirtualMachineName"].endswith(".amazonaws.com")
    if market:
        assert [request.price for request in box.spot_requests()] == ["0.02", "0.02"]
    else:  # the grid manager sends these with on-demand launches only
        [sent] = [c.params for c in judge.calls("RunInstances") if c.params["KeyName"] == "mine"]
        assert sent["BlockDeviceMapping.2.VirtualName"] == "ephemeral1"
        assert sent["BlockDeviceMapping.2.DeviceName"] == "/dev/sdc"
        assert sent["Monitoring.Enabled"] == "true"
        assert first.shutdown_behavior == "terminate"

    account.ec2.delete_key_pair(KeyName="mine")
    judge.finish(jobs, launches=2)
    history = pool.history()
    assert [history[job]["JobStatus"] for job in jobs] == [Status.REMOVED, Status.COMPLETED]
    assert not key_file.exists()


def test_spot_requests_wait_and_end(pool, box, judge):
    pool.start()
    jobs = judge.submit(2, **LOW_BID)
    judge.wait_until(lambda: len(box.spot_requests()) == 2, "both bid")
    judge.polls()
    assert box.alive() == []
    box.fulfil(pool.queue()[jobs[0]]["EC2SpotRequestID"])
    judge.running(jobs[:1])
    judge.remove(jobs[1:])
    judge.complete(jobs[:1], reason="Server.SpotInstanceShutdown")  # unknown to the grid manager
    judge.verdict(launches=1)


def test_tls_with_faults_and_checked_signatures(pool):
    with Sandbox(tls=True) as box:
        judge = Judge(pool, box)
        keys = (pool.access_key_file, pool.secret_key_file)
        box.require_keys(*(path.read_text().strip() for path in keys))
        box.fail("tls", times=2)
        box.fail("untrusted", times=2)
        pool.start(GAHP_SSL_CAFILE=box.ca_file)
        judge.finish(judge.submit(2) + judge.submit(2, **SPOT), launches=4)
        assert_faults_struck(box)
