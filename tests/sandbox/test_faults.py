import contextlib
import email.utils
import gzip
import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import BotoCoreError, ReadTimeoutError, SSLError

from ec2gahp.sandbox import IMAGE, Sandbox
from ec2gahp.sandbox.ec2.quotas import Quotas
from ec2gahp.sandbox.ec2.request import Query
from ec2gahp.sandbox.faults import parse_fault
from ec2gahp.sandbox.messages import Refusal

LAUNCH = {"Action": "RunInstances", "ImageId": IMAGE, "MinCount": 1, "MaxCount": 1}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("kind", "details", "code", "status", "launched"),
    [
        ("500", {}, "InternalError", 500, 0),
        ("503-after", {}, "Unavailable", 503, 1),
        ("throttle", {}, "RequestLimitExceeded", 503, 0),
        ("401", {}, "AuthFailure", 401, 0),
        ("403", {}, "UnauthorizedOperation", 403, 0),
        ("error", {"code": "Blocked"}, "Blocked", 400, 0),
        ("error-after", {"code": "Odd", "status": 429}, "Odd", 429, 1),
        ("no-capacity", {}, "InsufficientInstanceCapacity", 500, 0),
        ("no-capacity", {"code": "VcpuLimitExceeded"}, "VcpuLimitExceeded", 400, 0),
        ("clock", {"seconds": 400}, "RequestExpired", 400, 0),
        ("clock", {"seconds": -400}, "AuthFailure", 401, 0),
    ],
)
def test_a_refusal_strikes_its_action_once(
    box, launch, listed, refusal, kind, details, code, status, launched
):
    box.fail(kind, "RunInstances", times=1, **details)
    assert listed() == {}
    assert refusal(launch)[:2] == (code, status)
    assert len(box.alive()) == launched
    launch()
    assert [call.status for call in box.calls] == [200, status, 200]


@pytest.mark.parametrize(
    ("kind", "error", "launched"),
    [
        ("reset-before", ConnectionResetError, 0),
        ("outage", ConnectionResetError, 0),
        ("reset-after", ConnectionResetError, 1),
        ("cut", http.client.IncompleteRead, 1),
    ],
)
def test_a_broken_connection(box, send, kind, error, launched):
    box.fail(kind)
    with pytest.raises(error):
        send(box.url, LAUNCH)
    assert (len(box.alive()), box.calls[0].fault) == (launched, kind)
    box.heal()
    assert send(box.url, LAUNCH)[0] == 200


@pytest.mark.parametrize(
    ("kind", "launched"), [("foreign", 0), ("foreign-after", 1), ("cut-document", 1)]
)
def test_a_200_without_the_document(box, send, kind, launched):
    box.fail(kind)
    status, body, _ = send(box.url, LAUNCH)
    assert (status, len(box.alive())) == (200, launched)
    assert b"</RunInstancesResponse>" not in body


@pytest.mark.parametrize(("kind", "launched"), [("hang", 0), ("hang-after", 1), ("drip", 1)])
def test_a_stalled_call_times_out(box, connect, kind, launched):
    box.fail(kind, seconds=100)
    with pytest.raises(ReadTimeoutError):
        connect(box, read_timeout=0.2).run_instances(ImageId=IMAGE, MinCount=1, MaxCount=1)
    wait_for(lambda: box.calls and len(box.alive()) == launched)


def test_a_drip_is_whole_in_the_end(box, ec2):
    box.fail("drip", seconds=0.0001)
    assert ec2.describe_key_pairs()["KeyPairs"] == []


def test_a_slow_listing_misses_what_was_launched_meanwhile(box, launch, listed):
    box.fail("slow", "DescribeInstances", seconds=100)
    box.fail("pages", "DescribeInstances", times=1)  # used up when the snapshot is taken
    with ThreadPoolExecutor() as pool:
        listing = pool.submit(listed)
        wait_for(lambda: not box._faults.armed("pages"))
        launch()
        box.heal()
        assert listing.result() == {}


def test_a_seed_repeats_its_rates(send):
    def statuses(seed):
        with Sandbox(seed=seed) as box:
            box.fail("500", rate=0.3)
            return [send(box.url, LAUNCH)[0] for _ in range(60)]

    assert statuses(1) == statuses(1) != statuses(2)
    assert 8 < statuses(1).count(500) < 28


def test_what_lags_is_unknown_to_every_action(box, ec2, launch, listed, refusal):
    [old] = launch()
    box.fail("lag")
    [new] = launch()
    assert list(listed()) == [old]
    tag = {"Resources": [new], "Tags": [{"Key": "k"}]}
    assert refusal(ec2.create_tags, **tag)[0] == "InvalidInstanceID.NotFound"
    assert refusal(ec2.terminate_instances, InstanceIds=[new])[0] == "InvalidInstanceID.NotFound"
    assert box.calls[-1].hidden == {new}
    box.heal("lag")
    box.fail("lag", seconds=0.2)
    wait_for(lambda: new in listed())


def test_a_stale_listing_shows_an_earlier_state(box, ec2, launch, listed):
    [id] = launch()
    box.fail("stale", "DescribeInstances", times=1)
    ec2.terminate_instances(InstanceIds=[id])
    assert box.alive() == []
    assert [listed()[id], listed()[id]] == ["running", "terminated"]


def test_a_listing_omits_an_instance_once(box, launch, listed):
    ids = launch(2)
    box.fail("omit", times=1, id=ids[0])
    assert [list(listed()), list(listed())] == [ids[1:], ids]


