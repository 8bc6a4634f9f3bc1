"""Falling back to other models, and the names that a reply gives."""

import asyncio

import pytest

from router.config.errors import ConfigError
from tests.faults.rig import assert_cut, fails, healthy, resets, rig_of, streams
from tests.support.gateway import HELLO
from tests.support.scripted import MODEL, Call, Scripted, chunk

ONE_TRY = {"retries": {"max_attempts": 1}}


def chain(*scripts, chat=None, **sections):
    models = {
        "chat": {"backends": "a", "fallbacks": ["small", "tiny"], **(chat or {})},
        "small": {"backends": "b", "fallbacks": "chat"},
        "tiny": {"backends": "c"},
    }
    return rig_of(*scripts, models=models, **ONE_TRY | sections)


async def test_a_fallback_gets_nothing_while_the_model_answers():
    dearest_first = {"a": {"price": {"input": 500, "output": 500}}}
    async with chain(healthy, healthy, healthy, backends=dearest_first) as rig:
        assert {answer.backend for answer in await rig.ask_many(20)} == {"a"}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "failure", [fails(500), fails(429), resets, fails(400, "maximum context length is 8 tokens")]
)
async def test_the_first_fallback_that_can_answer_does_and_is_named(failure, stream):
    async with chain(failure, failure, Scripted(id="tiny-1b")) as rig:
        answer = await rig.ask(stream=stream, stream_options={"include_usage": True})
        [decision] = (await rig.served.http.get("/admin/decisions")).json()["data"]
        [row] = (await rig.served.http.get("/admin/usage?group_by=model")).json()["data"][-1:]
        assert rig.metric("fallbacks_total", model="chat", fallback="tiny") == 1
        assert rig.metric("requests_total", model="tiny") == rig.metric("requests_total") == 1
    assert (answer.text, answer.headers["x-router-model"]) == ("Hi there.", "tiny-1b")
    assert {event["model"] for event in answer.events} == {"tiny"}
    assert (decision["model"], decision["fallback_from"], row["model"]) == ("tiny", "chat", "tiny")
    assert [attempt["backend"] for attempt in decision["attempts"]] == ["a", "b", "c"]


async def test_responses_and_messages_name_the_fallback_too():
    async with (
        chain(fails(500), healthy, healthy) as rig,
        rig.served.openai() as openai,
        rig.served.anthropic() as anthropic,
    ):
        responses, messages = openai.responses, anthropic.messages
        ask = {"model": "chat", "max_tokens": 9, "messages": HELLO}
        named = [(await responses.create(model="chat", input="a")).model]
        named.append((await messages.create(**ask)).model)
        async for event in await responses.create(model="chat", input="a", stream=True):
            named += [event.response.model] if hasattr(event, "response") else []
        async with messages.stream(**ask) as stream:
            named.append((await stream.get_final_message()).model)
    assert named == ["small"] * 6


async def test_if_all_fail_the_caller_gets_its_own_models_error():
    async with chain(
        fails(400, "maximum context length is 8 tokens"), fails(500), fails(429)
    ) as rig:
        answer = await rig.ask()
        assert rig.metric("requests_total", model="chat", backend="a") == 1
        assert rig.metric("fallbacks_total") == 0
    assert (answer.error["code"], answer.backend) == ("context_length_exceeded", "a")
    assert "fallback small failed too (backend_failed)" in answer.error["message"]
    assert [len(it.calls) for it in rig.upstreams.values()] == [1, 1, 1]


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (fails(400, "Bad value."), {}),
        (fails(500), {"provider": {"allow_fallbacks": False}}),
        (fails(500), {"routing": {"ignore": ["b", "c"]}}),
        (healthy, {"routing": {"latency_ms": 0.001, "on_miss": "reject"}}),
    ],
)
async def test_what_does_not_fall_back(script, fields):
    async with chain(script, healthy, healthy) as rig:
        assert (await rig.ask(**fields)).error
    assert rig.b.calls == rig.c.calls == []


async def test_a_stream_that_has_begun_is_never_finished_by_another_model():
    broken = streams(chunk("Hi"), then=Call.close)
    async with chain(broken, healthy, healthy, retries={}) as rig:
        assert_cut(await rig.ask(), "Hi")
    assert not rig.b.calls


async def test_a_key_falls_back_only_to_its_own_models():
    keys = {"web": {"key": "k", "models": ["chat", "tiny"]}}
    async with chain(fails(500), healthy, healthy, keys=keys) as rig:
        assert (await rig.ask({"authorization": "Bearer k"})).backend == "c"


async def test_a_long_cooldown_is_not_waited_for():
    limited = fails(429, headers={"retry-after": "8"})
    async with chain(limited, healthy, healthy, retries={}) as rig:
        answers = await asyncio.gather(rig.ask(), rig.ask())
        route = (await rig.served.route()).json()
        assert rig.state("a") == "resting"
    assert [answer.backend for answer in answers] == ["b", "b"]
    assert (route["model"], route["backend"]) == ("small", "b")


@pytest.mark.parametrize("stream", [True, False])
async def test_report_model_served_gives_the_upstreams_id(stream):
    served = {"report_model": "served"}
    async with chain(healthy, Scripted(id="modèle\r\n 2"), healthy, chat=served) as rig:
        first = await rig.ask(stream=stream)
        rig.a.script = fails(500)
        second = await rig.ask(stream=stream)
    assert [it.events[0]["model"] for it in (first, second)] == [MODEL, "modèle\r\n 2"]
    assert second.headers["x-router-model"] == "mod%C3%A8le%0D%0A%202"


@pytest.mark.parametrize(
    ("fallbacks", "problem"),
    [(["smal"], "did you mean 'small'"), (["chat"], "list other"), (["tiny"] * 2, "once")],
)
async def test_fallbacks_are_checked(fallbacks, problem):
    with pytest.raises(ConfigError, match=rf"models\.chat\.fallbacks: .*{problem}"):
        async with chain(healthy, healthy, healthy, chat={"fallbacks": fallbacks}):
            pass
