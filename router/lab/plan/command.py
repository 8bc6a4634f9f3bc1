"""From what was typed to the inputs of a plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from router.lab.errors import LabError
from router.lab.own_config import read_own_model
from router.lab.plan.catalogue import Catalogue
from router.lab.plan.costs import WAY_KINDS
from router.lab.plan.offers import SHIPPED, Shortlist, is_model, load_catalogue, shortlist
from router.lab.plan.own_fleet import OwnFleet, own_fleet
from router.lab.report import usd
from router.lab.report.output import check_writable
from router.lab.workload import Workload
from router.state.learned import default_directory


def gather_options(
    catalogue: Path | None,
    added: Sequence[Path],
    config: Path | None,
    model: str | None,
    pay: str | None,
    replicas: Sequence[str] = (),
) -> tuple[Shortlist, OwnFleet | None]:
    """The options to choose from, and with `config` the fleet that there is today."""
    catalogues = [load_catalogue(path) for path in (catalogue or SHIPPED, *added)]
    own = None
    if config:
        own_model = read_own_model(config, model, or_first=True)
        own = own_fleet(own_model, default_directory(), catalogues[1:], replicas)
        catalogues.append(own.catalogue)
        if model in own_model.config.models and not _is_served(model, catalogues):
            # It is only what callers ask for, such as `chat`. Its backends say which model it is.
            model = None
    elif replicas:
        raise LabError("--replicas describes your own fleet. Add --config.")
    ways = [way.strip().replace("-", "_") for way in pay.split(",")] if pay else WAY_KINDS
    listed = shortlist(catalogues, model, ways, own.model.backends if own else ())
    listed = replace(listed, purchases_last=not pay)
    return _beside_own(listed, own) if own else listed, own


def _beside_own(listed: Shortlist, own: OwnFleet) -> Shortlist:
    """A team's Groq stands in for the catalogue's: the two would be one quota, counted twice."""
    mine = own.catalogue.options
    on_groq = {option.served_as for option in mine.values() if option.kind == "groq"}
    options = {
        name: option
        for name, option in listed.options.items()
        if name in mine or option.kind != "groq" or option.served_as not in on_groq
    }
    # An option is paid in one way only.
    hourly_left_out = [
        f"{it.name} is ranked by its token prices alone. Add its {usd(it.price.hourly)} an hour "
        "to any fleet that has it. Today's bill includes that."
        for it in own.backends
        if it.price.hourly and it.option.per_token
    ]
    warnings = [*own.warnings, *hourly_left_out, *listed.warnings]
    return replace(listed, options=options, warnings=warnings)


def _is_served(model: str, catalogues: Sequence[Catalogue]) -> bool:
    options = (option for catalogue in catalogues for option in catalogue.options.values())
    return any(is_model(option.model or option.served_as or "", model) for option in options)


def parse_target(text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        share = float(number) / (100 if "%" in text or float(number) > 1 else 1)
    except ValueError:
        share = 0.0
    if not 0 < share <= 1:
        raise LabError(f"--target: {text!r} is not a share of budgets. Write it like 99% or 0.99.")
    return round(share, 8)


def aim_at(workload: Workload, target: float | None) -> tuple[Workload, float]:
    """Have the policy aim for `target` in every class, or else take the budgets' own."""
    budgets = [arrival.budget for arrival in workload if arrival.budget]
    if target is None:
        return workload, round(fmean(budget.target for budget in budgets), 6)
    aimed = {budget: replace(budget, target=target) for budget in set(budgets)}
    return [replace(a, budget=a.budget and aimed[a.budget]) for a in workload], target


def span_warnings(workload: Workload, hours_a_day: float) -> list[str]:
    span_h = (workload[-1].at_s - workload[0].at_s) / 3600
    if 0 < span_h < 5 / 60:
        return [f"The trace spans only {3600 * span_h:.3g} s. A longer one gives a surer plan."]
    if hours_a_day == 24 or span_h <= 1.1 * hours_a_day:
        return []
    return [
        f"The trace spans {span_h:,.1f} hours, but --hours-a-day bills its mean rate for only "
        f"{hours_a_day:g} a day. If it has its own quiet hours, leave that option out."
    ]


def check_new(path: Path) -> None:
    if path.exists():
        raise LabError(f"--write-config: {path} exists. Name a new file, or remove that one.")
    check_writable(path)


def write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}.") from None
