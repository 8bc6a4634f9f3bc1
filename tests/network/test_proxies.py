"""HTTPS_PROXY and NO_PROXY."""

import asyncio
import logging

import pytest

from backends.errors import Unreachable
from backends.http import Pool
from backends.http.proxy import proxy_for
from backends.http.tls import Tls
from router.config.errors import ConfigError
from router.config.load import validate
from tests.support.gateway import eventually, gateway_for
from tests.support.network import every_proxy, post, unused_port
from tests.support.scripted import Scripted, events_of

# No test connects to it.
HTTPS = {"kind": "vllm", "url": "https://127.0.0.1:1"}


@every_proxy
async def test_groqs_sdk_and_a_stream_go_through_the_proxy(network, way, caplog):
    caplog.set_level(logging.INFO)
    async with Scripted(ssl=network.ca.server()) as upstream, network.way(way) as proxy:
        groq = upstream.config("groq", tls={"ca": network.ca.path})
        async with gateway_for({"groq": groq}) as served:
            events = events_of(await served.chat(stream=True))
        assert upstream.gets[0].headers["authorization"] == "Bearer gsk_test"
        assert len(proxy.targets) == upstream.connections
    assert "".join(it["choices"][0]["delta"].get("content", "") for it in events) == "Hi there."
    assert "ss%40word" not in caplog.text and "ss@word" not in caplog.text


@every_proxy
@pytest.mark.parametrize("host", ["vllm.invalid", "[::1]"])
async def test_the_proxy_is_given_the_host_as_it_is_in_the_url(network, way, host):
    context = network.ca.server(host.strip("[]"))
    async with network.pool(way, context=context) as (_, upstream, proxy):
        pool = Pool(f"https://{host}:{upstream.port}", tls=Tls(network.ca.path))
        assert await post(pool) == b"hello"
        pool.close()
    assert proxy.targets == [f"{host}:{upstream.port}"]


@every_proxy
async def test_a_refused_login_names_the_setting_and_not_the_password(network, way):
    async with network.way(way, password="hunter2") as proxy:
        with pytest.raises(Unreachable, match="user and password in HTTPS_PROXY") as caught:
            await post(Pool(f"https://127.0.0.1:{unused_port()}"))
        await eventually(lambda: not proxy.open_connections)
    assert "hunter2" not in str(caught.value)


async def test_a_tls_proxy_is_sent_nothing_in_plain_text(network):
    received = []

    async def listen(reader, writer):
        received.append(await reader.read(65536))
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(listen, "127.0.0.1", 0) as server:
        network.setenv(
            "HTTPS_PROXY", f"https://me:pw@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        )
        with pytest.raises(Unreachable, match="does not speak TLS; try http:// in HTTPS_PROXY"):
            await post(Pool(f"https://127.0.0.1:{unused_port()}"))
    assert received[0].startswith(b"\x16\x03") and b"bWU6cHc" not in received[0]


async def test_a_tls_proxy_must_itself_be_trusted(network):
    async with network.pool("https") as (pool, _, proxy):
        network.setenv("SSL_CERT_FILE", network.ca.path)
        with pytest.raises(Unreachable, match=r"proxy in HTTPS_PROXY.*unknown CA.*SSL_CERT_FILE"):
            await post(pool)
    assert not proxy.targets


@every_proxy
async def test_a_proxy_that_is_down_or_silent_is_named(network, way):
    url = f"https://127.0.0.1:{unused_port()}"
    async with network.way(way) as proxy:
        proxy.stalls = True
        with pytest.raises(Unreachable, match=r"through HTTPS_PROXY within 0.1 s"):
            await post(Pool(url), connect_s=0.1)
        await eventually(lambda: not proxy.open_connections)
    with pytest.raises(Unreachable, match="the proxy in HTTPS_PROXY: connection refused"):
        await post(Pool(url))


@pytest.mark.parametrize(
    "value",
    [
        "socks4://me:hunter2@proxy:1080",
        "ftp://me:hunter2@proxy",
        "http://me:hunter2/x@proxy:3128",
        "http://hunter2:123#x@proxy:3128",
        "me:hunter2://x@proxy:3128",
        "http://me:hunter2@proxy:99999",
        "http://me:hunter2@pro xy",
        "http://me:[hunter2@proxy",
        "http://",
    ],
)
async def test_an_unusable_proxy_is_refused_at_start_up_if_a_backend_needs_it(network, value):
    network.setenv("HTTPS_PROXY", value)
    with pytest.raises(ConfigError, match=r"^test: HTTPS_PROXY: [^\n]*http://[^\n]*$") as refused:
        validate({"backends": {"a": HTTPS, "b": HTTPS}}, "test")
    # `loadtest` and `profile` have no config.
    with pytest.raises(Unreachable, match="HTTPS_PROXY") as failed:
        await post(Pool(HTTPS["url"]))
    assert "hunter2" not in f"{refused.value} {failed.value}"

    assert validate({"backends": {"a": HTTPS | {"url": "http://127.0.0.1:1"}}}, "test")
    network.setenv("NO_PROXY", "127.0.0.0/8")
    assert validate({"backends": {"a": HTTPS}}, "test")


@pytest.mark.parametrize(
    ("value", "url", "login"),
    [
        ("proxy:3128", "http://proxy:3128", None),
        (" HTTPS://me:p@ss@Proxy/ ", "https://proxy:443", ("me", "p@ss")),
        ("socks5h://[::1]", "socks5h://[::1]:1080", None),
        ("http://token@my_proxy", "http://my_proxy:80", ("token", "")),
    ],
)
def test_a_proxy_may_be_typed_in_any_of_its_forms(network, value, url, login):
    network.setenv("https_proxy", value)
    proxy = proxy_for("https://a.invalid")
    assert (proxy.url, proxy.login) == (url, login)
    assert proxy_for("http://a.invalid") is None


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("*", ["a.corp", "10.0.0.1"], []),
        ("other, *", ["a.corp"], []),
        ("corp", ["corp", "a.b.CORP:8443", "a.corp."], ["acorp", "corp.example"]),
        (".corp", ["corp", "a.corp"], ["acorp"]),
        ("*.Corp.", ["a.corp"], ["acorp"]),
        ("a.corp:8443", ["a.corp:8443", "b.a.corp:8443"], ["a.corp", "a.corp:844"]),
        ("a.corp:443", ["a.corp"], ["a.corp:8443"]),
        ("https://a.corp/", ["a.corp"], ["b.corp"]),
        ("10.0.0.0/8", ["10.1.2.3:8443"], ["11.0.0.1", "10.corp", "[::1]"]),
        ("10.1.2.3/16", ["10.1.9.9"], ["10.2.0.1"]),
        ("10.0.0.1:8443", ["10.0.0.1:8443"], ["10.0.0.1", "110.0.0.1:8443"]),
        ("::1", ["[::1]", "[0:0::1]:8443"], ["[::2]", "[1::1]"]),
        ("[::1]:8443", ["[::1]:8443"], ["[::1]"]),
        ("fd00::/8 [fe80::]/10", ["[fd12::1]", "[fe80::1]"], ["[fc00::1]", "10.0.0.1"]),
        (",, . 10.0.0.0/99 a:b", [], ["a", "10.0.0.1"]),
    ],
)
def test_no_proxy(network, no_proxy, direct, proxied):
    network.setenv("HTTPS_PROXY", "http://proxy.invalid")
    network.setenv("NO_PROXY", no_proxy)
    assert [host for host in direct + proxied if proxy_for(f"https://{host}/v1")] == proxied
