"""A load test's report."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields
from typing import Any

from router.lab.loadtest.client import RequestResult
from router.lab.loadtest.plots import plots
from router.lab.loadtest.runner import LoadRun
from router.lab.loadtest.summary import Group, Percentiles, Summary
from router.lab.loadtest.thresholds import ThresholdResult
from router.lab.loadtest.verdict import verdict_on
from router.lab.report import LabReport, Stat, Table, duration, percent, usd
from router.lab.traffic import Traffic
from router.lab.words import counted


def build_report(
    traffic: Traffic, run: LoadRun, summary: Summary, verdicts: Sequence[ThresholdResult]
) -> LabReport:
    tables = [
        _times(summary.total),
        _groups("Budget classes", "Class", summary.classes, summary.total),
        _groups("Backends", "Backend", summary.backends, summary.total),
        _errors(summary),
        _thresholds(verdicts),
    ]
    return LabReport(
        command="loadtest",
        verdict=verdict_on(run, summary, verdicts),
        title=f"Load test of {run.model}",
        subtitle=f"{traffic.describe()} Sent to {', '.join(run.urls)}.",
        stats=_stats(summary),
        warnings=[*traffic.warnings, *_warnings(run, summary)],
        sections=[*(table for table in tables if table.rows), *plots(run)],
        data={
            "model": run.model,
            "urls": run.urls,
            "traffic": traffic.describe(),
            "planned": run.planned,
            "unsent": run.unsent,
            "summary": summary,
            "thresholds": verdicts,
            "results": [_row(result) for result in run.results],
        },
    )


def _stats(summary: Summary) -> list[Stat]:
    total = summary.total
    cost = "the server reports none"
    if total.cost_usd is not None:
        cost = f"{usd(1000 * total.cost_usd / total.requests)} for 1,000 requests"
    stats = [
        Stat("Budgets met", percent(total.met_share), f"{total.met:,} of {total.requests:,}"),
        Stat("Failed requests", f"{total.failed:,}", "each counts as a miss"),
        Stat(
            "Answers a second",
            f"{summary.requests_per_s:,.1f}",
            f"{duration(summary.duration_s)}, up to {summary.peak_in_flight:,} at once",
        ),
        Stat(
            "Output tokens a second",
            f"{summary.output_tokens_per_s:,.0f}",
            f"and {summary.input_tokens_per_s:,.0f} of input",
        ),
        Stat("Metered cost", usd(total.cost_usd), cost),
    ]
    if total.cached_share is not None:
        stats.append(Stat("Cached", percent(total.cached_share), "of input, where it is reported"))
    return stats


def _times(total: Group) -> Table:
    measures = {
        "First token": total.ttft_s,
        "Per token (TPOT)": total.tpot_s,
        "Whole answer": total.latency_s,
    }
    return Table(
        "Times",
        ["", *(field.name for field in fields(Percentiles))],
        [[name, *map(duration, astuple(times))] for name, times in measures.items() if times],
        note="Of whole answers, from the planned send.",
    )


def _groups(title: str, heading: str, groups: dict[str, Group], total: Group) -> Table:
    columns = [heading, "Requests", "Share", "Met", "First token p50", "First token p99"]
    cached = total.cached_share is not None
    rows = [
        [
            name,
            f"{group.requests:,}",
            percent(group.requests / total.requests),
            percent(group.met_share),
            duration(group.ttft_s.p50 if group.ttft_s else None),
            duration(group.ttft_s.p99 if group.ttft_s else None),
            duration(group.tpot_s.p50 if group.tpot_s else None),
            usd(group.cost_usd),
            *([percent(group.cached_share)] if cached else []),
        ]
        for name, group in groups.items()
    ]
    return Table(title, [*columns, "TPOT p50", "Cost", *(["Cached"] if cached else [])], rows)


def _errors(summary: Summary) -> Table:
    rows = [[code, f"{error.requests:,}", error.example] for code, error in summary.errors.items()]
    return Table("Failures", ["Error", "Requests", "The first one"], rows)


def _thresholds(verdicts: Sequence[ThresholdResult]) -> Table:
    rows = [
        [
            f"{verdict.bound} {verdict.name}",
            verdict.show(verdict.limit),
            verdict.show(verdict.measured),
            "passed" if verdict.passed else "FAILED",
        ]
        for verdict in verdicts
    ]
    return Table("Thresholds", ["Threshold", "Limit", "Measured", "Verdict"], rows)


def _warnings(run: LoadRun, summary: Summary) -> Iterator[str]:
    if run.stopped_early:
        yield f"The run was stopped after {len(run.results):,} of {run.planned:,} requests."
    if run.unsent:
        yield f"Did not send {counted(run.unsent, 'turn')} that fell due after --duration."
    if run.in_flight:
        yield f"Left out {counted(run.in_flight, 'unfinished request')}, which flatters the times."
    if not summary.generator.kept_up:
        yield (
            "The load generator was itself a bottleneck: it ran "
            f"{duration(summary.generator.lag_s)} late at p99, using "
            f"{summary.generator.cpu_share:.0%} of a core, and the times include that. "
            "Lower the rate, or give it a core of its own."
        )
    if any("too many open files" in result.error_message for result in run.results):
        yield "The load generator ran out of sockets. Raise the limit with `ulimit -n`."
    whole = [result for result in run.results if result.error is None]
    if estimated := sum(result.estimated for result in whole):
        yield f"{counted(estimated, 'answer')} came with no usage, so token counts are estimates."
    asked = sum(result.arrival.output_tokens for result in whole)
    got = sum(result.output_tokens for result in whole)
    if got < 0.8 * asked:
        yield (
            f"The model stopped early: it gave {got / asked:.0%} of the output tokens asked for, "
            "so the load was lighter than planned. On vLLM, SGLang or llama.cpp add --ignore-eos."
        )


def _row(result: RequestResult) -> dict[str, Any]:
    arrival = result.arrival
    return {
        "time_s": arrival.at_s,
        "class": arrival.budget.class_name if arrival.budget else None,
        "conversation": arrival.conversation,
        "streamed": arrival.streamed,
        "met": result.met,
        "tpot_s": result.tpot_s,
        **{f.name: getattr(result, f.name) for f in fields(result) if f.name != "arrival"},
    }
