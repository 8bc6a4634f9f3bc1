import asyncio
import re
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import HELLO, eventually, gateway_for
from tests.support.prometheus import needs_prometheus
from tests.support.scripted import DONE, Scripted, chunk, completion

METERED = {"input": 1, "output": 2}
# Ten tokens in and three out, at that price.
ANSWER_USD = 16e-6
QUOTA = {"x-ratelimit-limit-tokens": "6000", "x-ratelimit-remaining-tokens": "1000"}


async def series_of(served):
    families = text_string_to_metric_families((await served.http.get("/metrics")).text)
    return {(it.name, *sorted(it.labels.items())) for family in families for it in family.samples}


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_is_counted_once(stream):
    async with Scripted() as up, gateway_for({"paid": up.config(price=METERED)}) as served:
        await served.chat(stream=stream)
        route = {"model": "chat", "backend": "paid"}

        assert await served.metric("router_requests_total", result="met", **route) == 1
        assert await served.metric("router_requests_total") == 1
        assert await served.metric("router_tokens_total", type="input", **route) == 10
        assert await served.metric("router_tokens_total", type="output", **route) == 3
        assert await served.metric("router_cost_usd_total", **route) == pytest.approx(ANSWER_USD)
        assert await served.metric("router_budget_total", **{"class": "standard"}) == 1
        assert await served.metric("router_decisions_total", **route) == 1
        assert await served.metric("router_in_flight_requests") == 0
        for name in ("request_duration_seconds", "output_tokens_per_second"):
            assert await served.metric(f"router_{name}_count", **route) == 1
        for name in ("time_to_first_token_seconds", "time_per_output_token_seconds"):
            assert await served.metric(f"router_{name}_count", **route) == stream
        assert await served.metric("router_prediction_error_ratio_count", of="latency") == 1
        assert await served.metric("router_gateway_delay_seconds_count") == 1


@pytest.mark.parametrize(("reported", "counted"), [(7, 7), (1, 2)])
async def test_output_rises_during_a_stream_and_never_falls(reported, counted):
    may_end = asyncio.Event()

    async def script(call):
        await call.start()
        await call.send(chunk("one"), chunk(" two"))
        await may_end.wait()
        usage = {"prompt_tokens": 10, "completion_tokens": reported}
        await call.send(chunk(None, "stop"), chunk(choices=[], usage=usage), DONE)
        await call.end()

    async def output_is(tokens):
        return await served.metric("router_tokens_total", type="output") == tokens

    async with Scripted(script) as up, gateway_for({"gpu": up.config()}) as served:
        reply = asyncio.create_task(served.chat(stream=True))
        await eventually(lambda: output_is(2))
        assert await served.metric("router_in_flight_requests", backend="gpu") == 1
        may_end.set()
        await reply
        assert await output_is(counted)


async def test_a_failover_is_counted_on_both_backends():
    async with (
        Scripted(lambda call: call.reply({"error": "no"}, 500)) as broken,
        Scripted() as paid,
        gateway_for({"gpu": broken.config(), "paid": paid.config(price=METERED)}) as served,
    ):
        await served.chat(provider={"order": ["gpu", "paid"]})

        assert await served.metric("router_attempts_total", backend="gpu", status="failed") == 1
        assert await served.metric("router_backend_errors_total", backend="gpu") == 1
        assert await served.metric("router_failovers_total", backend="paid") == 1
        assert await served.metric("router_tokens_total", backend="gpu") == 0
        assert await served.metric("router_requests_total", backend="paid") == 1


@pytest.mark.parametrize("result", ["won", "lost"])
async def test_a_hedge_is_counted_with_its_cost(result):
    async def race():
        hedged = asyncio.Event()

        async def first(call):
            await hedged.wait()
            await (call.hang() if result == "won" else call.answer())

        async def second(call):
            hedged.set()
            await (call.answer() if result == "won" else call.hang())

        async with (
            Scripted(first) as gpu,
            Scripted(second) as groq,
            gateway_for({"gpu": gpu.config(), "groq": groq.config("groq")}) as served,
        ):
            reply = asyncio.create_task(served.chat(stream=True, routing={"ttft_ms": 1200}))
            try:
                await asyncio.wait_for(hedged.wait(), 2)
            except TimeoutError:
                # A loaded machine can miss the moment at which a hedge would still help.
                reply.cancel()
                return False
            await reply
            await eventually(lambda: served.metric("router_requests_total"))

            assert await served.metric("router_hedges_total", backend="groq", result=result) == 1
            assert await served.metric("router_hedges_total") == 1
            assert await served.metric("router_decisions_total", reason="hedge") == 1
            assert await served.metric("router_failovers_total") == 0
            assert await served.metric("router_tokens_total", type="output") == 3
            hedge_usd = await served.metric("router_hedge_cost_usd_total", backend="groq")
            assert hedge_usd == await served.metric("router_cost_usd_total") > 0
            return True

    await eventually(race, within_s=60)


async def test_a_continued_answer_adds_to_neither_backends_times():
    async def breaks(call):
        await call.start()
        await call.send(chunk("One"))
        call.close()

    async with (
        Scripted(breaks) as gpu,
        Scripted() as paid,
        gateway_for({"gpu": gpu.config(), "paid": paid.config(price=METERED)}) as served,
    ):
        await served.chat(model="chat:batch", stream=True, routing={"continuation": True})

        assert await served.metric("router_failovers_total", role="continuation") == 1
        assert await served.metric("router_requests_total", backend="paid", result="met") == 1
        assert await served.metric("router_request_duration_seconds_count") == 0
        assert await served.metric("router_prediction_error_ratio_count") == 0


