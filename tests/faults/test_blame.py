"""Whose fault an error is follows from what other backends, and other requests, show."""

import asyncio

import pytest

from tests.faults.rig import (
    FINISH,
    TEXT,
    assert_refused,
    assert_whole,
    fails,
    healthy,
    in_turn,
    resets,
    rig_of,
    saying,
    silent,
)
from tests.support.gateway import eventually
from tests.support.scripted import DONE, Scripted, chunk

GROQ = {"a": {"kind": "groq"}}
BATCH = {"class": "batch"}
UNHEARD_OF = fails(400, "Sprocket count out of range.", code="sprockets")
UNSUPPORTED = fails(400, "This is not supported.")
UNDEPLOYED = "Endpoint projects/123456789012/locations/us-east5/endpoints/42 has no deployed model."


async def vertex_undeployed(call):
    error = {"code": 400, "message": UNDEPLOYED, "status": "FAILED_PRECONDITION"}
    await call.reply([{"error": error}], 400)


def fails_if(condition, script):
    return lambda call: (script if condition(call.body) else healthy)(call)


@pytest.mark.parametrize(
    ("script", "kind", "logged"),
    [
        (
            fails(400, "Acme's spend alert.", code="blocked_api_access"),
            "groq",
            "blocked_api_access",
        ),
        (fails(400, "Acme.", code="organization_restricted"), "groq", "organization_restricted"),
        (fails(400, "Your credit balance is too low, Acme."), "openai", "operator acts (400)"),
        (fails(402, "Pay up, Acme."), "openai", "operator acts (402)"),
        (fails(429, "Acme.", code="insufficient_quota"), "openai", "insufficient_quota"),
        (vertex_undeployed, "tpu", "FAILED_PRECONDITION"),
    ],
)
async def test_a_blocked_account_rests_and_only_the_operator_hears_why(
    caplog, script, kind, logged
):
    async with rig_of(script, healthy, backends={"a": {"kind": kind}}) as rig:
        for _ in range(3):
            assert_whole(await rig.ask(), "b")
        assert (len(rig.a.calls), rig.state("a")) == (1, "open")
        assert logged in caplog.text

        alone = await rig.ask(routing={"only": ["a"]})
        assert alone.status in (502, 503)
        assert not any(it in str(alone.error) for it in ("Acme", "123456789012", "blocked_api"))

        rig.a.script = healthy
        assert_whole(await rig.ask(routing={"only": ["a"]}), "a")


async def test_a_quota_that_says_when_it_is_back_is_a_rate_limit():
    async with rig_of(fails(429, headers={"retry-after": 30}, code="insufficient_quota")) as rig:
        assert_refused(await rig.ask(), 429, "backend_busy")
        assert rig.state("a") == "resting"


async def test_a_caller_whose_words_are_quoted_cannot_block_a_backend():
    quoting = fails(400, "Bad value: your account has been suspended, blocked_api_access")
    async with rig_of(quoting) as rig:
        assert_refused(await rig.ask(), 400, "backend_rejected")
        assert rig.state("a") == "up"


@pytest.mark.parametrize("prompt", ["Mind your context window", "That is not supported"])
async def test_a_quoted_prompt_does_not_change_what_an_error_means(prompt):
    quoting = fails(400, str([{"msg": "Field required", "input": {"content": prompt}}]))
    async with rig_of(quoting, quoting, quoting) as rig:
        assert_refused(await rig.ask(messages=saying(prompt)), 400, "backend_rejected")
        assert rig.c.calls == []


async def test_an_error_about_a_field_named_input_is_passed_on_whole():
    message = "Invalid 'input': array length must be 2048 or less."
    async with rig_of(fails(400, message)) as rig:
        assert (await rig.ask()).error["message"].endswith(message)


async def test_a_rejection_that_is_passed_on_names_no_project():
    async with rig_of(
        fails(400, f"{UNDEPLOYED} project_number:123456789012 ops@acme.example")
    ) as rig:
        message = (await rig.ask()).error["message"]
        assert "no deployed model" in message
        assert "123456789012" not in message
        assert "acme" not in message


