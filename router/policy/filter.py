"""Filter: which endpoints a request may go to, whatever their speed.

`filter_endpoints` removes an endpoint from the decision, with a verdict and a reason. Of its rules,
those in `why_rejected` are promises to the caller: they use no estimate, and hold even when the
policy has a bug. What only the driver can know comes in through `Request.ruled_out`.

`why_blocked` finds endpoints that are full for now. They stay, as a request can wait for them.
"""

from collections.abc import Iterable
from math import inf

from backends.types import Price
from router.policy import tuning
from router.policy.model.endpoint import EndpointModel
from router.policy.types import Action, Candidate, Constraints, EndpointSpec, HealthView, Request

Rejection = tuple[str, str]


def filter_endpoints(
    request: Request, endpoints: Iterable[EndpointModel], now: float
) -> tuple[list[EndpointModel], list[Candidate]]:
    """The endpoints that can serve the request, and why each of the others cannot."""
    eligible, rejected = [], []
    for endpoint in endpoints:
        spec = endpoint.spec
        if rejection := why_rejected(request, spec, endpoint.health, now):
            rejected.append(Candidate(spec.name, spec.backend, *rejection))
        else:
            eligible.append(endpoint)
    eligible, too_small = _filter_by_context(request, eligible)
    return eligible, rejected + too_small + undiscovered(request)


def why_rejected(
    request: Request, spec: EndpointSpec, health: HealthView, now: float
) -> Rejection | None:
    if why := _why_forbidden(request.constraints, spec.backend, spec.price):
        return "ruled_out", why
    if why := request.ruled_out.get(spec.backend):
        return "ruled_out", why
    why = request.ruled_out_endpoints.get(spec.name)
    if why and now < request.retry_at.get(spec.name, inf):
        return "ruled_out", why
    limit_usd = request.budget.max_cost_usd
    if limit_usd is not None and (why := _why_over_max_cost(request, spec, limit_usd)):
        return "over_max_cost", why
    if health.limit(now) == 0:
        return "unhealthy", health.why
    return None


def eligible_again_at(request: Request, endpoint: EndpointModel, now: float) -> float:
    """When an endpoint that is resting, or has failed this request once, passes again, or `inf`."""
    spec, health = endpoint.spec, endpoint.health
    at = max(health.resting_until, request.retry_at.get(spec.name, -inf))
    return at if at > now and not why_rejected(request, spec, health, at) else inf


def why_blocked(request: Request, endpoint: EndpointModel, now: float) -> Rejection | None:
    peers_in_flight = endpoint.batch.peers.sequences
    if why := why_full(endpoint.spec, endpoint.health, endpoint.in_flight, peers_in_flight, now):
        return "full", why
    if wait_s := endpoint.quota.wait_s(request, now):
        return "no_quota", f"its rate limit has room in {wait_s:.1f} s"
    return None


def why_full(
    spec: EndpointSpec, health: HealthView, in_flight: int, peers_in_flight: float, now: float
) -> str | None:
    health_limit = health.limit(now)
    if health_limit is not None and in_flight >= health_limit:
        return health.why
    if spec.max_in_flight is not None and in_flight + peers_in_flight >= spec.max_in_flight:
        return f"max_in_flight is {spec.max_in_flight}"
    return None


def undiscovered(request: Request) -> list[Candidate]:
    """The request's backends that have no endpoint yet."""
    candidates = []
    for name, why_down in request.undiscovered.items():
        why = _why_forbidden(request.constraints, name, Price())
        candidates.append(Candidate(name, name, "ruled_out" if why else "down", why or why_down))
    return candidates


def context_needed(request: Request, spec: EndpointSpec) -> float:
    limit = None if spec.clamps_max_tokens else request.max_tokens
    answer_tokens = limit or min(request.output_tokens, tuning.SHORT_ANSWER_TOKENS)
    return tuning.CONTEXT_MARGIN_FACTOR * request.input_tokens / request.prompts + answer_tokens


def refusal_for(rejected: Iterable[Candidate]) -> Action:
    """How to refuse a request that the filter has left with no endpoint."""
    may_return = any(candidate.verdict in ("unhealthy", "down") for candidate in rejected)
    return "unavailable" if may_return else "unservable"


def worst_cost_usd(request: Request, spec: EndpointSpec) -> float:
    """The most that one attempt can be billed."""
    price = spec.price
    if not (price.metered and request.runs_model):
        return 0.0
    output_tokens = request.most_output_tokens(spec) if price.output else 0
    return price.cost_usd(request.prompt_tokens_max, output_tokens)


def _why_forbidden(constraints: Constraints, backend: str, price: Price) -> str | None:
    if constraints.only is not None and backend not in constraints.only:
        return "is not in `only`"
    if backend in constraints.ignore:
        return "is in `ignore`"
    max_input, max_output = constraints.max_input_price, constraints.max_output_price
    if (max_input is not None and price.input > max_input) or (
        max_output is not None and price.output > max_output
    ):
        return "costs more than `max_price`"
    return None


def _why_over_max_cost(request: Request, spec: EndpointSpec, limit_usd: float) -> str | None:
    if not spec.price.metered:
        return None
    worst_usd = worst_cost_usd(request, spec)
    left_usd = limit_usd - request.spent_usd - sum(it.worst_cost_usd for it in request.flights)
    if worst_usd == inf and limit_usd:
        return "its cost has no known limit; set max_tokens"
    if worst_usd > left_usd:
        worst = "is metered" if worst_usd == inf else f"could cost ${worst_usd:.6f}"
        return f"it {worst}, and max_cost_usd leaves ${max(left_usd, 0):.6f}"
    return None


def _filter_by_context(
    request: Request, endpoints: list[EndpointModel]
) -> tuple[list[EndpointModel], list[Candidate]]:
    # The prompt's size is an estimate, so the longest context is tried even if it seems too short.
    longest = max([endpoint.spec.context_tokens or inf for endpoint in endpoints], default=0)
    large, too_small = [], []
    for endpoint in endpoints:
        spec = endpoint.spec
        context = spec.context_tokens or inf
        if context == longest or context >= (needed := context_needed(request, spec)):
            large.append(endpoint)
        else:
            detail = f"needs about {needed:.0f} tokens of context and has {context}"
            too_small.append(Candidate(spec.name, spec.backend, "too_long", detail))
    return large, too_small
