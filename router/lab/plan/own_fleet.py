"""A config's backends with their replicas, prices and speeds, for `simulate` and `plan`.

A backend's speed is that of a profile with its name, or else what the gateway has learned, or else
it is assumed: that of the most similar option in the shipped catalogue.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from backends.sim.fleet import SimBackend
from backends.sim.hosted import HostedProfile
from backends.types import Price
from router.config.errors import suggest
from router.config.schema import BackendConfig
from router.lab.errors import LabError
from router.lab.own_config import UNSET_URL, OwnModel, upstream_model
from router.lab.plan.catalogue import QUOTAS, Catalogue, CatalogueOption, Source
from router.lab.plan.learned import LearnedSpeeds, read_learned
from router.lab.plan.offers import is_model, load_catalogue
from router.lab.words import joined

_MOST_REPLICAS = 1000


@dataclass(frozen=True, slots=True)
class OwnBackend:
    name: str
    option: CatalogueOption
    price: Price
    replicas: int
    speed: Literal["profiled", "learned", "assumed"]
    # If the speed is assumed: that of which hardware and model.
    assumed_as: str | None

    def simulated(self) -> SimBackend:
        profile = self.option.profile()
        if isinstance(profile, HostedProfile) and self.price.cached_input is not None:
            # A price for cached input says that the API has a prompt cache.
            profile = replace(profile, cache_hit_share=1.0)
        return SimBackend(self.name, self.option.kind, profile, self.price, self.replicas)


@dataclass(frozen=True, slots=True)
class OwnFleet:
    model: OwnModel
    backends: list[OwnBackend]
    # Those backends, and any of the config's other models whose speed and price are known.
    catalogue: Catalogue
    warnings: list[str]

    @property
    def caveat(self) -> str:
        """A sentence for a verdict, if any speed or price is assumed."""
        assumed = {
            "speed": [it.name for it in self.backends if it.speed == "assumed"],
            "price": [name for name, it in self.model.backends.items() if it.price is None],
        }
        parts = [
            f"an assumed {what} for {joined(names)}" for what, names in assumed.items() if names
        ]
        return f"This rests on {', and '.join(parts)}." if parts else ""


def own_fleet(
    model: OwnModel,
    state_directory: Path,
    profiles: Sequence[Catalogue] = (),
    replicas: Sequence[str] = (),
) -> OwnFleet:
    """`replicas` holds counts as they are typed, such as `gpu=4`."""
    counts = _parse_replicas(replicas, model)
    learned, shipped = read_learned(state_directory), load_catalogue()
    profiled = {name: option for it in profiles for name, option in it.options.items()}
    sources: dict[str, Source] = shipped.sources | learned.sources
    for catalogue in profiles:
        sources |= catalogue.sources
    builder = _Builder(model, shipped, learned, profiled, counts)
    backends = [builder.backend(name, backend) for name, backend in model.backends.items()]
    warnings = [*builder.warnings, *_assumptions(backends)]
    others = [
        builder.backend(name, backend)
        for name, backend in model.config.backends.items()
        if name not in model.backends and backend.price and learned.of(backend)
    ]
    options = {backend.name: backend.option for backend in (*backends, *others)}
    if len(model.models) > 1:
        warnings.append(f"Only the model {model.name} is simulated. Choose another with --model.")
    return OwnFleet(model, backends, Catalogue(sources=sources, options=options), warnings)


def check_profiles_match(profiles: Sequence[Catalogue], model: OwnModel) -> None:
    """A misnamed profile would leave an assumed speed where a measured one was meant."""
    for catalogue in profiles:
        if not catalogue.options.keys() & model.backends.keys():
            raise LabError(
                f"--add: its option {next(iter(catalogue.options))!r} is not a backend of "
                f"{model.name}. Rename it in that file to one of: {', '.join(model.backends)}."
            )


class _Builder:
    def __init__(
        self,
        model: OwnModel,
        shipped: Catalogue,
        learned: LearnedSpeeds,
        profiled: Mapping[str, CatalogueOption],
        counts: Mapping[str, int],
    ) -> None:
        self.warnings: list[str] = []
        self._model = model
        self._shipped = shipped
        self._learned = learned
        self._profiled = profiled
        self._counts = counts

    def backend(self, name: str, backend: BackendConfig) -> OwnBackend:
        learned = self._learned.of(backend)
        served_as = upstream_model(backend) or (learned.served_as if learned else None)
        replicas = self._replicas(name, backend, learned.endpoints if learned else 1)
        price = self._price(name, backend)
        speed: Literal["profiled", "learned", "assumed"]
        assumed_as = None
        if name in self._profiled:
            speed, keys = "profiled", _speed_of(self._profiled[name])
        elif learned:
            speed, keys = "learned", learned.keys
        else:
            speed, (keys, assumed_as) = "assumed", self._assume(backend, price)
        if backend.kind == "groq" and "engine" in keys:
            raise LabError(f"--add: {name} is Groq in the config, but its profile is an engine's.")

        option: dict[str, Any] = {
            "kind": backend.kind,
            "served_as": served_as,
            "url": next((url for url in backend.url if not url.startswith(UNSET_URL)), None),
            "watts": backend.watts,
            **_within_limits(keys, backend),
        }
        if price.metered or "hosted" in keys:
            tokens = {"input": price.input, "output": price.output}
            option["per_token"] = tokens | {"cached_input": price.cached_input}
        else:
            option["on_demand"] = {"hourly": price.hourly}
            # A free backend is hardware already owned, so a plan may not add replicas of it.
            option["max_replicas"] = None if price.hourly else replicas
        if backend.spend_usd.day is not None or backend.spend_usd.month is not None:
            self.warnings.append(f"The cap on {name}'s spend is not simulated.")
        validated = CatalogueOption.model_validate(option)
        return OwnBackend(name, validated, price, replicas, speed, assumed_as)

    def _replicas(self, name: str, backend: BackendConfig, learned_endpoints: int) -> int:
        if name in self._counts:
            return self._counts[name]
        if not backend.dns:
            return max(len(backend.url), 1)
        self.warnings.append(
            f"{name} finds its replicas by DNS, and is taken to have {learned_endpoints}. "
            f"If that is wrong, use --replicas {name}=N."
        )
        return learned_endpoints

    def _price(self, name: str, backend: BackendConfig) -> Price:
        if backend.price:
            return backend.price.price()
        if backend.kind != "groq":
            self.warnings.append(f"{name} has no price in the config, so it is taken to be free.")
            return Price()
        # The gateway would ask Groq. For a model that is not listed, the dearest price is taken.
        listed = {
            option.served_as: option.per_token.price()
            for option in self._shipped.options.values()
            if option.per_token
        }
        dearest = max(listed, key=lambda id_: listed[id_].input)
        priced_as = backend.model if backend.model in listed else dearest
        price = listed[priced_as]
        self.warnings.append(
            f"{name} has no price in the config, so Groq's list price for {priced_as} is assumed: "
            f"${price.input:g} in and ${price.output:g} out per million tokens."
        )
        return price

    def _assume(self, backend: BackendConfig, price: Price) -> tuple[dict[str, Any], str]:
        """The speed of the shipped option that is nearest in kind, then model, then rent."""
        kind = backend.kind
        if kind == "openai":
            kind = "groq" if price.metered else "vllm"
        # A backend that names no model serves the same one as those beside it.
        named = [backend] if upstream_model(backend) else self._model.backends.values()
        ids = [upstream_model(it) or "" for it in named]

        def distance(entry: tuple[str, CatalogueOption]) -> tuple[bool, float]:
            option = entry[1]
            rent_usd = option.on_demand.hourly.value if option.on_demand else 0.0
            same_model = any(is_model(id_, option.model or "") for id_ in ids)
            return not same_model, abs(rent_usd - price.hourly)

        alike = [entry for entry in self._shipped.options.items() if entry[1].kind == kind]
        name, option = min(alike, key=distance)
        keys = _speed_of(option)
        section = "engine" if option.engine else "hosted"
        # What was measured on that hardware is only a guess for this.
        keys[section] = {
            key: figure | {"basis": "guessed"}
            for key, figure in keys[section].items()
            if key not in QUOTAS or backend.kind == "groq"
        }
        assumed_as = f"{option.model} on {name.removeprefix('oss-')}"
        return keys | {"caution": f"Its speed is assumed to be that of {assumed_as}."}, assumed_as


def _speed_of(option: CatalogueOption) -> dict[str, Any]:
    return option.model_dump(include={"engine", "hosted", "caution"}, exclude_none=True)


def _within_limits(keys: dict[str, Any], backend: BackendConfig) -> dict[str, Any]:
    """The speed's keys, with the limits that the config sets."""
    limits = {"context_tokens": backend.context_tokens} if backend.context_tokens else {}
    if "hosted" in keys:
        limits |= backend.rate.model_dump(exclude_none=True)
        return keys | {"hosted": keys["hosted"] | limits}
    most = keys["engine"].get("max_sequences")
    if backend.max_in_flight and (not most or backend.max_in_flight < most["value"]):
        limits["max_sequences"] = backend.max_in_flight
    return keys | {"engine": keys["engine"] | limits}