@pytest.mark.parametrize(
    "error", [{"code": "output_parse_failed"}, {"code": "new_code", "failed_generation": "Secret"}]
)
async def test_output_that_a_backend_cannot_parse_is_nobodys_fault(error):
    async with rig_of(fails(400, "Secret", **error), healthy, backends=GROQ) as rig:
        for _ in range(12):
            assert_whole(await rig.ask(), "b")
        assert len(rig.a.calls) == 12
        alone = await rig.ask(routing={"only": ["a"]})
        assert_refused(alone, 400, "output_parse_failed")
        assert "Secret" not in alone.error["message"]


async def test_a_limit_of_one_server_sends_only_those_requests_elsewhere(caplog):
    script = fails_if(lambda body: "many" in body["messages"][0]["content"], UNHEARD_OF)
    async with rig_of(script, healthy) as rig:
        for _ in range(3):
            for _ in range(6):
                assert_whole(await rig.ask(messages=saying("Too many")), "b")
            assert_whole(await rig.ask(), "a")
    assert caplog.text.count("with code sprockets to a request that backend b then served") == 1


async def test_a_request_that_is_bad_everywhere_costs_two_calls_and_benches_nobody():
    async with rig_of(UNHEARD_OF, fails(400), fails(400)) as rig:
        for count in range(1, 16):
            answer = await rig.ask()
            assert_refused(answer, 400, "backend_rejected")
            assert "Sprocket" in answer.error["message"]
            assert sum(len(it.calls) for it in rig.upstreams.values()) == 2 * count
        assert {rig.state(name) for name in "abc"} == {"up"}


@pytest.mark.parametrize(("routing", "calls"), [({}, (1, 1)), ({"only": ["a"]}, (2, 0))])
async def test_a_replica_gives_the_second_opinion_if_no_other_backend_can(routing, calls):
    async with Scripted(UNHEARD_OF) as pool:
        urls = [f"http://127.0.0.1:{pool.port}/{n}/v1" for n in range(3)]
        async with rig_of(silent, UNHEARD_OF, backends={"a": {"url": urls}}) as rig:
            assert_refused(await rig.ask(routing=routing), 400, "backend_rejected")
            assert (len(pool.calls), len(rig.b.calls)) == calls


async def test_no_caller_sees_the_400_of_one_broken_replica():
    async with (
        Scripted() as sound,
        Scripted(UNHEARD_OF) as broken,
        rig_of(silent, backends={"a": {"url": [broken.url, sound.url]}}) as rig,
    ):
        while len(broken.calls) < 3:
            assert (await rig.ask()).status == 200


@pytest.mark.parametrize("stream", [True, False])
async def test_a_bad_request_does_not_wait_out_a_silent_second_backend(monkeypatch, stream):
    limit = "_CHECK_FIRST_TOKEN_S" if stream else "_CHECK_WHOLE_ANSWER_S"
    monkeypatch.setattr(f"router.dispatch.retry.{limit}", 0.05)
    async with rig_of(UNHEARD_OF, silent, healthy) as rig:
        assert_refused(await rig.ask(stream=stream), 400, "backend_rejected")
        assert (rig.c.calls, rig.state("b")) == ([], "up")


async def test_hidden_reasoning_shows_that_the_second_backend_is_not_silent(monkeypatch):
    async def thinks(call):
        await call.start()
        await call.send(chunk({"reasoning": "Hm"}))
        await asyncio.sleep(1.2)
        await call.send(chunk(TEXT), FINISH, DONE)

    monkeypatch.setattr("router.dispatch.retry._CHECK_FIRST_TOKEN_S", 1)
    async with rig_of(UNHEARD_OF, thinks) as rig:
        assert_whole(await rig.ask(include_reasoning=False), "b")


