"""The dashboards and rules against a real Prometheus, which scrapes the demo under `loadtest`."""

import asyncio
import json
import math
import re
import sys
from dataclasses import dataclass
from string import Template

import pytest
import pytest_asyncio
import yaml
from prometheus_client.parser import text_string_to_metric_families

from deploy.grafana.source import FOLDER, files
from tests.deploy.support import RULES, run
from tests.support.gateway import Served, gateway_for, gateway_process
from tests.support.prometheus import JOB, Prometheus, needs_prometheus, prometheus_for
from tests.support.scripted import Scripted
from tests.telemetry import teams

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.iterdir())}
LOADS = (
    # More than the GPU can take, with the usual mix of budgets.
    "--rate=15 --duration=4 --input-tokens=1500 --output-tokens=40 --spread=0.5",
    # So that there are dollars and a quota to show, whatever the policy makes of the first.
    '--rate=5 --duration=4 --no-stream --body={"routing":{"only":["groq"]}}',
)
SHARE_PANELS = ("Share used", "Share entitled to", "Giving way")
on_the_demo = pytest.mark.asyncio(loop_scope="module")


@dataclass
class Watched:
    demo: Served
    prometheus: Prometheus
    # One for each of LOADS.
    summaries: list[dict]
    # The last scrape before the load, and the first after it.
    start: float
    end: float

    @property
    def window(self):
        # A range leaves out a sample that lies on its start.
        return f"{round(1000 * (self.end - self.start)) + 1}ms"

    def expand(self, query, **chosen):
        """Fills in the variables as Grafana would. One that is unknown raises."""
        values = {"job": JOB, "model": ".*", "backend": ".*", "team": ".*", **chosen}
        return Template(query).substitute(values, __range=self.window, __rate_interval=self.window)

    async def show(self, target, **chosen):
        """The series of a panel's query that have something to draw, as (labels, last value)."""
        query = self.expand(target["expr"], **chosen)
        if target["instant"]:
            series = await self.prometheus.query(query, time=self.end)
        else:
            series = await self.prometheus.query_range(query, self.start, self.end)
        return [(labels, value) for labels, value in series if math.isfinite(value)]

    async def panel(self, dashboard, title, **chosen):
        """What a panel's first query shows at the end, by backend."""
        [panel] = [it for it in DASHBOARDS[dashboard]["panels"] if it["title"] == title]
        series = await self.show(panel["targets"][0], **chosen)
        return {labels.get("backend"): value for labels, value in series}

    def counted(self, figure, backend=None):
        groups = (it["backends"].get(backend) if backend else it["total"] for it in self.summaries)
        return sum(group[figure] for group in groups if group)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def watched(tmp_path_factory):
    home = tmp_path_factory.mktemp("watched")

    def load_test(options):
        command = (sys.executable, "-m", "router", "loadtest", f"--url={demo.url}", "--json")
        return json.loads(run(*command, *options.split()))["summary"]

    async def next_scrape():
        await prometheus.scraped()
        return await prometheus.value("timestamp(up)")

    async with (
        gateway_process(home, "demo", "--no-traffic") as demo,
        prometheus_for(home, demo.url, interval_s=1, rule_files=[RULES]) as prometheus,
    ):
        # A team's series begin with its first request, and a rate cannot see that step.
        await demo.chat(max_tokens=1, routing={"only": ["gpu"]})
        start = await next_scrape()
        summaries = await asyncio.gather(*(asyncio.to_thread(load_test, it) for it in LOADS))
        yield Watched(demo, prometheus, summaries, start, await next_scrape())


def test_the_committed_json_is_what_the_source_builds():
    committed = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert committed == files(), "run: python -m deploy.grafana.source"


@needs_prometheus
@on_the_demo
@pytest.mark.parametrize("name", DASHBOARDS)
async def test_every_query_of_every_panel_has_data_and_a_full_legend(watched, name):
    problems = []
    for panel in DASHBOARDS[name]["panels"]:
        # The demo has no teams to share between. The last test covers these.
        for target in () if panel["title"] in SHARE_PANELS else panel["targets"]:
            if panel["title"] == "Conversations moved":
                # The load has no conversations, and the panel hides the series that stay at zero.
                target = target | {"expr": target["expr"].replace("> 0", ">= 0")}
            series = await watched.show(target)
            in_legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            if not series or any(labels.keys() != in_legend for labels, _ in series):
                problems.append((panel["title"], series))
    assert not problems


@needs_prometheus
@on_the_demo
async def test_every_variable_offers_the_demos_values(watched):
    offered = {}
    for variable in (it for d in DASHBOARDS.values() for it in d["templating"]["list"]):
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            found = await watched.prometheus.query(watched.expand(series))
            offered[variable["name"]] = {labels[label] for labels, _ in found}
    backends = {"gpu", "tpu", "groq"}
    assert offered == {"job": {JOB}, "model": {"chat"}, "backend": backends, "team": {"none"}}


@needs_prometheus
@on_the_demo
async def test_choosing_a_backend_leaves_the_others_out(watched):
    for panel in DASHBOARDS["accelerators"]["panels"]:
        for labels, _ in await watched.show(panel["targets"][0], backend="gpu"):
            assert "gpu" in labels.values(), panel["title"]


