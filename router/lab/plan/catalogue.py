"""What a catalogue may say: the options, how fast each is, and the ways to pay for it.

`docs/plan.md` describes each key.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from backends.sim.engine import EngineProfile
from backends.sim.hosted import HostedProfile, Quantiles
from backends.types import Kind, Price
from router.config.errors import suggest
from router.config.fields import Count, Name, Positive, Section, Url, Usd, Version

_Value = TypeVar("_Value")
_UNLIMITED = 10**12


class Figure(Section, Generic[_Value]):
    """A number and where it came from. A bare number is the user's own, and taken as given."""

    value: _Value
    basis: Literal["measured", "fitted", "guessed", "given"] = "given"
    source: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        spelled_out = isinstance(given, dict) and any(key in given for key in cls.model_fields)
        return given if spelled_out else {"value": given}


def _constant(given: Any) -> Any:
    return given if isinstance(given, dict) else {0: given, 100: given}


def _whole_range(percentiles: dict[float, float]) -> dict[float, float]:
    ordered = dict(sorted(percentiles.items()))
    if not ordered or min(ordered) != 0 or max(ordered) != 100:
        raise ValueError("give percentiles from 0 to 100, such as {0: 20, 50: 30, 100: 90}")
    if list(ordered.values()) != sorted(ordered.values()):
        raise ValueError("a higher percentile has a lower value; check their order")
    return ordered


_Amount = Annotated[float, Field(ge=0, le=1e9)]
_Percentiles = Annotated[
    dict[float, _Amount], BeforeValidator(_constant), AfterValidator(_whole_range)
]


class Source(Section):
    title: str
    date: str


class EngineSpeed(Section):
    """A batching engine: the terms of `backends.sim.engine`'s step model, and its limits."""

    base_ms: Figure[Positive]
    prefill_ms: Figure[_Amount]
    seq_ms: Figure[_Amount]
    kv_ms: Figure[_Amount]
    overhead_ms: Figure[_Amount] | None = None
    attention_tokens: Figure[Positive] | None = None
    kv_tokens: Figure[Count] | None = None
    step_tokens: Figure[Count] | None = None
    max_sequences: Figure[Count] | None = None
    context_tokens: Figure[Count] | None = None

    def profile(self) -> EngineProfile:
        return EngineProfile(**{name: figure.value for name, figure in self if figure})


class HostedSpeed(Section):
    """An API that load does not slow. Each time is one number, or a value for each percentile."""

    queue_ms: Figure[_Percentiles]
    prefill_ms: Figure[_Percentiles]
    decode_ms: Figure[_Percentiles]
    network_ms: Figure[_Percentiles] | None = None
    tokens_per_minute: Figure[Count] | None = None
    requests_per_minute: Figure[Count] | None = None
    requests_per_day: Figure[Count] | None = None
    context_tokens: Figure[Count] | None = None

    @model_validator(mode="after")
    def _takes_time(self) -> Self:
        if not self.decode_ms.value[0]:
            raise ValueError("decode_ms must be above 0 at every percentile")
        return self

    def profile(self) -> HostedProfile:
        values: dict[str, Any] = dict.fromkeys(QUOTAS, _UNLIMITED)
        values["network_ms"] = _quantiles({0: 0, 100: 0})
        for name, figure in self:
            if figure:
                values[name] = _quantiles(figure.value) if name.endswith("_ms") else figure.value
        return HostedProfile(**values)


QUOTAS = ("tokens_per_minute", "requests_per_minute", "requests_per_day")


def _quantiles(percentiles: dict[float, float]) -> Quantiles:
    return tuple((percentile / 100, value) for percentile, value in percentiles.items())


class OnDemand(Section):
    """Billed for the busy hours alone."""

    hourly: Figure[Usd]


class Committed(Section):
    """Billed for every hour."""

    years: Positive
    hourly: Figure[Usd]


class Bought(Section):
    price: Figure[Usd]
    years: Figure[Positive]
    usd_per_kwh: Figure[Usd]
    # Housing, cooling and upkeep, as a share of the price and the electricity.
    overhead: Figure[Annotated[float, Field(ge=0, le=5)]]


class PerToken(Section):
    """USD per million tokens."""

    input: Figure[Usd]
    output: Figure[Usd]
    cached_input: Figure[Usd] | None = None

    def price(self) -> Price:
        cached_input = self.cached_input.value if self.cached_input else None
        return Price(self.input.value, self.output.value, cached_input)


class CatalogueOption(Section):
    """One replica of a model on some hardware, or one account with a hosted API."""

    kind: Kind
    # With none, it serves whichever model is being planned.
    model: str | None = None
    # Options on one chip have prices that move together.
    chip: str | None = None
    # For the starter config.
    served_as: str | None = None
    url: Url | None = None
    # Shown whenever the option is part of the winner.
    caution: str | None = None
    max_replicas: Count | None = None
    watts: Figure[Positive] | None = None
    engine: EngineSpeed | None = None
    hosted: HostedSpeed | None = None
    on_demand: OnDemand | None = None
    committed: tuple[Committed, ...] = ()
    bought: Bought | None = None
    per_token: PerToken | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if (self.engine is None) == (self.hosted is None):
            raise ValueError("give its speed under either engine or hosted")
        by_time = self.on_demand or self.committed or self.bought
        if not by_time and not self.per_token:
            raise ValueError("add a way to pay: on_demand, committed, bought or per_token")
        if self.per_token and by_time:
            raise ValueError("is paid both per token and by time; make it two options")
        if self.hosted and by_time:
            raise ValueError("a hosted API is paid per_token; describe hardware under engine")
        if self.engine and self.kind == "groq":
            raise ValueError("kind groq is a hosted API; give its speed under hosted")
        if self.bought and not self.watts:
            raise ValueError("bought needs watts, to price the electricity")
        return self

    def profile(self) -> EngineProfile | HostedProfile:
        speed = self.engine or self.hosted
        assert speed
        return speed.profile()


class Catalogue(Section):
    version: Version = 1
    sources: dict[str, Source] = Field({})
    options: Annotated[dict[Name, CatalogueOption], Field(min_length=1)]

    @model_validator(mode="after")
    def _sources_resolve(self) -> Self:
        for name, option in self.options.items():
            for path, figure in figures(option):
                if figure.source is not None and figure.source not in self.sources:
                    fix = suggest(figure.source, self.sources) if self.sources else "add it"
                    raise ValueError(
                        f"options.{name}.{'.'.join(path)}.source: "
                        f"'{figure.source}' is not under sources; {fix}"
                    )
        return self

    def to_yaml(self) -> str:
        values = {"version": self.version, **self.model_dump(mode="json", exclude_defaults=True)}
        return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=100)


def figures(part: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Figure[Any]]]:
    """Every figure within a part of a catalogue, with the keys that lead to it."""
    if isinstance(part, Figure):
        yield path, part
    elif isinstance(part, Section | tuple):
        for key, inner in part if isinstance(part, Section) else enumerate(part):
            yield from figures(inner, (*path, str(key)))
