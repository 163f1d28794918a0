"""Replies that people have met, through the real process as the grid manager starts it."""

import asyncio

import pytest

from ec2gahp.sandbox import IMAGE
from tests.gahp import GRID_MANAGER, until
from tests.scripted import instances, running, serve_script

LATER = "InstanceLimitExceeded"  # the job stays Idle
ZERO_QUOTA = "You have requested more vCPU capacity than your current vCPU limit of 0 allows."
ENCODED = "You are not authorized to perform this operation. Encoded authorization failure message:"


@pytest.fixture
async def manager(spawn, box):
    return await spawn(box.url, *GRID_MANAGER)


def refuse_launch(box, code, message="Said by EC2.", status=400, **more):
    box.fail("error", "RunInstances", code=code, message=message, status=status, **more)


async def test_a_load_balancers_page_loses_no_stop(manager, box):
    for status in (400, 403, 404, 407, 409, 421, 425):
        [name] = await manager.ok("EC2_VM_START", image=IMAGE, token=str(status))
        box.fail("foreign", "TerminateInstances", status=status, times=1)
        await manager.ok("EC2_VM_STOP", instances=(name,))
        await until(lambda: not box.alive())
    assert box.struck("foreign") == 7


async def test_what_clears_by_itself_holds_no_job(manager, box):
    waits = {
        "PendingVerification": "Your request for accessing resources is being validated.",
        "VolumeLimitExceeded": "You have exceeded your maximum gp3 storage limit of 50 TiB.",
        "VcpuLimitExceeded": ZERO_QUOTA.replace("of 0", "of 64"),
        "InstanceLimitExceeded": "Your quota allows for 0 more running instance(s).",
        "InvalidAMIID.Unavailable": "AMI 'ami-1' is pending, and cannot be run",
        "Forbidden": "Quota exceeded for cores: Requested 4, but already used 20 of 20 cores",
    }
    for code, text in waits.items():
        refuse_launch(box, code, text, times=1)
        answer, message = await manager.failed("EC2_VM_START", image=IMAGE, token=code)
        assert (answer, message.startswith(f"[transient] {code}")) == (LATER, True)
    # Retried within the request: Keystone is down, and IAM has not spread a new profile.
    refuse_launch(box, "AuthFailure", "Service Unavailable", 503, times=2)
    refuse_launch(box, "InvalidParameterValue", "Invalid IAM Instance Profile name", times=1)
    await manager.ok("EC2_VM_START", image=IMAGE, token="patient")
    assert (box.struck("error"), len(box.alive())) == (len(waits) + 3, 1)
    assert "Check the keys" not in manager.stderr


async def test_what_waiting_cannot_cure_holds_with_true_advice(manager, box):
    async def reason(code, text, status=400, **fields):
        refuse_launch(box, code, text, status, times=1)
        answer, message = await manager.failed("EC2_VM_START", image=IMAGE, **fields)
        assert answer == f"E_HTTP_RESPONSE_NOT_200 ({status})"
        assert message.startswith(code)
        return message

    assert ZERO_QUOTA in await reason("VcpuLimitExceeded", ZERO_QUOTA)
    too_small = "Quota exceeded for cores, ram: Requested 16, 9, but already used 0, 0 of 8, 4"
    assert "higher quota" in await reason("Forbidden", too_small, 403)

    secret = "x" * 900
    denied = await reason("UnauthorizedOperation", f"{ENCODED} {secret}", 403, profile_name="p")
    assert ("iam:PassRole" in denied, secret[:20] in denied) == (True, False)
    await until(lambda: secret[:500] in manager.stderr)
    named = "User: arn:aws:iam::1:user/a is not authorized to perform: iam:PassRole on resource: r"
    assert "Allow iam:PassRole in" in await reason("UnauthorizedOperation", named, 403)

    private = await reason("AuthFailure", f"Not authorized for images: [{IMAGE}]")
    assert (f"may use the image {IMAGE}" in private, "Check the keys" in private) == (True, False)


async def test_a_bare_auth_failure_of_a_launch_names_the_image_too(gahp, box):
    refuse_launch(box, "AuthFailure", "Unauthorized", 401)
    _, message = await gahp.failed("EC2_VM_START", image=IMAGE)
    assert f"may not use the image {IMAGE}" in message
    assert gahp.account["secret_key_file"] in message


async def test_one_odd_row_blinds_nobody(spawn):
    oddities = ["&#x8;", "&#0;", "&#xD800;", "&#x110000;", "a & b", "&nbsp;", "\x01", "\uffff"]
    tag = "<tagSet><item><key>Name</key><value>{}</value></item></tagSet>"
    odd = [running(f"i-{n}", tag.format(text)) for n, text in enumerate(oddities)]
    async with serve_script() as script:
        listing = instances(*odd, "<imageId>no id</imageId>", running("i-ours"))["text"]
        script.replies = [{"body": listing.encode().replace(b"Name", b"\xff", 1)}]
        rows = await (await spawn(script.url, *GRID_MANAGER)).rows()
    assert list(rows) == [*(f"i-{n}" for n in range(len(odd))), "i-ours"]


async def test_only_a_whole_listing_of_the_services_own_counts(spawn):
    whole = instances(running("i-1"), running("i-2"))["text"]
    cdn = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    async with serve_script() as script:
        script.replies = [
            {"text": whole[: whole.index("<item><instancesSet><item><instanceId>i-2")]},
            {"text": "<html><body>Sign in to use this network</body></html>"},
            {"status": 403, "text": cdn},
            {"text": whole},
        ]
        assert list(await (await spawn(script.url, *GRID_MANAGER)).rows()) == ["i-1", "i-2"]


async def test_a_jobs_life_on_htcondors_simulator_leaks_nothing(manager, box, tmp_path):
    box.fail("simulator")
    ids = []
    for job in ("a", "b"):
        await manager.ok("EC2_VM_SERVER_TYPE")
        await manager.ok("EC2_VM_CREATE_KEYPAIR", name=job, file=str(tmp_path / job))
        ids += await manager.ok("EC2_VM_START", image=IMAGE, token=job, key=job)
    assert sorted(await manager.rows()) == sorted(ids)
    await asyncio.gather(*(manager.ok("EC2_VM_STOP", instances=(name,)) for name in ids))
    for job in ("a", "b"):
        await manager.ok("EC2_VM_DESTROY_KEYPAIR", name=job)
    await until(lambda: not box.alive())
    assert not box.key_pairs()
