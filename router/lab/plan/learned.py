"""The speeds that a gateway has learned for its backends, in a catalogue's terms."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

from router.config.schema import BackendConfig
from router.lab.errors import LabError
from router.lab.own_config import upstream_model
from router.lab.plan.catalogue import Source
from router.policy.model import snapshot
from router.policy.model.lengths import LengthModel
from router.policy.model.miss_penalty import MissPenalties
from router.policy.types import Work
from router.state.learned import FILE_NAME

_SOURCE = "gateway"
_PERCENTILES = (0, 1, 10, 25, 50, 75, 90, 99, 100)
# The gateway does not save quotas, and Groq always has some. These are its developer plan's.
_GROQ_QUOTAS = {"tokens_per_minute": 250_000, "requests_per_minute": 1000}


@dataclass(frozen=True, slots=True)
class LearnedSpeed:
    # An option's `engine` or `hosted`, and its `caution`.
    keys: dict[str, Any]
    served_as: str
    endpoints: int


@dataclass(frozen=True, slots=True)
class LearnedSpeeds:
    # By each endpoint's identity.
    saved: dict[str, snapshot.SavedEndpoint]
    sources: dict[str, Source]

    def of(self, backend: BackendConfig) -> LearnedSpeed | None:
        known = {key: value for key, value in self.saved.items() if _is_of(key, backend)}
        if not known:
            return None
        known = _of_latest_model(known)
        served_as = list(known)[-1].rpartition(" ")[2]
        return LearnedSpeed(_speed(backend, list(known.values())), served_as, len(known))


def read_learned(directory: Path) -> LearnedSpeeds:
    """Empty if no gateway has saved anything there."""
    path = directory / FILE_NAME
    try:
        saved = snapshot.load(json.loads(path.read_bytes()), LengthModel(), MissPenalties())
        date = datetime.fromtimestamp(path.stat().st_mtime, UTC).date().isoformat()
    except FileNotFoundError:
        return LearnedSpeeds({}, {})
    except (OSError, ValueError, RecursionError) as error:
        raise LabError(f"--config: cannot use {path}: {error}") from None
    source = Source(title="What the gateway learned while serving", date=date)
    return LearnedSpeeds(saved, {_SOURCE: source})


def _is_of(identity: str, backend: BackendConfig) -> bool:
    """An identity is an endpoint's kind, URL, perhaps its address, and its model."""
    kind, _, rest = identity.partition(" ")
    url = rest.partition(" ")[0].removesuffix("/v1")
    urls = [known.removesuffix("/v1") for known in backend.url]
    model = upstream_model(backend)
    return (
        kind == backend.kind
        and (url in urls or not urls)
        and (model is None or rest.endswith(f" {model}"))
    )


def _of_latest_model(known: dict[str, snapshot.SavedEndpoint]) -> dict[str, snapshot.SavedEndpoint]:
    """The file also remembers what the same servers ran before."""
    model = list(known)[-1].rpartition(" ")[2]
    return {key: profile for key, profile in known.items() if key.endswith(f" {model}")}


def _speed(backend: BackendConfig, profiles: list[snapshot.SavedEndpoint]) -> dict[str, Any]:
    weights = Work._make(map(median, zip(*(profile.weights for profile in profiles), strict=True)))
    if weights.prefill:
        caution = "It is taken to hold no more at once than the gateway has seen it hold."
        return {"engine": _engine(weights, profiles), "caution": caution}
    usual = _GROQ_QUOTAS if backend.kind == "groq" else {}
    quotas = {key: {"value": limit, "basis": "guessed"} for key, limit in usual.items()}
    otherwise = "those of Groq's developer plan" if usual else "none"
    return {
        "hosted": _hosted(weights, profiles[-1]) | quotas,
        "caution": f"Its quotas are those under rate in the config, or else {otherwise}.",
    }


def _engine(weights: Work, profiles: list[snapshot.SavedEndpoint]) -> dict[str, Any]:
    # In the simulated engine every prefill delays the batch, so all prefill time counts as such.
    prefill_s = weights.prefill + weights.own_prefill
    # The peaks are only what traffic has reached, so the policy's priors serve as minimums.
    sequences = max(16, *(round(profile.peak_sequences) for profile in profiles))
    tokens = max(65_536, *(round(profile.peak_tokens) for profile in profiles))
    return {
        "base_ms": _figure(1000 * weights.steps),
        "prefill_ms": _figure(1000 * prefill_s),
        "seq_ms": _figure(1000 * weights.sequences),
        "kv_ms": _figure(1000 * weights.context),
        "overhead_ms": _figure(1000 * weights.calls),
        "attention_tokens": _figure(prefill_s / weights.attention) if weights.attention else None,
        "max_sequences": _figure(sequences, "guessed"),
        "kv_tokens": _figure(tokens, "guessed"),
    }


def _hosted(weights: Work, profile: snapshot.SavedEndpoint) -> dict[str, Any]:
    return {
        "queue_ms": _figure(_log_logistic(1000 * weights.calls, profile.first_token_spread)),
        "prefill_ms": _figure(1000 * weights.own_prefill),
        "decode_ms": _figure(_log_logistic(1000 * weights.steps, profile.pace_spread)),
    }


def _log_logistic(median_ms: float, width: float) -> dict[float, float]:
    """The policy's log-logistic error distribution, with each tail cut at 0.1%."""
    shares = {percentile: min(max(percentile / 100, 0.001), 0.999) for percentile in _PERCENTILES}
    return {at: median_ms * (share / (1 - share)) ** min(width, 1) for at, share in shares.items()}


def _figure(value: Any, basis: str = "fitted") -> dict[str, Any]:
    return {"value": value, "basis": basis, "source": _SOURCE}
