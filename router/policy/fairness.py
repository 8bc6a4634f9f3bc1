"""Fairness: a team that asks for more than its share of a backend gives way to the other teams.

An engine cannot take back a request that it has begun, so order in the queue is not enough. A team
that is over its share is kept off an endpoint, and so spills or waits, for either of two reasons:

    turn      another team that is over its share has had less for its weight, and wants more.
    headroom  its request would leave too little for the next one of a team within its share.

Neither holds while it gets less than its assured part, so a tight budget cannot shut others out.
"""

from math import ceil, inf, log

from router.policy import tuning
from router.policy.budget import STANDARD_TPOT_S, STANDARD_TTFT_S
from router.policy.model.endpoint import EndpointModel
from router.policy.model.forecast import idle_times
from router.policy.model.shares import Needs, Team
from router.policy.types import Forecast, Request


def why_over_share(
    request: Request, endpoint: EndpointModel, forecast: Forecast, now: float
) -> tuple[str, str] | None:
    shares = endpoint.shares
    if request.team not in shares.over or not request.runs_model:
        return None
    team = shares.teams[request.team]
    team.fade(now)
    is_owed = team.served_per_weight_s < shares.assured_s
    if not is_owed and _is_anothers_turn(team, shares.next_in_turn, now):
        return "over_share", "its team is over its share, and it is another team's turn"
    if not (needs := shares.needs):
        return None
    if is_owed:
        # One prefill at a time, so that the others never wait behind more.
        is_free = not endpoint.batch.backlog_s(now) and _leaves_room(endpoint, forecast, 1, now)
        if is_free:
            return None
    spare = _spare_requests(shares.within_share)
    if _leaves_room(endpoint, forecast, spare, now) and _leaves_time(
        endpoint, forecast, needs, now
    ):
        return None
    return "over_share", "its team is over its share, and the room is kept for other teams"


def needs_of(
    request: Request, endpoint: EndpointModel, forecast: Forecast, can_spill: bool
) -> Needs | None:
    """What the request needs of the endpoint. `None` if even an idle one would be too slow."""
    budget = request.budget
    idle_ttft_s, idle_tpot_s = idle_times(request, endpoint.speed, forecast)
    ttft_s, tpot_s = budget.ttft_s or inf, budget.tpot_s or inf
    if request.tpot_from is not None:
        ttft_s, tpot_s = budget.ttft_s or STANDARD_TTFT_S, budget.tpot_s or STANDARD_TPOT_S
    if tpot_s <= idle_tpot_s:
        return None
    tpot_s *= tuning.HEADROOM_TPOT_SHARE
    if budget.latency_s:
        # Part of the slack is for the wait, and the rest lets a long answer take slower steps.
        slack_s = budget.latency_s - idle_ttft_s - request.output_tokens * idle_tpot_s
        wait_s = tuning.LATENCY_WAIT_SHARE * slack_s
        ttft_s = min(ttft_s, idle_ttft_s + wait_s)
        long_tokens = min(tuning.LONG_FACTOR * request.output_tokens, request.longest_tokens)
        tpot_s = min(tpot_s, (budget.latency_s - idle_ttft_s - wait_s) / long_tokens)
    if ttft_s <= idle_ttft_s:
        return None
    wait_s = ttft_s - idle_ttft_s
    # A first token takes steps too.
    tpot_s = min(tpot_s, idle_tpot_s + wait_s / tuning.HEADROOM_TTFT_STEPS)
    return Needs(wait_s, tpot_s, request.input_tokens + request.output_tokens, can_spill)


def _is_anothers_turn(team: Team, next_in_turn: list[Team], now: float) -> bool:
    for other in next_in_turn:
        other.fade(now)
        if team.served_per_weight_s > tuning.TURN_FACTOR * other.served_per_weight_s:
            return True
    return False


def _spare_requests(within_share: float) -> int:
    """How many requests of the other teams to keep room for.

    They take about their part of the slots that come free. So the chance that they have taken all
    of N spare ones is that part to the power of N.
    """
    return ceil(log(tuning.HEADROOM_RISK) / log(min(max(within_share, 1e-3), 0.5)))


def _leaves_room(endpoint: EndpointModel, forecast: Forecast, spare: int, now: float) -> bool:
    """Whether slots and KV memory are left for `spare` requests of the other teams."""
    if not (endpoint.batch.sequences and (needs := endpoint.shares.needs)):
        return True
    growth = tuning.HEADROOM_GROWTH_FACTOR * endpoint.batch.written_share
    kv_tokens = forecast.tokens + max(endpoint.kv_gauge_tokens(now) - endpoint.batch.tokens, 0)
    has_kv = endpoint.kv.has_room(kv_tokens * (1 + growth), spare * needs.kv_tokens, now)
    return has_kv and endpoint.slots.has_room(forecast.sequences, spare, now)


def _leaves_time(endpoint: EndpointModel, forecast: Forecast, needs: Needs, now: float) -> bool:
    """Whether the other teams' next request, and those that they have running, stay in time."""
    wait_s = endpoint.batch.backlog_s(now) + endpoint.unexplained_wait_s(now)
    if needs.can_spill and not endpoint.shares.is_flooded:
        # No budget is at stake, and an engine run this slack would cost far more than it saves them.
        return wait_s <= needs.wait_s
    if wait_s + forecast.prefill_s > tuning.HEADROOM_WAIT_SHARE * needs.wait_s:
        return False
    if forecast.tpot_s > needs.tpot_s:
        return False
    delay_s, allowed = forecast.prefill_s + tuning.HEADROOM_DELAY_S, tuning.HEADROOM_SCORE
    interference = endpoint.interference
    return interference.penalty(delay_s, forecast.added_step_s, now, allowed, False) < allowed
