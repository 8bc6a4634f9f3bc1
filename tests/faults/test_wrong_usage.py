"""A spend cap holds whatever a backend reports of its tokens, or leaves out."""

import asyncio
import json

import pytest

from tests.faults.rig import (
    FINISH,
    WITH_USAGE,
    assert_refused,
    assert_whole,
    healthy,
    in_turn,
    rig_of,
    saying,
    streams,
)
from tests.support.gateway import eventually
from tests.support.scripted import DONE, call_delta, chunk, completion, says

# 100 tokens in and 400 out, which is $0.0009 at backend a's prices.
PROMPT, PIECES, TRUE_USD = saying("abc " * 100), ["abc " * 8] * 50, 900e-6
TOOL_CALL = call_delta(0, json.dumps({"text": "abc_" * 400}), "call_1", "write")


def counts(prompt, output, **more):
    return {"prompt_tokens": prompt, "completion_tokens": output, **more}


def answers(usage, pieces=PIECES):
    async def script(call):
        if call.body.get("stream"):
            await call.stream(*map(chunk, pieces), FINISH, chunk(choices=[], usage=usage), DONE)
        else:
            await call.reply(completion("".join(pieces), usage=usage))

    return script


async def was_estimated(rig, answer):
    path = f"/admin/decisions/{answer.headers['x-request-id']}"
    return (await rig.served.http.get(path)).json()["estimated"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(answers(None), id="none"),
        pytest.param(answers(counts(0, 0)), id="zeros"),
        pytest.param(answers(counts(100, 1)), id="one"),
        pytest.param(answers(counts(100, None, total_tokens=500), ["Hi"]), id="only a total"),
        pytest.param(answers({"completion_tokens": 400.0}, ["Hi"]), id="only the output"),
        pytest.param(answers({"input_tokens": 100, "output_tokens": 400}, ["Hi"]), id="renamed"),
        pytest.param(
            answers(counts(100, 1, completion_tokens_details={"reasoning_tokens": 399}), ["Hi"]),
            id="reasoning apart",
        ),
        pytest.param(answers(counts("100", -400)), id="nonsense"),
        pytest.param(answers(None, ["a b c d e f g h "] * 50), id="short words"),
        pytest.param(answers(None, ["色" * 8] * 50), id="Chinese"),
        pytest.param(says(TOOL_CALL, usage=None), id="a whole tool call"),
        pytest.param(says({"reasoning": "abc " * 400}, usage=None), id="reasoning"),
        pytest.param(says({"content": ""}, "length", usage=None), id="unseen reasoning"),
    ],
)
async def test_true_spend_stays_within_the_cap(script, stream):
    cap_usd = 10 * TRUE_USD
    async with rig_of(script, backends={"a": {"spend_usd": {"month": cap_usd}}}) as rig:
        for _ in range(13):
            answer = await rig.ask(messages=PROMPT, max_tokens=500, stream=stream)
        assert_refused(answer, 429, "spend_cap_reached")
        assert 0.6 * cap_usd <= len(rig.a.calls) * TRUE_USD <= cap_usd


@pytest.mark.parametrize(
    "usage",
    [
        counts(100, 2**31 - 1),
        counts(100, 50_000),
        counts(2**31 - 1, 400),
        counts(250_000, 400),
        counts(100, 400, total_tokens=2**31 - 1),
        counts(100, 2**31 - 1, completion_tokens_details={"reasoning_tokens": 2**31 - 1}),
    ],
)
async def test_an_impossible_count_is_replaced_marked_and_logged(caplog, usage):
    async with rig_of(answers(usage)) as rig:
        for _ in range(2):
            answer = await rig.ask(messages=PROMPT, max_tokens=500, stream_options=WITH_USAGE)
        [told] = answer.usages
        assert TRUE_USD <= told["cost"] <= 1.5 * TRUE_USD
        assert "completion_tokens_details" not in told
        assert rig.metric("cost_usd_total") == pytest.approx(2 * told["cost"])
        assert await was_estimated(rig, answer)
    assert caplog.text.count("so its usage is being estimated") == 1


