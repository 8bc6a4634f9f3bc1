"""What a month costs under each way to pay, and where one way overtakes another."""

from dataclasses import dataclass
from typing import Literal, get_args

from router.lab.plan.catalogue import CatalogueOption

DAYS_A_MONTH = 365 / 12
WayKind = Literal["on_demand", "committed", "bought", "per_token"]
WAY_KINDS: tuple[WayKind, ...] = get_args(WayKind)
NO_PURCHASE: tuple[WayKind, ...] = ("on_demand", "committed", "per_token")
AS_YOU_GO: tuple[WayKind, ...] = ("on_demand", "per_token")


@dataclass(frozen=True, slots=True)
class PaymentOption:
    """A way to pay for one replica: a part that is always due, and a part for each busy hour."""

    kind: WayKind
    label: str
    standing_usd: float = 0.0
    hourly_usd: float = 0.0

    def monthly_usd(self, hours_a_day: float) -> float:
        return self.standing_usd + self.hourly_usd * hours_a_day * DAYS_A_MONTH


def ways_to_pay(option: CatalogueOption) -> list[PaymentOption]:
    ways = []
    if option.per_token:
        ways.append(PaymentOption("per_token", "per token"))
    if option.on_demand:
        ways.append(
            PaymentOption("on_demand", "on demand", hourly_usd=option.on_demand.hourly.value)
        )
    for term in option.committed:
        standing_usd = term.hourly.value * 24 * DAYS_A_MONTH
        ways.append(PaymentOption("committed", f"{term.years:g}-year commitment", standing_usd))
    if (bought := option.bought) and option.watts:
        markup = 1 + bought.overhead.value
        standing_usd = markup * bought.price.value / (12 * bought.years.value)
        power_usd = markup * option.watts.value / 1000 * bought.usd_per_kwh.value
        ways.append(PaymentOption("bought", "bought", standing_usd, power_usd))
    return ways


def break_even_hours(way: PaymentOption, on_demand: PaymentOption) -> float | None:
    """The busy hours a day above which `way` is the cheaper. `None` if no day is long enough."""
    saved_usd = (on_demand.hourly_usd - way.hourly_usd) * DAYS_A_MONTH
    if saved_usd <= 0 or way.standing_usd > 24 * saved_usd:
        return None
    return way.standing_usd / saved_usd


def break_even_rate(way: PaymentOption, request_usd: float, hours_a_day: float) -> float | None:
    """The requests a second, in the busy hours, whose tokens cost as much as one replica."""
    if not request_usd:
        return None
    return way.monthly_usd(hours_a_day) / (request_usd * 3600 * hours_a_day * DAYS_A_MONTH)
