import functools
import http.client
import os
from urllib.parse import urlencode, urlsplit

import boto3
import pytest
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError

from ec2gahp.sandbox import IMAGE, Sandbox


@pytest.fixture(autouse=True)
def no_aws_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def box():
    with Sandbox() as box:
        yield box


@functools.cache
def session():
    return boto3.Session("AKID", "secret", region_name="eu-west-1")


@pytest.fixture
def connect():
    """Make clients that meet the faults, and never retry."""
    clients = []

    def connect(box, service="ec2", keys=("AKID", "secret", None), signed=True, **config):
        version = ("s3v4" if service == "s3" else "v4") if signed else UNSIGNED
        client = session().client(
            service,
            endpoint_url=box.url,
            verify=box.ca_file and str(box.ca_file),
            aws_access_key_id=keys[0],
            aws_secret_access_key=keys[1],
            aws_session_token=keys[2],
            config=Config(
                retries={"total_max_attempts": 1}, proxies={}, signature_version=version, **config
            ),
        )
        clients.append(client)
        return client

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def ec2(box, connect):
    return connect(box)


@pytest.fixture
def launch(ec2):
    def launch(count=1, **changes):
        arguments = {"ImageId": IMAGE, "MinCount": 1, "MaxCount": count, **changes}
        return [each["InstanceId"] for each in ec2.run_instances(**arguments)["Instances"]]

    return launch


@pytest.fixture
def listed(ec2):
    def listed(**arguments):
        pages = ec2.get_paginator("describe_instances").paginate(**arguments)
        return {
            each["InstanceId"]: each["State"]["Name"]
            for each in pages.search("Reservations[].Instances[]")
        }

    return listed


@pytest.fixture
def refusal():
    """The code, status and message with which a call is refused."""

    def refusal(function, *positional, **named):
        with pytest.raises(ClientError) as caught:
            function(*positional, **named)
        reply = caught.value.response
        status = reply["ResponseMetadata"]["HTTPStatusCode"]
        return reply["Error"]["Code"], status, reply["Error"]["Message"]

    return refusal


@pytest.fixture
def send():
    """One plain HTTP request. A dict is posted as a form."""

    def send(url, body=None, method=None, headers=None):
        parts = urlsplit(url)
        if isinstance(body, dict):
            body, headers = urlencode(body), {"Content-Type": "application/x-www-form-urlencoded"}
        connection = http.client.HTTPConnection(parts.netloc, timeout=60)
        try:
            target = f"{parts.path}?{parts.query}".removesuffix("?")
            connection.request(method or ("POST" if body else "GET"), target, body, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read(), reply.headers
        finally:
            connection.close()

    return send
