"""A client's sessions with the sandbox replay. These are also the sources of golden transcripts."""

import asyncio
import json

import pytest

from ec2gahp.sandbox import IMAGE, Sandbox
from tests.replay.golden import keep

CLIENT = "ec2gahp's own client and server, against the sandbox."
TEMPLATE = "https://s3.amazonaws.com/condor-annex/bucket-11.json"
FLEET = {"price": "0.1", "capacity": "2", "role": "arn:aws:iam::123456789012:role/fleet"}


@pytest.fixture
def finish(recordings, tmp_path):
    async def end_and_keep(gahp, name, story):
        await gahp.client.send(b"QUIT")
        keep(name, f"{CLIENT} {story}", await recordings.end(gahp), tmp_path)

    return end_and_keep


async def test_what_only_a_person_sends(recordings, box, finish):
    gahp = await recordings.start(box.url)
    for line in (b"VERSION", b"commands", b"EC2_VM_STOP 1", b"", b"RESPONSE_PREFIX GAHP:"):
        await gahp.client.send(line)
    first, second = await gahp.ok("EC2_VM_START", image=IMAGE, max_count="2", data="hello")
    [request] = await gahp.ok("EC2_VM_START_SPOT", image=IMAGE, price="0.001")
    await gahp.ok("EC2_VM_STATUS", instance=first)
    await gahp.ok("EC2_VM_STATUS_SPOT", request=request)
    await gahp.ok("EC2_VM_STATUS_ALL", filter_name="instance-id", filter_value=second)
    await gahp.failed("EC2_VM_START", image="ami-00000000")
    await gahp.failed("EC2_VM_START", image=IMAGE, data_file="/home/alice/missing")
    await gahp.ok("EC2_VM_STOP", instances=(first, second))
    await gahp.ok("EC2_VM_STOP_SPOT", request=request)
    await gahp.client.send(b"STATISTICS")
    await finish(gahp, "by-hand", "The commands and mistakes that HTCondor never sends.")


async def test_a_batch_whose_reply_is_lost(recordings, box, finish):
    gahp = await recordings.start(box.url, EC2_GAHP_BATCH_LAUNCHES=True)
    await gahp.ok("EC2_VM_SERVER_TYPE")
    box.fail("reset-after", "RunInstances", times=1)
    launches = [{"token": f"job-{n}", "data": "red" if n % 2 else "blue"} for n in range(6)]
    made = await asyncio.gather(*(gahp.ok("EC2_VM_START", image=IMAGE, **x) for x in launches))
    await gahp.ok("EC2_VM_STATUS_ALL")
    await asyncio.gather(*(gahp.ok("EC2_VM_STOP", instances=ids) for ids in made))
    await finish(
        gahp, "batches", "Launches with two kinds of user data are batched; a reply is lost."
    )


async def test_a_launch_that_moves_on(recordings, box, finish):
    gahp = await recordings.start(box.url)
    await gahp.ok("EC2_VM_SERVER_TYPE")
    box.fail("no-capacity", type="m5.large")
    made = [
        await gahp.ok("EC2_VM_START", image=IMAGE, type="m5.large,m5a.large", token=token)
        for token in ("job-1", "job-2", "job-1")
    ]
    assert made[0] == made[2] != made[1]
    await gahp.ok("EC2_VM_STATUS_ALL")
    await gahp.ok("EC2_VM_STOP", instances=(*made[0], *made[1]))
    await finish(gahp, "failover", "The first of two types is sold out; a START is repeated.")


async def test_a_tls_connect_error(recordings, finish):
    with Sandbox(tls=True) as box:
        box.fail("tls", times=3)
        gahp = await recordings.start(box.url, GAHP_SSL_CAFILE=box.ca_file)
        await gahp.ok("EC2_VM_START", image=IMAGE, token="job-1")
        await finish(
            gahp, "tls-connect-error", "Three handshakes are aborted; the launch succeeds."
        )


async def test_a_bad_ca(recordings, finish):
    with Sandbox(tls=True) as box:
        box.fail("untrusted")
        knobs = {"GAHP_SSL_CAFILE": box.ca_file, "GRIDMANAGER_GAHP_CALL_TIMEOUT": 20}
        gahp = await recordings.start(box.url, **knobs)
        _, message = await gahp.failed("EC2_VM_SERVER_TYPE")
        assert "certificate" in message
        await finish(gahp, "bad-ca", "The certificate is another CA's, until the deadline.")


async def test_an_attempt_that_hangs(recordings, box, finish):
    gahp = await recordings.start(box.url, GRIDMANAGER_GAHP_CALL_TIMEOUT=20)
    await gahp.ok("EC2_VM_SERVER_TYPE")
    box.fail("hang-after", "RunInstances", times=1)
    await gahp.ok("EC2_VM_START", image=IMAGE)
    await finish(gahp, "time-out", "A launch takes effect and is never answered; it is repeated.")


async def test_every_annex_command(recordings, box, finish, tmp_path):
    box.client("s3").create_bucket(Bucket="config")
    box.script_function("check", '{"success": "1"}')
    (tmp_path / "config.tar").write_bytes(b"an archive")
    gahp = await recordings.start(box.url)
    specifications = [json.dumps({"ImageId": IMAGE, "UserData": "eCB5"})]
    target = {"rule": "lease", "id": "one"}
    arn = "arn:aws:lambda:us-east-1:123456789012:function:lease"

    await gahp.ok("S3_UPLOAD", bucket="config", key="one", path=str(tmp_path / "config.tar"))
    parameters = [("S3BucketName", "annex")]
    await gahp.ok("CF_CREATE_STACK", name="annex", template_url=TEMPLATE, parameters=parameters)
    await gahp.ok("CF_DESCRIBE_STACKS", name="annex")
    await gahp.ok("AWS_GET_FUNCTION", function="missing")
    await gahp.ok("AWS_CALL_FUNCTION", function="check", payload='{"Port": 9618}')
    await gahp.ok("CWE_PUT_RULE", rule="lease", schedule="rate(5 minutes)", state="ENABLED")
    await gahp.ok("CWE_PUT_TARGETS", **target, arn=arn, input='{\n  "AnnexID": "é"\n}')
    box.fail("reset-after", "RequestSpotFleet", times=1)
    [fleet] = await gahp.ok(
        "EC2_BULK_START", **FLEET, strategy="lowestPrice", specifications=specifications
    )
    await gahp.ok("EC2_BULK_QUERY")
    await gahp.ok("EC2_BULK_STOP", fleet=fleet)
    await gahp.ok("CWE_REMOVE_TARGETS", **target)
    await gahp.ok("CWE_DELETE_RULE", rule="lease")
    await finish(gahp, "annex-by-hand", "All twelve annex commands; a fleet's reply is lost.")
