"""A request's record as JSON values: one shape for the log, the admin API and /v1/route.

Times are milliseconds since the request's arrival.
"""

from time import time

from backends.replies import Json
from backends.types import BYTES_PER_TOKEN
from router.policy.budget import Budget
from router.policy.types import Candidate, Move
from router.record import AttemptRecord, RequestRecord, backend_of

# As nginx logs it: the caller left before it was sent a status.
_HUNG_UP = 499
# So that a log line has a bounded size. The best endpoints come first.
_MAX_VERDICTS = 32


def ms(seconds: float | None) -> float | None:
    # `round` with digits goes through a decimal string, and is several times slower.
    return None if seconds is None else (seconds * 100_000 + 0.5) // 1 / 100


def _precise_ms(seconds: float | None) -> float | None:
    """To the microsecond, where `ms` rounds to ten."""
    return None if seconds is None else round(1000 * seconds, 3)


def describe_budget(budget: Budget) -> Json:
    return {
        "class": budget.class_name,
        "latency_ms": _precise_ms(budget.latency_s),
        "ttft_ms": _precise_ms(budget.ttft_s),
        "tpot_ms": _precise_ms(budget.tpot_s),
        "max_cost_usd": budget.max_cost_usd,
        "target": budget.target,
        "on_miss": budget.on_miss,
    }


def describe_move(move: Move | None) -> Json | None:
    if move is None:
        return None
    return {"backend": backend_of(move.endpoint), "endpoint": move.endpoint, "why": move.why}


def describe_request(record: RequestRecord) -> Json:
    attempt = record.first_delivered
    reason = attempt.reason_given if attempt else record.reason
    candidates = (attempt or record).candidates
    return {
        "request_id": record.request_id,
        "trace_id": record.traceparent and record.traceparent[3:35],
        "arrived_unix_s": record.arrived_unix_s,
        "operation": record.operation,
        "model": record.model,
        "fallback_from": record.fallback_from,
        "key": record.key or None,
        "team": record.team or None,
        "streamed": record.streamed,
        "max_tokens": record.max_tokens,
        "budget": describe_budget(record.budget),
        "backend": record.backend or None,
        "reason": reason or None,
        "verdicts": {it.endpoint: it.verdict for it in candidates[:_MAX_VERDICTS]},
        "moved_from": describe_move(record.moved_from),
        "result": record.result,
        "status": _HUNG_UP if record.result == "cancelled" and not attempt else record.status,
        "error_code": record.error_code,
        # A request that got no answer still shows its size, so that a log can be replayed.
        "input_tokens": record.input_tokens or -(-record.prompt_bytes // BYTES_PER_TOKEN),
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.output_tokens,
        "estimated": attempt.estimated if attempt else True,
        "cost_usd": record.cost_usd,
        "owned_usd": sum([each.owned_usd for each in record.attempts], 0.0),
        "ttft_ms": ms(record.ttft_s),
        "tpot_ms": ms(record.tpot_s) if record.answered else None,
        "latency_ms": ms(record.latency_s),
        "predicted_ttft_ms": ms(attempt.chosen.ttft_s) if attempt else None,
        "predicted_latency_ms": ms(attempt.chosen.latency_s) if attempt else None,
        "predicted_cached_tokens": round(attempt.chosen.cached_tokens) if attempt else None,
        "held_ms": ms(record.held_s),
        "gateway_delay_ms": ms(record.gateway_delay_s),
        "attempts": [_describe_attempt(each) for each in record.attempts],
    }


def _describe_attempt(attempt: AttemptRecord) -> Json:
    return {
        "backend": attempt.backend,
        "endpoint": attempt.endpoint,
        "upstream_model": attempt.upstream_model,
        "changes": attempt.changes,
        "role": attempt.role,
        "reason": attempt.reason,
        "moved_from": describe_move(attempt.moved_from),
        "status": attempt.status if attempt.ended_s else "running",
        "error_code": attempt.error_code,
        "sent_ms": ms(attempt.sent_s),
        "first_token_ms": ms(attempt.first_token_s),
        "ended_ms": ms(attempt.ended_s or None),
        "cost_usd": attempt.cost_usd,
        "owned_usd": attempt.owned_usd,
    }


def describe_decision(record: RequestRecord, is_open: bool) -> Json:
    """The log line's fields, with every candidate as each decision saw it."""
    fields = describe_request(record)
    candidates = (record.first_delivered or record).candidates
    fields["candidates"] = [describe_candidate(it) for it in candidates]
    fields["combined_deadline_ms"] = ms(_combined_deadline_s(record))
    for described, attempt in zip(fields["attempts"], record.attempts, strict=True):
        described["candidates"] = [describe_candidate(it) for it in attempt.candidates]
    if is_open:
        fields |= {
            "result": "open",
            "status": None,
            "backend": record.backend or (record.attempts[-1].backend if record.attempts else None),
            "output_tokens": sum(attempt.deltas for attempt in record.attempts),
            "estimated": True,
            "latency_ms": ms(time() - record.arrived_unix_s),
        }
    return fields


def _combined_deadline_s(record: RequestRecord) -> float | None:
    """What an unstreamed answer was judged by, if its budget limits TTFT or TPOT."""
    budget = record.budget
    if record.streamed or (budget.ttft_s is None and budget.tpot_s is None):
        return None
    return budget.unstreamed_limit_s(record.output_tokens) if record.answered else None


def describe_candidate(candidate: Candidate) -> Json:
    return {
        "backend": candidate.backend,
        "endpoint": candidate.endpoint,
        "verdict": candidate.verdict,
        "detail": candidate.detail,
        "predicted_ttft_ms": _precise_ms(candidate.ttft_s),
        "predicted_latency_ms": _precise_ms(candidate.latency_s),
        "predicted_cached_tokens": round(candidate.cached_tokens),
        "cost_usd": candidate.cost_usd,
        "predicted_miss": _describe_miss(candidate),
    }


def _describe_miss(candidate: Candidate) -> Json | None:
    if candidate.worst_limit is None:
        return None
    name, limit_s, predicted_s = candidate.worst_limit
    return {
        "limit": name,
        "limit_ms": _precise_ms(limit_s),
        "predicted_ms": _precise_ms(predicted_s),
        "risk": candidate.miss_risk,
    }
