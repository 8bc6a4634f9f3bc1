"""Pages in a browser: CORS, and the guard on a gateway that has no keys."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

from router.config.errors import ConfigError
from router.config.load import validate
from tests.support.gateway import gateway_for
from tests.support.scripted import Scripted

APP = "https://app.example.com"
KEYS = {"web": {"key": "web-key"}}

# A text/plain POST needs no preflight, so only the gateway itself can stop it.
SEND_BLIND = """async url => {
    const body = JSON.stringify({model: "chat", input: "Hello"});
    await fetch(url, {method: "POST", mode: "no-cors", body});
}"""
SEND_AND_READ = """async url => {
    const headers = {
        "authorization": "Bearer any",
        "content-type": "application/json",
        "x-ttft-budget-ms": "60000",
    };
    const body = JSON.stringify({model: "chat", input: "Hello", stream: true});
    try {
        const reply = await fetch(url, {method: "POST", headers, body});
        const whole = (await reply.text()).includes("response.completed");
        return [reply.headers.get("x-router-backend"), whole];
    } catch {
        return "blocked";
    }
}"""


@asynccontextmanager
async def gateway(keys=None, **server):
    async with (
        Scripted() as upstream,
        gateway_for({"gpu": upstream.config()}, server=server, keys=keys or {}) as served,
    ):
        yield served, upstream


async def outcome(served, **headers):
    reply = await served.chat(headers)
    return "answered" if reply.is_success else reply.json()["error"]["code"]


def preflight(served, origin):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-any"}
    return served.http.options("/v1/responses", headers={"origin": origin, **asks})


async def test_by_default_no_other_origin_may_call_or_read():
    async with gateway() as (served, upstream):
        for origin in (APP, "null", "http://127.0.0.1:1", "http://localhost"):
            assert await outcome(served, origin=origin) == "origin_not_allowed"
            assert "access-control-allow-origin" not in (await preflight(served, origin)).headers
        for path in ("/v1/responses", "/v1/route"):
            assert (await served.chat({"origin": APP}, path)).status_code == 403
        assert not upstream.calls
        assert await outcome(served, origin=served.url) == "answered"


@pytest.mark.parametrize("allow_no_keys", [False, True])
async def test_a_site_that_points_its_name_at_the_gateway_is_refused(allow_no_keys):
    async with gateway(allow_no_keys=allow_no_keys) as (served, upstream):
        for host in ("site.example:8080", "localhost.site.example", "127.0.0.1.site.example"):
            assert await outcome(served, host=host, origin=f"http://{host}") == "host_not_allowed"
        assert not upstream.calls
        by_service_name = await outcome(served, host="router.default.svc")
        assert by_service_name == ("answered" if allow_no_keys else "host_not_allowed")


async def test_the_gateways_own_names_are_let_in():
    async with gateway(allowed_hosts=["Router.lan"]) as (served, _):
        for host in ("localhost:8080", "app.localhost", "[::1]:8080", "router.lan:8080"):
            assert await outcome(served, host=host, origin=f"http://{host}") == "answered"


async def test_a_listed_origin_may_call_and_can_read_errors():
    async with gateway(cors_origins=["HTTPS://App.example.com:443/"]) as (served, _):
        assert (await preflight(served, APP)).headers["access-control-allow-headers"] == "x-any"
        for model, status in (("chat", 200), ("missing", 404)):
            reply = await served.chat({"origin": APP}, model=model)
            assert reply.status_code == status
            assert reply.headers["access-control-allow-origin"] == APP
        assert await outcome(served, origin="https://other.example.com") == "origin_not_allowed"


async def test_every_origin_is_let_in_only_with_keys():
    async with gateway(cors_origins="*") as (served, _):
        assert await outcome(served, origin=APP) == "origin_not_allowed"
    async with gateway(KEYS, cors_origins="*") as (served, _):
        assert (await preflight(served, APP)).headers["access-control-allow-origin"] == "*"
        assert await outcome(served, origin=APP) == "missing_api_key"
        assert await outcome(served, origin=APP, authorization="Bearer web-key") == "answered"


@pytest.mark.parametrize(
    "origin", ["app.example.com", f"{APP}/chat", "https://*.example.com", "null"]
)
def test_an_origin_that_no_browser_would_send_is_a_config_error(origin):
    backends = {"gpu": {"kind": "vllm", "url": "http://127.0.0.1:1"}}
    with pytest.raises(ConfigError, match=r"(?s)server\.cors_origins.*not an origin"):
        validate({"backends": backends, "server": {"cors_origins": [origin]}}, "test")


@asynccontextmanager
async def page_of_another_site():
    async def serve(reader, writer):
        if await reader.read(1 << 16):
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as site, async_playwright() as driver:
        browser = await driver.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page = await browser.new_page()
        await page.goto(f"http://127.0.0.1:{site.sockets[0].getsockname()[1]}")
        yield page
        await browser.close()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
async def test_in_a_real_browser_a_page_spends_only_once_its_origin_is_listed():
    async with page_of_another_site() as page:
        async with gateway() as (served, upstream):
            url = f"{served.url}/v1/responses"
            await page.evaluate(SEND_BLIND, url)
            assert await page.evaluate(SEND_AND_READ, url) == "blocked"
            assert await served.metric("router_refused_requests_total", code="origin_not_allowed")
            assert not upstream.calls
        async with gateway(cors_origins=[page.url]) as (served, _):
            assert await page.evaluate(SEND_AND_READ, f"{served.url}/v1/responses") == ["gpu", True]
