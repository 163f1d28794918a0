"""A route whose key files name a profile."""

from tests.gahp import ACCESS_KEY, SECRET_KEY
from tests.profiles import ASSUMED, BATCH, AwsFolder


def test_a_job_runs_with_the_keys_of_a_role(bench, tmp_path):
    name = AwsFolder(tmp_path / ".aws").profile(BATCH)
    bench.change_route(access_key_file=name, secret_key_file=name)
    bench.box.require_keys(ACCESS_KEY, SECRET_KEY)
    bench.submit("echo done")
    assert bench.translate()
    assert bench.routed.string("EC2AccessKeyId") == name
    bench.launch()
    bench.complete()
    assert bench.finalize()
    assert (bench.iwd / "out").read_text() == "done\n"
    signers = [bench.box.sts.identity(call) for call in bench.box.calls if call.service == "s3"]
    assert {signer.startswith(ASSUMED) for signer in signers} == {True}