@pytest.mark.parametrize("stream", [True, False])
async def test_tokens_that_only_the_total_shows_are_billed_as_output(stream):
    async with rig_of(answers(counts(10, 600, total_tokens=2010))) as rig:
        options = {"stream_options": WITH_USAGE} if stream else {}
        answer = await rig.ask(max_tokens=600, stream=stream, **options)
        assert answer.usages == [counts(10, 2000, total_tokens=2010, cost=pytest.approx(4010e-6))]
        assert not await was_estimated(rig, answer)


async def test_a_count_of_chunks_is_not_taken_for_a_short_answers_tokens():
    async with rig_of(answers(counts(100, 1), PIECES[:1])) as rig:
        await rig.ask(messages=PROMPT)
        assert rig.metric("tokens_total", type="output") >= 8


@pytest.mark.parametrize(
    ("pieces", "reported", "is_believed"),
    [(["abc "] * 400, 101, False), (["x"] * 60, 1, False), (list("abc " * 100), 100, True)],
)
async def test_a_count_far_below_the_chunks_is_believed_only_of_split_tokens(
    pieces, reported, is_believed
):
    async with rig_of(answers(counts(100, reported), pieces)) as rig:
        assert await was_estimated(rig, await rig.ask(messages=PROMPT)) != is_believed


async def test_a_server_that_ignores_the_token_limit_is_billed_for_what_it_wrote():
    async with rig_of(answers(None)) as rig:
        await rig.ask(messages=PROMPT, max_tokens=10)
        assert rig.metric("cost_usd_total") >= TRUE_USD


async def test_a_caller_that_leaves_at_the_finish_reason_is_billed_the_true_count(monkeypatch):
    for module in ("attempt", "exchange"):
        monkeypatch.setattr(f"router.dispatch.{module}.TRAILER_S", 30)
    has_left = asyncio.Event()

    async def usage_comes_late(call):
        await call.start()
        await call.send(chunk("Hi"), FINISH)
        await has_left.wait()
        await call.send(chunk(choices=[], usage=counts(10, 777)), DONE)

    async with rig_of(usage_comes_late) as rig:
        caller = await rig.begin()
        await caller.read(events=2)
        [exchange] = rig.served.gateway.exchanges
        caller.hang_up()
        await eventually(exchange._reply.wire._transport.is_closing)
        has_left.set()
        await rig.idle()
        assert rig.metric("tokens_total", type="output") == 777


async def test_a_caller_that_leaves_midway_is_billed_by_the_text_and_not_the_chunks():
    async with rig_of(streams(*map(chunk, PIECES), then=lambda call: call.hang())) as rig:
        caller = await rig.begin(messages=PROMPT)
        await caller.read(events=50)
        caller.hang_up()
        await rig.idle()
        assert rig.metric("cost_usd_total") >= TRUE_USD


@pytest.mark.parametrize("tool", ["browser_search", "code_interpreter"])
async def test_a_tool_that_the_provider_runs_needs_pass_fields(tool):
    backends = {"a": {"kind": "groq"}, "b": {"kind": "groq", "pass_fields": [tool]}}
    async with rig_of(healthy, healthy, backends=backends) as rig:
        assert_whole(await rig.ask(tools=[{"type": tool}]), "b")
        refused = await rig.ask(tools=[{"type": tool}], routing={"only": ["a"]})
        assert f"{tool} tool only if its pass_fields" in refused.error["message"]
        assert rig.a.calls == []


async def test_a_connection_that_closes_after_taking_the_request_may_have_been_billed():
    async def closes(call):
        call.close()

    async with rig_of(in_turn(healthy, closes), healthy) as rig:
        await rig.ask()
        before_usd = rig.metric("cost_usd_total", backend="a")
        assert_whole(await rig.ask(messages=PROMPT), "b")
        assert len(rig.a.calls) == rig.metric("attempts_total", backend="a") == 2
        assert rig.metric("cost_usd_total", backend="a") - before_usd >= 100e-6
