"""`simulate --config` and `plan --config`, for a team that has no keys here and nothing learned."""

import json
import socket
from pathlib import Path

import pytest
from pytest import approx
from typer.testing import CliRunner

from router.cli import app
from router.config.schema import RoutingConfig
from router.lab.plan import trials
from router.policy.types import Settings
from tests.lab.test_litellm_log import json_lines, payload

CONFIG = """\
server: {host: 0.0.0.0}
backends:
  gpu:
    kind: vllm
    url: ["http://127.0.0.1:1/v1", "http://${ABSENT_HOST}:8000"]
    model: openai/gpt-oss-120b
    price: {hourly: 3.6}
    tls: {ca: "${ABSENT_CA}"}
  groq: {kind: groq, api_key: "${ABSENT_KEY}", model: openai/gpt-oss-120b}
  small: {kind: vllm, url: "http://127.0.0.1:2", model: Qwen/Qwen3-8B}
models:
  chat: {backends: [gpu, groq], class: support, aliases: ["gpt-*"]}
  small: {backends: [small]}
classes:
  support: {ttft_ms: 2000}
keys:
  web: {key: "${ABSENT_KEY}"}
"""
PROFILE = """\
options:
  gpu:
    kind: vllm
    engine: {base_ms: 10, prefill_ms: 5, seq_ms: 0.05, kv_ms: 0}
    on_demand: {hourly: 99}
"""
RELEASED_LOG = Path(__file__).parents[1] / "released" / "samples" / "requests.jsonl"
SMALL_PLAN = "--first", 20, "--output-tokens", 10, "--pay", "per_token"
IN_HOUSE = {"api_base": "http://127.0.0.1:1/v1", "custom_llm_provider": "openai"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for call in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, call, lambda *_, **__: pytest.fail("used the network"))
    Path("router.yaml").write_text(CONFIG)
    Path("gpu.yaml").write_text(PROFILE)


def invoke(command, *arguments):
    return CliRunner().invoke(app, [command, "--config", "router.yaml", *map(str, arguments)])


