"""Score: rank the endpoints that passed the filter. The lowest score is the best.

    score = price + miss penalty x (own risk + quota scarcity) + interference + eviction

One score unit is the cost of a typical request on its dearest backend. Interference is the risk
that the request adds to those already running, each at its own miss penalty. Eviction is the
cache hits that it costs other conversations.
"""

from math import inf, log2
from operator import attrgetter, itemgetter

from msgspec import Struct

from router.policy import tuning
from router.policy.fairness import why_over_share
from router.policy.filter import why_blocked
from router.policy.model import forecast as forecasts
from router.policy.model.conversations import Conversations
from router.policy.model.endpoint import EndpointModel
from router.policy.types import CacheMatch, Candidate, Forecast, Request


class Option(Struct, eq=False):
    """An endpoint with its score. `candidate` is the part that the decision's record keeps."""

    endpoint: EndpointModel
    forecast: Forecast
    candidate: Candidate
    cost_usd: float
    # These are in score units. The score is infinite while the endpoint is blocked.
    price: float
    eviction: float = 0.0
    interference: float = 0.0
    score: float = inf

    @property
    def fits(self) -> bool:
        return self.forecast.miss_risk <= tuning.FIT_RISK

    @property
    def blocked(self) -> bool:
        return self.score == inf


class Ranking(Struct):
    # The best comes first.
    options: list[Option]
    # Endpoints that were not scored, as their price alone is above the best score.
    unscored: list[Candidate]
    dearest_usd: float = 0.0
    # What one score unit is worth.
    unit_usd: float = 1.0
    # When the first endpoint is back that the filter has removed for now, and is clearly cheaper.
    cheaper_back_at: float = inf
    # Only some of a large fleet were looked at.
    is_shortlist: bool = False

    @property
    def has_choice(self) -> bool:
        return len(self.options) + len(self.unscored) > 1

    @property
    def candidates(self) -> list[Candidate]:
        return [option.candidate for option in self.options] + self.unscored


# What the request would cost on an endpoint, given how much of it is cached there.
_Priced = tuple[float, EndpointModel, CacheMatch]

_by_score = attrgetter("score", "endpoint.turn")


def rank(
    request: Request,
    endpoints: list[EndpointModel],
    conversations: Conversations,
    typical_usd: float,
    now: float,
    score_all: bool,
) -> Ranking:
    """Score the cheapest endpoints, then the dearer ones if they could win or if `score_all`."""
    if not endpoints:
        return Ranking([], [])
    priced = sorted([_priced(request, endpoint, now) for endpoint in endpoints], key=itemgetter(0))
    least_usd, dearest_usd = priced[0][0], priced[-1][0]
    unit_usd = max(typical_usd, dearest_usd) or 1.0
    options = [_score(request, *it, unit_usd, now) for it in priced if it[0] == least_usd]
    dearer = priced[len(options) :]
    _add_eviction(request, options, priced[-1][1], conversations, unit_usd, now)
    best_score = _add_interference(request, options, inf, now)

    by_preference = request.constraints.overrides_price
    if dearer and not (score_all or by_preference or options[0].forecast.queue_s):
        good_enough = min(dearer[0][0] / unit_usd, options[0].price + tuning.WORTHWHILE_SCORE)
        if best_score < good_enough:
            unscored = [_unscored(request, *it, now) for it in dearer]
            return Ranking(options, unscored, dearest_usd, unit_usd)

    others = [_score(request, *it, unit_usd, now) for it in dearer]
    _add_eviction(request, others, priced[-1][1], conversations, unit_usd, now)
    _add_interference(request, others, best_score, now)
    options = sorted(options + others, key=_by_score)
    if by_preference:
        options.sort(key=lambda option: _preference(request, option))
    return Ranking(options, [], dearest_usd, unit_usd)


def is_clearly_cheaper(request: Request, endpoint: EndpointModel, than: Option, now: float) -> bool:
    return _priced(request, endpoint, now)[0] < tuning.CLEARLY_CHEAPER_SHARE * than.cost_usd


