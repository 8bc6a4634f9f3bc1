from pathlib import Path
from typing import Annotated, Any

import typer

from router.cli.lab_options import (
    FLEET,
    Budgets,
    Conversations,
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


def _fleet(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=FLEET)


def simulate(
    trace: Trace = None,
    hints: TraceHints = None,
    conversations: Conversations = None,
    speed: Speed = 1.0,
    first: First = None,
    budgets: Budgets = None,
    prompt_allowance_ms: PromptAllowance = 0.0,
    seed: Seed = 0,
    config: Annotated[
        Path | None, _fleet("FILE", "Simulate this gateway config's backends. None is contacted.")
    ] = None,
    model: Annotated[
        str | None, _fleet("NAME", "Which of its models. By default the first.")
    ] = None,
    add: Annotated[
        list[Path] | None, _fleet("FILE", "A profile, for the speed of the backend of its name.")
    ] = None,
    replicas: Replicas = None,
    as_json: Json = False,
    out: Out = None,
) -> None:
    """Compare the routing policy with the usual rules, on simulated backends in virtual time."""
    from backends.sim.fleet import REFERENCE_FLEET, with_prompt_cache
    from router.lab.own_config import read_own_model
    from router.lab.plan.offers import load_catalogue
    from router.lab.plan.own_fleet import check_profiles_match, own_fleet
    from router.lab.report import Progress, ReportOutput
    from router.lab.savings import compare_on_own_fleet
    from router.lab.savings_report import build_savings_report
    from router.lab.simulate import compare
    from router.lab.simulate_report import build_report
    from router.lab.traffic import load_traffic
    from router.lab.workload import has_conversations
    from router.state.learned import default_directory

    with lab_errors():
        output = ReportOutput(as_json, out)
        own = None
        if config:
            own_model = read_own_model(config, model)
            profiles = [load_catalogue(path) for path in add or ()]
            check_profiles_match(profiles, own_model)
            own = own_fleet(own_model, default_directory(), profiles, replicas or ())
        elif model or add or replicas:
            raise LabError("--model, --add and --replicas describe your own fleet. Add --config.")
        traffic = load_traffic(
            trace,
            hints=hints,
            speed=speed,
            first=first,
            budgets=budgets,
            prompt_allowance_ms=prompt_allowance_ms,
            seed=seed,
            model=own.model if own else None,
            conversations=conversations,
        )
        if own:
            with Progress("Simulating", 1) as progress:
                comparison, savings = compare_on_own_fleet(
                    traffic.workload, own, seed, progress.update, as_logged=speed == 1
                )
            output.emit(build_savings_report(comparison, savings, traffic))
            return
        fleet = REFERENCE_FLEET
        if has_conversations(traffic.workload):
            fleet = [with_prompt_cache(backend) for backend in fleet]
        with Progress("Simulating", 1) as progress:
            comparison = compare(traffic.workload, fleet, seed, progress.update)
        output.emit(build_report(comparison, traffic))
