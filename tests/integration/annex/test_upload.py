import os
import random
import re
from pathlib import Path

import pytest

from ec2gahp.commands.annex.upload import MAX_UPLOAD
from tests.gahp import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "config.tar.gz"
    path.write_bytes(random.Random(0).randbytes(2**21))
    return path


@pytest.fixture
def s3(box):
    box.client("s3").create_bucket(Bucket="annex")
    return box.client("s3")


def upload(file, key="key"):
    return {"bucket": "annex", "key": key, "path": str(file)}


def peak_memory(gahp):
    status = Path(f"/proc/{gahp.client.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


async def test_each_attempt_sends_the_whole_file_signed(gahp, box, s3, file, lose_replies):
    box.require_keys(ACCESS_KEY, SECRET_KEY)
    for kind in lose_replies("PutObject"):
        key = f"{kind}/a b+é?.tar.gz"
        assert await gahp.ok("S3_UPLOAD", **upload(file, key)) == []
        assert s3.get_object(Bucket="annex", Key=key)["Body"].read() == file.read_bytes()
    assert {call.headers["Host"] for call in box.calls} == {f"127.0.0.1:{box.port}"}


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
async def test_a_large_file_does_not_pass_through_memory(gahp, s3, file):
    await gahp.ok("S3_UPLOAD", **upload(file))
    before, size = peak_memory(gahp), 2**27
    os.truncate(file, size)
    await gahp.ok("S3_UPLOAD", **upload(file))
    assert s3.head_object(Bucket="annex", Key="key")["ContentLength"] == size
    assert peak_memory(gahp) - before < size / 4


async def test_an_attempt_gets_time_for_the_files_size(spawn, box, s3, file, sent):
    gahp = await spawn(box.url, GRIDMANAGER_GAHP_CALL_TIMEOUT=20)  # 16 s, a third for an attempt
    box.fail("slow", "PutObject", seconds=6)
    await gahp.ok("S3_UPLOAD", **upload(file))
    assert len(sent("PutObject")) == 1


async def test_a_file_that_cannot_go_is_named(gahp, box, file, tmp_path):
    os.truncate(file, MAX_UPLOAD + 1)
    os.mkfifo(tmp_path / "pipe")
    causes = {file.name: "more than", "pipe": "not a regular file", "missing": "No such file"}
    for name, cause in causes.items():
        code, message = await gahp.failed("S3_UPLOAD", **upload(tmp_path / name))
        assert code == "E_FILE_IO"
        assert re.search(f"{name}'.*{cause}", message)
    assert box.calls == []


async def test_an_empty_file_is_stored_and_a_missing_bucket_is_named(gahp, s3, file):
    file.write_bytes(b"")
    await gahp.ok("S3_UPLOAD", **upload(file))
    assert s3.head_object(Bucket="annex", Key="key")["ContentLength"] == 0
    _, message = await gahp.failed("S3_UPLOAD", **upload(file) | {"bucket": "missing"})
    assert message.startswith("NoSuchBucket")


async def test_an_empty_200_is_no_success_and_another_region_is_named(scripted, file):
    file.write_bytes(b"small")
    moved = "<Error><Code>PermanentRedirect</Code><Message>Go away.</Message></Error>"
    headers = {"x-amz-bucket-region": "eu-west-1"}
    scripted.replies += [{}, {"status": 301, "text": moved, "headers": headers}]
    _, message = await scripted.gahp.failed("S3_UPLOAD", **upload(file))
    assert message.startswith("The bucket annex is in eu-west-1: use that region's S3 URL.")
