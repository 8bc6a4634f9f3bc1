"""The other spellings of a route, and a proxy's prefix."""

import re

import groq
import httpx
import openai
import pytest

from router.config.errors import ConfigError
from tests.drop_in.engine import Engine
from tests.faults.rig import rig_of
from tests.support.gateway import HELLO

RERANK = {"model": "chat", "query": "q", "documents": ["one"]}


async def test_the_groq_sdk_is_a_client():
    async with rig_of(Engine()) as rig, httpx.AsyncClient(trust_env=False) as http:
        client = groq.AsyncGroq(base_url=rig.url, api_key="unused", http_client=http)
        whole = await client.chat.completions.create(model="chat", messages=HELLO)
        stream = await client.chat.completions.create(model="chat", messages=HELLO, stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        assert whole.choices[0].message.content == text == "Hi there."
        assert [model.id for model in (await client.models.list()).data] == ["chat"]
        with pytest.raises(groq.NotFoundError, match="no model"):
            await client.models.retrieve("other")


async def test_a_base_url_needs_no_v1():
    async with rig_of(Engine()) as rig, openai.AsyncOpenAI(base_url=rig.url, api_key="x") as client:
        assert (await client.chat.completions.create(model="chat", messages=HELLO)).choices
        assert (await client.completions.create(model="chat", prompt="a")).choices
        assert (await client.responses.create(model="chat", input="a")).output_text
        assert (await client.embeddings.create(model="chat", input="a")).data
        assert (await client.models.retrieve("chat")).max_model_len == 2048
        for path in ("/rerank", "/v2/rerank"):
            assert (await rig.served.http.post(path, json=RERANK)).json()["results"]


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/load_lora_adapter", "/sleep", "/reset_prefix_cache", "/invocations", "/pooling"),
        *("/openai/v1/unload_lora_adapter", "/v1/completions/render", "/tokenize/%2e%2e/sleep"),
    ],
)
async def test_an_engines_other_routes_are_not_reachable(path):
    async with rig_of(Engine()) as rig:
        reply = await rig.served.chat(path=path, prompt="a")
    assert (reply.status_code, rig.a.calls) == (404, [])


@pytest.mark.parametrize("stripped", [True, False])
@pytest.mark.parametrize(
    ("server", "headers"), [({"root_path": "llm/"}, {}), ({}, {"x-forwarded-prefix": "/llm/"})]
)
async def test_everything_works_under_a_prefix(server, headers, stripped):
    def get(path):
        assert path.startswith("/llm")
        return http.get(path.removeprefix("/llm") if stripped else path, headers=headers)

    async with rig_of(Engine(), server=server) as rig:
        http, prefix = rig.served.http, "" if stripped else "/llm"
        assert (await rig.served.chat(headers, f"{prefix}/v1/chat/completions")).is_success
        assert (await get("/llm/openapi.json")).json()["servers"] == [{"url": "/llm"}]
        assert (await get("/llm/admin/status")).json()["models"] == ["chat"]
        for page in ("/llm", "/llm/", "/llm/docs"):
            links = re.findall(r"""(?:href=|src=|url: )["']([^"']+)""", (await get(page)).text)
            assert len(links) >= 4
            assert {(await get(link)).status_code for link in links} == {200}
        lost = await get("/llm/v1/messages/other")
    assert (lost.status_code, lost.json()["type"]) == (404, "error")


@pytest.mark.parametrize("prefix", ["//example.com", '/"><script>', "https://example.com", "/.."])
async def test_a_forwarded_prefix_that_is_no_plain_path_is_ignored(prefix):
    async with rig_of(Engine()) as rig:
        for page in ("/", "/docs", "/openapi.json"):
            plain = await rig.served.http.get(page)
            odd = await rig.served.http.get(page, headers={"x-forwarded-prefix": prefix})
            assert odd.text == plain.text


async def test_a_root_path_cannot_be_one_of_the_gateways_own():
    with pytest.raises(ConfigError, match=r"server\.root_path: give a path such as /llm"):
        async with rig_of(Engine(), server={"root_path": "/v1"}):
            pass
