"""One call to one endpoint, from reserving its money to settling it exactly once."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Literal

from backends.errors import Broken, TimedOut, Unreachable, UpstreamError
from backends.http import Response
from backends.payload import Payload
from backends.replies import Json
from backends.results import READERS
from backends.types import Usage
from backends.upstream import Prepared
from backends.worker import run_in_worker_if
from router.dispatch.retry import RetryState
from router.dispatch.services import Services
from router.dispatch.usage import billed_tokens
from router.policy.types import Decision
from router.record import AttemptRecord, RequestRecord, Role
from router.state.accounts import Reservation

# After the last token, how long usage and `[DONE]` are waited for.
TRAILER_S = 0.5
# After an error's status, how long its body is waited for.
_ERROR_BODY_S = 0.5
_MAX_EMPTY_CHUNKS = 1024

# Takes chunks, and says whether it can take more at once.
Sink = Callable[[list[Json]], bool]


class Attempt:
    """It runs by itself until it is `ready`, and wakes its exchange. Then `error` says how it went.

    A failed attempt has settled itself. Whoever made any other must call `settle`.
    """

    def __init__(
        self,
        services: Services,
        payload: Payload,
        record: RequestRecord,
        retries: RetryState,
        decision: Decision,
        role: Role,
    ) -> None:
        assert decision.flight and decision.chosen
        self.flight = decision.flight
        spec = self.flight.endpoint
        self.endpoint = services.fleet.backends[spec.backend].endpoints[spec.name]
        self.record = AttemptRecord(
            backend=spec.backend,
            endpoint=spec.name,
            upstream_model=payload.adapter or self.endpoint.model_name,
            reason=decision.reason,
            chosen=decision.chosen,
            candidates=decision.candidates,
            role=role,
            sent_s=0.0,
            moved_from=decision.moved_from,
        )
        upstream = self.endpoint.upstream
        self.reader = READERS[payload.operation](
            payload.model or self.record.upstream_model,
            payload.results,
            upstream.classify,
            services.config.limits.event_bytes,
            upstream.hides_reasoning(payload),
        )
        # A stream's chunks up to its first token, or a whole answer.
        self.output: list[Json] = []
        self.error: Exception | None = None
        self.ready = False
        self._services = services
        self._payload = payload
        self._request_record = record
        self._retries = retries
        self._reservation: Reservation | None = None
        self._response: Response | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        # Since when the backend has been waited for. `None` while a slow caller is.
        self._waiting_since: float | None = None
        self._settled = False
        self.endpoint.health.flights.add(self.flight)
        self._task = asyncio.create_task(self._open())

    async def pump(self, sink: Sink) -> bool:
        """Give a stream's chunks to the sink as they come, until it or the stream stops.

        Call it again while it returns true. False means that the stream has ended whole; any
        other end raises.
        """
        assert self._response
        reader = self.reader
        self._waiting_since = self._waiting_since or monotonic()
        try:
            if reader.done or reader.error:
                raise reader.error or Broken("ended its stream before the answer was finished")
            await self._response.pump(partial(self._read, sink))
        except UpstreamError:
            if reader.finished:
                return False
            raise
        return True

    def fail(self, error: Exception) -> None:
        self.error = error
        if isinstance(error, UpstreamError):
            self.record.error_code = error.code
            self._retries.failed(self.flight, self.endpoint.health, error, monotonic())
            self.endpoint.note_failure(error, self._retries.features)
        self.settle("failed")
        self._become_ready()

    def settle(self, status: Literal["completed", "failed", "cancelled"]) -> None:
        """Stop the attempt and account for it. Only the first call counts."""
        if self._settled:
            return
        self._settled = True
        flight, record, services = self.flight, self.record, self._services
        self._task.cancel()
        self._stop_watching()
        if self._response and status == "completed":
            self._response.release()
            # A server whose engine is broken can still tokenize.
            if self._payload.runs_model:
                self.endpoint.health.completed(flight.sent_at, self._retries.features)
        elif self._response:
            self._response.close()
        if name := self.reader.reasoning_name:
            self.endpoint.upstream.reasoning_field.likely = name
        self.endpoint.health.flights.discard(flight)
        if not self._reservation:
            services.scheduler.finish(flight, "unsent")
            return

        record.status, record.throttled, record.ended_s = (
            status,
            flight.throttled,
            self._elapsed_s(),
        )
        services.scheduler.finish(flight, status, self._bill())
        record.busy_s, record.owned_usd = flight.busy_s, flight.owned_usd
        self._reservation.settle(record)
        flight.request.spent_usd += record.cost_usd
        services.telemetry.attempt_ended(self._request_record, record)

    async def _open(self) -> None:
        payload, upstream, stream = self._payload, self.endpoint.upstream, self._payload.stream
        try:
            # First, so that a wait for the worker is neither billed nor blamed on the backend.
            prepared = await run_in_worker_if(payload.is_huge, upstream.prepare, payload)
            self._reservation = await self._services.accounts.reserve(self.flight)
            response = await self._send(prepared)
            await (self._read_first_token() if stream else self._read_whole(response))
        except Exception as error:
            self.fail(error)
        else:
            if self._payload.runs_model:
                self.endpoint.note_answer(self.flight.sent_at)
            self._become_ready()

    def _become_ready(self) -> None:
        self.ready = True
        self._services.scheduler.wake(self.flight.request)

    def _timeout(self, setting: str) -> tuple[float, str]:
        """The limit that holds for this request, and its setting.

        A server can be silent for as long as a tool call takes to write. So `tool_call_s` stands in
        for a shorter limit, unless the operator has set that one and not `tool_call_s`.
        """
        timeouts = self._services.config.timeouts
        limit_s: float = getattr(timeouts, setting)
        if self._payload.stream and self._payload.may_call_tools and timeouts.tool_call_s > limit_s:
            chosen = timeouts.model_fields_set
            if "tool_call_s" in chosen or setting not in chosen:
                return timeouts.tool_call_s, "tool_call_s"
        return limit_s, setting

    def _watch_first_output(self) -> None:
        limit_s, setting = self._timeout("first_token_s" if self._payload.stream else "response_s")
        # A hedge must not end the attempt that it runs beside.
        if self._retries.max_silence_s < limit_s and not self.flight.hedge:
            self._watch(self._retries.max_silence_s, self._check_second_opinion)
        else:
            self._watch(limit_s, partial(self._check_first_output, limit_s, setting))

    def _check_second_opinion(self) -> None:
        """If the endpoint is still silent, the rejection stands, and nobody is blamed."""
        if self.ready:
            return
        if self.reader.output_bytes:
            self._check_idle()
        elif rejection := self._retries.rejection:
            rejection.is_final = True
            self._services.scheduler.wake(self.flight.request)

    def _check_first_output(self, limit_s: float, setting: str) -> None:
        if self.ready:
            return
        if self.reader.output_bytes:
            # The model is thinking, with its reasoning hidden from the caller.
            self._check_idle()
        else:
            awaited = "first token" if self._payload.stream else "answer"
            self.fail(TimedOut(f"sent no {awaited} within {limit_s:g} s (timeouts.{setting})"))

    async def _send(self, prepared: Prepared) -> Response:
        services, upstream = self._services, self.endpoint.upstream
        self.record.sent_s = self._elapsed_s()
        self._request_record.attempts.append(self.record)
        trace = services.telemetry.attempt_started(self._request_record, self.record)
        while True:
            self.record.changes = prepared.changes
            self._watch_first_output()
            response = await upstream.send(prepared, trace, services.config.timeouts.connect_s)
            self._response = response
            if quota := upstream.read_quota(response.headers):
                self.endpoint.quota = quota
                services.scheduler.policy.observe_quota(self.flight, quota)
            if response.status == 200:
                return response
            error = await self._read_error(response, prepared)
            if not upstream.may_take_another_form(error):
                raise error
            # The backend has answered, and is not to blame for a wait for the worker.
            self._stop_watching()
            is_huge = self._payload.is_huge
            again = await run_in_worker_if(is_huge, upstream.prepare_again, prepared, error)
            if not again:
                raise error
            response.release()
            prepared = again

    async def _read_error(self, response: Response, prepared: Prepared) -> UpstreamError:
        stalled = partial(response.fail, TimedOut("did not finish its error"))
        timer = asyncio.get_running_loop().call_later(_ERROR_BODY_S, stalled)
        try:
            return await self.endpoint.upstream.read_error(response, prepared)
        finally:
            timer.cancel()

    async def _read_whole(self, response: Response) -> None:
        max_bytes = self._services.config.limits.reply_bytes
        body = await response.read_all(max_bytes, "limits.reply_bytes")
        self.output.append(self.reader.read_whole(body))

    async def _read_first_token(self) -> None:
        """Headers, comments and a bare role do not count: another backend can still take over."""
        reader = self.reader

        def keep(chunks: list[Json]) -> bool:
            self.output[_MAX_EMPTY_CHUNKS:] = chunks
            return not (reader.deltas or reader.finished)

        while not (reader.deltas or reader.finished):
            await self.pump(keep)
        self.record.first_token_s = self._elapsed_s()
        if not reader.finished:
            self._watch(self._timeout("idle_s")[0], self._check_idle)

    def _read(self, sink: Sink, data: bytes) -> bool:
        reader = self.reader
        deltas, finished, size = reader.deltas, reader.finished, reader.output_bytes
        chunks = reader.feed(data)
        if reader.deltas > deltas:
            self._waiting_since = now = monotonic()
            self._services.scheduler.policy.advance(self.flight, reader.deltas - deltas, now)
        elif reader.output_bytes > size:
            self._waiting_since = monotonic()
        if reader.finished and not finished and not reader.done:
            self._watch(TRAILER_S, self._check_idle)
        if chunks and not sink(chunks):
            self._waiting_since = None
            return False
        return not (reader.done or reader.error)

    def _watch(self, delay_s: float, check: Callable[[], None]) -> None:
        self._stop_watching()
        self._watchdog = asyncio.get_running_loop().call_later(delay_s, check)

    def _stop_watching(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()

    def _check_idle(self) -> None:
        # Checking the time of the last token costs far less than resetting a timer for each.
        assert self._response
        idle_s, setting = self._timeout("idle_s")
        left_s = idle_s - (monotonic() - self._waiting_since if self._waiting_since else 0)
        if left_s > 0 and not self.reader.finished:
            self._watch(left_s, self._check_idle)
        else:
            self._response.fail(TimedOut(f"sent no token for {idle_s:g} s (timeouts.{setting})"))

    def _elapsed_s(self) -> float:
        return monotonic() - self.flight.request.arrived_at

    def _bill(self) -> Usage | None:
        """Fill in the record's tokens and cost. Returns the usage if the backend gave it whole."""
        record, flight, reader = self.record, self.flight, self.reader
        error = self.error
        refused = isinstance(error, UpstreamError) and error.status is not None
        if isinstance(error, Unreachable) or (refused and not reader.output_bytes):
            return None

        usage, record.estimated, fault = billed_tokens(flight, reader, self._payload)
        if fault:
            self.endpoint.warn("reported %s, so its usage is being estimated.", fault)
        record.input_tokens = usage.input_tokens
        record.output_tokens = usage.output_tokens
        record.cached_tokens = usage.cached_tokens or 0
        record.cost_usd = flight.endpoint.price.cost_usd(
            record.input_tokens, record.output_tokens, record.cached_tokens
        )
        if not record.estimated:
            return usage

        # A backend that was hung up on may finish the answer, and bill all of it.
        abandoned = not reader.finished and (error is None or isinstance(error, TimedOut))
        if abandoned and (self.endpoint.upstream.bills_cancelled or not self._payload.stream):
            whole_usd = min(record.chosen.cost_usd or 0.0, flight.worst_cost_usd)
            record.cost_usd = max(record.cost_usd, whole_usd)
        return None