async def test_a_fallback_is_asked_once_a_backend_has_been_rejecting_everything(caplog):
    models = {"chat": {"backends": ["a"], "fallbacks": ["other"]}, "other": {"backends": ["b"]}}
    async with rig_of(UNHEARD_OF, healthy, models=models) as rig:
        assert [(await rig.ask()).status for _ in range(14)] == [400] * 4 + [200] * 10
        assert rig.state("a") in ("open", "half_open")
        assert "has served none of its last few requests" in caplog.text


async def test_a_bad_request_does_not_queue_for_its_second_opinion():
    async with rig_of(UNHEARD_OF, silent, backends={"b": {"max_in_flight": 1}}) as rig:
        await rig.begin(routing={"only": ["b"]})
        await eventually(lambda: rig.b.calls)
        assert_refused(await rig.ask(), 400, "backend_rejected")


@pytest.mark.parametrize("rejection", [UNHEARD_OF, UNSUPPORTED])
async def test_a_backend_that_rejects_all_that_another_serves_leaves_rotation(rejection):
    async with rig_of(rejection, healthy) as rig:
        for _ in range(10):
            assert_whole(await rig.ask(), "b")
        assert rig.state("a") in ("open", "half_open")


async def test_a_feature_that_one_backend_or_all_lack_benches_nobody():
    a = fails_if(lambda body: "seed" in body or "stop" in body, UNSUPPORTED)
    async with rig_of(a, fails_if(lambda body: "stop" in body, UNSUPPORTED)) as rig:
        assert_whole(await rig.ask(), "a")
        for _ in range(12):
            assert_whole(await rig.ask(seed=1), "b")
            assert_refused(await rig.ask(stop="."), 400, "no_backend_can_serve")
        assert sum("seed" in call.body for call in rig.a.calls) == 10
        assert rig.state("a") == rig.state("b") == "up"


async def test_two_backends_that_reject_everything_do_not_hide_a_third():
    async with rig_of(UNHEARD_OF, UNHEARD_OF, healthy) as rig:
        await rig.ask()
        for _ in range(5):
            assert_whole(await rig.ask(), "c")


async def test_a_rejection_stands_without_a_second_opinion_unless_the_last_one_was_wrong():
    busy = fails(503, headers={"retry-after": 30})
    async with rig_of(UNHEARD_OF, busy) as rig:
        assert_refused(await rig.ask(), 400, "backend_rejected")
    async with rig_of(UNHEARD_OF, in_turn(healthy, busy)) as rig:
        assert_whole(await rig.ask(), "b")
        assert_refused(await rig.ask(), 503, "backend_busy")
        assert_refused(await rig.ask(), 503, "no_backend_available")


async def test_with_no_second_opinion_other_requests_can_show_a_rejection_to_be_wrong(monkeypatch):
    monkeypatch.setattr("router.fleet.health._WORKING_FOR_S", 60)
    monkeypatch.setattr("router.dispatch.failures._EVIDENCE_WAIT_S", 5)
    capped = {"b": {"spend_usd": {"day": 0.1}}}
    async with rig_of(in_turn(healthy, UNHEARD_OF), healthy, backends=capped) as rig:
        assert_whole(await rig.ask(), "a")
        too_dear_for_b = asyncio.create_task(rig.ask(max_tokens=100_000))
        await eventually(lambda: len(rig.a.calls) == 2)
        assert_whole(await rig.ask(max_tokens=10), "b")
        assert_refused(await too_dear_for_b, 429, "spend_cap_reached")


async def test_a_backend_that_failed_first_can_still_give_the_second_opinion():
    async with rig_of(in_turn(fails(500), healthy), UNHEARD_OF) as rig:
        assert_whole(await rig.ask(), "a")


@pytest.mark.parametrize(
    "message", ["This model's maximum context length is 256 tokens.", "Over the context window."]
)
async def test_an_error_outranks_the_listed_context(message):
    scripts = fails(400, message), healthy
    async with rig_of(*(Scripted(it, max_model_len=131_072) for it in scripts)) as rig:
        assert_whole(await rig.ask(), "b")