@needs_prometheus
@on_the_demo
@pytest.mark.parametrize("kind", ["input", "output"])
async def test_token_rates_agree_with_the_load_test(watched, kind):
    shown = await watched.panel("accelerators", f"{kind.capitalize()} tokens a second")
    seconds = watched.end - watched.start
    counted = {backend: watched.counted(f"{kind}_tokens", backend) / seconds for backend in shown}
    assert counted["gpu"] > 0 and counted["groq"] > 0
    assert shown == pytest.approx(counted, rel=0.02)


@needs_prometheus
@on_the_demo
async def test_dollars_agree_with_the_load_test(watched):
    counted = watched.counted("cost_usd")
    per_hour = await watched.panel("cost", "Metered dollars an hour")
    hours = (watched.end - watched.start) / 3600
    assert counted > 0
    for name in ("cost", "teams"):
        shown = await watched.panel(name, "Metered spend")
        assert shown == {None: pytest.approx(counted, rel=0.02)}
    assert sum(per_hour.values()) * hours == pytest.approx(counted, rel=0.02)


@needs_prometheus
@on_the_demo
async def test_every_series_that_a_rule_records_or_reads_exists(watched, tmp_path):
    rules = [
        rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    ]
    wanted = {series for rule in rules for series in re.findall(r"[\w:]+\{.*?\}", rule["expr"])}
    wanted |= {rule["record"] for rule in rules if "record" in rule}

    # The demo stores nothing, so this one takes a gateway with a ledger.
    wanted.remove(f'router_state_up{{job="{JOB}"}}')
    async with gateway_for({"gpu": {"kind": "vllm", "url": watched.demo.url}}, tmp_path) as storing:
        assert await storing.metric("router_state_up", store="ledger") == 1

    # Two more scrapes, so that the rules have been evaluated since the load.
    await watched.prometheus.scraped()
    await watched.prometheus.scraped()
    assert [series for series in sorted(wanted) if not await watched.prometheus.query(series)] == []


@needs_prometheus
@on_the_demo
async def test_promtool_finds_nothing_wrong_with_the_metrics(watched):
    text = (await watched.demo.http.get("/metrics")).text
    assert run("promtool", "check", "metrics", input=text) == ""


@needs_prometheus
async def test_the_teams_panels_add_up_two_replicas_counters_but_not_their_shares(
    tmp_path, monkeypatch
):
    """Each replica is one real scrape, whose counters rise by as much again every second."""
    teams.fix_owned_use(monkeypatch)
    async with Scripted() as up:
        backends = {"gpu": up.config(price=teams.METERED)}
        async with gateway_for(backends, keys=teams.KEYS) as served:
            teams.fix_shares(served)
            for name in ("web", "evals", "evals"):
                await served.chat(teams.bearer(name), max_tokens=5)
            await served.chat(teams.bearer("web"), max_tokens=5, routing={"latency_ms": 0.001})
            text = (await served.http.get("/metrics")).text

    def selector(labels):
        return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"

    series = [
        {
            "series": it.name + selector(it.labels | {"job": JOB, "instance": replica}),
            "values": f"{it.value:f}+{it.value * (family.type == 'counter'):f}x30",
        }
        for family in text_string_to_metric_families(text)
        for it in family.samples
        for replica in "ab"
        if "team" in it.labels
    ]
    usd_per_hour = 2 * 3600 * teams.ANSWER_USD
    # For search and for evals. The figures at the top are over 10 s, with only evals chosen.
    expected = {
        "Budgets met": [1],
        "Requests turned away": [20],
        "Metered spend": [20 * teams.ANSWER_USD],
        "Owned spend": [20 * teams.OWNED_USD],
        "Share used": [0.6, 0.4],
        "Share entitled to": [0.75, 0.25],
        "Giving way": [0, 1],
        "Budgets met by team": [0.5, 1],
        "Turned away by team": [0, 0.5],
        "Requests by team": [4, 4],
        "Metered dollars an hour": [2 * usd_per_hour, usd_per_hour],
        "Owned dollars an hour": [4 * 3600 * teams.OWNED_USD, 2 * 3600 * teams.OWNED_USD],
        "Engines kept busy": [4 * teams.BUSY_S, 2 * teams.BUSY_S],
    }
    cases = []
    for panel in DASHBOARDS["teams"]["panels"]:
        [target], values = panel["targets"], expected[panel["title"]]
        backend = {"backend": "gpu"} if panel["title"] in SHARE_PANELS else {}
        labels = [{"team": team, **backend} for team in ("search", "evals")]
        chosen, labels = ("evals", [{}]) if target["instant"] else (".*", labels)
        query = Template(target["expr"]).substitute(
            job=JOB, team=chosen, __range="10s", __rate_interval="10s"
        )
        # promtool compares exactly, so both sides are whole millionths.
        samples = [
            {"labels": selector(each), "value": round(1e6 * value)}
            for each, value in zip(labels, values, strict=True)
        ]
        cases.append(
            {"expr": f"round(1e6 * ({query}))", "eval_time": "20s", "exp_samples": samples}
        )
    test = {"interval": "1s", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "teams.yml").write_text(
        yaml.safe_dump({"evaluation_interval": "1s", "tests": [test]})
    )
    run("promtool", "test", "rules", tmp_path / "teams.yml")
