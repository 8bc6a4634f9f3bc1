import asyncio
import json
from dataclasses import replace
from math import inf
from random import Random
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from backends.sim import profiles
from backends.sim.engine import Engine, EngineProfile
from backends.sim.fleet import GPU, GROQ
from backends.sim.hosted import Hosted, HostedProfile
from backends.sim.model import Job, Refused
from backends.sim.wire import SimServer
from backends.types import Price
from router.cli import app
from router.lab.errors import LabError
from router.lab.loadtest import RequestResult
from router.lab.plan.catalogue import Catalogue
from router.lab.plan.command import gather_options
from router.lab.profile.fit import sequence_limit
from router.lab.profile.probe import Check, ProbeLimits, Prober, cost_usd
from router.lab.profile.report import _stats
from router.lab.profile.samples import Medians, TimedRequest, medians, replay
from router.lab.workload import poisson_times, with_lengths
from tests.support.scripted import Scripted

LAPTOP = EngineProfile(55, 4, 6, 0.004, overhead_ms=20, max_sequences=8, context_tokens=2048)
METERED = ProbeLimits(concurrency=16, price=Price(input=0.59, output=0.79), cost_usd=0.25)
API = replace(profiles.GROQ, tokens_per_minute=10**9, requests_per_minute=10**6)


def in_virtual_time(speed):
    """An endpoint whose speed the prober can learn only by sending to it."""
    rng = Random(1)

    async def send(name, workload):
        model = Hosted(speed, rng) if isinstance(speed, HostedProfile) else Engine(speed, rng)
        results, jobs = [RequestResult(arrival, "") for arrival in workload], {}
        for index, result in enumerate(results):
            arrival, result.send_lag_s = result.arrival, 1e-4 * (index % 300)
            while model.next_at < arrival.at_s + result.send_lag_s:
                model.step()
            job = Job(arrival.input_tokens + 30, arrival.output_tokens)
            try:
                model.submit(job, arrival.at_s + result.send_lag_s)
                jobs[job] = result
            except Refused as refused:
                result.error = result.error_message = refused.reason
        while model.next_at < inf:
            model.step()
        for job, result in jobs.items():
            result.input_tokens, result.output_tokens = job.input_tokens, job.output_tokens
            result.ttft_s = job.first_token_at - result.arrival.at_s
            result.latency_s = job.finished_at - result.arrival.at_s
        return results

    return send


def traffic(rate, input_tokens, output_tokens):
    times = poisson_times(rate, 300 / rate, seed=7)
    workload = with_lengths(times, input_tokens, output_tokens, spread=0.6, seed=7)
    return [TimedRequest(it.at_s, it.input_tokens, it.output_tokens) for it in workload]


def seconds_taken(findings):
    return sum(max(it.last_token_s for it in samples) for _, samples, _ in findings.rounds)


@pytest.mark.parametrize(
    ("truth", "load", "tolerance"),
    [
        (profiles.H100_X2, (5, 1100, 200), 0.05),
        (profiles.TPU_V6E_8, (6, 1100, 200), 0.05),
        (LAPTOP, (0.4, 150, 40), 0.05),
        (replace(profiles.H100_X4, attention_tokens=8000, noise=0.05), (1, 5000, 50), 0.1),
        (profiles.mismatched(profiles.TPU_V6E_8), (4, 1100, 200), 0.2),
    ],
    ids=["gpu", "tpu", "laptop", "quadratic", "padded"],
)
async def test_a_minute_predicts_other_traffic(truth, load, tolerance):
    prober = Prober(in_virtual_time(truth), ProbeLimits(), context_tokens=truth.context_tokens)
    fitted, unseen = await prober.run(), traffic(*load)
    expected = tuple(medians(replay(truth, unseen)))
    assert medians(replay(fitted, unseen)) == pytest.approx(expected, rel=tolerance)
    assert 45 < seconds_taken(prober.findings) < 75
    assert not any(result.error for result in prober.findings.results)


async def test_an_engines_terms_and_limits_are_recovered():
    truth = replace(profiles.TPU_V6E_8, max_sequences=48)
    prober = Prober(in_virtual_time(truth), ProbeLimits())
    fitted = await prober.run()
    assert (fitted.max_sequences, fitted.step_tokens, fitted.attention_tokens) == (48, 2048, inf)
    for term in ("base_ms", "prefill_ms", "seq_ms", "kv_ms", "overhead_ms"):
        assert getattr(fitted, term) == pytest.approx(getattr(truth, term), rel=0.15), term


