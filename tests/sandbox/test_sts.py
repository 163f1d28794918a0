"""Temporary keys and presigned URLs end as they do at AWS."""

import time

import pytest

ROLE = {"RoleArn": "arn:aws:iam::123456789012:role/path/batch", "RoleSessionName": "me"}


def triple(keys):
    return keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"]


def test_a_roles_keys_are_verified_and_expire(box, connect, refusal):
    box.sts.lifetime = 100
    keys = connect(box, "sts").assume_role(**ROLE)["Credentials"]
    assert keys["Expiration"].timestamp() - box.calls[-1].time == pytest.approx(100, abs=1)
    sts, ec2, s3 = (connect(box, service, triple(keys)) for service in ("sts", "ec2", "s3"))
    assert sts.get_caller_identity()["Arn"] == "arn:aws:sts::123456789012:assumed-role/batch/me"
    forged = connect(box, "ec2", (keys["AccessKeyId"], "other", keys["SessionToken"]))
    assert refusal(forged.describe_key_pairs)[:2] == ("AuthFailure", 401)
    box.fail("clock", seconds=101)
    assert refusal(ec2.describe_key_pairs)[:2] == ("RequestExpired", 400)
    assert refusal(s3.list_buckets)[:2] == ("ExpiredToken", 400)
    assert refusal(sts.get_caller_identity)[:2] == ("ExpiredToken", 403)


def test_a_login_is_refreshed_once_and_ends(box, connect, refusal):
    sso, oidc = (connect(box, service, signed=False) for service in ("sso", "sso-oidc"))
    login, role = box.sts.log_in(-1), {"roleName": "Batch", "accountId": "123456789012"}
    assert refusal(sso.get_role_credentials, accessToken=login["accessToken"], **role)[1] == 401
    grant = {name: login[name] for name in ("clientId", "clientSecret", "refreshToken")}
    token = oidc.create_token(grantType="refresh_token", **grant)["accessToken"]
    keys = sso.get_role_credentials(accessToken=token, **role)["roleCredentials"]
    assert keys["expiration"] / 1000 > time.time()
    code, *_ = refusal(oidc.create_token, grantType="refresh_token", **grant)
    assert code == "InvalidGrantException"


@pytest.mark.parametrize(
    ("service", "lifetime", "keys_last", "later", "said"),
    [
        ("s3", 7200, 9000, 7000, None),
        ("s3", 7200, 9000, 7300, b"Request has expired"),
        ("s3", 7200, 3600, 3700, b"ExpiredToken"),
        ("s3", 7200, 9000, -800, None),
        ("s3", 7200, 9000, -1000, b"not valid yet"),
        ("s3", 604801, 9000, 1, b"AuthorizationQueryParametersError"),
        ("sts", 1, 9000, 800, None),
        ("sts", 7200, 9000, 1000, b"Signature expired"),
    ],
)
def test_presigned_urls_expire(box, connect, send, service, lifetime, keys_last, later, said):
    client = connect(box, service, triple(box.sts.issue(keys_last)))
    what = ("list_buckets" if service == "s3" else "get_caller_identity", {}, lifetime, "GET")
    box.fail("clock", seconds=later)
    status, body, _ = send(client.generate_presigned_url(*what))
    assert (said in body and status >= 400) if said else status == 200
