import asyncio
import json
import os
import re
import shutil
import signal
import socket
import sys
import time
from contextlib import asynccontextmanager
from itertools import combinations, pairwise, takewhile
from operator import eq
from pathlib import Path

import pytest

from backends.sim.fleet import GPU, GROQ, TPU
from backends.sim.wire import SimServer, backends_config
from router.lab.errors import LabError
from router.lab.loadtest import LoadTarget, run_load, summarize
from router.lab.loadtest.prompts import make_prompt
from router.lab.loadtest.summary import percentiles
from router.lab.loadtest.target import TargetServer
from router.lab.loadtest.thresholds import parse_threshold
from router.lab.workload import BLOCK_TOKENS, Arrival
from router.policy.budget import BUILT_IN_CLASSES, Budget
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import DONE, Scripted

BATCH = BUILT_IN_CLASSES["batch"]
STREAM = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: text/event-stream\r\n"
ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
TOKEN = b'data: {"choices":[{"delta":{"content":"hi"}}]}\n\n'
FINISH = b'data: {"choices":[{"delta":{},"finish_reason":"length"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":5,"cost":0.25}}\n\n'


def whole(status, document):
    body = json.dumps(document).encode()
    head = f"HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


@asynccontextmanager
async def scripted(*steps, models=("chat", "chat:voice")):
    """A server that answers each completion with these bytes, and sleeps for each number."""

    async def script(call):
        for step in steps:
            call.writer.write(step) if isinstance(step, bytes) else await asyncio.sleep(step)
        call.close()

    async with Scripted(script) as server:
        server.pages["/models"] = {"data": [{"id": name} for name in models]}
        yield server.url


async def one(*steps, budget=BATCH, streamed=True, **settings):
    async with scripted(*steps) as url:
        arrival = Arrival(0, 10, 5, streamed=streamed, budget=budget)
        return (await run_load([arrival], LoadTarget(url, **settings))).results[0]


def turn(conversation, input_tokens, blocks=(), think_s=0.0, *, at_s=0.0, budget=BATCH):
    return Arrival(at_s, input_tokens, 20, blocks, True, budget, conversation, think_s)


async def messages_sent(workload):
    """Each request's messages, in workload order. Their sizes must differ."""
    async with Scripted() as server:
        await run_load(workload, LoadTarget(server.url))
    assert {name for call in server.calls for name in call.headers if name[:2] == "x-"} == {
        "x-latency-class",
        "x-latency-budget-ms",
    }
    sent = [call.body["messages"] for call in server.calls]
    by_bytes = {sum(len(it["content"]) for it in messages): messages for messages in sent}
    return [by_bytes[4 * arrival.input_tokens] for arrival in workload]


def roles(messages):
    return " ".join(message["role"] for message in messages)


def shared_length(one, other):
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def shared_blocks(one, other):
    """In the JSON, which is what the gateway hashes."""
    return shared_length(json.dumps(one), json.dumps(other)) // (4 * BLOCK_TOKENS)


async def start(*arguments):
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "router", "loadtest", *map(str, arguments)),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )


async def finish(process):
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


@pytest.mark.parametrize("backend", [GPU, TPU, GROQ], ids=lambda backend: backend.name)
async def test_every_kind_of_server_takes_the_requests_and_the_counts_agree(backend):
    workload = [Arrival(i / 100, 600, 5 + i, streamed=i % 2 == 0, budget=BATCH) for i in range(6)]
    async with SimServer(backend) as server:
        server.set_speed(50)
        run = await run_load(workload, LoadTarget(server.url, api_key=server.api_key))
    total = summarize(run).total
    assert [result.arrival for result in run.results] == workload
    assert [result.output_tokens for result in run.results] == [5, 6, 7, 8, 9, 10]
    assert [result.ttft_s is None for result in run.results] == [False, True] * 3
    assert total.met == 6
    assert total.input_tokens == server.stats.input_tokens == pytest.approx(3600, rel=0.05)


