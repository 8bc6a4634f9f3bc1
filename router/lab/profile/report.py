"""A profile's report: what was found, and how closely it reproduces what was timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from router.lab.profile.command import ProfileResult
from router.lab.profile.probe import Check
from router.lab.profile.samples import TimedRequest, medians, replay
from router.lab.report import MUTED, Conclusion, LabReport, Plot, Stat, Table, Text, duration, usd
from router.lab.words import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POOR_ERROR = 0.2
_FEWEST_TO_CHECK = 8
_MEANINGS = {
    "base_ms": "Each step",
    "prefill_ms": "Each prompt token",
    "seq_ms": "Each sequence in a step",
    "kv_ms": "Each token of their context",
    "overhead_ms": "Each request, the network included",
    "attention_tokens": "Depth at which a prompt token costs double",
    "step_tokens": "Most tokens in a step",
    "max_sequences": "Most sequences at once",
    "kv_tokens": "Size of the KV cache",
    "context_tokens": "Longest prompt and answer",
    "queue_ms": "Wait before prefill, the network included",
    "decode_ms": "Each output token",
}

# A round's name, its samples as measured, and as the profile gives them.
_Replayed = tuple[str, list[TimedRequest], list[TimedRequest]]


def build_report(profile: ProfileResult, path: Path) -> LabReport:
    endpoint, findings = profile.endpoint, profile.findings
    rounds = [(it.name, it.samples, replay(profile.speed, it.samples)) for it in findings.rounds]
    figures = [
        [name, _show(value), basis, _MEANINGS.get(name, "Rate limit")]
        for name, (value, basis) in profile.figures.items()
    ]
    return LabReport(
        command="profile",
        verdict=_verdict(profile.findings.check),
        title=f"Profile of {endpoint.model}",
        subtitle=f"From {len(findings.results):,} requests to {endpoint.url}.",
        stats=list(_stats(profile)),
        warnings=[*endpoint.warnings, *_warnings(profile)],
        sections=[
            Table("Speed", ["Figure", "Value", "Basis", "Meaning"], figures),
            _rounds(rounds),
            Plot("First token", partial(_against, rounds, lambda sample: sample.ttft_s)),
            Plot("TPOT", partial(_against, rounds, lambda sample: sample.tpot_s)),
            Text("Next", f"latency-router plan --add {quote(str(path))}", code=True),
        ],
        data={
            "catalogue": profile.catalogue.model_dump(mode="json", exclude_none=True),
            "cost_usd": profile.cost_usd,
            "check": findings.check and _check_json(findings.check),
            "rounds": [it._asdict() for it in findings.rounds],
        },
    )


def _verdict(check: Check | None) -> Conclusion:
    if check is None or check.requests < _FEWEST_TO_CHECK:
        return Conclusion(
            "This profile is unchecked: too few requests fitted into the run to test it.", "mixed"
        )
    error = _worst_error(check)
    if error > _POOR_ERROR:
        return Conclusion(
            f"Do not plan with this profile yet: on traffic that it had not seen, it was off by "
            f"{error:.0%}.",
            "bad",
        )
    return Conclusion(
        "This profile is good enough to plan with: on traffic that it had not seen, it predicted "
        f"the median first token and TPOT to within {max(error, 0.01):.0%}.",
        "good",
    )


def _worst_error(check: Check) -> float:
    pairs = zip(check.predicted, check.measured, strict=True)
    return max(abs(predicted / measured - 1) for predicted, measured in pairs)


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value[50]:g} (p10 {value[10]:g}, p90 {value[90]:g})"
    return f"{value:,}" if isinstance(value, int) else f"{value:,g}"


def _check_json(check: Check) -> dict[str, Any]:
    measured, predicted = check.measured._asdict(), check.predicted._asdict()
    return {"requests": check.requests, "measured": measured, "predicted": predicted}


def _stats(profile: ProfileResult) -> Iterator[Stat]:
    if check := profile.findings.check:
        for label, real, model in zip(
            ("First token", "TPOT"), check.measured, check.predicted, strict=True
        ):
            yield Stat(
                f"{label}, error",
                f"{model / real - 1:+z.0%}",
                f"predicted {duration(model)}, median {duration(real)} of {check.requests} unseen",
            )
    if profile.cost_usd is not None:
        yield Stat("Cost of this run", usd(profile.cost_usd), "at the prices given")


def _rounds(rounds: Sequence[_Replayed]) -> Table:
    rows = []
    for name, real, model in rounds:
        times = zip(medians(real), medians(model), strict=True)
        rows.append([name, f"{len(real):,}", *(duration(s) for pair in times for s in pair)])
    return Table(
        "Rounds",
        ["Sent", "Answers", "First token", "Modelled", "TPOT", "Modelled"],
        rows,
        note="Medians. The model was fitted to these rounds.",
    )


def _against(
    rounds: Sequence[_Replayed], time_of: Callable[[TimedRequest], float], axes: "Axes"
) -> None:
    from matplotlib.ticker import LogLocator

    real = [1000 * time_of(sample) for _, samples, _ in rounds for sample in samples]
    model = [1000 * time_of(sample) for _, _, samples in rounds for sample in samples]
    span = (min(real + model) / 1.5, max(real + model) * 1.5)
    axes.loglog(real, model, ".", markersize=4, alpha=0.6)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3) if span[1] > 30 * span[0] else (1, 2, 5)))
    axes.plot(span, span, color=MUTED, linewidth=1, linestyle="--")
    axes.set(xlabel="measured, milliseconds", ylabel="modelled", xlim=span, ylim=span)


def _warnings(profile: ProfileResult) -> Iterator[str]:
    findings, figures, check = profile.findings, profile.figures, profile.findings.check
    if failed := [result for result in findings.results if result.error]:
        yield (
            f"Left out {counted(len(failed), 'failed request')}, such as this one "
            f"({failed[0].error}): {failed[0].error_message}"
        )
    if any(result.estimated and not result.error for result in findings.results):
        yield "The server reports no usage, so token counts are estimates."
    if check is None or check.requests < _FEWEST_TO_CHECK:
        more = "--duration" if profile.cost_usd is None else "--duration or --max-cost-usd"
        yield f"Too few requests fitted into the run to check the profile well. Raise {more}."
    elif _worst_error(check) > _POOR_ERROR:
        yield (
            f"The profile missed unseen traffic by over {_POOR_ERROR:.0%}. Check that nothing else "
            "uses the endpoint, or raise --duration."
        )
    if "queue_ms" in figures:
        if not profile.endpoint.quotas:
            yield "No rate limit was reported. If there is one, add tokens_per_minute to the file."
        return
    if not findings.max_sequences:
        yield (
            f"It ran all {findings.largest_burst} of the largest burst at once, and is assumed to "
            "run no more. If it does, raise max_sequences in the file."
        )
    if not profile.endpoint.kv_tokens:
        yield "The server does not report the size of its KV cache, so kv_tokens is a guess."