def test_requests_that_are_slow_to_get_in_are_no_limit_on_sequences():
    trickle = [TimedRequest(0, 32, 11, ttft_s=0.1 * n, tpot_s=0.05) for n in range(1, 17)]
    queued = [TimedRequest(0, 32, 11, ttft_s=0.1 + 0.6 * (n // 6), tpot_s=0.05) for n in range(16)]
    assert (sequence_limit(trickle), sequence_limit(queued)) == (None, 6)


async def test_a_context_that_is_not_reported_ends_the_longer_prompts():
    truth = replace(profiles.H100_X2, context_tokens=1500)
    prober = Prober(in_virtual_time(truth), ProbeLimits(concurrency=16))
    fitted = await prober.run()
    assert [result.error for result in prober.findings.results if result.error] == ["context"]
    assert fitted.prefill_ms == pytest.approx(truth.prefill_ms, rel=0.05)


@pytest.mark.parametrize("truth", [API, profiles.H100_X2], ids=["hosted", "engine"])
async def test_a_metered_endpoint_is_an_engine_only_if_load_slows_it(truth):
    prober = Prober(in_virtual_time(truth), METERED, hosted=None)
    fitted, unseen = await prober.run(), traffic(3, 1100, 200)
    assert type(fitted) is type(truth)
    expected = tuple(medians(replay(truth, unseen)))
    assert medians(replay(fitted, unseen)) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("cap_usd", [0.002, 0.01, 0.05])
async def test_a_metered_run_keeps_under_its_cap(cap_usd):
    prober = Prober(in_virtual_time(API), replace(METERED, cost_usd=cap_usd), hosted=True)
    await prober.run()
    assert cap_usd / 3 < cost_usd(prober.findings.results, METERED.price) <= cap_usd


async def test_a_cap_too_low_for_anything_and_a_buffered_stream_are_named():
    with pytest.raises(LabError, match="--max-cost-usd"):
        await Prober(in_virtual_time(API), replace(METERED, cost_usd=1e-6)).run()
    buffered = replace(API, decode_ms=((0, 1e-6), (1, 1e-6)))
    with pytest.raises(LabError, match="buffering"):
        await Prober(in_virtual_time(buffered), METERED).run()


async def command(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, app, ["profile", *map(str, arguments)])


def only_option(path):
    [(name, option)] = Catalogue.model_validate(yaml.safe_load(path.read_text())).options.items()
    return name, option


async def test_the_command_saves_an_engine_with_what_it_says_of_itself(tmp_path):
    file, page = tmp_path / "my mi300x.yaml", tmp_path / "profile.html"
    engine = replace(GPU.profile, context_tokens=4096, kv_tokens=64_000)
    async with SimServer(replace(GPU, profile=engine)) as server:
        options = ("--url", server.root_url, "--hourly", 2.5, "--watts", 750, "--duration", 1)
        result = await command(file, *options, "--out", page)
    assert result.exit_code == 0, result.output
    name, option = only_option(file)
    assert (name, option.kind, option.url) == ("my-mi300x", "vllm", server.url)
    assert (option.on_demand.hourly.value, option.watts.value) == (2.5, 750)
    assert (option.profile().context_tokens, option.profile().kv_tokens) == (4096, 64_000)
    assert (option.engine.base_ms.basis, option.engine.kv_tokens.basis) == ("fitted", "measured")
    assert server.last_body["ignore_eos"]
    assert "plan --add" in result.stdout
    assert result.stdout.startswith(("This profile is ", "Do not plan with this profile"))
    assert page.read_text().count("<svg") == 2
    assert gather_options(None, [file], None, None, None)[0].options[name] == option


async def test_the_command_saves_groq_with_its_quota_and_without_the_key(tmp_path):
    file = tmp_path / "groq.yaml"
    async with SimServer(GROQ) as server:
        options = ("--url", server.url, "--api-key", server.api_key, "--kind", "groq", "--json")
        options += ("--input-price", 0.59, "--output-price", 0.79, "--duration", 1)
        result = await command(file, *options)
    assert result.exit_code == 0, result.output
    _, option = only_option(file)
    assert option.profile().tokens_per_minute == GROQ.profile.tokens_per_minute
    assert option.profile().requests_per_day == GROQ.profile.requests_per_day
    assert option.per_token.price() == GROQ.price
    billed = GROQ.price.cost_usd(server.stats.input_tokens, server.stats.output_tokens)
    assert json.loads(result.stdout)["cost_usd"] == pytest.approx(billed)
    assert "at most $0.250" in result.stderr
    assert server.api_key not in file.read_text() + result.output


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("new.yaml", (), "either --hourly"),
        ("new.yaml", ("--hourly", 1, "--input-price", 1, "--output-price", 1), "either --hourly"),
        ("new.yaml", ("--input-price", 1), "both --input-price"),
        ("old.yaml", ("--hourly", 1), "exists"),
        ("new.txt", ("--hourly", 1), "saved as YAML"),
        ("absent/new.yaml", ("--hourly", 1), "no folder"),
        ("new.yaml", ("--hourly", 0), "Out of memory"),
    ],
)
async def test_the_command_fails_early_and_writes_nothing(tmp_path, name, options, message):
    (tmp_path / "old.yaml").write_text("mine")

    async def refuse(call):
        await call.reply({"error": {"message": "Out of memory"}}, 500)

    async with Scripted(refuse) as server:
        result = await command(tmp_path / name, "--url", server.url, *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(server.calls) == (message == "Out of memory")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_error_that_rounds_to_nothing_has_no_minus_sign():
    check = Check(10, measured=Medians(1.0, 1.0), predicted=Medians(0.999, 0.9))
    profile = SimpleNamespace(findings=SimpleNamespace(check=check), cost_usd=None)
    assert [stat.value for stat in _stats(profile)] == ["+0%", "-10%"]
