"""LoRA adapters, as they are loaded and unloaded."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.drop_in.engine import Engine
from tests.faults.rig import PATIENT
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import Scripted


@asynccontextmanager
async def two_gpus(**sections):
    """Only the second has the adapter `sql`."""
    async with Engine() as a, Engine(adapters=["sql"]) as b, Scripted() as groq:
        gpu = {"kind": "vllm", "url": [a.url, b.url], "price": {"hourly": 2}}
        backends = {"gpu": gpu, "groq": groq.config("groq")}
        async with gateway_for(backends, **PATIENT | sections) as served:
            yield served, a, b


async def test_an_adapter_goes_only_where_it_is_loaded_and_adds_no_endpoint():
    async with two_gpus() as (served, a, b):
        replies = await asyncio.gather(*(served.chat(model="sql") for _ in range(6)))
        entry = (await served.http.get("/v1/models/sql")).json()
        [gpu, _] = (await served.http.get("/admin/backends")).json()["data"]
        assert await served.metric("router_requests_total", model="sql", backend="gpu") == 6
    assert (a.asked_for, b.asked_for) == ([], ["sql"] * 6)
    assert {(it.json()["model"], it.headers["x-router-model"]) for it in replies} == {
        ("sql", "sql")
    }
    assert (entry["parent"], entry["max_model_len"]) == ("base", 2048)
    assert (len(gpu["endpoints"]), gpu["fixed_cost_usd_per_hour"]) == (2, 4)


async def test_an_adapter_can_be_used_as_soon_as_it_is_loaded_and_not_after():
    async with two_gpus() as (served, a, _):
        assert (await served.chat(model="legal")).status_code == 404
        a.serve("base", adapters=["legal"])
        assert (await served.chat(model="legal:batch")).status_code == 200
        assert await served.model_names() == ["chat", "legal", "sql"]

        a.serve("base")
        for _ in range(8):
            error = (await served.chat(model="legal")).json()["error"]
            assert error["code"] == "model_not_found"
        assert await served.model_names() == ["chat", "sql"]
        assert set(served.states().values()) == {"up"}


async def test_an_adapter_that_one_endpoint_loses_is_served_by_the_other():
    async with two_gpus() as (served, a, b):
        a.serve("base", adapters=["sql"])
        await served.model_names()
        b.serve("base")
        assert {(await served.chat(model="sql")).status_code for _ in range(6)} == {200}
    assert len(a.calls) == 6


async def test_a_models_entry_gives_an_adapter_a_name_a_fallback_and_keys():
    models = {
        "chat": {"backends": "gpu"},
        "analyst": {"backends": "gpu", "adapter": "sql", "fallbacks": "chat"},
    }
    keys = {"bi": {"key": "k", "models": ["analyst", "chat"]}}
    key = {"authorization": "Bearer k"}
    async with two_gpus(models=models, keys=keys) as (served, _, b):
        assert (await served.chat(key, model="analyst")).headers["x-router-model"] == "sql"
        assert (await served.chat(key, model="sql")).status_code == 403
        b.serve("base")
        for _ in range(2):
            reply = await served.chat(key, model="analyst")
            assert (reply.json()["model"], reply.headers["x-router-model"]) == ("chat", "base")


async def test_a_refusal_gives_the_reason_of_an_endpoint_that_has_the_adapter():
    async with Engine(adapters=["sql"]) as a, Engine() as b:
        gpu = a.config(url=[a.url, b.url], drain=[a.url])
        async with gateway_for({"gpu": gpu}) as served:
            assert "(drain)" in (await served.chat(model="sql")).text
            assert "pass_fields" in (await served.chat(model="sql", chat_template="a")).text


async def test_an_adapter_cannot_take_a_name_that_is_in_use(caplog):
    models = {"chat": {"backends": "gpu", "aliases": "sql"}}
    async with two_gpus(models=models) as (served, _, _):
        assert (await served.chat(model="sql")).headers["x-router-model"] == "base"
    assert "Adapter sql is hidden" in caplog.text


@pytest.mark.parametrize("one_backend", [True, False])
async def test_adapters_of_one_name_on_two_base_models_are_not_mixed(one_backend):
    async with Engine("llama", adapters=["sql"]) as a, Engine("qwen", adapters=["sql"]) as b:
        backends = {"a": a.config(), "b": b.config()}
        if one_backend:
            backends = {"gpu": a.config(url=[a.url, b.url], one_model=False)}
        async with gateway_for(backends, models={}) as served:
            await asyncio.gather(*(served.chat(model="sql") for _ in range(6)))
    assert (len(a.calls), b.calls) == (6, [])


async def test_a_held_request_does_not_go_to_a_new_endpoint_without_its_adapter():
    async with Engine(adapters=["sql"]) as a, Engine() as b:
        gpu = {"kind": "vllm", "url": [a.url], "max_in_flight": 1}
        async with gateway_for({"gpu": gpu}, **PATIENT) as served:
            answer, a.script = a.script, lambda call: call.hang()
            asks = [asyncio.create_task(served.chat(model="sql")) for _ in range(2)]
            await eventually(lambda: a.calls and served.gateway.telemetry.recent.held())
            served.reload({"gpu": gpu | {"url": [a.url, b.url]}}, **PATIENT)
            await eventually(lambda: served.states()["gpu#2"] == "up")
            a.script = answer
            await a.calls[0].answer()
            assert [reply.status_code for reply in await asyncio.gather(*asks)] == [200, 200]
    assert not b.calls


async def test_an_adapter_and_a_salt_share_no_predicted_cache_with_the_base_model():
    messages = [{"role": "user", "content": "word " * 1200}]
    async with Engine(adapters=["sql"]) as gpu, gateway_for({"gpu": gpu.config()}) as served:
        await served.chat(messages=messages)
        cached = []
        for fields in ({}, {"model": "sql"}, {"cache_salt": "a"}):
            [candidate] = (await served.route(messages=messages, **fields)).json()["candidates"]
            cached.append(candidate["predicted_cached_tokens"] > 0)
    assert cached == [True, False, False]


async def test_an_adapter_that_is_delisted_during_its_request_is_not_found():
    async with two_gpus() as (served, _, b):
        answer = b.script

        async def unloads_first(call):
            b.serve("base")
            await served.gateway.fleet.list_models_again()
            await answer(call)

        b.script = unloads_first
        assert (await served.chat(model="sql")).json()["error"]["code"] == "model_not_found"
