"""Keys, TLS, proxies and the environment, through the real process."""

import asyncio
import contextlib
import gzip
import json
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import trustme
from aiohttp import web

from ec2gahp.sandbox import IMAGE, Sandbox
from tests.gahp import ACCESS_KEY, GRID_MANAGER, SECRET_KEY, until

PING = "EC2_VM_SERVER_TYPE"
FROM_INSTANCE = {"access_key_file": "FROM INSTANCE", "secret_key_file": "FROM INSTANCE"}


@pytest.fixture
def tls_box():
    with Sandbox(tls=True) as sandbox:
        yield sandbox


@contextlib.asynccontextmanager
async def web_server(handler):
    runner = web.ServerRunner(web.Server(handler))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def test_keys_are_picked_up_when_they_change(gahp, box, key_files):
    box.require_keys(ACCESS_KEY, SECRET_KEY)
    await gahp.ok(PING)
    box.require_keys(ACCESS_KEY, "new+secret", token="a/session+token=")
    code, message = await gahp.failed(PING)
    assert "(401)" in code
    assert str(key_files[1]) in message
    keys = {
        "AccessKeyId": ACCESS_KEY,
        "SecretAccessKey": "new+secret",
        "SessionToken": "a/session+token=",
    }
    for path in key_files:
        path.write_text(json.dumps(keys), encoding="utf-16")
    await gahp.ok(PING)


async def test_nothing_of_the_environment_reaches_a_call(spawn, box, tmp_path):
    (tmp_path / "broken").write_text("[[[ not a configuration")
    stray = {
        "AWS_PROFILE": "missing",
        "AWS_DEFAULT_PROFILE": "missing",
        "AWS_CONFIG_FILE": str(tmp_path / "broken"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "broken"),
        "AWS_ACCESS_KEY_ID": "stray",
        "AWS_SECRET_ACCESS_KEY": "stray",
        "AWS_SESSION_TOKEN": "stray",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1/",
        "AWS_ENDPOINT_URL_EC2": "http://127.0.0.1:1/",
        "AWS_DEFAULT_REGION": "stray-1",
        "AWS_USE_FIPS_ENDPOINT": "true",
        "AWS_USE_DUALSTACK_ENDPOINT": "true",
        "AWS_MAX_ATTEMPTS": "many",
        "AWS_RETRY_MODE": "stray",
        "AWS_DEFAULTS_MODE": "stray",
        "AWS_CA_BUNDLE": "/missing",
    }
    box.require_keys(ACCESS_KEY, SECRET_KEY)
    box.fail("500", times=2)
    gahp = await spawn(box.url + "services/Cloud", env=stray, EC2_GAHP_REGION="RegionOne")
    await gahp.ok(PING)
    assert await gahp.client.send(b"STATISTICS") == ["S", "3", "1", "0", "0"]
    headers = [str(dict(call.headers)) for call in box.calls]
    assert len(headers) == 3
    assert all("/RegionOne/ec2/" in text and "stray" not in text for text in headers)


async def test_a_wrong_clock_is_corrected(gahp, box):
    box.fail("clock", seconds=-7200)
    await gahp.ok(PING)
    assert len(box.calls) == 2


async def test_an_untrusted_server_is_never_sent_a_request(spawn, tls_box):
    gahp = await spawn(tls_box.url, GRIDMANAGER_GAHP_CALL_TIMEOUT=10)
    code, message = await gahp.failed("EC2_VM_START", image=IMAGE)
    assert (code, message.startswith("[transient]")) == ("E_CURL_IO", True)
    await until(lambda: "certificate verify failed" in gahp.stderr)
    assert tls_box.calls == []


@pytest.mark.parametrize("before", ["missing", "another authority"])
async def test_the_ca_file_is_loaded_afresh_after_a_failure(spawn, tls_box, tmp_path, before):
    ca_file = tmp_path / "ca.pem"
    if before != "missing":
        trustme.CA().cert_pem.write_to_path(ca_file)
    gahp = await spawn(tls_box.url, env={"GAHP_SSL_CAFILE": str(ca_file)})
    ping = asyncio.create_task(gahp.ok(PING))
    await until(lambda: "event=retry" in gahp.stderr)
    assert tls_box.calls == []
    shutil.copy(tls_box.ca_file, ca_file)
    assert await ping == ["Amazon"]


async def test_a_folder_of_authorities(spawn, tls_box, tmp_path):
    (tmp_path / "ca").mkdir()
    shutil.copy(tls_box.ca_file, tmp_path / "ca" / "ca.pem")
    subprocess.run(["openssl", "rehash", tmp_path / "ca"], check=True)
    gahp = await spawn(tls_box.url, env={"X509_CERT_DIR": str(tmp_path / "ca")})
    assert await gahp.ok(PING) == ["Amazon"]


async def test_the_systems_trust_is_the_default(spawn, tls_box):
    gahp = await spawn(tls_box.url, env={"SSL_CERT_FILE": str(tls_box.ca_file)})
    assert await gahp.ok(PING) == ["Amazon"]


async def test_a_client_certificate(spawn, key_files):
    with Sandbox(tls=True, client_certificates=True) as box:
        url = box.url.replace("https:", "x509:")
        gahp = await spawn(url, env={"GAHP_SSL_CAFILE": str(box.ca_file)})
        code, message = await gahp.failed(PING)
        assert (code, str(key_files[0]) in message) == ("E_FILE_IO", True)
        shutil.copy(box.client_cert_file, key_files[0])
        shutil.copy(box.client_key_file, key_files[1])
        assert await gahp.ok(PING) == ["Amazon"]


