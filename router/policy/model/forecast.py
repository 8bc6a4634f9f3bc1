"""What sending one request to one endpoint would bring: its TTFT, its TPOT and its risk."""

from math import exp, inf, log

from router.policy import tuning
from router.policy.deadlines import overrun_risk, resume_by
from router.policy.model.endpoint import EndpointModel
from router.policy.model.speed import SpeedModel
from router.policy.types import CacheMatch, Forecast, LimitName, Request, Work


def predict(request: Request, endpoint: EndpointModel, cache: CacheMatch, now: float) -> Forecast:
    endpoint.sync(now)
    speed, batch, weights = endpoint.speed, endpoint.batch, endpoint.speed.weights
    prompt = request.input_tokens
    uncached = prompt - cache.cached_tokens
    forecast = Forecast(cache, uncached)
    if not speed.batches:
        forecast.work = Work(calls=1.0, own_prefill=uncached, steps=1.0)
        forecast.service_s = speed.seconds(forecast.work)
        forecast.step_s = forecast.tpot_s = weights.steps
        forecast.miss_risk = _risk(request, speed, now, forecast.service_s, forecast)
        return forecast

    sequences, tokens = batch.sequences, batch.tokens
    forecast.sequences, forecast.tokens = sequences + request.choices, tokens + prompt
    attention = uncached * (prompt - uncached / 2)
    forecast.prefill_s = weights.prefill * uncached + weights.attention * attention
    forecast.added_step_s = (weights.sequences + weights.context * prompt) * request.choices
    prefill = uncached + batch.backlog_s(now) / weights.prefill
    steps = tuning.BUSY_FIRST_TOKEN_STEPS if sequences else 1.0
    forecast.work = Work(
        1.0, uncached, prefill, attention, steps, steps * sequences, steps * tokens
    )
    forecast.service_s = speed.seconds(forecast.work)
    forecast.step_s = batch.step_s() + forecast.added_step_s
    # External requests bring prefills that routing can neither see nor keep away.
    forecast.step_s *= 1 + tuning.EXTERNAL_PREFILL_FACTOR * batch.external / forecast.sequences
    forecast.tpot_s = forecast.step_s / (1 - min(batch.prefill_share, tuning.MAX_PREFILL_SHARE))

    chance, wait_s = _wait_for_room(request, endpoint, forecast, now) if sequences else (0.0, 0.0)
    forecast.queue_s = wait_s if chance == 1 else 0.0
    ttft_s = forecast.service_s + max(forecast.queue_s, endpoint.unexplained_wait_s(now))
    forecast.miss_risk = _risk(request, speed, now, ttft_s, forecast)
    if chance:
        worse = _risk(request, speed, now, ttft_s + tuning.LONG_QUEUE_FACTOR * wait_s, forecast)
        forecast.miss_risk += min(chance, tuning.LONG_QUEUE_RISK) * (worse - forecast.miss_risk)
    return forecast


def rough_times(
    request: Request, endpoint: EndpointModel, cache: CacheMatch, now: float
) -> tuple[float, float]:
    """TTFT and TPOT at little CPU, to show for an endpoint that is not scored."""
    batch, weights = endpoint.batch, endpoint.speed.weights
    step_s, uncached = batch.step_s(), request.input_tokens - cache.cached_tokens
    prefill_s = (weights.own_prefill + weights.prefill) * uncached
    return weights.calls + batch.backlog_s(now) + prefill_s + step_s, step_s


def risk_when_idle(request: Request, speed: SpeedModel, forecast: Forecast, now: float) -> float:
    """The risk of a miss if the endpoint had nothing else to do."""
    ttft_s, step_s = idle_times(request, speed, forecast)
    return _risk(request, speed, now, ttft_s, Forecast(step_s=step_s, tpot_s=step_s))


def idle_times(request: Request, speed: SpeedModel, forecast: Forecast) -> tuple[float, float]:
    """TTFT and TPOT if the endpoint had nothing else to do."""
    weights = speed.weights
    step_s = weights.steps + weights.sequences + weights.context * request.input_tokens
    ttft_s = (
        weights.calls
        + (weights.own_prefill + weights.prefill) * forecast.uncached_tokens
        + weights.attention * forecast.work.attention
        + step_s
    )
    return ttft_s, step_s


def risk_if_sent_at(request: Request, speed: SpeedModel, forecast: Forecast, at: float) -> float:
    """The risk of a miss if the request were sent at that time, to the endpoint as it is now."""
    return _risk(request, speed, at, forecast.ttft_s, forecast)


def risk_without_queue(
    request: Request, speed: SpeedModel, forecast: Forecast, now: float
) -> float:
    """The risk of a miss if there were room and no prefill ahead of it, at the same TPOT."""
    tokens_ahead = forecast.work.prefill - forecast.uncached_tokens
    ttft_s = forecast.service_s - speed.weights.prefill * tokens_ahead
    return _risk(request, speed, now, ttft_s, forecast)


def slack_s(
    request: Request, speed: SpeedModel, forecast: Forecast, scales: float, now: float
) -> float:
    """How much later the request could be sent, and still miss only once in e**scales."""
    starts_at = now + tuning.SLACK_QUEUE_FACTOR * forecast.queue_s
    first_token_at = starts_at + forecast.service_s * speed.ttft_error.factor(scales)
    tpot_s = forecast.tpot_s * speed.tpot_error.factor(scales * tuning.SLACK_TPOT_SHARE)
    if request.tpot_from is not None:
        return resume_by(request, 1, tpot_s, first_token_at) - first_token_at
    decode_s = request.longest_tokens * tpot_s
    return min(request.first_token_by, request.last_token_by - decode_s) - first_token_at