def reason_for_best(request: Request, options: list[Option]) -> str:
    best = options[0]
    if not best.fits:
        return "best_chance"
    if request.constraints.overrides_price:
        return "preferred"
    if any(option.price < best.price for option in options):
        return "spill"
    return "waited" if request.was_held else "cheapest"


def set_verdicts(request: Request, options: list[Option], chosen: Option | None) -> None:
    """Say of each option why it was chosen or not."""
    for option in options:
        best, candidate, risk = chosen or options[0], option.candidate, option.forecast.miss_risk
        if option is chosen:
            candidate.verdict = "chosen"
        elif option.blocked:
            continue
        elif not option.fits:
            candidate.verdict = "too_slow"
        elif option.price > best.price or option is best:
            candidate.verdict = "dearer" if option.price else "busy"
        elif option.eviction > max(
            option.interference, risk * request.miss_penalty, tuning.NEGLIGIBLE_SCORE
        ):
            candidate.verdict = "would_evict_others"
        elif option.interference > max(risk * request.miss_penalty, tuning.NEGLIGIBLE_SCORE):
            candidate.verdict = "would_delay_others"
        elif risk * request.miss_penalty > tuning.NEGLIGIBLE_SCORE:
            candidate.verdict, candidate.detail = "too_risky", f"{risk:.1%} likely to miss"
        else:
            candidate.verdict = "not_preferred"


def _priced(request: Request, endpoint: EndpointModel, now: float) -> _Priced:
    cache = endpoint.prefix_cache.match(request, now)
    output_tokens = request.output_tokens * request.choices
    usd = endpoint.spec.price.cost_usd(request.input_tokens, output_tokens, cache.cached_tokens)
    return usd, endpoint, cache


def _score(
    request: Request,
    cost_usd: float,
    endpoint: EndpointModel,
    cache: CacheMatch,
    unit_usd: float,
    now: float,
) -> Option:
    """All of the score but interference and eviction."""
    forecast = forecasts.predict(request, endpoint, cache, now)
    candidate = _candidate(request, endpoint, "", forecast.ttft_s, forecast.tpot_s, cost_usd, now)
    option = Option(endpoint, forecast, candidate, cost_usd, cost_usd / unit_usd)
    candidate.cached_tokens = cache.cached_tokens
    if blocked := why_blocked(request, endpoint, now):
        candidate.verdict, candidate.detail = blocked
        return option
    if why := why_over_share(request, endpoint, forecast, now):
        candidate.verdict, candidate.detail = "over_share", why
        return option

    misses = forecast.miss_risk
    if not option.fits:
        misses += tuning.LATENESS_MISSES * forecasts.log_lateness(request, forecast, now)
        candidate.miss_risk = forecast.miss_risk
        candidate.worst_limit = forecasts.worst_limit(request, endpoint, forecast, now)
    misses += tuning.QUOTA_SCARCITY_MISSES * endpoint.quota.scarcity(request, option.price, now)
    penalty = misses * request.miss_penalty
    if penalty <= tuning.NEGLIGIBLE_SCORE:
        penalty = 0.0
    penalty += tuning.TIE_BREAK_SCORE * _tie_break(request, option)
    option.score = option.price + penalty
    return option


