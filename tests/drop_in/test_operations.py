"""Completions, embeddings, rerank, score and tokenizing, on the same path as chat."""

import pytest

from tests.drop_in.engine import VECTOR, Engine, text_chunk
from tests.faults.rig import PATIENT, fails, rig_of, streams
from tests.support.gateway import gateway_for
from tests.support.scripted import DONE, MODEL, Scripted, event, events_of

BILLED = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/embeddings": {"input": ["one", "two"]},
    "/v1/rerank": {"query": "q", "documents": ["one", "two", "three"], "top_n": 2},
    "/v1/score": {"text_1": "q", "text_2": ["one", "two"]},
}
FREE = {"/tokenize": {"prompt": "Hello"}, "/detokenize": {"tokens": [1, 2]}}
BODIES = BILLED | FREE
PRICED = {"price": {"input": 1, "output": 2}}


def post(served, path, headers=None, **fields):
    body = {"model": "chat", **BODIES.get(path, {}), **fields}
    return served.http.post(path, json=body, headers=headers)


@pytest.mark.parametrize("path", BODIES)
async def test_the_body_goes_up_unchanged_after_a_failover(path):
    async with rig_of(fails(500), Engine()) as rig:
        reply = await post(
            rig.served,
            path,
            extra=[1],
            priority=-9,
            routing={"only": ["a", "b"]},
            provider={"order": ["a"]},
        )
    assert (reply.status_code, reply.headers["x-router-reason"]) == (200, "failover")
    assert reply.headers["x-router-model"] == "base"
    [call] = rig.b.calls
    assert (call.path, call.body) == (path, {"model": "base", "extra": [1], **BODIES[path]})


@pytest.mark.parametrize("path", BILLED)
async def test_an_answer_is_billed_judged_and_counted(path):
    keys = {"rag": {"key": "k", "admin": True}}
    key = {"authorization": "Bearer k"}
    async with Engine() as gpu, gateway_for({"gpu": gpu.config(**PRICED)}, keys=keys) as served:
        assert (await post(served, path)).status_code == 401
        answer = (await post(served, path, key | {"x-latency-budget-ms": "99000"})).json()
        [row] = (await served.http.get("/admin/usage", headers=key)).json()["data"]
        assert await served.metric("router_budget_total", result="met", **{"class": "custom"}) == 1
        assert await served.metric("router_tokens_total", type="input") == 10
    usd = 16e-6 if "completions" in path else 10e-6
    assert (answer["model"], answer["usage"]["cost"]) == ("chat", pytest.approx(usd))
    assert (row["requests"], row["input_tokens"], row["cost_usd"]) == (1, 10, pytest.approx(usd))


@pytest.mark.parametrize("path", BODIES)
async def test_a_spent_cap_stops_all_but_tokenizing(path):
    async with Engine() as gpu:
        backend = gpu.config(**PRICED, spend_usd={"day": 0})
        async with gateway_for({"gpu": backend}) as served:
            reply = await post(served, path)
            assert await served.metric("router_cost_usd_total") == 0
            assert not served.gateway.policy.snapshot()["endpoints"]
    assert reply.status_code == (200 if path in FREE else 429)
    assert "usage" not in reply.json()


async def test_tokenizing_does_not_make_a_broken_engine_look_well():
    def only_tokenizes(call):
        return call.reply({"tokens": []}) if "tokenize" in call.path else fails(500)(call)

    async with rig_of(only_tokenizes, retries={"max_attempts": 1}) as rig:
        for _ in range(5):
            assert (await post(rig.served, "/tokenize")).status_code == 200
            await rig.served.chat()
        assert rig.state("a") != "up"


async def test_numbers_arrive_as_they_were_written():
    async with rig_of(Engine()) as rig:
        assert (await post(rig.served, "/v1/embeddings")).content.count(VECTOR) == 2


@pytest.mark.parametrize(
    "broken",
    [{"data": [{"embedding": [1]}]}, {"data": None}, {}, [], b'{"data": [{}, {', {"error": "No."}],
)
async def test_a_short_or_misshapen_batch_is_a_failure(broken):
    async with rig_of(lambda call: call.reply(broken), Engine()) as rig:
        reply = await post(rig.served, "/v1/embeddings")
    assert (reply.headers["x-router-backend"], len(reply.json()["data"])) == ("b", 2)


async def test_embeddings_with_no_usage_are_billed_for_their_input_alone():
    vectors = {"data": [{"embedding": [0.123456] * 4096}] * 2}
    async with rig_of(lambda call: call.reply(vectors)) as rig:
        usage = (await post(rig.served, "/v1/embeddings")).json()["usage"]
    assert 0 < usage["prompt_tokens"] == usage["total_tokens"] < 50


@pytest.mark.parametrize(
    ("prompt", "choices"), [("a", 2), (["a", "b"], 4), ([1, 2, 3], 2), ([[1, 2], [3]], 4)]
)
async def test_a_completion_streams_every_choice_of_every_prompt(prompt, choices):
    async with rig_of(Engine()) as rig, rig.served.openai() as client:
        stream = await client.completions.create(
            model="chat", prompt=prompt, n=2, stream=True, stream_options={"include_usage": True}
        )
        chunks = [chunk async for chunk in stream]
    assert "".join(it.choices[0].text for it in chunks[:-1]) == "Hi there." * choices
    assert chunks[-1].usage.completion_tokens == 3


