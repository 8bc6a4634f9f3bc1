from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from router.cli.lab_options import (
    FLEET,
    OUTPUT,
    TRAFFIC,
    Budgets,
    First,
    Json,
    Out,
    PromptAllowance,
    Replicas,
    Seed,
    Speed,
    Trace,
    TraceHints,
    lab_errors,
)
from router.lab.errors import LabError

_SHAPE: dict[str, Any] = {"rate": 5.0, "input_tokens": 1000, "output_tokens": 200, "spread": 0.8}


def _within(low: float, high: float) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not low <= value <= high:
            raise typer.BadParameter(f"must be from {low:,} to {high:,}")
        return value

    return check


def _shape(key: str, text: str, low: float, high: float) -> Any:
    return typer.Option(
        help=text,
        callback=_within(low, high),
        show_default=f"{_SHAPE[key]:g}",
        rich_help_panel="Traffic with no trace",
    )


def _choice(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="What to choose from")


def plan(
    trace: Trace = None,
    hints: TraceHints = None,
    speed: Speed = 1.0,
    first: First = None,
    hours_a_day: Annotated[
        float,
        typer.Option(
            help="How long this traffic lasts each day. There is none at other times.",
            callback=_within(0.01, 24),
            rich_help_panel=TRAFFIC,
        ),
    ] = 24,
    budgets: Budgets = None,
    prompt_allowance_ms: PromptAllowance = 0.0,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE",
            help="The share of budgets to meet.",
            show_default="99%",
            rich_help_panel=TRAFFIC,
        ),
    ] = None,
    seed: Seed = 0,
    rate: Annotated[float | None, _shape("rate", "Requests a second.", 0.0001, 10**6)] = None,
    input_tokens: Annotated[
        int | None, _shape("input_tokens", "Mean prompt length.", 1, 10**6)
    ] = None,
    output_tokens: Annotated[
        int | None, _shape("output_tokens", "Mean answer length.", 1, 10**5)
    ] = None,
    spread: Annotated[float | None, _shape("spread", "Sigma of the log of lengths.", 0, 3)] = None,
    model: Annotated[
        str | None, _choice("NAME", "llama-3.3-70b (the default), gpt-oss-120b, or your own.")
    ] = None,
    catalogue: Annotated[Path | None, _choice("FILE", "In place of the shipped one.")] = None,
    add: Annotated[
        list[Path] | None, _choice("FILE", "More options, such as those that profile writes.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Show this gateway's fleet as it is today, and add its backends to the options.",
            rich_help_panel=FLEET,
        ),
    ] = None,
    replicas: Replicas = None,
    pay: Annotated[
        str | None,
        _choice("WAYS", "Rank by cost alone, among some of on_demand,committed,bought,per_token."),
    ] = None,
    as_json: Json = False,
    out: Out = None,
    write_config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a gateway config for the winner.", rich_help_panel=OUTPUT
        ),
    ] = None,
    print_catalogue: Annotated[
        bool,
        typer.Option(
            "--print-catalogue",
            help="Print the shipped catalogue, to edit.",
            rich_help_panel=OUTPUT,
        ),
    ] = False,
) -> None:
    """Find the mix of GPU, TPU and Groq that serves your traffic in budget for the least money."""
    from backends.sim.engine import EngineProfile
    from router.lab.plan import command
    from router.lab.plan.demand import measure_demand, steady_traffic
    from router.lab.plan.offers import SHIPPED
    from router.lab.plan.planner import make_plan
    from router.lab.plan.report import build_report
    from router.lab.plan.today import around_today
    from router.lab.report import Progress, ReportOutput
    from router.lab.traffic import Traffic, load_traffic
    from router.lab.workload import has_conversations, speed_up

    if print_catalogue:
        typer.echo(SHIPPED.read_text(encoding="utf-8"), nl=False)
        return
    typed = zip(_SHAPE, (rate, input_tokens, output_tokens, spread), strict=True)
    shape: dict[str, Any] = {key: value for key, value in typed if value is not None}
    with lab_errors():
        if trace and shape:
            flag = next(iter(shape)).replace("_", "-")
            raise LabError(f"--{flag} does not apply to a trace. To scale a trace, use --speed.")
        output = ReportOutput(as_json, out)
        if write_config:
            command.check_new(write_config)
        wanted = None if target is None else command.parse_target(target)
        listed, own = command.gather_options(
            catalogue, add or (), config, model, pay, replicas or ()
        )
        steady, copies = ([], 1) if trace else steady_traffic(**_SHAPE | shape, seed=seed)
        traffic = load_traffic(
            trace,
            hints=hints,
            speed=speed,
            first=first,
            budgets=budgets,
            prompt_allowance_ms=prompt_allowance_ms,
            seed=seed,
            model=own.model if own else None,
            default=Traffic(steady, "Poisson arrivals"),
        )
        if has_conversations(traffic.workload):
            raise LabError(
                f"{traffic.source} holds conversations. plan needs fixed arrival times, and a "
                "turn waits for the answer before it. Use simulate or loadtest."
            )
        if trace:
            traffic.warnings += command.span_warnings(traffic.workload, hours_a_day)
        workload, share = command.aim_at(traffic.workload, wanted)
        profiles = (option.profile() for option in listed.options.values())
        engines = [profile for profile in profiles if isinstance(profile, EngineProfile)]
        with Progress("Planning", 1) as progress:
            demand = measure_demand(workload, hours_a_day, engines, copies=copies, seed=seed)
            settings = own.model.config.routing.settings() if own else None
            result = make_plan(listed, demand, share, seed, progress.update, settings)
            around = []
            if own:
                pool = measure_demand(speed_up(workload, copies), hours_a_day, (), in_cells=False)
                around = around_today(own, pool, share, seed, partial(progress.advance, 0))
        report = build_report(result, traffic, own, around)
        try:
            output.emit(report)
        finally:
            # Even if the report's reader has gone, as in `| head`.
            if write_config:
                command.write_new(write_config, report.data["config"])
                typer.echo(f"Wrote {write_config}", err=True)
