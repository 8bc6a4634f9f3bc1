"""What a request itself says about its routing: in headers, and in the body's `routing` object."""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from router.api.asgi import RequestHeaders
from router.api.json_body import convert
from router.config.errors import suggest
from router.errors import invalid
from router.policy.budget import OnMiss


def _milliseconds(description: str) -> Meta:
    return Meta(gt=0, le=1e12, description=description)


BackendNames = Annotated[list[str], Meta(max_length=4096)]


class Routing(Struct):
    """The request's budget, and where it may go. It overrides the same limits in headers."""

    latency_ms: Annotated[float, _milliseconds("From arrival to the last token.")] | None = None
    ttft_ms: Annotated[float, _milliseconds("From arrival to the first token.")] | None = None
    tpot_ms: Annotated[float, _milliseconds("Mean time per token after the first.")] | None = None
    max_cost_usd: (
        Annotated[float, Meta(ge=0, le=1e12, description="Hard ceiling for all attempts.")] | None
    ) = None
    class_: Annotated[str, Meta(description="A named set of limits.")] | None = field(
        default=None, name="class"
    )
    only: Annotated[BackendNames, Meta(description="Use only these backends.")] | None = None
    ignore: Annotated[BackendNames, Meta(description="Never use these backends.")] | None = None
    on_miss: Annotated[OnMiss, Meta(description="What to do when nothing fits.")] | None = None
    continuation: (
        Annotated[bool, Meta(description="Let another backend finish broken plain text.")] | None
    ) = None


# Where several headers set one field, the first listed wins. The `slo` ones are llm-d's.
LIMIT_HEADERS = {
    b"x-latency-budget-ms": "latency_ms",
    b"x-ttft-budget-ms": "ttft_ms",
    b"x-tpot-budget-ms": "tpot_ms",
    b"x-max-cost-usd": "max_cost_usd",
    b"x-llm-d-slo-ttft-ms": "ttft_ms",
    b"x-llm-d-slo-tpot-ms": "tpot_ms",
    b"x-slo-ttft-ms": "ttft_ms",
    b"x-slo-tpot-ms": "tpot_ms",
}
CLASS_HEADER = b"x-latency-class"


def read_body_overrides(routing: dict[str, Any] | None) -> Routing:
    if not routing:
        return Routing()
    known = Routing.__struct_encode_fields__
    for name in routing:
        if name not in known:
            raise invalid(
                f"routing has no field {name[:64]!r}; {suggest(name[:64], known)}", "routing"
            )
    if routing.get("on_miss") not in (None, "best_effort", "reject"):
        raise invalid("routing.on_miss must be best_effort or reject.", "routing.on_miss")
    return convert(routing, Routing, "routing")


def add_header_overrides(overrides: Routing, headers: RequestHeaders) -> None:
    """Fill in what the body left out."""
    for header, name in LIMIT_HEADERS.items():
        if header in headers:
            value = _read_number(header.decode(), headers[header], may_be_zero=name.endswith("usd"))
            if getattr(overrides, name) is None:
                setattr(overrides, name, value)
    if overrides.class_ is None and CLASS_HEADER in headers:
        overrides.class_ = headers[CLASS_HEADER].decode("latin-1").strip()


def _read_number(header: str, text: bytes, may_be_zero: bool) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if 0 < value <= 1e12 or (may_be_zero and value == 0):
        return value
    wanted = "US dollars, such as 0.002" if may_be_zero else "milliseconds above 0, such as 1500"
    raise invalid(f"The header {header} must be a number of {wanted}.", header)
