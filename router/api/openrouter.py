"""OpenRouter's `provider` and `reasoning`. What cannot be honoured is refused, never ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from router.api.json_body import convert, without_nulls
from router.api.overrides import BackendNames, Routing
from router.config.errors import suggest
from router.errors import ApiError, invalid

_AboveZero = Annotated[float, Meta(ge=1e-6, le=1e9)]
_PerMillion = Annotated[float, Meta(ge=0)]

# Preferences that are accepted only with a value that asks for nothing more than is always done.
_ALWAYS_SO: dict[str, tuple[Any, ...]] = {
    "require_parameters": (True, False),
    "data_collection": ("allow",),
    "zdr": (False,),
    "enforce_distillable_text": (False,),
    "quantizations": ([],),
}


class MaxPrice(Struct):
    """USD per million tokens."""

    prompt: _PerMillion | None = None
    completion: _PerMillion | None = None


class Provider(Struct):
    """OpenRouter's routing preferences, with backend names in place of providers."""

    only: BackendNames | None = None
    ignore: BackendNames | None = None
    order: BackendNames | None = None
    allow_fallbacks: bool = True
    sort: Literal["price", "latency", "throughput"] = "price"
    preferred_max_latency: _AboveZero | None = None
    preferred_min_throughput: _AboveZero | None = None
    max_price: MaxPrice | None = None

    def add_overrides(self, overrides: Routing) -> None:
        """Fill in the time limits that `routing` left out. Latency here means the first token."""
        if overrides.ttft_ms is None and self.preferred_max_latency:
            overrides.ttft_ms = 1000 * self.preferred_max_latency
        if overrides.tpot_ms is None and self.preferred_min_throughput:
            overrides.tpot_ms = 1000 / self.preferred_min_throughput


class _Reasoning(Struct):
    effort: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    # Chat replies carry the whole reasoning, so no summary is made.
    summary: str | None = None


def read_provider(provider: dict[str, Any] | None) -> Provider:
    if not provider:
        return Provider()
    stated = without_nulls(provider)
    for name, value in stated.items():
        if name in _ALWAYS_SO:
            if value not in _ALWAYS_SO[name]:
                raise _unsupported(name, "Remove it, and choose backends with provider.only.")
        elif name not in (known := Provider.__struct_fields__):
            raise _unsupported(name, f"There is no such field; {suggest(name[:64], known)}")
        elif name.startswith("preferred_") and isinstance(value, dict):
            raise _unsupported(name, "Give one number: the class's target sets the percentile.")
    match stated.get("sort", "price"):
        # The rest of the long form is about requests that name several models.
        case {"by": "price" | "latency" | "throughput" as sort}:
            stated["sort"] = sort
        case sort if sort not in ("price", "latency", "throughput"):
            raise _unsupported("sort", "Give price, latency or throughput.")
    if isinstance(stated.get("max_price"), dict):
        prices = without_nulls(stated["max_price"])
        for name in prices:
            if name not in MaxPrice.__struct_fields__:
                raise _unsupported(f"max_price.{name}", "Use routing.max_cost_usd.")
        stated["max_price"] = {name: _unquoted(price) for name, price in prices.items()}
    return convert(stated, Provider, "provider")


def translate_reasoning(options: dict[str, Any]) -> None:
    """Replace the object with the fields that backends know, unless the request has those too."""
    stated = options.pop("reasoning")
    reasoning = convert(stated, _Reasoning, "reasoning")
    for name in without_nulls(stated):
        if name not in _Reasoning.__struct_fields__:
            raise _unsupported(name, "Use effort, enabled or exclude.", within="reasoning")
    if effort := "none" if reasoning.enabled is False else reasoning.effort:
        options.setdefault("reasoning_effort", effort)
    if reasoning.exclude:
        options.setdefault("include_reasoning", False)


def _unquoted(price: Any) -> Any:
    """OpenRouter also takes a price as a string."""
    try:
        return float(price) if isinstance(price, str) else price
    except ValueError:
        return price


def _unsupported(name: str, fix: str, within: str = "provider") -> ApiError:
    param = f"{within}.{name[:64]}"
    return invalid(f"This gateway cannot honour {param}. {fix}", param, "unsupported_parameter")
