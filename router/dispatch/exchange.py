"""One request's path through the gateway. `Exchange._answer` is the whole of it, in order."""

import asyncio
import logging
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from time import monotonic

from backends.errors import Busy, UpstreamError
from backends.features import features_of
from backends.payload import Payload
from backends.replies import Json
from backends.tasks import trace
from backends.worker import run_in_worker_if
from router.dispatch.attempt import TRAILER_S, Attempt
from router.dispatch.continuation import Continuation, is_continuable
from router.dispatch.failures import CallerErrors
from router.dispatch.fallbacks import Fallbacks
from router.dispatch.reply import Reply, routing_headers
from router.dispatch.retry import RetryState
from router.dispatch.services import Services
from router.errors import ApiError
from router.policy.types import Decision, Request
from router.record import RequestRecord, Role

log = logging.getLogger(__name__)

# A stream that waits this long for its caller to read says nothing of its backend's speed.
_THROTTLED_S = 0.05


class Exchange:
    def __init__(
        self,
        services: Services,
        payload: Payload,
        request: Request,
        record: RequestRecord,
        reply: Reply,
        fallbacks: Sequence[str] = (),
    ) -> None:
        self._services = services
        self._config = services.config
        self._payload = payload
        self._request = request
        self._record = record
        self._reply = reply
        self._fallbacks = Fallbacks(fallbacks, services.fleet)
        self._retries = self._new_retries()
        self._continuation = Continuation(payload) if is_continuable(payload) else None
        # The attempt whose output is reaching the caller.
        self._delivered: Attempt | None = None
        # The fields that every chunk of the stream shares.
        self._envelope: Json = {}
        self._errors = CallerErrors(services, payload, request, record)
        self._task = asyncio.current_task()
        self._ending = False
        self._shutdown_error: ApiError | None = None

    async def run(self) -> None:
        """Give the caller an answer or an error, and record the request."""
        services, record = self._services, self._record
        services.retry_budget.deposit(services.config.retries.share)
        services.telemetry.request_started(record)
        try:
            if error := await self._answer_or_error():
                begun = self._delivered is not None
                record.error_code = error.code
                record.result = "rejected" if _is_refusal(error) and not begun else "missed"
                if not (begun and self._payload.stream):
                    record.status = error.status
                await self._reply.error(routing_headers(record), error)
        finally:
            self._close()

    def preview(self) -> Decision:
        """What would be decided now. Nothing is sent."""
        self._update_ruled_out()
        decision = self._services.scheduler.policy.preview(self._request, monotonic())
        if decision.action not in ("unavailable", "unservable", "overloaded"):
            return decision
        # The decision refers to the request, which a fallback changes.
        decision.request = copy(self._request)
        if not self._fallbacks.take_next(self._payload, self._request, self._record):
            return decision
        fallback = self.preview()
        return fallback if fallback.action in ("send", "hold") else decision

    def count_input_tokens(self) -> int:
        return self._services.scheduler.policy.count_input_tokens(self._request)

    async def changes_for(self, decision: Decision) -> list[str]:
        """What would be changed in the request for the endpoint that a preview chose."""
        if not (chosen := decision.chosen):
            return []
        upstream = self._services.fleet.backends[chosen.backend].endpoints[chosen.endpoint].upstream
        prepared = await run_in_worker_if(self._payload.is_huge, upstream.prepare, self._payload)
        return prepared.changes

    def interrupt(self, shutdown_error: ApiError | None = None) -> None:
        """Stop now: with an error for the caller or, if it has hung up, with none."""
        if self._ending:
            return
        if not shutdown_error and self._delivered and self._delivered.reader.finished:
            # Many callers leave at the finish reason. The true token counts are about to follow.
            asyncio.get_running_loop().call_later(TRAILER_S, self._cancel, None)
        else:
            self._cancel(shutdown_error)

    def _cancel(self, shutdown_error: ApiError | None) -> None:
        if self._task and not self._ending:
            self._ending, self._shutdown_error = True, shutdown_error
            self._task.cancel()

    async def _answer(self) -> None:
        await self._services.accounts.admit(self._request)
        while True:
            try:
                attempt = await self._attempt(await self._decide())
                if attempt and await self._relay(attempt):
                    await self._settle(attempt)
                    return
                await self._wait_to_retry()
            except ApiError as error:
                if self._delivered:
                    # If no backend continued a broken stream, the caller is told why it broke.
                    raise self._errors.of_attempt(self._delivered) or error from None
                self._fall_back(await self._errors.or_rejection(error, self._retries))

    # Decide

    async def _decide(self) -> Decision:
        """A decision to send, after any hold. Raises `ApiError` if there will be none."""
        while True:
            self._update_ruled_out()
            decision = self._services.scheduler.route(self._request)
            self._record.note_decision(decision)
            if decision.action == "hold":
                if not (released := await self._hold(decision)):
                    continue
                self._record.note_decision(decision := released)
            if decision.action == "send":
                return decision
            if not await self._wait_for_an_endpoint(decision):
                raise self._errors.refusal(decision, self._retries)

    def _update_ruled_out(self) -> None:
        """Give the policy's filter what it cannot know: features, spend caps and past failures."""
        services, request, fleet = self._services, self._request, self._services.fleet
        payload = self._payload
        request.ruled_out, request.ruled_out_endpoints, request.undiscovered = {}, {}, {}
        now, endpoints = monotonic(), fleet.endpoints(request.backends)
        depends_on_features = any(now < it.health.depends_on_features_until for it in endpoints)
        if self._retries.has_started or depends_on_features:
            healths = fleet.healths(request.backends)
            request.ruled_out_endpoints = self._retries.update_exclusions(healths, now)
        for backend in fleet.backends_named(request.backends):
            without = backend.endpoints_without(request.model, payload.adapter)
            request.ruled_out_endpoints |= without
            endpoint = backend.discovered(besides=without)
            if not (endpoint and endpoint.spec):
                # It stays ruled out during a hold or a hedge, as its features were not checked.
                why_down = next(iter(without.values()), backend.why_down)
                request.ruled_out[backend.name] = request.undiscovered[backend.name] = why_down
            elif why := endpoint.upstream.rejection_reason(payload):
                request.ruled_out[backend.name] = why
            elif error := services.accounts.refusal(request, endpoint.spec):
                why = request.ruled_out[backend.name] = error.message.rstrip(".")
                self._errors.caps[why] = error

    async def _hold(self, hold: Decision) -> Decision | None:
        """The decision that ends the hold, or `None` if it must be made again."""
        scheduler, request, held_at = self._services.scheduler, self._request, monotonic()
        limit_s = max(self._services.config.routing.max_queue_s, request.budget.longest_s)
        left_s = min(limit_s, self._retries.max_queue_s) - self._record.held_s
        if left_s <= 0 and hold.reason == "queued":
            self._record.reason = "overloaded"
            raise self._errors.queue_timeout(hold)
        try:
            async with asyncio.timeout(left_s):
                decision = await scheduler.next_decision(request)
        except TimeoutError:
            # If it was only waiting for a cheaper backend, a dearer one can still take it.
            request.budget = replace(request.budget, may_hold=False)
            return None
        finally:
            self._record.held_s += monotonic() - held_at
        if decision and not self._is_still_valid(decision):
            scheduler.drop(decision)
            return None
        return decision

    def _is_still_valid(self, decision: Decision) -> bool:
        """While a decision was awaited, its endpoint may have left, or come with another model."""
        if not decision.flight:
            return True
        fleet, spec = self._services.fleet, decision.flight.endpoint
        if not fleet.endpoint(spec):
            return False
        backend, model = fleet.backends[spec.backend], self._request.model
        return spec.name not in backend.endpoints_without(model, self._payload.adapter)

    async def _wait_for_an_endpoint(self, refusal: Decision) -> bool:
        """Whether to decide again, as a reload has added an endpoint or one has come back."""
        if refusal.action not in ("unavailable", "unservable"):
            return False
        fleet, request, config = self._services.fleet, self._request, self._services.config
        reloaded, self._config = self._config is not config, config
        if reloaded and request.model in fleet.models():
            request.backends = fleet.backends_for(request.model, self._payload)
        if await fleet.wait_for_discovery(request.backends) or reloaded:
            return True
        healths = fleet.healths(request.backends)
        if (wait_s := self._retries.wait_after_refusal(refusal, healths, monotonic())) is None:
            return False
        await asyncio.sleep(wait_s)
        self._record.held_s += wait_s
        return True

    # Attempt

    async def _attempt(self, decision: Decision) -> Attempt | None:
        """Send the request, and hedge it if the policy says so. The first to give output wins.

        `None` if all failed. Until then the caller has been sent nothing, so a retry is unseen.
        """
        scheduler, retries = self._services.scheduler, self._retries
        role: Role = "failover" if self._record.attempts else "first"
        running = [self._start(decision, "continuation" if self._delivered else role)]
        try:
            while running and not retries.rejected:
                if ready := next((attempt for attempt in running if attempt.ready), None):
                    running.remove(ready)
                    if ready.error is None:
                        self._blame_rejections(ready)
                        return ready
                    self._check_failure(ready, ready.error)
                elif hedge := await scheduler.next_decision(self._request):
                    if retries.attempts_left > 0 and self._is_still_valid(hedge):
                        running.append(self._start(hedge, "hedge"))
                    else:
                        scheduler.drop(hedge)
            return None
        finally:
            for loser in running:
                loser.settle("cancelled")

    def _start(self, decision: Decision, role: Role) -> Attempt:
        self._retries.started()
        return Attempt(self._services, self._payload, self._record, self._retries, decision, role)

    def _check_failure(self, attempt: Attempt, error: Exception) -> None:
        """An upstream's error is already in `_retries`. Any other is a cap, or a bug."""
        if isinstance(error, ApiError):
            why = f"is at a cap ({error.code})"
            self._errors.caps[why] = error
            self._retries.capped(attempt.record.backend, why)
        elif not isinstance(error, UpstreamError):
            raise error

    def _blame_rejections(self, served: Attempt) -> None:
        retries = self._retries
        for wrong in retries.answered(monotonic()) if retries.failures else ():
            if endpoint := self._services.fleet.endpoint(wrong.endpoint):
                endpoint.note_wrong_rejection(wrong.error, served.record.backend, retries.features)

    async def _wait_to_retry(self) -> None:
        healths = self._services.fleet.healths(self._request.backends)
        if (wait_s := self._retries.wait_after_failure(healths, monotonic())) is None:
            raise self._errors.failure(self._retries)
        if wait_s:
            await asyncio.sleep(wait_s)

    def _fall_back(self, error: ApiError) -> None:
        """The model cannot answer. Go on with its next fallback, or raise the caller's error."""
        fallbacks, record, rejection = self._fallbacks, self._record, self._retries.rejection
        fallbacks.note_failure(error, record)
        # A bad request, or one that asked to be refused if late, is no failure of the model.
        is_final = (rejection and rejection.is_likely_right) or error.code == "budget_unreachable"
        if is_final or not fallbacks.take_next(self._payload, self._request, record):
            raise fallbacks.give_up(record)
        self._retries = self._new_retries()
        if rejection:
            # The fallback is the other backend that checks it.
            self._retries.failures.append(rejection.failure)

    def _new_retries(self) -> RetryState:
        services, has_fallback = self._services, bool(self._fallbacks.left)
        config, features = services.config.retries, features_of(self._payload)
        return RetryState(self._request, config, services.retry_budget, has_fallback, features)

    # Relay

    async def _relay(self, attempt: Attempt) -> bool:
        """Pass a stream on to its end. False if it broke, and another backend may continue it.

        An unstreamed answer is already whole, and goes out with its usage in `_settle`.
        """
        is_first, self._delivered = self._delivered is None, attempt
        attempt.record.delivered = True
        self._record.backend = attempt.record.backend
        if not self._payload.stream:
            return True
        if is_first:
            self._record.ttft_s = attempt.record.first_token_s
            self._envelope = {it: attempt.output[-1].get(it) for it in ("id", "object", "created")}
            await self._reply.start(routing_headers(self._record), attempt.reader.model)
        try:
            await self._pump(attempt)
            return True
        except UpstreamError as error:
            attempt.fail(error)
            if self._continuation and (rest := self._continuation.resume(attempt)):
                self._payload, self._retries.is_continuing = rest, True
                return False
            raise self._errors.failure(self._retries) from None

    async def _pump(self, attempt: Attempt) -> None:
        record, reply, continuation = self._record, self._reply, self._continuation
        sent, reader, arrived_at = attempt.record, attempt.reader, self._request.arrived_at
        count_tokens = self._services.telemetry.output_counter(record.model, sent.backend)

        def forward(chunks: list[Json]) -> bool:
            if continuation:
                continuation.pass_on(chunks)
            count_tokens(reader.deltas - sent.deltas)
            sent.deltas = reader.deltas
            record.latency_s = monotonic() - arrived_at
            return reply.chunks(chunks)

        forward(attempt.output)
        attempt.output.clear()
        while True:
            paused_at = monotonic()
            await reply.drain()
            if monotonic() - paused_at > _THROTTLED_S:
                attempt.flight.throttled = True
            if not await attempt.pump(forward):
                return

    # Settle

    async def _settle(self, attempt: Attempt) -> None:
        """The answer is whole: bill it, judge its budget, and give the caller its usage."""
        record, reader = self._record, attempt.reader
        self._ending = True
        attempt.settle("completed")
        self._add_up()
        # A stream ends for the caller with its last chunk, not with the usage that trails it.
        record.latency_s = record.latency_s or attempt.record.ended_s
        tokens_each = -(-record.output_tokens // self._request.choices)
        met = record.budget.met(record.ttft_s, record.latency_s, tokens_each)
        record.result = "met" if met else "missed"

        reported = {} if attempt.record.estimated else reader.usage or {}
        usage = reported | {
            "prompt_tokens": record.input_tokens,
            "total_tokens": record.input_tokens + record.output_tokens,
            "cost": record.cost_usd,
        }
        if self._payload.generates:
            usage["completion_tokens"] = record.output_tokens
        if attempt.record.role == "continuation":
            usage.pop("prompt_tokens_details", None)
        if self._payload.stream:
            chunk = reader.usage_chunk or {"model": reader.model, "choices": []}
            await self._reply.end({**chunk, **self._envelope, "usage": usage})
        else:
            billed = {"usage": usage} if self._payload.runs_model else {}
            await self._reply.whole(routing_headers(record), attempt.output.pop() | billed)

    def _add_up(self) -> None:
        self._record.add_up(self._continuation.prompt_tokens if self._continuation else None)

    def _close(self) -> None:
        services, request, record = self._services, self._request, self._record
        if not record.answered:
            record.latency_s = monotonic() - request.arrived_at
            self._add_up()
        if record.attempts:
            sent_s = record.attempts[0].sent_s
            record.gateway_delay_s = max(sent_s - record.upload_s - record.held_s, 0)
        # An error or a slow reader says nothing of whether the routing was right.
        judged = record.answered and not (self._delivered and self._delivered.flight.throttled)
        services.scheduler.policy.close(request, record.result == "met" if judged else None)
        services.accounts.close_request(request, record)
        services.telemetry.request_ended(record)

    # Errors

    async def _answer_or_error(self) -> ApiError | None:
        try:
            await self._answer()
        except ApiError as error:
            return error
        except asyncio.CancelledError:
            if not (self._ending and self._task):
                raise
            self._task.uncancel()
            return self._shutdown_error
        except Exception as error:
            log.error("Request %s met a bug: %s", self._record.request_id, trace(error))
            return ApiError(500, "internal_error", "The gateway failed. Its log says where.")
        finally:
            self._ending = True
            if self._delivered:
                self._delivered.settle("cancelled")
        return None


def _is_refusal(error: ApiError) -> bool:
    """Whether the gateway declined the request, as opposed to failing to serve it."""
    declined = error.code in ("budget_unreachable", "overloaded")
    return declined or (error.status < 500 and error.code != Busy.code)