def report_of(command, *arguments):
    result = invoke(command, "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def simulate(calls, *arguments):
    Path("log.jsonl").write_text(json_lines(calls))
    return report_of("simulate", "--trace", "log.jsonl", *arguments)


def test_the_saving_is_against_what_the_log_paid_to_others():
    calls = [payload(n, response_cost=0.01) for n in range(10)]
    # LiteLLM's price for the team's own GPU is no spend. This one is also late.
    calls += [payload(10, 3, 4, response_cost=7, model_group="gpt-4o", **IN_HOUSE)]
    calls += [payload(11, response_cost=9, model_group="small")]
    report = simulate(calls, "--out", "page.html")

    savings, hardware_usd = report["savings"], 2 * 3.6 * 10 / 3600
    assert savings["logged"] == approx(
        {"metered_usd": 0.1, "hardware_usd": hardware_usd, "met_share": 10 / 11}
    )
    assert savings["saved_usd"] == approx(0.1 - savings["simulated"]["metered_usd"])
    assert report["verdict"].startswith("In simulation, the gateway would have saved $")
    assert report["verdict"].endswith("speed for gpu and groq, and an assumed price for groq.")
    assert report["speeds"][0]["assumed_as"] == "gpt-oss-120b on h100x2"
    assert list(report["routers"][0]["met_share_by_class"]) == ["support"]
    assert "SECRET" not in json.dumps(report) + Path("page.html").read_text()


def test_hardware_that_the_log_never_used_counts_against_the_saving():
    report = simulate([payload(3600 * n) for n in range(3)], "--replicas", "gpu=1")
    assert report["savings"]["logged"]["hardware_usd"] == 0
    assert report["savings"]["simulated"]["hardware_usd"] == approx(7.2)
    assert "would have cost $7.19 more over this log's 2 hours" in report["verdict"]


@pytest.mark.parametrize("api_base", ["https://api.example.com/v1", ""])
def test_a_call_that_litellm_could_not_price_is_no_sign_of_own_hardware(api_base):
    report = simulate([payload(0), payload(3600, response_cost=0, api_base=api_base)])
    assert report["savings"]["logged"]["hardware_usd"] == 0
    assert "The log has no price for 1 request, counted as $0." in report["warnings"]


@pytest.mark.parametrize(("error_code", "hardware_usd"), [(None, 7.2), ("upstream_error", 0)])
def test_only_a_free_answer_in_the_gateways_log_shows_own_hardware(error_code, hardware_usd):
    lines = map(json.loads, RELEASED_LOG.read_text().splitlines())
    paid = next(line for line in lines if line.get("result") == "met") | {"cost_usd": 0.01}
    free = paid | {"request_id": "free", "cost_usd": 0, "error_code": error_code}
    free["arrived_unix_s"] += 3600
    assert simulate([paid, free])["savings"]["logged"]["hardware_usd"] == approx(hardware_usd)


def test_a_long_log_is_sampled_and_billed_whole(monkeypatch):
    monkeypatch.setattr("router.lab.savings._MOST_REQUESTS", 32)
    report = simulate([payload(60 * n) for n in range(121)], "--add", "gpu.yaml")
    assert report["requests"] < 50 < report["savings"]["requests"]
    assert report["speeds"][0]["basis"] == "profiled"
    # That profile is too slow for the budget, so Groq serves all, at its list price.
    bill = report["savings"]["simulated"]
    assert bill["metered_usd"] == approx(121 * (1200 * 0.15 + 80 * 0.6) / 1e6, rel=0.2)
    assert bill["hardware_usd"] == approx(2 * 3.6 * 2)


def test_the_gateways_own_log_gives_its_spend():
    log = RELEASED_LOG
    lines = map(json.loads, log.read_text().splitlines())
    spent_usd = sum(line.get("cost_usd") or 0 for line in lines)
    savings = report_of("simulate", "--trace", log)["savings"]
    assert savings["logged"]["metered_usd"] == approx(spent_usd)
    assert report_of("simulate", "--trace", log, "--speed", 2)["savings"]["saved_usd"] is None


def test_a_model_that_groq_has_no_known_price_for_is_flagged():
    Path("router.yaml").write_text(CONFIG.replace("gpt-oss-120b}", "other}"))
    warnings = simulate([payload(0)])["warnings"]
    assert any("list price for llama-3.3-70b-versatile is assumed" in text for text in warnings)


def test_one_backend_with_no_price_and_no_log_is_simulated():
    report = report_of("simulate", "--model", "small", "--first", 20)
    assert [backend["name"] for backend in report["fleet"]] == ["small"]
    assert report["savings"]["logged"] is None


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        (["--model", "llama-3.3-70b"], ["2 x gpu + groq", "3 x gpu + groq", "1 x gpu + groq"]),
        (["--model", "small"], ["1 x small", "2 x small", "no backend"]),
        (["--rate", 90], ["2 x gpu + groq", "3 x gpu + groq", "1 x gpu + groq"]),
    ],
    ids=["another model", "an unknown model", "traffic in cells"],
)
def test_a_plan_always_shows_todays_fleet_and_its_neighbours(choice, names):
    report = report_of("plan", *SMALL_PLAN, *choice)
    assert [fleet["name"] for fleet in report["today"]] == names
    today, more, _ = (fleet["hardware_usd"] for fleet in report["today"])
    assert more - today == approx(0 if "small" in choice else 3.6 * 730)
    assert report["verdict"].startswith("In simulation, today's fleet costs $")


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (CONFIG, ["--model", "chta"], "did you mean 'chat'"),
        (CONFIG, ["--replicas", "gpu=0"], "write it like gpu=4"),
        (CONFIG, ["--replicas", "gup=2"], "has no backend 'gup'"),
        (CONFIG, ["--model", "small", "--add", "gpu.yaml"], "Rename it"),
        (CONFIG, ["--model", "small", "--trace", "log.jsonl"], "no request for small"),
        (CONFIG.replace("3.6", '"${ABSENT_PRICE}"'), [], "ABSENT_PRICE is not set"),
        ("model_list: []", [], "is LiteLLM's config"),
    ],
    ids=range(7),
)
def test_bad_input_is_refused_with_its_cause(config, arguments, message):
    Path("router.yaml").write_text(config)
    Path("log.jsonl").write_text(json_lines([payload(0)]))
    result = invoke("simulate", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_plan_says_that_it_ranks_without_an_apis_hourly_price():
    priced = "gpt-oss-120b, price: {hourly: 2, input: 1, output: 1}}"
    Path("router.yaml").write_text(CONFIG.replace("gpt-oss-120b}", priced))
    report = report_of("plan", *SMALL_PLAN)
    assert report["today"][0]["hardware_usd"] == approx((2 * 3.6 + 2) * 730)
    assert any("Add its $2.00 an hour" in text for text in report["warnings"])


def test_every_fleet_of_a_plan_is_run_with_the_configs_routing(monkeypatch):
    ours, run_with = Settings(), []
    monkeypatch.setattr(RoutingConfig, "settings", lambda _: ours)
    make = trials._CountingPolicy
    monkeypatch.setattr(
        trials, "_CountingPolicy", lambda it, rng: run_with.append(it) or make(it, rng)
    )
    report_of("plan", *SMALL_PLAN)
    assert run_with and all(settings is ours for settings in run_with)