async def test_a_completion_that_lacks_one_prompts_end_is_cut():
    first_only = streams(event(text_chunk("Hi", "stop")), DONE)
    async with rig_of(first_only) as rig:
        routing = {"continuation": True}
        reply = await post(
            rig.served, "/v1/completions", prompt=["a", "b"], stream=True, routing=routing
        )
    assert events_of(reply)[-1]["error"]["code"] == "backend_failed"
    assert DONE not in reply.content


async def test_a_prompt_can_be_scored_with_no_output():
    async with rig_of(Engine()) as rig:
        reply = await post(rig.served, "/v1/completions", max_tokens=0, echo=True, logprobs=1)
    assert (reply.status_code, rig.a.calls[0].body["max_tokens"]) == (200, 0)


async def test_each_input_of_a_batch_has_the_whole_context():
    async with rig_of(Engine(context=512), Engine(context=8192)) as rig:
        many = await post(rig.served, "/v1/embeddings", input=["word " * 100] * 50)
        long = await post(rig.served, "/v1/embeddings", input="word " * 2000)
    assert [it.headers["x-router-backend"] for it in (many, long)] == ["a", "b"]


async def test_a_route_that_the_model_lacks_is_a_400_and_harms_nothing():
    async with rig_of(Engine(lacks=["chat/completions", "rerank"])) as rig:
        for _ in range(8):
            for reply in (await rig.served.chat(), await post(rig.served, "/v1/rerank")):
                assert (reply.status_code, "route for its model" in reply.text) == (400, True)
        assert rig.state("a") == "up"

        # A route that it has had, and now lacks, is a fault.
        assert (await post(rig.served, "/v1/embeddings")).status_code == 200
        rig.a.lacks = ["embeddings"]
        assert (await post(rig.served, "/v1/embeddings")).status_code == 502


@pytest.mark.parametrize("path", BODIES)
async def test_groq_is_sent_only_chat(path):
    async with Scripted() as groq, gateway_for({"groq": groq.config("groq")}) as served:
        reply = await post(served, path)
    assert (reply.status_code, "groq: has no" in reply.text, groq.calls) == (400, True, [])


@pytest.mark.parametrize(
    ("path", "fields"),
    [(path, {}) for path in BODIES if "completions" not in path]
    + [("/v1/completions", it) for it in ({"prompt": [1, 2]}, {"logit_bias": {"7": 9}})],
)
async def test_vectors_and_token_ids_never_come_from_another_model(path, fields):
    async with Scripted(fails(500)) as own, Engine("other") as other:
        backends = {"own": own.config(), "other": other.config()}
        with_fallback = {
            MODEL: {"backends": "own", "fallbacks": "other"},
            "other": {"backends": "other"},
        }
        for sections in ({"models": with_fallback}, {"models": {}, "pool": "all"}):
            async with gateway_for(backends, retries={"max_attempts": 2}, **sections) as served:
                assert (await post(served, path, model=MODEL, **fields)).status_code == 502
    assert not other.calls


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/completions", {"prompt": None}, "prompt"),
        ("/v1/completions", {"max_tokens": -1}, "max_tokens"),
        ("/v1/completions", {"prompt": ["a"] * 600, "n": 128}, "prompt"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"latency_ms": 5}, "latency_ms"),
        ("/v1/rerank", {"documents": None}, "documents"),
        ("/v1/rerank", {"top_n": "two"}, "top_n"),
        ("/v1/completions", {"prompt": None, "prompt_embeds": "AAAA"}, None),
        ("/tokenize", {"chat_template": "{{ 1 }}"}, None),
    ],
)
async def test_a_bad_or_unsafe_body_goes_nowhere(path, fields, param):
    async with rig_of(Engine()) as rig:
        reply = await post(rig.served, path, **fields)
    assert (reply.status_code, reply.json()["error"]["param"], rig.a.calls) == (400, param, [])


async def test_an_upstreams_error_does_not_quote_the_input():
    secret = "the merger closes on Friday"
    async with rig_of(fails(400, f"Bad text: {secret}")) as rig:
        reply = await post(rig.served, "/v1/embeddings", input=[secret])
    assert (reply.status_code, secret in reply.text) == (400, False)


async def test_the_model_may_be_left_out_if_there_is_one():
    async with (
        Engine(adapters=["sql"]) as gpu,
        gateway_for({"gpu": gpu.config()}, **PATIENT) as served,
    ):
        assert (await post(served, "/tokenize", model=None)).json() == {
            "count": 2,
            "tokens": [1, 2],
        }
        served.reload({"gpu": gpu.config()}, models={it: {"backends": "gpu"} for it in "ab"})
        error = (await post(served, "/tokenize", model=None)).json()["error"]
    assert (gpu.asked_for, error["message"]) == (["base"], "model is missing; use one of: a, b.")


async def test_an_error_of_null_is_no_error():
    async with rig_of(lambda call: call.reply({"tokens": [1], "error": None})) as rig:
        assert (await post(rig.served, "/tokenize")).json()["tokens"] == [1]