def _assumptions(backends: Sequence[OwnBackend]) -> list[str]:
    warnings = []
    if assumed := [f"{it.name} as {it.assumed_as}" for it in backends if it.assumed_as]:
        warnings.append(
            f"These speeds are assumed, as no gateway has learned them: {'; '.join(assumed)}. "
            "To measure one, run latency-router profile BACKEND.yaml, and pass that file to --add."
        )
    for backend in backends:
        hosted = backend.option.hosted
        if hosted and (quota := hosted.tokens_per_minute) and quota.basis == "guessed":
            warnings.append(
                f"{backend.name} is assumed to allow {quota.value:,} tokens a minute. "
                "Give your own limit in the config, as rate: {tokens_per_minute: N}."
            )
    return warnings


def _parse_replicas(texts: Sequence[str], model: OwnModel) -> dict[str, int]:
    counts = {}
    for text in texts:
        name, _, count = (part.strip() for part in text.partition("="))
        if not (count.isdecimal() and len(count) < 9 and 1 <= int(count) <= _MOST_REPLICAS):
            raise LabError(f"--replicas {text}: write it like gpu=4, from 1 to {_MOST_REPLICAS:,}.")
        if name not in model.backends:
            raise LabError(
                f"--replicas: {model.name} has no backend {name!r}; {suggest(name, model.backends)}"
            )
        counts[name] = int(count)
    return counts
