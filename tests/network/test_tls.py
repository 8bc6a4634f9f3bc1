"""A backend's `tls` section, and why a certificate is refused."""

import asyncio
import json
import shutil
import socket
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from backends.errors import Broken, Unreachable
from backends.http import Pool
from backends.http import pool as pool_module
from backends.http.tls import Tls
from router.config.errors import ConfigError
from router.config.load import load_config, validate
from tests.support.gateway import eventually, gateway_for
from tests.support.network import Authority, direct_and_proxied, on_both_loops, post
from tests.support.scripted import Scripted

DAY = timedelta(days=1)
# No test connects to it.
HTTPS = {"kind": "vllm", "url": "https://127.0.0.1:1"}


@pytest.mark.parametrize("kind", ["vllm", "groq"])
async def test_a_private_ca_and_a_client_certificate_serve_every_call(network, kind):
    tls = {"ca": network.ca.path, **network.ca.client()}
    async with Scripted(ssl=network.ca.server(clients=network.ca)) as upstream:
        upstream.pages["/metrics"] = b"vllm:num_requests_running 7\n"
        async with gateway_for({"a": upstream.config(kind, tls=tls)}) as served:
            assert (await served.chat()).status_code == 200
            assert upstream.gets[0].path == "/v1/models"
            if kind == "vllm":
                load = await eventually(lambda: served.gateway.fleet.statuses()[0].load)
                assert load.running == 7


@direct_and_proxied
async def test_a_certificate_and_key_in_one_file_are_presented(network, way, tmp_path):
    both = tmp_path / "both.pem"
    both.write_text("".join(Path(path).read_text() for path in network.ca.client().values()))
    context = network.ca.server(clients=network.ca)
    async with network.pool(way, context=context, cert=str(both)) as (pool, _, _):
        assert await post(pool) == b"hello"


async def test_with_no_ca_the_environments_roots_are_trusted_and_the_name_is_checked(network):
    context = network.public_ca.server("vllm.invalid")
    async with network.pool("direct", context=context) as (_, upstream, _):
        pool = Pool(f"https://vllm.invalid:{upstream.port}", address="127.0.0.1")
        assert await post(pool) == b"hello"
        pool.close()


@direct_and_proxied
@on_both_loops
async def test_a_refused_certificate_says_why_and_names_the_setting(network, way):
    now = datetime.now(UTC)
    for context, message in (
        (network.public_ca.server(), r"unknown CA.* tls\.ca"),
        (network.ca.server("other.invalid"), "another host name than the one in url"),
        (network.ca.server(not_after=now - DAY), r"has expired.* tls\.ca"),
        (network.ca.server(not_before=now + DAY), "not valid yet"),
    ):
        async with network.pool(way, context=context) as (pool, _, _):
            with pytest.raises(Unreachable, match=f"TLS failed: its certificate .*{message}"):
                await post(pool)


@direct_and_proxied
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@on_both_loops
async def test_a_server_that_refuses_the_client_names_tls_cert(network, way, version):
    context = network.ca.server(clients=network.ca)
    context.maximum_version = version

    def refuse_with_an_alert():
        connection, _ = listener.accept()
        # Without the copy, closing would reset the connection and could lose the alert.
        with connection.dup() as copy:
            with pytest.raises(ssl.SSLError):
                context.wrap_socket(connection, server_side=True)
            while copy.recv(65536):
                pass

    for files in ({}, network.public_ca.client()):
        async with network.pool(way, context=context, **files) as (pool, _, _):
            with pytest.raises(Broken, match=r"tls\.cert"):
                await post(pool)
            with socket.create_server(("127.0.0.1", 0)) as listener:
                url = f"https://127.0.0.1:{listener.getsockname()[1]}"
                error, _ = await asyncio.gather(
                    post(Pool(url, tls=Tls(network.ca.path, **files))),
                    asyncio.to_thread(refuse_with_an_alert),
                    return_exceptions=True,
                )
        assert isinstance(error, Unreachable) and "tls.cert" in error.summary


