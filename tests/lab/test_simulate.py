import json

import pytest
from typer.testing import CliRunner

from router.cli import app


def simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)])


def test_every_router_is_scored_with_metered_spend_and_the_bill_apart(tmp_path):
    page = tmp_path / "report.html"
    result = simulate("--first", 250, "--speed", 3, "--json", "--out", page)
    report = json.loads(result.stdout)
    routers = {router["name"]: router for router in report["routers"]}
    assert len(routers) == 7
    assert report["verdict"].startswith("In simulation, the gateway met ")
    assert routers["always cheapest"]["metered_usd"] == 0
    assert routers["always fastest"]["share_by_backend"] == {"groq": 1}
    assert routers["spill, tuned in hindsight"]["met_share"] >= report["floor"]
    ours = routers["latency-router"]
    assert ours["met_share"] > routers["always cheapest"]["met_share"]
    assert report["lower_bound_usd"] <= ours["metered_usd"] < routers["least busy"]["metered_usd"]
    hourly_usd = 8.18 * report["duration_s"] / 3600
    assert ours["total_usd"] == pytest.approx(ours["metered_usd"] + hourly_usd)
    assert page.read_text().count("<svg") == 2


def test_one_request_and_one_that_fits_nowhere_still_get_a_table(tmp_path):
    trace = tmp_path / "trace.csv"
    for input_tokens in (10, 500_000):
        trace.write_text(f"timestamp_s,input_tokens,output_tokens\n0,{input_tokens},5\n")
        result = simulate("--trace", trace)
        assert result.exit_code == 0, result.output
        assert "round robin" in result.stdout


def test_a_missing_trace_is_named(tmp_path):
    result = simulate("--trace", tmp_path / "absent.csv")
    assert result.exit_code == 2
    assert "absent.csv" in result.stderr
