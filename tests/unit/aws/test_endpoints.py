import pytest
from botocore.loaders import Loader

from ec2gahp.aws import endpoints
from ec2gahp.failures import Failure

PARTITIONS = Loader().load_data("partitions")["partitions"]
FORMS = ["ec2.{}.{}", "ec2-fips.{}.{}", "{}.ec2.{}", "vpce-0a1b-x9y8.ec2.{}.vpce.{}"]


def test_every_region_that_botocore_knows_is_found_in_every_form():
    for partition in PARTITIONS:
        domains = [partition["outputs"][name] for name in ("dnsSuffix", "dualStackDnsSuffix")]
        regions = [name for name in partition["regions"] if not name.endswith("global")]
        hosts = {f.format(r, d): r for f in FORMS for r in regions for d in domains}
        found = {host: endpoints.parse(f"https://{host}/", "other").region for host in hosts}
        assert found == hosts


@pytest.mark.parametrize(
    ("url", "configured", "region"),
    [
        ("https://ec2.amazonaws.com", "eu-west-1", "us-east-1"),
        ("https://EC2.EU-WEST-1.AMAZONAWS.COM./", None, "eu-west-1"),
        ("https://s3-us-west-2.amazonaws.com/", None, "us-west-2"),
        ("http://lambda.eu-north-1.localhost:5000", "other", "eu-north-1"),
        ("https://ec2.nova.cloud.example/", None, "nova"),
        ("https://ec2.nova.cloud.example/", "RegionOne", "RegionOne"),
        ("https://ec2.example.org/", None, "us-east-1"),
        ("https://my-host-1.example.org/", None, "us-east-1"),
        ("http://127.0.0.1:8773/services/Cloud", "RegionOne", "RegionOne"),
        ("http://[::1]:8773/", None, "us-east-1"),
    ],
)
def test_the_region(url, configured, region):
    assert endpoints.parse(url, configured).region == region


@pytest.mark.parametrize(
    "url",
    [
        "ec2.example",
        "https://",
        "https://a b/",
        "http://h:x/",
        "http://h/?q",
        "http://[/",
        "http://é/",
    ],
)
def test_a_bad_url_is_named(url):
    with pytest.raises(Failure) as caught:
        endpoints.parse(url)
    assert caught.value.code == "E_INVALID_SERVICE_URL"
    assert url in caught.value.message


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(Failure) as caught:
        endpoints.parse("https://me:hush@ec2.example/")
    assert "hush" not in caught.value.message


@pytest.mark.parametrize(
    ("url", "sibling"),
    [
        ("https://ec2.amazonaws.com/", "https://s3.us-east-1.amazonaws.com/"),
        ("https://ec2.eu-west-1.api.aws/", "https://s3.eu-west-1.amazonaws.com/"),
        ("https://ec2.cn-north-1.amazonaws.com.cn/", "https://s3.cn-north-1.amazonaws.com.cn/"),
        ("http://127.0.0.1:5000/", "http://127.0.0.1:5000/"),
    ],
)
def test_a_sibling_service(url, sibling):
    assert endpoints.sibling_url(url, "s3") == sibling