def _tie_break(request: Request, option: Option) -> int:
    """Among equals, prefer the conversation's own endpoint, then the faster, then the emptier."""
    endpoint, forecast = option.endpoint, option.forecast
    load = round(endpoint.batch.sequences + forecast.uncached_tokens // tuning.TIE_BREAK_TOKENS)
    doublings = int(log2(1 + (option.candidate.latency_s or 0.0) / tuning.TIE_BREAK_LATENCY_S))
    stays = request.last_endpoint == endpoint.spec.name and forecast.cache.cached_tokens
    moves = 0 if stays else tuning.TIE_BREAK_STAY_SEQUENCES
    return load + tuning.TIE_BREAK_SEQUENCES * doublings + moves


def _add_eviction(
    request: Request,
    options: list[Option],
    dearest: EndpointModel,
    conversations: Conversations,
    unit_usd: float,
    now: float,
) -> None:
    """Charge for the cache hits that an engine's other conversations would lose."""
    if not (request.prefix_blocks or conversations.has_reuse):
        return
    # A lost token is priced on the dearest backend, which is where its conversation may end up.
    token_usd = dearest.spec.price.input / 1e6
    token_score = token_usd / unit_usd if token_usd else 1 / request.input_tokens
    for option in options:
        if option.endpoint.speed.batches:
            option.eviction = token_score * _tokens_lost(request, option, conversations, now)
            option.score += option.eviction


def _tokens_lost(
    request: Request, option: Option, conversations: Conversations, now: float
) -> float:
    """The request's new tokens push out the blocks that have been idle for longest.

    That is free while the engine has time to compute them again when they come back. Past that,
    each miss takes the engine time of several cached turns, which then spill. This request stands
    in for the evicted conversations, whose sizes are not kept.
    """
    endpoint, forecast, prompt = option.endpoint, option.forecast, request.input_tokens
    cache, weights = endpoint.prefix_cache, endpoint.speed.weights
    arrives = request.last_endpoint != endpoint.spec.name
    # A conversation will grow where it arrives, so it is charged for its system prompt too.
    new_tokens = prompt if arrives and request.in_conversation else forecast.uncached_tokens
    headroom_share = tuning.CACHE_HEADROOM_SHARE if arrives else 0.0
    hits_per_s = conversations.hits_per_s(cache.eviction_age_s(new_tokens, headroom_share, now))

    token_s = weights.prefill + weights.attention * prompt / 2
    # Seconds of prefill each second, if a whole cache of such blocks were lost.
    recompute_load = hits_per_s * cache.reported_tokens * token_s
    if recompute_load <= 1:
        return 0.0
    share_without_time = 1 - 1 / recompute_load
    # A miss computes a whole prompt, in the engine time that this many cached turns would take.
    turn_s = request.output_tokens * forecast.step_s / forecast.sequences
    turns_spilled = prompt * token_s / turn_s
    price_factor = min(tuning.SPILLED_TURN_SHARE * turns_spilled, tuning.MAX_EVICTION_FACTOR)
    return new_tokens * share_without_time * price_factor


def _add_interference(
    request: Request, options: list[Option], best_score: float, now: float
) -> float:
    """Interference takes the most CPU, so it is added only to options that could still win.

    Returns the best score, and leaves the options sorted.
    """
    options.sort(key=_by_score)
    for option in options:
        forecast = option.forecast
        if option.score < best_score:
            if forecast.sequences > 1:
                option.interference = option.endpoint.interference_with(
                    request,
                    forecast.prefill_s,
                    forecast.added_step_s,
                    now,
                    best_score - option.score,
                )
            if option.interference > tuning.NEGLIGIBLE_SCORE:
                option.score += option.interference
            best_score = min(best_score, option.score)
    options.sort(key=_by_score)
    return best_score


def _unscored(
    request: Request, cost_usd: float, endpoint: EndpointModel, cache: CacheMatch, now: float
) -> Candidate:
    ttft_s, tpot_s = forecasts.rough_times(request, endpoint, cache, now)
    candidate = _candidate(request, endpoint, "dearer", ttft_s, tpot_s, cost_usd, now)
    candidate.cached_tokens = cache.cached_tokens
    return candidate


def _candidate(
    request: Request,
    endpoint: EndpointModel,
    verdict: str,
    ttft_s: float,
    tpot_s: float,
    cost_usd: float,
    now: float,
) -> Candidate:
    spec, from_arrival_s = endpoint.spec, now - request.arrived_at + ttft_s
    latency_s = from_arrival_s + (request.output_tokens - 1) * tpot_s
    return Candidate(spec.name, spec.backend, verdict, "", from_arrival_s, latency_s, cost_usd)


def _preference(request: Request, option: Option) -> tuple[float, ...]:
    """The caller's own ranking, among the endpoints that fit."""
    order, backend = request.constraints.order, option.endpoint.spec.backend
    position = order.index(backend) if backend in order else len(order)
    slowness = {
        "price": 0.0,
        "latency": option.candidate.latency_s or 0.0,
        "throughput": option.forecast.tpot_s,
    }
    return option.blocked, not option.fits, position, slowness[request.constraints.sort]