def test_limited_capacity_gives_a_partial_launch(box, launch, refusal):
    box.fail("no-capacity", capacity=3)
    assert [len(launch(2)), len(launch(2))] == [2, 1]
    assert refusal(launch)[0] == "InsufficientInstanceCapacity"


def test_openstack_ignores_tokens_and_shows_it(box, launch, send):
    box.fail("openstack")
    assert launch(ClientToken="t") != launch(ClientToken="t")
    _, body, headers = send(f"{box.url}?Action=DescribeKeyPairs")
    assert "Server" not in headers
    assert b"UTF-8" not in body
    assert b"<requestId>" in body


def test_a_load_balancer_answers_with_its_own_page(box, send):
    box.fail("foreign", status=404)
    status, body, headers = send(box.url, LAUNCH)
    assert (status, body[:6], headers["Server"], box.alive()) == (404, b"<html>", None, [])


def test_replies_are_compressed_on_request(box, send):
    url = f"{box.url}?Action=DescribeInstances"
    _, body, headers = send(url, headers={"Accept-Encoding": "gzip"})
    assert headers["Content-Encoding"] == "gzip"
    assert gzip.decompress(body).endswith(b"</DescribeInstancesResponse>")


def test_the_flaws_of_htcondors_simulator(box, send):
    def ask(action, **params):
        return send(box.url, {"Action": action, **params})[1]

    box.fail("simulator")
    for _ in range(2):
        send(box.url, LAUNCH | {"ImageId": "7", "ClientToken": "t"})
    first, second = box.alive()
    assert b"clientToken" not in ask("DescribeInstances")
    assert b"<item>" not in ask(
        "TerminateInstances", **{"InstanceId.1": first, "InstanceId.2": second}
    )
    assert box.alive() == [second]
    assert ask("CreateKeyPair", KeyName="k").endswith(b"/<CreateKeyPairResponse>")
    assert ask("DeleteKeyPair", KeyName="k").startswith(b"<DeleteKeyPairsResponse")
    ask("TerminateInstances", **{"InstanceId.1": "i-0"})
    ask("DescribeSpotInstanceRequests")
    assert [call.status for call in box.calls[-2:]] == [406, 404]


def test_the_simulator_serves_one_connection_at_a_time(box, connect):
    box.fail("simulator")
    first = connect(box)
    first.describe_key_pairs()
    with pytest.raises(ReadTimeoutError):
        connect(box, read_timeout=0.2).describe_key_pairs()
    first.close()
    assert connect(box).describe_key_pairs()["KeyPairs"] == []


def test_a_wrong_clock_shows_in_the_date(box, send):
    box.fail("clock", seconds=-7200)
    date = email.utils.parsedate_to_datetime(send(box.url, LAUNCH)[2]["Date"])
    assert time.time() - date.timestamp() == pytest.approx(7200, abs=100)


def test_quotas_refill_at_their_rates():
    now = 0
    quotas = Quotas(lambda: now)

    def granted(action, **params):
        for count in range(1000):
            try:
                quotas.charge(action, Query(params))
            except Refusal:
                return count
        return None

    assert granted("RunInstances", MaxCount="1") == 5
    assert (granted("DescribeInstances"), granted("DescribeInstances", MaxResults="5")) == (50, 100)
    now = 1
    assert granted("RunInstances", MaxCount="1") == 2
    now = 100
    assert granted("RunInstances", MaxCount="400") == 2


def test_quotas_throttle_only_the_drained_action(box, launch, listed, refusal):
    box.fail("quotas")
    launch(1000)
    assert refusal(launch, 1000)[:2] == ("RequestLimitExceeded", 503)
    assert len(listed()) == 1000


@pytest.mark.parametrize(("kind", "text"), [("tls", "HANDSHAKE"), ("untrusted", "VERIFY_FAILED")])
def test_a_tls_fault_meets_a_client_that_was_connected(connect, kind, text):
    with Sandbox(tls=True) as box:
        ec2 = connect(box)
        ec2.describe_key_pairs()
        box.fail(kind)
        with contextlib.suppress(BotoCoreError):  # it may yet hold the connection just dropped
            ec2.describe_key_pairs()
        with pytest.raises(SSLError, match=text):
            ec2.describe_key_pairs()
        box.heal()
        assert ec2.describe_key_pairs()["KeyPairs"] == []


def test_a_client_certificate_can_be_demanded(connect):
    with Sandbox(client_certificates=True) as box:
        with pytest.raises(BotoCoreError):
            connect(box).describe_key_pairs()
        pair = (str(box.client_cert_file), str(box.client_key_file))
        assert connect(box, client_cert=pair).describe_key_pairs()["KeyPairs"] == []


def test_signatures_are_verified_once_keys_are_named(box, connect, refusal):
    box.require_keys("AKID", "secret", "token")
    assert connect(box, keys=("AKID", "secret", "token")).create_key_pair(KeyName="a b+c")
    for keys in [("AKID", "wrong", "token"), ("AKID", "secret", None), ("X", "secret", "token")]:
        assert refusal(connect(box, keys=keys).describe_key_pairs)[:2] == ("AuthFailure", 401)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("quake", "unknown fault"),
        ("500,rate=2", "rate must be"),
        ("500,rate=nan", "rate must be"),
        ("500,times=1.5", "whole number"),
        ("500,seconds=1", "takes times, rate"),
        ("lag,seconds", "seconds must be"),
        ("error", "needs a code"),
        ("no-capacity,market=cheap", "one of on-demand, spot"),
        ("tls:RunInstances", "name none"),
    ],
)
def test_a_bad_fault_is_explained(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_fault(text)