@contextlib.asynccontextmanager
async def tunnel_to(port):
    """A proxy that notes each CONNECT, and leads only to the given loopback port."""
    requests = []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def serve(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        yield server.sockets[0].getsockname()[1], requests


@pytest.mark.parametrize(("exempt", "tunnels"), [("other.example", 1), ("127.0.0.1", 0)])
async def test_a_proxy_is_used_unless_the_host_is_exempt(spawn, tls_box, exempt, tunnels):
    async with tunnel_to(tls_box.port) as (port, requests):
        env = {"HTTPS_PROXY": f"http://me:word@127.0.0.1:{port}", "NO_PROXY": exempt}
        gahp = await spawn(tls_box.url, env=env | {"GAHP_SSL_CAFILE": str(tls_box.ca_file)})
        await gahp.ok(PING)
        await gahp.client.close()
    assert len(requests) == tunnels
    assert all(f"CONNECT 127.0.0.1:{tls_box.port}" in r and "bWU6d29yZA==" in r for r in requests)


async def test_a_redirect_is_not_followed_and_the_path_is_kept(spawn, box):
    paths = []

    async def portal(request):
        paths.append(request.path)
        return web.Response(status=302, headers={"Location": box.url})

    async with web_server(portal) as url:
        gahp = await spawn(f"{url}/services/Cloud", GRIDMANAGER_GAHP_CALL_TIMEOUT=10)
        await gahp.failed(PING)
    assert (set(paths), box.calls) == ({"/services/Cloud"}, [])


async def test_the_instances_role_by_imdsv2(spawn, box):
    keys = {"AccessKeyId": "ROLEID", "SecretAccessKey": "first", "Token": "role-token"}
    faults = [500]

    async def metadata(request):
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return web.Response(text="pass", status=faults.pop() if faults else 200)
        if request.headers.get("X-aws-ec2-metadata-token") != "pass":
            return web.Response(status=401)
        role = request.path.removeprefix("/latest/meta-data/iam/security-credentials/")
        return web.Response(text={"": "a-role", "a-role": json.dumps(keys)}[role])

    async with web_server(metadata) as url:
        gahp = await spawn(box.url, EC2_GAHP_METADATA_URL=url)
        for secret in ("first", "renewed"):
            keys["SecretAccessKey"] = secret
            box.require_keys("ROLEID", secret, token="role-token")
            await gahp.ok(PING, **FROM_INSTANCE)


async def test_a_disabled_metadata_service_is_not_asked(spawn, box):
    asked = []

    async def metadata(request):
        asked.append(request.path)
        return web.Response(status=404)

    async with web_server(metadata) as url:
        gahp = await spawn(box.url, env={"AWS_EC2_METADATA_SERVICE_ENDPOINT": url})
        _, message = await gahp.failed(PING, **FROM_INSTANCE)
    assert "AWS_EC2_METADATA_DISABLED" in message
    assert asked == []


async def test_key_files_may_be_named_from_the_working_folder(spawn, box, key_files, monkeypatch):
    monkeypatch.chdir(Path(key_files[0]).parent)
    gahp = await spawn(box.url)
    await gahp.ok(PING, access_key_file="access key", secret_key_file="secret key")


async def test_a_socks_proxy_is_refused_at_once_by_name(spawn, box):
    gahp = await spawn(box.url, env={"http_proxy": f"socks5://me:hush@127.0.0.1:{box.port}"})
    _, message = await gahp.failed(PING)
    assert "http_proxy names a SOCKS proxy" in message
    await until(lambda: "SOCKS" in gahp.stderr)
    assert ("event=retry" in gahp.stderr, "hush" in gahp.stderr, box.calls) == (False, False, [])


async def test_a_password_in_a_url_is_neither_sent_nor_logged(spawn, box):
    box.fail("clock", seconds=-7200)
    gahp = await spawn(box.url.replace("//", "//me:hush@"), "-d", "D_FULLDEBUG")
    await gahp.ok(PING)
    await until(lambda: "event=succeeded" in gahp.stderr)
    assert "hush" not in gahp.stderr + str([dict(call.headers) for call in box.calls])


@pytest.mark.parametrize(("status", "encoding"), [(500, "identity"), (200, "gzip")])
async def test_replies_of_400_mb_get_quick_answers_that_hold_no_job(spawn, status, encoding):
    piece = b" " * 4_000_000
    piece = gzip.compress(piece) if encoding == "gzip" else piece

    async def flood(request):
        response = web.StreamResponse(status=status, headers={"Content-Encoding": encoding})
        await response.prepare(request)
        with contextlib.suppress(OSError):
            for _ in range(100):
                await response.write(piece)
        return response

    async with web_server(flood) as url:
        gahp = await spawn(url, *GRID_MANAGER)
        resource.prlimit(gahp.client.process.pid, resource.RLIMIT_AS, (700_000_000,) * 2)
        starts = (gahp.failed("EC2_VM_START", image=IMAGE, token=f"t{n}") for n in range(2))
        (code, message), *later = await asyncio.gather(gahp.failed("EC2_VM_STATUS_ALL"), *starts)
    assert (code, message.startswith("[transient]")) == ("E_TOO_LARGE", True)
    assert "over the limit" in message
    assert {code for code, _ in later} == {"NEED_CHECK_VM_START"}
    assert gahp.peak_memory < 300 * 2**20