async def test_several_urls_take_turns_and_budgets_travel_in_headers():
    budget = Budget("voice", ttft_s=0.6, tpot_s=0.0125, max_cost_usd=0)
    async with SimServer(GPU) as first, SimServer(GPU) as second:
        target = LoadTarget(
            [first.url, second.root_url], extra_body={"stream_options": None, "seed": 1}
        )
        run = await run_load([Arrival(0, 10, 1, budget=budget)] * 4, target)
    assert set(summarize(run).backends) == {first.url, second.url}
    assert first.stats.requests == second.stats.requests == 2
    assert {name: value for name, value in first.last_headers.items() if name[:2] == "x-"} == {
        "x-latency-class": "voice",
        "x-ttft-budget-ms": "600",
        "x-tpot-budget-ms": "12.5",
        "x-max-cost-usd": "0",
    }
    assert set(first.last_body) == {"model", "messages", "max_completion_tokens", "stream", "seed"}


async def test_through_the_gateway_the_backend_and_the_bill_are_its_own():
    budget = Budget("voice", ttft_s=30, tpot_s=1.2345, max_cost_usd=0.5)
    workload = [Arrival(0, 100, 8, streamed=streamed, budget=budget) for streamed in (True, False)]
    async with SimServer(GROQ) as groq, gateway_for(backends_config({"groq": groq})) as gateway:
        summary = summarize(await run_load(workload, LoadTarget(gateway.url)))
    assert summary.backends["groq"].met == 2
    assert summary.total.cost_usd == pytest.approx(GROQ.price.cost_usd(groq.stats.input_tokens, 16))


async def test_the_gateways_headers_and_cost_are_kept_and_a_role_is_no_token():
    head = STREAM + b"x-router-backend: groq\r\nx-router-predicted-ttft-ms: 250\r\n\r\n"
    budget = Budget("custom", ttft_s=0.04)
    result = await one(head, ROLE, 0.05, TOKEN, TOKEN, FINISH, USAGE, USAGE, DONE, budget=budget)
    assert (result.backend, result.predicted_ttft_s, result.cost_usd) == ("groq", 0.25, 0.25)
    assert (result.input_tokens, result.output_tokens, result.estimated) == (9, 5, False)
    assert (result.error, result.met) == (None, False)


async def test_with_no_usage_tokens_are_counted_from_the_chunks():
    result = await one(STREAM, b"\r\n: ping\n\n", ROLE, TOKEN, TOKEN, FINISH)
    assert (result.output_tokens, result.estimated, result.met) == (2, True, True)


@pytest.mark.parametrize(
    ("tail", "error"),
    [
        ([b""], "cut_off"),
        ([DONE], "cut_off"),
        ([FINISH.replace(b"length", b"abort"), DONE], "cut_off"),
        ([b'data: {"error":{"message":"died","code":500}}\n\n', DONE], "error_event"),
        ([b"event: error\ndata: died\n\n"], "error_event"),
        ([b'data: {"x_groq":{"error":"over capacity"}}\n\n', FINISH, DONE], "error_event"),
        ([b"data: <html>\n\n"], "malformed"),
    ],
)
async def test_a_stream_that_does_not_end_well_is_a_miss(tail, error):
    result = await one(STREAM, b"\r\n", TOKEN, *tail)
    assert (result.error, result.met) == (error, False)


@pytest.mark.parametrize(
    ("reply", "streamed", "error"),
    [
        (b"", True, "no_answer"),
        (whole(200, {"choices": []}), True, "not_streamed"),
        (whole(200, {"choices": []}), False, "malformed"),
        (whole(200, {"choices": [{"finish_reason": "stop"}]})[:-4], False, "cut_off"),
        (whole(503, {"error": {"code": "overloaded", "message": ""}}), True, "http_503_overloaded"),
    ],
)
async def test_other_failures_have_their_own_codes(reply, streamed, error):
    assert (await one(reply, streamed=streamed)).error == error


