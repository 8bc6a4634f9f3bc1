import json
from dataclasses import replace
from itertools import product

import pytest
import yaml
from pytest import approx
from typer.testing import CliRunner

from benchmarks.plan import try_every_fleet
from router.cli import app
from router.config.load import load_config
from router.lab.plan.catalogue import Catalogue
from router.lab.plan.demand import measure_demand
from router.lab.plan.offers import shortlist
from router.lab.plan.search import Search
from router.lab.plan.trials import Trials
from router.lab.workload import Arrival, poisson_times, with_budgets, with_lengths
from router.policy.budget import BUILT_IN_CLASSES


def engine(speed, hourly):
    terms = {"base_ms": 20, "prefill_ms": 0.4 / speed, "seq_ms": 0.1, "kv_ms": 0}
    return {"kind": "vllm", "engine": terms, "on_demand": {"hourly": hourly}, "watts": 1000}


def api(usd_per_million, **limits):
    return {
        "kind": "groq",
        "hosted": {"queue_ms": 100, "prefill_ms": 0.05, "decode_ms": 2, **limits},
        "per_token": {"input": usd_per_million, "output": usd_per_million},
    }


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)])


def plan_with(tmp_path, options, *arguments):
    """For 100 even requests of 100 tokens in and 10 out, at `--rate`."""
    path = tmp_path / "catalogue.yaml"
    path.write_text(yaml.safe_dump({"options": options}))
    shape = ("--input-tokens", 100, "--output-tokens", 10, "--spread", 0, "--first", 100)
    result = plan("--catalogue", path, *shape, "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("quota", [{}, {"tokens_per_minute": 30_000}], ids=["free", "tight"])
def test_the_search_finds_what_trying_every_fleet_does(quota):
    workload = with_lengths(poisson_times(5, 30), 800, 10, spread=0.5)
    demand = measure_demand(with_budgets(workload, [(BUILT_IN_CLASSES["interactive"], 1)]), 24, [])
    # Prices do not change a run, so each side needs to simulate a fleet only once.
    searched, exhaustive, winners = Trials(demand), Trials(demand), set()
    for large_usd, token_usd in product((2.5, 3.5, 4.5, 7), (0.05, 0.2, 0.5, 1, 5)):
        options = {
            "small": engine(1, 2),
            "large": engine(2.5, large_usd),
            "api": api(token_usd, **quota),
        }
        offers = shortlist([Catalogue.model_validate({"options": options})]).offers(24)
        found = Search(offers, searched, 0.97).cheapest()
        best = try_every_fleet(offers, exhaustive, found.monthly_usd, 0.97)
        assert found.passes
        assert (found.mix, found.monthly_usd) == (best.mix, best.monthly_usd)
        winners.add(found.mix)
    assert len(winners) > 1


def test_a_fleet_that_passes_only_on_the_sample_does_not_win():
    offers = shortlist([Catalogue.model_validate({"options": {"box": engine(1, 2)}})]).offers(24)
    mix = [(BUILT_IN_CLASSES["realtime"], 1)]
    busy = with_budgets(with_lengths(poisson_times(6, 60), 500, 2), mix)
    calm = [replace(arrival, at_s=20 * arrival.at_s) for arrival in busy[:100]]
    trials = Trials(replace(measure_demand(busy, 24, []), sample=calm))
    on_sample = Search(offers, trials, 0.99, confirm=False).cheapest()
    confirmed = Search(offers, trials, 0.99).cheapest()
    assert confirmed.passes and confirmed.trial.whole and not confirmed.trial.cut_short
    assert confirmed.monthly_usd > on_sample.monthly_usd


def test_a_quick_search_of_long_traffic_still_mixes_sizes():
    # 2.4 seconds of a small one's work arrive each second. A large one does 2, for less than two.
    budget = BUILT_IN_CLASSES["interactive"]
    workload = [Arrival(n / 6, 1000, 1, budget=budget) for n in range(240)]
    demand = replace(measure_demand(workload, 24, []), sample=workload[:180])
    options = {"small": engine(1, 2), "large": engine(2, 3.5)}
    offers = shortlist([Catalogue.model_validate({"options": options})]).offers(24)
    found = Search(offers, Trials(demand), 0.95).cheapest(quick=True)
    assert found.mix == (("large", 1), ("small", 1))


def test_a_winner_that_is_bought_comes_with_its_price_and_the_best_without(tmp_path):
    price = {"value": 3600, "basis": "guessed"}
    bought = {"bought": {"price": price, "years": 3, "usd_per_kwh": 0, "overhead": 0}}
    options = {"owned": engine(1, 3) | bought, "rented": engine(1, 2)}
    page = tmp_path / "plan.html"
    report = plan_with(tmp_path, options, "--out", page, "--pay", "bought,on_demand")
    assert (report["winner"], report["fleets"][0]["monthly_usd"]) == ("1 x owned", 100)
    assert report["uncommitted"]["name"] == "1 x rented"
    assert report["uncommitted"]["monthly_usd"] == approx(2 * 730)
    assert "$3,600 up front (a guess)" in page.read_text()
    assert plan_with(tmp_path, options, "--pay", "on_demand")["uncommitted"] is None


def test_by_default_a_purchase_ranks_after_the_fleets_that_need_none(tmp_path):
    bought = {"bought": {"price": 3600, "years": 3, "usd_per_kwh": 0, "overhead": 0}}
    report = plan_with(tmp_path, {"box": engine(1, 2) | bought})
    ranked = [(fleet["needs_purchase"], fleet["monthly_usd"]) for fleet in report["fleets"]]
    assert ranked == [(False, approx(2 * 730)), (True, 100)]
    assert "with no purchase is 1 x box, at $1,460 a month" in report["verdict"]

    for_sale = engine(1, 2) | bought | {"on_demand": None}
    report = plan_with(tmp_path, {"box": for_sale, "api": api(1, queue_ms=9000)})
    assert (report["winner"], report["fleets"][0]["needs_purchase"]) == ("1 x box", True)


def test_a_short_run_does_not_live_off_the_quota_that_it_starts_with(tmp_path):
    # All 100 requests fit in the first minute's quota, which is half of their rate.
    report = plan_with(tmp_path, {"api": api(1, requests_per_minute=150)}, "--budgets", "standard")
    assert report["winner"] is None
    assert report["fleets"][0]["met_share"] == approx(2.5 / report["traffic"]["rate"])


@pytest.mark.parametrize(("target", "thin"), [("49.9%", True), ("40%", False)])
def test_a_winner_with_no_room_to_spare_is_flagged(tmp_path, target, thin):
    rows = (f"{10 * n},{9 if n % 2 else 9000},9" for n in range(40))
    trace, catalogue = tmp_path / "half.csv", tmp_path / "catalogue.yaml"
    trace.write_text("\n".join(["time_s,input_tokens,output_tokens", *rows]))
    catalogue.write_text(yaml.safe_dump({"options": {"api": api(1)}}))
    traffic = ("--trace", trace, "--budgets", "ttft_ms:300", "--target", target)
    report = json.loads(plan(*traffic, "--catalogue", catalogue, "--json").stdout)
    assert report["fleets"][0]["met_share"] == 0.5
    assert any("by under 0.2 points" in text for text in report["cautions"]) == thin


def test_a_trace_that_is_longer_than_the_busy_hours_is_flagged(tmp_path):
    trace = tmp_path / "week.csv"
    trace.write_text("time_s,input_tokens,output_tokens\n0,9,9\n3600,9,9\n86400,9,9\n")
    result = plan("--trace", trace, "--hours-a-day", 8, "--pay", "per_token", "--json")
    assert any("spans 24.0 hours" in text for text in json.loads(result.stdout)["warnings"])


def test_the_shipped_catalogue_gives_a_ranking_a_page_and_a_config(tmp_path, monkeypatch):
    page, config = tmp_path / "plan.html", tmp_path / "router.yaml"
    traffic = ("--rate", 3, "--output-tokens", 30, "--first", 80, "--target", "95%")
    result = plan(*traffic, "--json", "--out", page, "--write-config", config)
    report = json.loads(result.stdout)
    fleets = report["fleets"]
    assert {fleet["pure"] for fleet in fleets} >= {"H100 GPU", "TPU v6e", "Groq LPU"}
    costs = [(it["needs_purchase"], it["monthly_usd"]) for it in fleets if it["meets_target"]]
    assert costs == sorted(costs)
    assert report["winner"] == fleets[0]["name"]
    assert "reference mix" in report["traffic"]["budgets"]
    assert page.read_text().count("<svg") >= 4
    # Of the H100s, only the smallest has a fitted capacity.
    assert "<td>h100x4, h100x8</td><td>kv_tokens</td><td>guessed</td>" in page.read_text()

    monkeypatch.setenv("GROQ_API_KEY", "key")
    loaded = load_config(config)
    assert list(loaded.backends) == [member["option"] for member in fleets[0]["members"]]
    assert loaded.classes["realtime"].target == 0.95


def test_a_fleets_figures_follow_from_its_traffic(tmp_path):
    report = plan_with(tmp_path, {"box": engine(1, 2), "api": api(100)}, "--hours-a-day", 12)
    box, hosted = report["fleets"]
    rate = report["traffic"]["rate"]
    tokens_an_hour = 110 * rate * 3600
    assert box["monthly_usd"] == approx(2 * 365)
    assert box["usd_per_million_tokens"] == approx(2e6 / tokens_an_hour)
    assert box["tokens_per_kwh"] == approx(tokens_an_hour)
    # 40 ms of prefill, 0.9 ms of decoding, and 10/256 of a 20 ms step.
    assert box["utilisation"] == approx(rate * 0.04168, rel=0.01)
    assert hosted["monthly_usd"] == approx(100 * tokens_an_hour * 365 / 1e6, rel=0.03)
    assert hosted["utilisation"] is hosted["tokens_per_kwh"] is None


def test_a_near_thing_turns_when_a_price_moves(tmp_path):
    rate = plan_with(tmp_path, {"api": api(1)})["traffic"]["rate"]
    hourly_usd = 110 * rate * 3600 / 1e6
    report = plan_with(tmp_path, {"box": engine(1, 1.2 * hourly_usd), "api": api(1)})
    assert report["winner"] == "api"
    assert {
        (case["change"], case["direction"]): case["winner"] for case in report["sensitivity"]
    } == {
        ("api: price per token", "better"): "api",
        ("api: price per token", "worse"): "1 x box",
        ("box: rent", "better"): "1 x box",
        ("box: rent", "worse"): "api",
    }


def test_a_guessed_speed_that_decides_the_winner_is_shown(tmp_path):
    near = api(1, queue_ms={"value": 500, "basis": "guessed"})
    report = plan_with(tmp_path, {"near": near, "box": engine(9, 50)}, "--budgets", "realtime")
    [turn] = [case for case in report["sensitivity"] if case["winner_changes"]]
    assert (turn["change"], turn["direction"]) == ("near: guessed speeds and limits", "worse")
    assert (turn["winner"], turn["kept_met_share"]) == ("1 x box", 0)


def test_budgets_that_nothing_meets_name_no_winner(tmp_path):
    report = plan_with(tmp_path, {"box": engine(1, 2), "api": api(1)}, "--budgets", "ttft_ms:5")
    assert report["winner"] is None
    assert report["verdict"].startswith("In simulation, no fleet")
    assert "No fleet meets 99%" in report["warnings"][0]


def test_heavy_traffic_is_planned_in_cells_that_share_the_quota(tmp_path):
    options = {"box": engine(9, 2), "api": api(0.001, requests_per_minute=600)}
    config = tmp_path / "router.yaml"
    report = plan_with(
        tmp_path, options, "--rate", 390, "--write-config", config, "--budgets", "voice"
    )
    assert report["traffic"]["cells"] == 10
    assert report["winner"] == "10 x box"
    assert load_config(config).backends["box"].dns


def test_no_more_replicas_are_planned_than_there_are(tmp_path):
    options = {"box": engine(0.05, 0) | {"max_replicas": 2}}
    report = plan_with(tmp_path, options, "--budgets", "interactive")
    assert (report["winner"], report["fleets"][0]["name"]) == (None, "2 x box")


def test_the_printed_catalogue_can_be_edited_and_used(tmp_path):
    path = tmp_path / "catalogue.yaml"
    path.write_text(plan("--print-catalogue").stdout.replace("value: 0.15,", "value: 0.001,"))
    result = plan(
        "--catalogue",
        path,
        "--model",
        "gpt-oss-120b",
        "--budgets",
        "batch",
        "--rate",
        1,
        "--first",
        20,
    )
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "Cheapest fleet oss-groq" in lines
    assert any(line.startswith("(TPU v6e only) not offered") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "most"], "Write it like 99%"),
        (["--target", "120"], "Write it like 99%"),
        (["--hours-a-day", 25], "must be from"),
        (["--rate", "nan"], "must be from"),
        (["--pay", "bougt"], "did you mean 'bought'"),
        (["--trace", "t.csv", "--rate", 2], "--rate does not apply to a trace"),
        (["--add", "absent.yaml"], "absent.yaml: cannot be read"),
        (["--first", 1], "they have no rate"),
        (["--write-config", __file__], "exists"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    result = plan(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
