from dataclasses import replace
from pathlib import Path

import pytest

from ec2gahp.enhanced import launch, routes
from ec2gahp.enhanced.ads import Ad
from ec2gahp.enhanced.job import Unrunnable
from ec2gahp.enhanced.routes import Size
from tests.enhanced.bench import captured_source

(OLD,), (ROUTE,) = (routes.load(Path(__file__).with_name(f"version-{n}")) for n in (1, 2))
GIB = 2**30


def routed(route=ROUTE, input_bytes=0, **attributes):
    return Ad(launch.attributes(route, captured_source(**attributes), input_bytes))


def parameters(ad):
    """As the grid manager finds them."""
    names = ad.string("EC2ParamNames").split()
    return {name: ad.string(f"EC2Param_{name.replace('.', '_')}") for name in names}


def test_a_route_of_version_1_launches_as_it_did():
    assert (OLD.name, OLD.max_attempts, OLD.bucket) == ("default", 3, "my-jobs")
    ad = routed(OLD, RequestMemory=64_000, RequestDisk=GIB)
    assert ad.text == 'EC2AmiID = "ami-0123456789abcdef0"\nEC2InstanceType = "t3.micro"\n'


def test_a_route_of_version_2_opens_whole():
    assert (
        routes.dumps([ROUTE])
        == Path(__file__).with_name("version-2").joinpath("routes.json").read_text()
    )
    ad = routed(EC2TagNames="Name", EC2TagName="mine")
    found = [ad.string(f"EC2{name}") for name in ("VpcSubnet", "SecurityIDs", "KeyPair")]
    assert found == ["subnet-1,subnet-2", "sg-1", "admin"]
    assert "EC2SpotPrice" not in ad
    assert (
        parameters(ad).items()
        >= {
            "IamInstanceProfile.Name": "jobs",
            "InstanceMarketOptions.MarketType": "spot",
            "InstanceMarketOptions.SpotOptions.MaxPrice": "0.5",
            "TagSpecification.1.Tag.1.Value": "mine",
            "TagSpecification.2.ResourceType": "volume",
            "TagSpecification.2.Tag.2.Key": "cost center",
        }.items()
    )


@pytest.mark.parametrize(
    ("request_", "types"),
    [
        ({}, "t3.micro,g4dn.xlarge"),
        ({"RequestCpus": 2, "RequestMemory": 1024}, "t3.micro,g4dn.xlarge"),
        ({"RequestCpus": 2.5}, "g4dn.xlarge"),
        ({"RequestMemory": 1025}, "g4dn.xlarge"),
        ({"MemoryUsage": 2000}, "g4dn.xlarge"),  # through the default request_memory
        ({"RequestGPUs": 1}, "g4dn.xlarge"),
    ],
)
def test_the_types_that_fit(request_, types):
    assert routed(**request_).string("EC2InstanceType") == types


@pytest.mark.parametrize(
    ("least", "kib", "input_bytes", "size"),
    [(0, 45, 45_000, None), (30, 45, 0, "30"), (30, 100 << 20, 0, "108"), (0, 45, 3 * GIB, "12")],
)
def test_the_disk(least, kib, input_bytes, size):
    ad = routed(replace(ROUTE, disk_size=least), input_bytes, RequestDisk=kib)
    assert parameters(ad).get("BlockDeviceMapping.1.Ebs.VolumeSize") == size


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (
            {"RequestMemory": 65_536, "RequestGPUs": 1},
            "has 1 CPU, 65536 MB of memory and 1 GPU, as the job asks; "
            r"the most on offer is 8 CPUs, 16384 MB of memory and 1 GPU \(t3.micro, g4dn",
        ),
        ({"RequestCpus": 8, "RequestGPUs": 1}, "1 GPU, but not in one type"),
        ({"RequestDisk": 20_000 << 20}, "a disk of 20008 GiB; the most on offer is 16384"),
        ({"EC2TagNames": "a"}, "the job has no EC2Taga"),
    ],
)
def test_a_job_that_nothing_fits(request_, reason):
    with pytest.raises(Unrunnable, match=reason):
        routed(replace(ROUTE, sizes=ROUTE.sizes | {"t3.micro": Size(8, 1024, 0)}), **request_)


def test_the_routes_own_parameters_join_ours():
    own = {"EC2ParamNames": '"EbsOptimized"', "EC2Param_EbsOptimized": '"true"'}
    found = parameters(routed(replace(ROUTE, attributes=own, spot_price="any")))
    assert (found["EbsOptimized"], found["InstanceMarketOptions.MarketType"]) == ("true", "spot")
    assert "InstanceMarketOptions.SpotOptions.MaxPrice" not in found