@direct_and_proxied
async def test_rotated_files_are_picked_up(network, way, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pool_module, "MAX_AGE_S", 0)

    async def names_the_client(call):
        await call.reply(call.writer.get_extra_info("peercert")["serialNumber"].encode())

    files, renewed = network.ca.client(), network.ca.client("renewed")
    context = network.ca.server(clients=network.ca)
    async with network.pool(way, names_the_client, context, **files) as (pool, _, _):
        old = await post(pool)
        shutil.move(renewed["cert"], files["cert"])
        assert [await post(pool), await post(pool)] == [old, old]
        assert caplog.text.count("does not match the certificate") == 1
        shutil.move(renewed["key"], files["key"])
        assert await post(pool) != old

        shutil.move(Authority(tmp_path, "other").path, network.ca.path)
        with pytest.raises(Unreachable, match="unknown CA"):
            await post(pool)


def load(folder, **backend):
    (folder / "router.yaml").write_text(json.dumps({"backends": {"a": HTTPS | backend}}))
    return load_config(folder / "router.yaml")


def test_paths_start_at_the_config_files_folder(network, tmp_path):
    files = network.ca.client()
    config = load(tmp_path, tls={"ca": "ca.pem", "cert": "client.pem", "key": files["key"]})
    assert config.backends["a"].tls.files() == Tls(network.ca.path, **files)


@pytest.mark.parametrize(
    ("tls", "message"),
    [
        ({"ca": "absent.pem"}, r"tls\.ca: names no file \(.*/absent\.pem\)"),
        ({"ca": "."}, r"tls\.ca: cannot be read: Is a directory"),
        ({"ca": "client.key"}, r"tls\.ca: holds no certificate"),
        ({"cert": "absent.pem", "key": "client.key"}, r"tls\.cert: names no file"),
        ({"cert": "client.key", "key": "client.pem"}, r"tls\.cert: holds no certificate"),
        ({"cert": "client.pem"}, r"tls\.cert: holds no private key.*set tls\.key"),
        ({"cert": "client.pem", "key": "absent.key"}, r"tls\.key: names no file"),
        ({"cert": "client.pem", "key": "ca.pem"}, r"tls\.key: holds no private key"),
        ({"cert": "client.pem", "key": "other.key"}, r"tls\.key: .* does not match"),
        ({"cert": "client.pem", "key": "locked.key"}, r"tls\.key: holds an encrypted key"),
        ({"cert": "client.pem", "key": "-----BEGIN KEY-----\nMC4C"}, r"tls\.key: names no file$"),
        ({"key": "client.key"}, r"tls\.key: needs its certificate"),
    ],
)
def test_an_unusable_file_is_a_config_error(network, tmp_path, tls, message):
    network.ca.client("other")
    key = serialization.load_pem_private_key(Path(network.ca.client()["key"]).read_bytes(), None)
    locked = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    (tmp_path / "locked.key").write_bytes(locked)
    with pytest.raises(ConfigError, match=rf"router\.yaml:1: backends\.a\.{message}"):
        load(tmp_path, tls=tls)


def test_a_key_of_another_type_does_not_match(network, tmp_path):
    key = network.ca.client("rsa", key_type=trustme.KeyType.RSA)["key"]
    with pytest.raises(ConfigError, match="does not match"):
        load(tmp_path, tls=network.ca.client() | {"key": key})


def test_a_file_that_went_bad_fails_the_next_load(network, tmp_path):
    load(tmp_path, tls={"ca": "ca.pem"})
    Path(network.ca.path).write_text("")
    with pytest.raises(ConfigError, match="holds no certificate"):
        load(tmp_path, tls={"ca": "ca.pem"})


def test_tls_with_a_plain_url_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"backends\.a\.tls: has no effect"):
        load(tmp_path, url="http://127.0.0.1:1", tls={"ca": "ca.pem"})


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_missing_roots_are_a_config_error_if_a_backend_needs_them(network, tmp_path, variable):
    network.setenv("SSL_CERT_FILE", "")
    network.setenv(variable, str(tmp_path / "absent"))
    for backend in (HTTPS, {"kind": "groq", "api_key": "gsk_test", "model": "m"}):
        with pytest.raises(ConfigError, match=f"{variable}: names no f"):
            validate({"backends": {"a": backend}}, "test")
    assert load(tmp_path, url="http://127.0.0.1:1")
    assert load(tmp_path, tls={"ca": "ca.pem"})


async def test_groqs_model_list_says_why_its_certificate_is_refused(network):
    async with (
        Scripted(ssl=network.ca.server()) as upstream,
        gateway_for({"groq": upstream.config("groq")}) as served,
    ):
        assert "unknown CA" in (await served.chat()).text