async def test_a_silent_server_times_out():
    assert (await one(STREAM, b"\r\n", TOKEN, 60, timeout_s=0.05)).error == "timeout"


@pytest.mark.parametrize(
    "given",
    [
        {"api_key": "sk-secret"},
        {"headers": {"Authorization": "Bearer sk-secret"}},
        {"headers": {"api-key": "sk-secret", "x-team": "banned"}},
    ],
)
async def test_a_key_that_the_server_echoes_is_not_reported(given):
    result = await one(whole(403, {"error": "sk-secret is banned"}), **given)
    assert result.error_message == "[key] is banned"


async def test_sending_does_not_wait_for_answers():
    stop = asyncio.Event()
    async with scripted(60) as url:
        run = await run_load(
            [Arrival(index / 1000, 10, 5) for index in range(50)],
            LoadTarget(url),
            on_progress=lambda run: run.in_flight == 50 and stop.set(),
            stop=stop,
        )
    assert (run.peak_in_flight, run.results) == (50, [])


async def test_a_turn_repeats_the_messages_before_it_and_shares_only_its_system_prompt():
    first, other, second, third = await messages_sent(
        [
            turn(1, 1100, (1, 2)),
            turn(2, 1200, (1, 3)),
            turn(1, 1600, (1, 2, 4)),
            turn(1, 1610, (1, 2, 4)),
        ]
    )
    assert roles(third) == "system user assistant user assistant user"
    assert (third[:2], third[:4]) == (first, second)
    assert len(second[2]["content"]) == 4 * 20
    assert other[0] == first[0]
    assert shared_blocks(first, other) == 1


async def test_compactions_forks_and_returns_share_what_their_blocks_say():
    workload = [
        turn(1, 1100, (1, 2)),
        turn(1, 2100, (1, 2, 3, 4)),
        turn(1, 1600, (1, 5, 6)),
        turn(1, 2600, (1, 2, 3, 4, 7)),
        turn(2, 2200, (1, 2, 3, 8)),
        turn(1, 1024, (9, 2)),
        turn(3, 1),
    ]
    sent = await messages_sent(workload)
    for one, other in combinations(range(len(workload)), 2):
        blocks = [workload[one].prefix_blocks, workload[other].prefix_blocks]
        assert shared_blocks(sent[one], sent[other]) == shared_length(*blocks)
    for messages in sent:
        assert re.fullmatch("(system )?(user assistant )*user", roles(messages))


@pytest.mark.parametrize("ending", [FINISH, b""], ids=["answered", "failed"])
async def test_a_later_turn_waits_for_the_answer_and_its_budget_runs_from_then(ending):
    budget = Budget("custom", latency_s=0.55)
    workload = [turn(1, 10, think_s=None), turn(2, 10, think_s=None, at_s=0.01)]
    workload += [turn(1, 50, think_s=0.5, at_s=900, budget=budget)]
    async with scripted(STREAM, b"\r\n", 0.1, TOKEN, ending) as url:
        run = await run_load(workload, LoadTarget(url))
    first, other, second = run.results
    assert (other.arrival.at_s, run.peak_in_flight) == (0.01, 2)
    assert second.arrival.at_s == pytest.approx(first.latency_s + 0.5)
    assert run.duration_s >= second.arrival.at_s + 0.1
    assert second.met == bool(ending)


async def test_a_conversation_ends_when_the_time_is_up():
    workload = [turn(1, 10), turn(1, 50), turn(1, 90, think_s=60), turn(1, 130)]
    async with Scripted() as server:
        run = await run_load(workload, LoadTarget(server.url), until_s=30)
    assert (len(run.results), run.unsent, run.stopped_early) == (2, 2, False)