def log_lateness(request: Request, forecast: Forecast, now: float) -> float:
    """The log of how many times over its limits the answer would run, or 0 if within them."""
    arrived_at, later_tokens = request.arrived_at, request.output_tokens - 1
    ttft_s = now - arrived_at + forecast.ttft_s
    latency_s = ttft_s + later_tokens * forecast.tpot_s
    last_token_by, tpot_s = request.last_token_by, request.tpot_s
    if request.tpot_from is not None:
        last_token_by, tpot_s = min(last_token_by, request.tpot_from + later_tokens * tpot_s), inf
    return log(
        max(
            ttft_s / max(request.first_token_by - arrived_at, 1e-6),
            latency_s / max(last_token_by - arrived_at, 1e-6),
            forecast.tpot_s / max(tpot_s, 1e-6),
            1.0,
        )
    )


def worst_limit(
    request: Request, endpoint: EndpointModel, forecast: Forecast, now: float
) -> tuple[LimitName, float, float]:
    """The limit that the answer is furthest over, or nearest to, and the prediction for it.

    It only explains a verdict. Its times are those that `predict` took the risk from.
    """
    arrived_at, later_tokens, speed = request.arrived_at, request.output_tokens - 1, endpoint.speed
    ttft_s = now - arrived_at + forecast.ttft_s
    if speed.batches and (overdue_s := endpoint.unexplained_wait_s(now)) > forecast.queue_s:
        ttft_s += overdue_s - forecast.queue_s
    latency_s = ttft_s + later_tokens * forecast.tpot_s

    name: LimitName = "latency"
    limit_s, predicted_s = request.last_token_by - arrived_at, latency_s
    if request.tpot_from is not None:
        combined_s = request.tpot_from - arrived_at + later_tokens * request.tpot_s
        return (
            ("combined", combined_s, latency_s)
            if combined_s < limit_s
            else (name, limit_s, latency_s)
        )
    # Ratios are compared by cross-multiplying, as a limit can be 0 or infinite.
    if forecast.step_s * limit_s > predicted_s * request.tpot_s:
        name, limit_s, predicted_s = "tpot", request.tpot_s, forecast.step_s
    if speed.buffered_share > tuning.FIT_RISK:
        # Most of its answers show their first token with their last.
        ttft_s = latency_s
    ttft_limit_s = request.first_token_by - arrived_at
    if ttft_s * limit_s > predicted_s * ttft_limit_s:
        return "ttft", ttft_limit_s, ttft_s
    return name, limit_s, predicted_s


def _wait_for_room(
    request: Request, endpoint: EndpointModel, forecast: Forecast, now: float
) -> tuple[float, float]:
    """The chance that the engine has no slot or KV memory free, and the wait if so."""
    batch, step_s = endpoint.batch, endpoint.speed.weights.steps
    sequences = batch.sequences
    engine_size = min(max(tuning.SMALL_ENGINE_STEP_S / step_s, tuning.SMALL_ENGINE_SHARE), 1.0)
    kv_tokens = forecast.tokens + tuning.KV_GROWTH_TOKENS * sequences
    chance, excess = max(
        endpoint.slots.excess(forecast.sequences, engine_size, now),
        endpoint.kv.excess(kv_tokens, engine_size, now),
    )
    if not chance:
        return 0.0, 0.0
    wait_s = excess * (endpoint.residence_s or request.output_tokens * forecast.tpot_s)
    # After a burst all flights have only just begun, and none ends before the shortest answer.
    wait_s += len(batch.waiting) / sequences * request.lengths.shortest * forecast.tpot_s
    return chance, wait_s


def _risk(
    request: Request, speed: SpeedModel, now: float, ttft_s: float, forecast: Forecast
) -> float:
    """The chance of missing any limit of the budget, with this TTFT and the forecast's TPOT."""
    in_time = 1.0
    if request.first_token_by < inf:
        in_time -= speed.ttft_error.risk(ttft_s, request.first_token_by - now)
        if speed.buffered_share:
            # A buffered answer's first token comes with its last.
            tokens = (request.first_token_by - now - ttft_s) / forecast.tpot_s
            too_long = request.lengths.share_above(tokens) if tokens < request.limit_tokens else 0.0
            in_time *= 1 - speed.buffered_share * too_long
    if request.tpot_from is None and request.tpot_s < inf:
        # Later prefills are left out, as their interference keeps them away from this stream.
        in_time *= 1 - speed.tpot_error.risk(forecast.step_s, request.tpot_s)
    if request.last_token_by < inf or request.tpot_from is not None:
        tpot_s = forecast.tpot_s if request.last_token_by < inf else forecast.step_s
        ttft_scale = speed.ttft_error.scale
        if speed.batches and ttft_scale > tuning.MAX_ENGINE_TTFT_ERROR_SCALE:
            ttft_scale = tuning.MAX_ENGINE_TTFT_ERROR_SCALE
        overrun = 0.0
        for scales, share in tuning.SLOW_RUNS:
            first_token_at = now + ttft_s * exp(ttft_scale * scales)
            slow_tpot_s = tpot_s * speed.tpot_error.factor(scales)
            risk = overrun_risk(request, 1, first_token_at, slow_tpot_s, first_token_at)
            if risk < tuning.NEGLIGIBLE_RISK:
                break
            overrun += share * risk
        in_time *= 1 - overrun
    return 1 - in_time