@pytest.mark.parametrize("is_warm", [True, False])
async def test_failures_that_follow_one_sort_of_request_bench_nobody(caplog, is_warm):
    script = fails_if(lambda body: body.get("logprobs") and "top_logprobs" not in body, fails(500))
    async with rig_of(script, healthy, backends={"a": {"kind": "tpu"}}) as rig:
        if is_warm:
            assert_whole(await rig.ask(logprobs=True, top_logprobs=1), "a")
            assert_whole(await rig.ask(logprobs=False), "a")
        for _ in range(8):
            assert_whole(await rig.ask(logprobs=True), "b")
        if is_warm:
            assert (len(rig.a.calls), rig.state("a")) == (7, "up")
            assert "Backend a keeps failing requests with logprobs: it answered 500." in caplog.text
        assert_whole(await rig.ask(), "a")
        assert_whole(await rig.ask(logprobs=True, top_logprobs=1), "a")
        calls = len(rig.a.calls)
        assert_whole(await rig.ask(logprobs=True), "b")
        assert len(rig.a.calls) == calls

        rig.a.script = healthy
        assert_whole(await rig.ask(logprobs=True, routing={"only": ["a"]}), "a")
        assert_whole(await rig.ask(logprobs=True), "a")


async def test_an_old_failure_costs_later_requests_no_work(monkeypatch):
    monkeypatch.setattr("router.fleet.health._FAILING_FOR_S", 0)
    monkeypatch.setattr("router.fleet.health._MAX_PAUSE_S", 0)
    async with rig_of(in_turn(fails(500), healthy), healthy) as rig:
        assert_whole(await rig.ask(seed=1), "b")
        monkeypatch.delattr("router.dispatch.retry.RetryState.update_exclusions")
        assert (await rig.ask()).status == 200


@pytest.mark.parametrize("scripts", [[healthy, fails(500)], [fails(500)]])
async def test_a_backend_that_serves_no_other_sort_has_its_breaker_opened(scripts):
    async with rig_of(in_turn(*scripts), healthy) as rig:
        for _ in range(6):
            await rig.ask(seed=1)
        assert rig.state("a") in ("open", "half_open")


@pytest.mark.parametrize("failure", [fails(429, headers={"retry-after": 0.3}), fails(500), resets])
async def test_a_request_with_slack_tries_the_cheap_backend_again(failure):
    async with rig_of(in_turn(failure, healthy), healthy) as rig:
        assert_whole(await rig.ask(routing=BATCH), "a")
        assert rig.b.calls == []


async def test_a_second_failure_sends_it_to_the_dearer_backend():
    async with rig_of(fails(500), healthy) as rig:
        assert_whole(await rig.ask(routing=BATCH), "b")
        assert len(rig.a.calls) == 2


async def test_new_requests_with_slack_wait_for_a_resting_backend_and_others_do_not():
    async with rig_of(in_turn(fails(429, headers={"retry-after": 20}), healthy), healthy) as rig:
        assert_whole(await rig.ask(), "b")
        assert_whole(await rig.ask(routing=BATCH | {"latency_ms": 15_000}), "b")
        waiting = asyncio.create_task(rig.ask(routing=BATCH))
        await eventually(lambda: rig.metric("held_requests") == 1)
        assert len(rig.b.calls) == 2
        waiting.cancel()


@pytest.mark.parametrize(
    ("limits", "reasons"),
    [
        ({"only": ["a"]}, "a: is in `ignore`"),
        ({"ignore": ["b"]}, "a: is in `ignore`"),
        ({"ignore": ["a", "b"]}, "this key may use none"),
    ],
)
async def test_an_error_names_no_backend_that_the_key_may_not_use(limits, reasons):
    async with rig_of(healthy, healthy, keys={"web": {"key": "k" * 32, **limits}}) as rig:
        answer = await rig.ask({"authorization": f"Bearer {'k' * 32}"}, routing={"ignore": ["a"]})
        assert answer.error["message"] == f"No backend can serve this request: {reasons}."