async def test_the_cached_share_is_of_the_servers_that_report_it():
    workload = [turn(1, 2048, (1, 2, 3, 4)), turn(1, 2100, (1, 2, 3, 4)), turn(2, 5000)]
    async with SimServer(GPU) as engine, Scripted() as silent:
        engine.set_speed(50)
        target = LoadTarget([engine.url, silent.url], pick_url=lambda it: it.conversation - 1)
        summary = summarize(await run_load(workload, target))
        again = summarize(await run_load(workload, target))
    assert summary.backends[silent.url].cached_share is None
    assert summary.backends[engine.url].cached_share == pytest.approx(2048 / 4148)
    assert summary.total.cached_share == again.total.cached_share == pytest.approx(2048 / 4148)


async def test_a_generator_that_falls_behind_counts_the_delay_and_says_so():
    async with scripted(STREAM, b"\r\n", TOKEN, FINISH) as url:
        target = LoadTarget(url, edit_body=lambda body, arrival: time.sleep(0.1))
        run = await run_load([Arrival(0, 10, 5)], target)
    assert run.results[0].ttft_s >= run.results[0].send_lag_s >= 0.1
    assert not summarize(run).generator.kept_up


async def test_a_server_that_cannot_be_used_is_found_out_before_the_run():
    async with scripted(models=("a", "b")) as url:
        with pytest.raises(LabError, match=r"\['a', 'b'\]. Pick one with --model"):
            await run_load([], LoadTarget(url))
    async with SimServer(GROQ) as server:
        with pytest.raises(LabError, match="--api-key"):
            await run_load([], LoadTarget(server.url))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(LabError, match="connection refused"):
            await run_load([], LoadTarget(f"127.0.0.1:{unheard.getsockname()[1]}"))


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("localhost:8000", "/v1/chat/completions"),
        ("http://localhost/openai/v1/", "/openai/v1/chat/completions"),
        ("http://localhost/team", "/team/v1/chat/completions"),
        ("http://localhost/v1beta/openai", "/v1beta/openai/chat/completions"),
        ("http://localhost/a/chat/completions?version=2", "/a/chat/completions?version=2"),
    ],
)
def test_a_url_may_be_given_at_any_depth(url, path):
    assert TargetServer(url).chat_path == path


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "me:hunter2@localhost"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(LabError, match="--url") as caught:
        TargetServer(url)
    assert "hunter2" not in str(caught.value)


def test_prompts_have_four_bytes_a_token_and_share_only_their_blocks():
    def shared(one, other):
        return next(place for place in range(len(one)) if one[place] != other[place])

    prompt = make_prompt(Arrival(0, 1100, 1, (1, 2)), 0, "run")
    assert len(prompt.encode()) == 4400
    assert 2048 <= shared(prompt, make_prompt(Arrival(0, 1100, 1, (1, 3)), 1, "run")) < 2080
    assert 4096 <= shared(prompt, make_prompt(Arrival(0, 1100, 1, (1, 2)), 1, "run")) < 4128
    assert shared(prompt, make_prompt(Arrival(0, 1100, 1, (1, 2)), 0, "next run")) < 32
    assert len(make_prompt(Arrival(0, 3, 1, (1, 2)), 0, "run")) == 12


def test_percentiles_are_by_nearest_rank():
    found = percentiles([None, *range(200, 0, -1)])
    assert (found.p50, found.p90, found.p99, found.max) == (100, 180, 198, 200)
    assert percentiles([None]) is None


def test_thresholds_take_units():
    texts = ("met=99.9%", "failed=0", "ttft_p99=800ms", "latency_max = 1.5 s")
    assert [parse_threshold("max", text).limit for text in texts] == [0.999, 0, 0.8, 1.5]
    for text in ("met=99", "ttft_p99=800", "speed=1", "met"):
        with pytest.raises(LabError, match="write"):
            parse_threshold("max", text)


