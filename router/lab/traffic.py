"""From the traffic options that the lab commands share to a workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from router.lab.budgets import parse_mix
from router.lab.conversations import generate
from router.lab.errors import LabError
from router.lab.own_config import OwnModel
from router.lab.traces import load_trace
from router.lab.traces.weka import Replay
from router.lab.words import counted
from router.lab.workload import (
    Workload,
    has_conversations,
    poisson_times,
    scale_budgets,
    speed_up,
    synthetic,
    with_budgets,
)
from router.policy.budget import BUILT_IN_CLASSES

_MOST_CONVERSATIONS = 20_000
_MOST_NAMES = 10


@dataclass(slots=True)
class Traffic:
    """A workload, and what a report should say of where it came from."""

    workload: Workload
    source: str
    budgets: str = ""
    warnings: list[str] = field(default_factory=list)

    def describe(self) -> str:
        return f"{counted(len(self.workload), 'request')} from {self.source}, with {self.budgets}."


def load_traffic(
    trace: Path | None,
    *,
    hints: Sequence[str] | None = None,
    speed: float = 1.0,
    first: int | None = None,
    budgets: str | None = None,
    prompt_allowance_ms: float = 0.0,
    seed: int = 0,
    model: OwnModel | None = None,
    default: Traffic | None = None,
    conversations: float | None = None,
    duration_s: float = 360.0,
) -> Traffic:
    """Read `trace`, or else take `default` or the synthetic workload. All get budgets.

    Generated traffic lasts `duration_s`. `conversations` is how many start each second.
    With a config's `model`, a log is cut down to its requests, and the config's classes apply.
    """
    classes = model.classes if model else BUILT_IN_CLASSES
    mix = None if budgets is None else parse_mix(budgets, classes)
    if trace is None:
        if conversations:
            default = _generated_conversations(conversations, duration_s, seed)
        traffic = default or Traffic(
            synthetic(duration_s, seed=seed), "the built-in synthetic workload"
        )
        workload, source, warnings = traffic.workload[:first], traffic.source, traffic.warnings
    else:
        replay = Replay(conversations, seed) if conversations else Replay(seed=seed)
        workload, warnings = load_trace(
            trace, first=first, hints=hints or (), classes=classes, replay=replay
        )
        source = trace.name
        workload, mixed = _of_one_model(workload, model)
        warnings += [f"{source}: {warning}" for warning in mixed]
        if conversations and workload[0].conversation is None:
            raise LabError(
                f"--conversations does not apply to {source}, which holds single requests. "
                "To scale it, use --speed."
            )
    if speed != 1:
        workload = speed_up(workload, speed)
        source += f" at {speed:g}x speed"

    own = sum(arrival.budget is not None for arrival in workload)
    if mix is not None:
        workload, note = with_budgets(workload, mix, seed=seed, keep=False), f"budgets {budgets}"
    elif own == len(workload):
        note = "its own budgets"
    elif model:
        workload = with_budgets(workload, [(classes[model.default_class], 1)])
        note = f"class {model.default_class} (the default for {model.name})"
        if own:
            note += f" for the {len(workload) - own:,} that have none"
    elif has_conversations(workload):
        # No backend starts on a long, uncached prompt within the reference mix's limits.
        workload = with_budgets(workload, [(classes["standard"], 1)])
        note = "class standard (assumed)"
    else:
        workload, note = with_budgets(workload, seed=seed), "the reference mix of budgets (assumed)"
        if own:
            note += f" for the {len(workload) - own:,} that have none"
    if prompt_allowance_ms:
        workload = scale_budgets(workload, prompt_allowance_ms / 1000)
        note += f", plus {prompt_allowance_ms:g} ms for each 1,000 prompt tokens"
    return Traffic(workload, source, note, warnings)


def _of_one_model(workload: Workload, model: OwnModel | None) -> tuple[Workload, list[str]]:
    """A log's requests for this model, and a warning if the log has others."""
    names = {arrival.logged.model for arrival in workload if arrival.logged}
    wanted = set(filter(model.answers_to, names)) if model else set()
    if model and not wanted:
        # The log may know the model by another name, but not by that of the config's other models.
        wanted = {name for name in names if not model.belongs_to_another(name)}
        if names and not wanted:
            raise LabError(
                f"The log has no request for {model.name}. Choose among {_listed(names)} "
                "with --model."
            )
    warnings = []
    if model and wanted != names:
        kept = [it for it in workload if it.logged and it.logged.model in wanted]
        warnings.append(
            f"Left out {counted(len(workload) - len(kept), 'request')} for models other than "
            f"{model.name}: {_listed(names - wanted)}."
        )
        workload, names = kept, wanted
    if len(names) > 1 and not (model and all(map(model.answers_to, names))):
        warnings.append(f"It mixes the models {_listed(names)}. All are read as one's traffic.")
    return workload, warnings


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(name[:80] for name in sorted(names)[:_MOST_NAMES]) + more


def _generated_conversations(rate: float, duration_s: float, seed: int) -> Traffic:
    if rate * duration_s > _MOST_CONVERSATIONS:
        raise LabError(
            f"That is over {_MOST_CONVERSATIONS:,} conversations. Lower --conversations."
        )
    # The first starts at once, so that a low rate still gives one.
    times = [0.0, *poisson_times(rate, duration_s, seed=seed)]
    return Traffic(generate(times, seed=seed), f"generated conversations, {rate:g} a second")
