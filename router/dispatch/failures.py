"""What the caller is told when there is no answer."""

import asyncio
import re
from time import monotonic

from backends.error_replies import own_words, stated_context_tokens
from backends.errors import Busy, NoAdapter, Rejected, TimedOut, TooLong, Unsuited, UpstreamError
from backends.payload import Payload
from router.dispatch.attempt import Attempt
from router.dispatch.retry import RetryState
from router.dispatch.services import Services
from router.errors import ApiError, PromptTooLong
from router.policy.types import Candidate, Decision, EndpointSpec, Request
from router.record import RequestRecord

# An upstream's message loses every run of this many characters that is also in the prompt.
_QUOTE_CHARS = 16
_SEARCHED_BYTES = 64 * 1024
_RETRY_AFTER_QUEUE_S = 10
# How long other requests have to show whether a backend has begun to reject them all.
_EVIDENCE_WAIT_S = 0.5


class CallerErrors:
    """Chooses the most useful of the errors that one request has met, and words it."""

    def __init__(
        self, services: Services, payload: Payload, request: Request, record: RequestRecord
    ) -> None:
        # The error behind each rejection reason that a spend cap or a rate gave.
        self.caps: dict[str, ApiError] = {}
        self._services = services
        self._payload = payload
        self._request = request
        self._record = record

    def refusal(self, decision: Decision, retries: RetryState) -> ApiError:
        """The policy sent the request nowhere."""
        unservable = decision.action == "unservable"
        if unservable or decision.action == "unavailable":
            # An adapter can be unloaded during its request, and is then no model to wait for.
            is_lasting = unservable or self._request.model not in self._services.fleet.models()
            lacks_features = retries.failures and is_lasting and not retries.rejection
            if retries.relevant_failure or lacks_features:
                return self.failure(retries)
            for candidate in decision.candidates:
                error = self.caps.get(candidate.detail)
                # A spend cap can take a month to reset. A backend that is down is back sooner.
                if error and (unservable or error.should_retry is not False):
                    return error
        reasons = self._reasons(decision)
        now, healths = monotonic(), self._services.fleet.healths(self._request.backends)
        waits_s = [health.back_at - now for health in healths.values() if health.back_at > now]
        out = [it for it in healths.values() if it.limit(now) == 0]
        if decision.action == "unavailable" and out and all(it.is_out_of_quota(now) for it in out):
            return _quota_error(reasons, min(waits_s))
        return _refusal_error(decision, reasons, min(waits_s, default=0.0))

    def queue_timeout(self, hold: Decision) -> ApiError:
        return ApiError(
            503,
            "overloaded",
            f"No backend had room in {self._record.held_s:.0f} s (routing.max_queue_s): "
            f"{self._reasons(hold)}. Try again later.",
            retry_after_s=_RETRY_AFTER_QUEUE_S,
        )

    def failure(self, retries: RetryState) -> ApiError:
        """Every attempt has failed."""
        failure = retries.relevant_failure or retries.failures[-1]
        return self._from_upstream(failure.endpoint, failure.error)

    def of_attempt(self, attempt: Attempt) -> ApiError | None:
        if isinstance(attempt.error, UpstreamError):
            return self._from_upstream(attempt.flight.endpoint, attempt.error)
        return None

    async def or_rejection(self, error: ApiError, retries: RetryState) -> ApiError:
        """If a backend rejected the request, the caller is told that, unless it looks wrong."""
        if not (rejection := retries.rejection):
            return error
        # Another backend might have served it, but was failing, full or capped.
        if not rejection.is_final and error.status >= 429:
            until = monotonic() + _EVIDENCE_WAIT_S
            while rejection.is_believed(now := monotonic()) is None and now < until:
                await asyncio.sleep(_EVIDENCE_WAIT_S / 10)
            if rejection.is_believed(now) is False:
                retries.rejection = None
                return error
        return self._from_upstream(rejection.failure.endpoint, rejection.failure.error)

    def _from_upstream(self, endpoint: EndpointSpec, error: UpstreamError) -> ApiError:
        self._record.backend, attempts = endpoint.backend, len(self._record.attempts)
        message = f"Backend {endpoint.backend} {error.summary}"
        if detail := _without_prompt(error.detail, self._payload).strip().rstrip("."):
            message += f": {detail}"
        message += f". {attempts} attempts were made." if attempts > 1 else "."

        if isinstance(error, TooLong):
            context_tokens = stated_context_tokens(error.detail) or endpoint.context_tokens
            return PromptTooLong(message, error.param, self._request.input_tokens, context_tokens)
        if isinstance(error, Rejected | Unsuited):
            status = 404 if isinstance(error, NoAdapter) else 400
            return ApiError(status, error.code, message, param=error.param)
        if isinstance(error, Busy):
            return ApiError(
                429 if error.status == 429 else 503,
                error.code,
                f"{message} Try again later.",
                retry_after_s=error.retry_after_s or 1,
            )
        # An SDK's own retries, on top of the gateway's, would multiply the load.
        status = 504 if isinstance(error, TimedOut) else 502
        return ApiError(status, error.code, message, should_retry=False)

    def _reasons(self, decision: Decision) -> str:
        """One for each backend. An endpoint that could have served says more than one ruled out."""
        by_backend: dict[str, str] = {}
        for candidate in decision.candidates:
            if candidate.verdict != "ruled_out" or candidate.backend not in by_backend:
                by_backend[candidate.backend] = _reason(candidate)
        reasons = (f"{name}: {why}" for name, why in by_backend.items() if self._may_name(name))
        return "; ".join(reasons) or (
            "this key may use none" if by_backend else "it has no backends"
        )

    def _may_name(self, backend: str) -> bool:
        key = self._services.config.keys.get(self._request.key)
        return not key or (backend not in key.ignore and (key.only is None or backend in key.only))


