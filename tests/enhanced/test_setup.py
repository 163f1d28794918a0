import uuid

import pytest

from ec2gahp.enhanced import routes
from ec2gahp.sandbox import IMAGE
from tests.enhanced.bench import ec2gahp


def setup(bench, folder, bucket, *more):
    keys = ("--access-key-file", bench.keys[0], "--secret-key-file", bench.keys[1])
    machine = ("--url", bench.box.url, "--ami", IMAGE, "--instance-type", "t3.micro")
    return ec2gahp("enhanced", "setup", "--dir", folder, "--bucket", bucket, *keys, *machine, *more)


def rules(bench, bucket):
    return bench.box.client("s3").get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]


def test_routes_add_up_and_the_bucket_is_made_once(bench, tmp_path):
    bucket, folder = f"new-{uuid.uuid4()}", tmp_path / "new folder"
    bench.box.fail("reset-after", "CreateBucket", times=1)
    assert setup(bench, folder, bucket).returncode == 0
    done = setup(bench, folder, bucket, "--route", "Big", "--max-attempts", "2")
    assert (done.returncode, done.stderr) == (0, "")
    assert [(r.name, r.max_attempts) for r in routes.load(folder)] == [("default", 5), ("Big", 2)]
    assert done.stdout.count("@=end") == 2
    assert f"EC2E_HOOK_JOB_FINALIZE = {folder}/finalize\n" in done.stdout
    (rule,) = rules(bench, bucket)
    assert (rule["Filter"], rule["Expiration"]) == ({"Prefix": "ec2gahp/"}, {"Days": 14})


def test_a_buckets_own_rules_are_kept(bench, tmp_path):
    theirs = {
        "ID": "archive",
        "Status": "Enabled",
        "Filter": {"Prefix": "logs/"},
        "Transitions": [{"Days": 30, "StorageClass": "GLACIER"}],
    }
    bench.box.client("s3").put_bucket_lifecycle_configuration(
        Bucket=bench.bucket, LifecycleConfiguration={"Rules": [theirs]}
    )
    assert setup(bench, tmp_path / "dir", bench.bucket).returncode == 0
    kept, ours = rules(bench, bench.bucket)
    assert (kept, ours["ID"]) == (theirs, "ec2gahp-leftovers")


def test_a_refusal_writes_nothing(bench, tmp_path):
    bench.box.fail("403")
    done = setup(bench, tmp_path / "dir", "some-bucket")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot prepare the bucket some-bucket" in done.stderr
    assert list((tmp_path / "dir").iterdir()) == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--url", 'http://127.0.0.1:1/"\nX = 1'], "is not an http or https URL"),
        (["--bucket", "Not_A_Bucket"], "is not a bucket's name"),
        (["--route", "a b"], "is not letters"),
        (["--max-attempts", "0"], "is not a number"),
        ([], "the router would ignore its hooks"),
    ],
)
def test_wrong_use(bench, tmp_path, words, complaint):
    tmp_path.chmod(0o777)
    done = setup(bench, tmp_path, "some-bucket", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


@pytest.mark.parametrize("text", ["{", '{"version": 2, "routes": []}'])
def test_unreadable_settings_are_named(tmp_path, text):
    (tmp_path / "routes.json").write_text(text)
    with pytest.raises(ValueError, match=r"cannot read .*routes\.json"):
        routes.load(tmp_path)