async def test_the_command_replays_a_trace_and_reports_three_ways(tmp_path):
    trace, page = tmp_path / "trace.csv", tmp_path / "report.html"
    trace.write_text("time_s,isl,osl,class\n0,9000,40,batch\n1,20,4,batch\n900,20,4,batch\n")
    async with SimServer(GPU) as server:
        server.set_speed(50)
        options = ("--url", server.url, "--trace", trace, "--speed", 10, "--duration", 1)
        options += ("--max-input-tokens", 100, "--min", "met=100%")
        code, out, _ = await finish(await start(*options, "--json", "--out", page))
        failing_code, table, _ = await finish(await start(*options, "--max", "ttft_p50=0ms"))
    document = json.loads(out)
    assert (code, document["version"], document["summary"]["total"]["output_tokens"]) == (0, 1, 44)
    assert [row["time_s"] for row in document["results"]] == [0, 0.1]
    assert document["results"][0]["input_tokens"] < 120
    assert page.read_text().count("<svg") == 7
    assert failing_code == 1
    assert "FAILED" in table
    assert table.startswith("Failed: ")


async def test_the_command_sends_conversations_through_the_gateway():
    async with SimServer(GPU) as gpu, gateway_for(backends_config({"gpu": gpu})) as gateway:
        gpu.set_speed(200)
        options = ("--url", gateway.url, "--conversations", 0.1, "--speed", 100, "--first", 4)
        code, out, _ = await finish(await start(*options, "--json"))
        _, table, _ = await finish(await start(*options))
    document = json.loads(out)
    turns = [row for row in document["results"] if row["conversation"] == 0]
    assert (code, document["unsent"], turns[0]["cached_tokens"]) == (0, 0, 0)
    assert len(turns) > 1
    for before, after in pairwise(turns):
        assert after["time_s"] > before["time_s"] + before["latency_s"]
        assert after["cached_tokens"] > before["input_tokens"] - BLOCK_TOKENS
    assert document["summary"]["total"]["cached_share"] == pytest.approx(
        gpu.stats.cached_tokens / gpu.stats.input_tokens
    )
    assert "Cached" in table


async def test_the_command_gives_up_on_a_server_that_refuses_everything():
    async with scripted(whole(404, {"error": {"message": "No such model"}})) as url:
        code, out, _ = await finish(await start("--url", url, "--rate", 50, "--duration", 600))
    assert code == 1
    assert "No such model" in out


async def test_an_interrupted_command_still_reports():
    async with SimServer(GPU) as server:
        server.set_speed(50)
        process = await start("--url", server.url, "--rate", 20, "--duration", 600, "--json")
        await eventually(lambda: server.stats.completed >= 5, within_s=90)
        process.send_signal(signal.SIGINT)
        code, out, err = await finish(process)
    assert code == 130
    assert json.loads(out)["summary"]["total"]["requests"] > 0
    assert "was stopped" in err


@pytest.mark.parametrize(
    ("options", "name"),
    [(("--trace", "a.csv"), "a trace"), (("--conversations", 1), "--conversations")],
)
async def test_the_command_refuses_options_that_contradict_each_other(options, name):
    code, out, err = await finish(await start("--url", "", *options, "--rate", 5))
    assert (code, out) == (2, "")
    assert f"--rate does not apply to {name}" in err


@pytest.mark.skipif(not shutil.which("k6"), reason="k6 is not installed")
@pytest.mark.parametrize(("budget_ms", "exit_code"), [(5000, 0), (1, 99)])
async def test_the_k6_script_passes_or_fails_by_its_budget(budget_ms, exit_code):
    async with SimServer(GPU) as server:
        server.set_speed(20)
        settings = {"URL": server.url, "MODEL": server.options.model, "BUDGET_MS": str(budget_ms)}
        settings |= {"RATE": "4", "DURATION": "1s", "K6_AUTO_EXTENSION_RESOLUTION": "false"}
        process = await asyncio.create_subprocess_exec(
            *("k6", "run", "--no-usage-report", "--address", "127.0.0.1:0", "benchmarks/k6.js"),
            cwd=Path(__file__).parents[2],
            env=os.environ | settings,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        code, out, err = await finish(process)
    assert code == exit_code, out + err
    assert server.stats.completed >= 3