async def test_each_way_to_end_has_its_result():
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await served.chat({"x-latency-budget-ms": "0.001"})
        await served.chat(routing={"latency_ms": 0.001, "on_miss": "reject"})
        up.script = lambda call: call.hang()
        left = asyncio.create_task(served.chat({"x-latency-budget-ms": "60000"}))
        await eventually(lambda: len(up.calls) == 2)
        left.cancel()
        await eventually(lambda: served.metric("router_budget_total", result="cancelled"))

        for result in ("missed", "rejected", "cancelled"):
            labels = {"class": "custom", "result": result}
            assert await served.metric("router_budget_total", **labels) == 1
        assert await served.metric("router_decisions_total", backend="none") == 1
        assert await served.metric("router_request_duration_seconds_count") == 1


async def test_series_exist_before_traffic_and_callers_add_none():
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        before = await series_of(served)
        await served.chat({"x-request-id": "mine", "x-ttft-budget-ms": "9000"}, stream=True)
        await served.chat(model="chat:batch")
        for number in range(3):
            await served.chat(model=f"model-{number}")
            await served.chat({"x-latency-class": f"class-{number}"})

        # A team's series wait for its first request.
        added = {it for it in await series_of(served) - before if ("team", "none") not in it}
        assert {name for name, *_ in added} <= {"router_refused_requests_total"}
        assert len(added) <= 2
        assert await served.metric("router_refused_requests_total") == 6


async def test_savings_are_against_the_backend_predicted_fastest():
    async with (
        Scripted() as gpu,
        Scripted() as groq,
        gateway_for({"gpu": gpu.config(), "groq": groq.config("groq")}) as served,
    ):
        reply = await served.chat(model="chat:batch", max_tokens=400)

        assert reply.headers["x-router-backend"] == "gpu"
        assert await served.metric("router_saved_usd") == pytest.approx(ANSWER_USD)


async def test_rent_and_energy_run_up_with_time():
    async with Scripted() as up:
        backends = {"gpu": up.config(price={"hourly": 3600}, watts=700), "other": up.config()}
        async with gateway_for(backends) as served:
            usd_before = await eventually(lambda: served.metric("router_fixed_cost_usd_total"))
            joules = await served.metric("router_energy_joules_total")
            usd_after = await served.metric("router_fixed_cost_usd_total", backend="gpu")

    # At a dollar a second, the dollars are a clock.
    assert usd_before < joules / 700 < usd_after


async def test_a_blocked_loop_shows_as_lag():
    async def lagged():
        return await served.metric("router_event_loop_lag_seconds_sum") >= 0.15

    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        time.sleep(0.3)
        await eventually(lagged)


@pytest.fixture
async def exposition():
    """The text of /metrics with every optional series in it."""
    async with (
        Scripted() as gpu,
        Scripted(lambda call: call.reply(completion(), headers=QUOTA)) as groq,
    ):
        gpu.pages["/metrics"] = (
            b"vllm:num_requests_running 4\nvllm:num_requests_waiting 2\n"
            b"vllm:kv_cache_usage_perc 0.25\n"
            b"vllm:prefix_cache_queries_total 700\nvllm:prefix_cache_hits_total 600\n"
        )
        backends = {"gpu": gpu.config(watts=700), "groq": groq.config("groq")}
        models = {'a "quoted\\" mödel': {"backends": list(backends)}}
        async with gateway_for(backends, models=models) as served:
            body = {"model": next(iter(models)), "messages": HELLO, "routing": {"only": ["groq"]}}
            await served.chat(**body)
            await eventually(lambda: served.metric("router_engine_running_requests"))
            yield (await served.http.get("/metrics")).text


def test_what_backends_report_is_passed_on(exposition):
    families = text_string_to_metric_families(exposition)
    values = {sample.name: sample.value for family in families for sample in family.samples}

    assert values["router_engine_waiting_requests"] == 2
    assert values["router_engine_kv_usage_ratio"] == 0.25
    assert values["router_engine_cache_query_tokens_total"] == 700
    assert values["router_engine_cache_hit_tokens_total"] == 600
    assert 1000 <= values["router_quota_remaining"] <= values["router_quota_limit"] == 6000


def test_pace_buckets_resolve_both_fast_and_slow_backends(exposition):
    pattern = r'router_time_per_output_token_seconds_bucket\{.*le="([\d.]+)"'
    bounds = set(map(float, re.findall(pattern, exposition)))
    for pace_s in (0.002, 0.1):
        assert sum(pace_s / 2 <= bound <= pace_s * 2 for bound in bounds) >= 4


def test_the_docs_list_every_metric_with_its_type(exposition):
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    documented = set(re.findall(r"^\| `(router_\w+)` \| (\w+) \|", page, re.MULTILINE))

    assert set(re.findall(r"^# TYPE (router_\w+) (\w+)", exposition, re.MULTILINE)) <= documented


@needs_prometheus
def test_promtool_finds_nothing_wrong(exposition):
    command = ["promtool", "check", "metrics"]
    checked = subprocess.run(command, input=exposition, capture_output=True, text=True)

    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
