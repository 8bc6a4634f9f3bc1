"""What a team's traffic would cost through the gateway, against what its log says that it cost."""

from dataclasses import dataclass, replace
from statistics import fmean

from router.lab.plan.own_fleet import OwnFleet
from router.lab.sampling import stretches, without_silences
from router.lab.scores import Run
from router.lab.simulate import POLICY, Comparison, OnProgress, compare
from router.lab.words import counted
from router.lab.workload import Arrival, Logged, Workload, has_conversations, host_of

# Tuning the rules replays the traffic hundreds of times, so a long log is sampled.
_MOST_REQUESTS = 20_000


@dataclass(frozen=True, slots=True)
class Bill:
    """For all of the traffic, however much of it was simulated."""

    metered_usd: float
    hardware_usd: float
    # `None` if the log does not time its requests.
    met_share: float | None

    @property
    def total_usd(self) -> float:
        return self.metered_usd + self.hardware_usd


@dataclass(frozen=True, slots=True)
class Savings:
    fleet: OwnFleet
    requests: int
    simulated_requests: int
    duration_s: float
    simulated: Bill
    # `None` if the traffic does not say what it cost.
    logged: Bill | None
    warnings: list[str]

    @property
    def saved_usd(self) -> float | None:
        return self.logged.total_usd - self.simulated.total_usd if self.logged else None


def compare_on_own_fleet(
    workload: Workload, fleet: OwnFleet, seed: int, on_progress: OnProgress, *, as_logged: bool
) -> tuple[Comparison, Savings]:
    """`as_logged` is false for traffic that was sped up, whose bill is no longer the log's."""
    closed_loop = has_conversations(workload)
    sample = workload if closed_loop else without_silences(stretches(workload, _MOST_REQUESTS))
    backends = [backend.simulated() for backend in fleet.backends]
    comparison = compare(sample, backends, seed, on_progress, fleet.model.config.routing.settings())
    duration_s = comparison.duration_s if closed_loop else workload[-1].at_s - workload[0].at_s
    # Hardware is paid for through the silences too, so the sample bears its share of all the time.
    comparison = replace(comparison, duration_s=duration_s * len(sample) / len(workload))

    run = comparison.runs[POLICY]
    hardware_usd = comparison.hourly_usd * len(workload) / len(sample)
    simulated = Bill(
        run.cost_usd * _tokens(workload) / _tokens(sample), hardware_usd, run.met_share
    )
    warnings = []
    if len(sample) < len(workload):
        warnings.append(
            f"{len(sample):,} of the {len(workload):,} requests were simulated, in stretches from "
            "the quietest to the busiest. The spend on all of them is scaled up by tokens."
        )
    logged = None
    if any(arrival.logged and arrival.logged.cost_usd is not None for arrival in workload):
        if as_logged:
            logged = _logged_bill(workload, fleet, hardware_usd, warnings)
        else:
            warnings.append("With --speed, the result is not compared with what the log spent.")
    if refused := _refused(run):
        warnings.append(
            f"No backend could take {counted(refused, 'request')}. Each counts as a missed budget "
            "and costs nothing, which flatters the bill."
        )
    savings = Savings(fleet, len(workload), len(sample), duration_s, simulated, logged, warnings)
    return comparison, savings


def _logged_bill(
    workload: Workload, fleet: OwnFleet, hardware_usd: float, warnings: list[str]
) -> Bill:
    owned = [backend for backend in fleet.backends if not backend.price.metered]
    owned_hosts = {host_of(url) for it in owned for url in fleet.model.backends[it.name].url}
    engines_are_owned = all(it in owned for it in fleet.backends if it.option.engine)

    def on_own_hardware(logged: Logged) -> bool:
        on_owned_vllm = logged.on_vllm and bool(owned) and engines_are_owned
        return logged.served_free or logged.host in owned_hosts or on_owned_vllm

    entries = [arrival.logged for arrival in workload if arrival.logged]
    in_house = [entry for entry in entries if on_own_hardware(entry)]
    elsewhere = [entry for entry in entries if not on_own_hardware(entry)]
    # LiteLLM can put a price per token on a team's own GPUs. Nobody is paid that money.
    if charged_back := sum(bool(entry.cost_usd) for entry in in_house):
        warnings.append(
            f"The log prices {counted(charged_back, 'request')} that your own hardware served. "
            "That is not counted as spend, as the hardware is paid by the hour."
        )
    if unpriced := sum(entry.answered and not entry.cost_usd for entry in elsewhere):
        warnings.append(f"The log has no price for {counted(unpriced, 'request')}, counted as $0.")
    # A team that paid for every token has no hardware yet, so all of its price is a new cost.
    if hardware_usd and not in_house:
        warnings.append(
            "No request in the log ran on your own hardware, so its hourly price counts against "
            "the saving. If some did, give that backend the url that the log has for it."
        )
    judged = [met for arrival in workload if (met := _met_in_log(arrival)) is not None]
    return Bill(
        sum(entry.cost_usd or 0.0 for entry in elsewhere),
        hardware_usd if in_house else 0.0,
        fmean(judged) if judged else None,
    )


def _met_in_log(arrival: Arrival) -> bool | None:
    """Whether the logged times are within the budget that the request is simulated with."""
    logged = arrival.logged
    if not (logged and arrival.budget) or logged.latency_s is None:
        return None
    if not logged.answered:
        return False
    ttft_s = logged.ttft_s if arrival.streamed else None
    return arrival.budget.met(ttft_s, logged.latency_s, arrival.output_tokens)


def _refused(run: Run) -> int:
    return sum(not result.backend for result in run.results)


def _tokens(workload: Workload) -> int:
    return sum(arrival.input_tokens + arrival.output_tokens for arrival in workload)