def _refusal_error(decision: Decision, reasons: str, back_in_s: float) -> ApiError:
    match decision.action:
        case "unreachable":
            return ApiError(
                503,
                "budget_unreachable",
                f"No backend is predicted to meet the budget: {reasons}. "
                "Loosen the budget, or set on_miss to best_effort.",
                should_retry=False,
            )
        case "overloaded" if decision.reason == "no_quota":
            return _quota_error(reasons, decision.retry_after_s)
        case "overloaded":
            return ApiError(
                503,
                "overloaded",
                "Every backend is full, and so is the gateway's queue. Try again later.",
                retry_after_s=decision.retry_after_s or 1,
            )
        case "unavailable":
            return ApiError(
                503,
                "no_backend_available",
                f"No backend for this request is in rotation: {reasons}. Try again later.",
                retry_after_s=max(back_in_s, 1),
            )
    return ApiError(400, "no_backend_can_serve", f"No backend can serve this request: {reasons}.")


def _quota_error(reasons: str, retry_after_s: float | None) -> ApiError:
    message = f"Every backend for this request has spent its rate limit: {reasons}."
    return ApiError(429, "rate_limit_exceeded", message, retry_after_s=retry_after_s)


def _reason(candidate: Candidate) -> str:
    if candidate.detail or candidate.ttft_s is None or candidate.latency_s is None:
        return candidate.detail or candidate.verdict
    return (
        f"first token in {candidate.ttft_s * 1000:.0f} ms, "
        f"whole answer in {candidate.latency_s * 1000:.0f} ms"
    )


def _without_prompt(detail: str, payload: Payload) -> str:
    """Callers log errors, and an upstream's validation error can quote the whole request."""
    if not (detail := own_words(detail)):
        return ""
    contents = [memoryview(m["content"]) for m in payload.messages[-64:] if "content" in m]
    contents += map(memoryview, payload.texts.values())
    share = _SEARCHED_BYTES // max(len(contents), 1)
    prompt = b" ".join([bytes(text[:share]) for text in contents]).decode(errors="ignore")
    quoted = [False] * len(detail)
    for start in range(len(detail) - _QUOTE_CHARS + 1):
        if detail[start : start + _QUOTE_CHARS] in prompt:
            quoted[start : start + _QUOTE_CHARS] = [True] * _QUOTE_CHARS
    masked = "".join("\0" if hide else char for char, hide in zip(detail, quoted, strict=True))
    return re.sub("\0+", "[prompt]", masked)
