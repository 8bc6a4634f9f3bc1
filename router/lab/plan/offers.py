"""From catalogues to the options that one plan may use, each with its cheapest way to pay."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from backends.sim.engine import EngineProfile
from backends.sim.fleet import SimBackend
from backends.sim.hosted import HostedProfile
from backends.types import Price
from router.config.document import load_document
from router.config.errors import ConfigError, suggest
from router.lab.errors import LabError
from router.lab.plan.catalogue import Catalogue, CatalogueOption, Source
from router.lab.plan.costs import DAYS_A_MONTH, WAY_KINDS, PaymentOption, ways_to_pay

SHIPPED = Path(__file__).with_name("catalogue.yaml")


@dataclass(frozen=True, slots=True)
class Offer:
    name: str
    option: CatalogueOption
    profile: EngineProfile | HostedProfile
    # The cheapest way that is allowed, and what one replica then costs, tokens aside.
    way: PaymentOption
    monthly_usd: float

    @property
    def metered(self) -> bool:
        return self.way.kind == "per_token"

    @property
    def chip(self) -> str:
        return self.option.chip or self.name

    @property
    def token_price(self) -> Price:
        return self.option.per_token.price() if self.option.per_token else Price()

    def backend(self, replicas: int) -> SimBackend:
        price = replace(self.token_price, hourly=self.way.monthly_usd(24) / (24 * DAYS_A_MONTH))
        return SimBackend(self.name, self.option.kind, self.profile, price, replicas)


Offers = Mapping[str, Offer]


@dataclass(frozen=True, slots=True)
class Shortlist:
    """The options for one model, and the terms on which they may be had."""

    model: str | None
    options: Mapping[str, CatalogueOption]
    # By option: the sources of the catalogue that it came from.
    sources: Mapping[str, Mapping[str, Source]]
    pay: Collection[str] = WAY_KINDS
    # Chips that the catalogue knows, but not with this model or these ways to pay.
    absent_chips: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # Whether a fleet that needs a purchase ranks after those that need none, even if cheaper.
    purchases_last: bool = False

    def offers(self, hours_a_day: float, only: Collection[str] = WAY_KINDS) -> Offers:
        offers = {}
        for name, option in self.options.items():
            if ways := [w for w in ways_to_pay(option) if w.kind in self.pay and w.kind in only]:
                way = min(ways, key=lambda way: way.monthly_usd(hours_a_day))
                monthly_usd = way.monthly_usd(hours_a_day)
                offers[name] = Offer(name, option, option.profile(), way, monthly_usd)
        return offers


def load_catalogue(path: Path = SHIPPED) -> Catalogue:
    try:
        return load_document(path, Catalogue)
    except ConfigError as error:
        raise LabError(str(error)) from None


def shortlist(
    catalogues: Sequence[Catalogue],
    model: str | None = None,
    pay: Collection[str] = WAY_KINDS,
    pooled: Collection[str] = (),
) -> Shortlist:
    """A later catalogue's option replaces an earlier one of the same name.

    `pooled` options are the backends of one model in a config, whatever ids they serve it under.
    """
    everything: dict[str, CatalogueOption] = {}
    for name, option in (entry for c in catalogues for entry in c.options.items()):
        # A user's own `groq` is still the plan's Groq, but their `gpu` need not be an H100.
        if not option.chip and option.kind == "groq" and name in everything:
            option = option.model_copy(update={"chip": everything[name].chip})
        everything[name] = option
    sources = {name: c.sources for c in catalogues for name in c.options}
    models = [option.model for c in catalogues for option in c.options.values() if option.model]
    served = [option.served_as or "" for option in everything.values() if not option.model]
    if model is None:
        named = (known for known in models if any(is_model(id_, known) for id_ in served))
        model = next(named, models[0] if models else None)
    elif known := next((known for known in models if is_model(model, known)), None):
        model = known
    elif not served:
        raise LabError(
            f"--model: the catalogue has no data for {model!r}; {suggest(model, set(models))} "
            "To add your own, see latency-router profile."
        )
    for kind in pay:
        if kind not in WAY_KINDS:
            raise LabError(f"--pay: {kind!r} is not a way to pay; {suggest(kind, WAY_KINDS)}")
    strangers = {
        name: option.served_as
        for name, option in everything.items()
        if model and not option.model and option.served_as and not is_model(option.served_as, model)
    }
    if any(is_model(everything[name].served_as or "", str(model)) for name in pooled):
        strangers = {name: id_ for name, id_ in strangers.items() if name not in pooled}
    # Once one of the user's own options serves the model, the others are known to be for another.
    apart = any(is_model(id_, str(model)) for id_ in served)
    options = {
        name: option
        for name, option in everything.items()
        if option.model in (None, model)
        and not (apart and name in strangers)
        and any(way.kind in pay for way in ways_to_pay(option))
    }
    if not options:
        raise LabError(f"--pay: no option can be paid for as {', '.join(pay)}. Allow another way.")
    chips = {option.chip for option in options.values()}
    absent = dict.fromkeys(o.chip for o in everything.values() if o.chip and o.chip not in chips)
    warnings = [
        f"{name} is left out: it serves {served_as}, not {model}."
        if apart
        else f"{name} serves {served_as}, and is compared as if that were {model}. "
        "To keep them apart, name its model with --model."
        for name, served_as in strangers.items()
        if apart or name in options
    ]
    return Shortlist(model, options, sources, pay, list(absent), warnings)


def is_model(model_id: str, model: str) -> bool:
    """Whether an upstream id, such as `meta-llama/Llama-3.3-70B-Instruct`, is of this model."""
    return re.sub(r"[\W_]", "", model.lower()) in re.sub(r"[\W_]", "", model_id.lower())
