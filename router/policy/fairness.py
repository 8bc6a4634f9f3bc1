"""Fairness: a team that asks for more than its share of a backend gives way to the other teams.

An engine cannot take back a request that it has begun, so order in the queue is not enough. A team
that is over its share is kept off an endpoint, and so spills or waits, for any of three reasons:

    turn      another team that is over its share has had less for its weight, and wants more.
    queue     its request would wait inside the engine, where no other team's can pass it.
    headroom  its request would leave too little for the next one of a team within its share.

While it gets less than its assured part, it is starved: it need not wait for its turn, and leaves
only a slot. So no budget can shut it out.
"""

from math import ceil, inf, log

from router.policy import tuning
from router.policy.budget import STANDARD_TPOT_S, STANDARD_TTFT_S
from router.policy.model.endpoint import EndpointModel
from router.policy.model.forecast import idle_times
from router.policy.model.shares import Needs
from router.policy.types import Forecast, Request


def why_over_share(
    request: Request, endpoint: EndpointModel, forecast: Forecast, now: float
) -> str | None:
    shares, needs = endpoint.shares, endpoint.shares.needs
    if request.team not in shares.over or not request.runs_model:
        return None
    served_s = shares.teams[request.team].served_per_weight_s(now)
    is_starved, backlog_s = served_s < shares.assured_s, endpoint.batch.backlog_s(now)
    if not is_starved and any(it.served_per_weight_s(now) < served_s for it in shares.next_in_turn):
        return "its team is over its share, and it is another team's turn"
    if forecast.queue_s or backlog_s > tuning.HEADROOM_BACKLOG_S:
        return "its team is over its share, and may not queue in the engine"
    if not needs:
        has_headroom = _leaves_room(endpoint, forecast, 0, Needs(), now)
    elif is_starved and not backlog_s:
        # One prefill at a time, so that the others never wait behind more.
        has_headroom = _leaves_room(endpoint, forecast, 1, needs, now)
    else:
        spare = _spare_requests(shares.within_load)
        has_room = _leaves_room(endpoint, forecast, spare, needs, now)
        has_headroom = has_room and _leaves_time(endpoint, forecast, needs, now)
    return None if has_headroom else "its team is over its share, and room is kept for other teams"


def needs_of(
    request: Request, endpoint: EndpointModel, forecast: Forecast, can_spill: bool
) -> Needs | None:
    """What the request needs of the endpoint. `None` if even an idle one would be too slow."""
    budget = request.budget
    idle_ttft_s, idle_tpot_s = idle_times(request, endpoint.speed, forecast)
    ttft_s, tpot_s = budget.ttft_s or inf, budget.tpot_s or inf
    if request.tpot_from is not None:
        ttft_s, tpot_s = budget.ttft_s or STANDARD_TTFT_S, budget.tpot_s or STANDARD_TPOT_S
    latency_s = (budget.latency_s or inf) - idle_ttft_s
    latency_slack_s = latency_s - request.output_tokens * idle_tpot_s
    wait_s = min(ttft_s - idle_ttft_s, tuning.HEADROOM_LATENCY_WAIT_SHARE * latency_slack_s)
    if wait_s <= 0 or tpot_s <= idle_tpot_s:
        return None
    tpot_s *= tuning.HEADROOM_TPOT_SHARE
    if ttft_s < inf:
        tpot_s = min(tpot_s, idle_tpot_s + wait_s / tuning.HEADROOM_TTFT_STEPS)
    if latency_s < inf:
        tokens = min(tuning.HEADROOM_ANSWER_FACTOR * request.output_tokens, request.longest_tokens)
        tpot_s = min(tpot_s, (latency_s - wait_s) / tokens)
    return Needs(wait_s, tpot_s, request.input_tokens + request.output_tokens, can_spill)


def _spare_requests(within_load: float) -> int:
    """How many requests of the other teams to keep room for.

    They take about their part of the slots that come free. So the chance that they have taken all
    of N spare ones is that part to the power of N.
    """
    return ceil(log(tuning.HEADROOM_RISK) / log(min(max(within_load, 1e-3), 0.5)))


def _leaves_room(
    endpoint: EndpointModel, forecast: Forecast, spare: int, needs: Needs, now: float
) -> bool:
    """Whether slots and KV memory are left for `spare` requests of the other teams."""
    batch = endpoint.batch
    if not batch.sequences:
        return True
    limit = endpoint.spec.max_in_flight or inf
    if endpoint.in_flight + batch.peers.sequences + 1 + min(spare, limit / 2) > limit:
        return False
    kv_tokens = forecast.tokens + max(endpoint.kv_gauge_tokens(now) - batch.tokens, 0)
    endpoint.long_answers.check(now)
    kv_tokens += max(
        tuning.HEADROOM_GROWTH_SHARE * batch.written_share * kv_tokens,
        endpoint.long_answers.growth_tokens * batch.sequences / max(batch.own, 1),
    )
    has_kv = endpoint.kv.has_room(kv_tokens, spare * needs.kv_tokens, now)
    return has_kv and endpoint.slots.has_room(forecast.sequences, spare, now)


def _leaves_time(endpoint: EndpointModel, forecast: Forecast, needs: Needs, now: float) -> bool:
    """Whether the other teams' next request, and those that they have running, stay in time."""
    wait_s = endpoint.batch.backlog_s(now) + endpoint.unexplained_wait_s(now)
    if needs.can_spill and not endpoint.shares.is_flooded:
        # No budget is at stake, and more headroom would cost far more spill than it saves them.
        return wait_s <= needs.wait_s
    if wait_s + forecast.prefill_s > tuning.HEADROOM_WAIT_SHARE * needs.wait_s:
        return False
    if forecast.tpot_s > needs.tpot_s:
        return False
    delay_s, allowed = forecast.prefill_s + tuning.HEADROOM_DELAY_S, tuning.HEADROOM_SCORE
    interference = endpoint.interference
    penalty = interference.penalty(delay_s, forecast.added_step_s, now, allowed, with_all=False)
    return penalty < allowed
