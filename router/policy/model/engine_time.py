"""Engine time: what one request takes of an engine, in seconds. Teams share it, and pay for it.

It is the request's prefill, plus what it adds to each step, plus the part of each step's fixed time
that matches the slot or the KV memory that it holds. So it does not depend on the load, cached
tokens are cheap, and the requests of a full engine add up to one second each second.
"""

from collections.abc import Callable
from typing import NamedTuple

from backends.types import Usage
from router.policy.model.batch import Batch
from router.policy.model.capacity import CapacityEstimate
from router.policy.model.speed import SpeedModel
from router.policy.types import Flight, FlightStatus, Request


class _Costs(NamedTuple):
    prefill_s: float
    step_s: float


class EngineTime:
    def __init__(
        self, batch: Batch, speed: SpeedModel, slots: Callable[[], float], kv: CapacityEstimate
    ) -> None:
        self._batch, self._speed, self._slots, self._kv = batch, speed, slots, kv
        # Those that are open.
        self.flights: dict[Flight, _Costs] = {}
        # The open flights have taken `_offset_s + _step_s x batch.steps` so far.
        self._offset_s = self._step_s = 0.0
        # How much of `batch.busy_s` has been given to flights.
        self._billed_s = 0.0

    def predict_s(self, request: Request, uncached_tokens: float) -> float:
        prefill_s, step_s = self._costs(request, request.input_tokens, uncached_tokens)
        return prefill_s + step_s * request.output_tokens

    def open(self, flight: Flight) -> None:
        request = flight.request
        costs = self._costs(request, flight.input_tokens, flight.forecast.uncached_tokens)
        prefill_s, step_s = self.flights[flight] = costs
        flight.engine_s = prefill_s + step_s * request.output_tokens
        self._offset_s += prefill_s - step_s * flight.work_before.steps
        self._step_s += step_s

    def at_length_s(self, flight: Flight, steps: float) -> float:
        """An open flight's engine time, if its answer is this long."""
        step_s = self._costs(flight.request, flight.input_tokens, 0, steps).step_s
        return self.flights[flight].prefill_s + step_s * steps

    def finish(self, flight: Flight, status: FlightStatus, usage: Usage | None) -> None:
        """Correct the flight's engine time, and give it its part of the busy time.

        Busy time is divided in proportion to engine time so far. The last flight to end takes
        what is left, so the parts add up to the whole however wrong the speeds are.
        """
        batch, (prefill_s, step_s) = self._batch, self.flights.pop(flight)
        self._offset_s -= prefill_s - step_s * flight.work_before.steps
        self._step_s -= step_s
        flight.engine_s = 0.0 if status == "unsent" else self._used_s(flight, usage)
        if not self.flights:
            self._offset_s = self._step_s = 0.0
        if flight.engine_s and (flight.endpoint.is_owned or flight.endpoint.price.hourly):
            others_s = max(self._offset_s + self._step_s * batch.steps, 0.0)
            share = flight.engine_s / (flight.engine_s + others_s)
            flight.busy_s = share * (batch.busy_s - self._billed_s)
            flight.owned_usd = flight.busy_s * flight.endpoint.price.hourly / 3600
            self._billed_s += flight.busy_s

    def _used_s(self, flight: Flight, usage: Usage | None) -> float:
        request, cached = flight.request, flight.forecast.cache.cached_tokens
        if usage:
            prompt, steps = usage.input_tokens, usage.output_tokens / request.choices
            cached = cached if usage.cached_tokens is None else usage.cached_tokens
        else:
            prompt, steps = flight.input_tokens, self._batch.progress(flight)
        prefill_s, step_s = self._costs(request, prompt, max(prompt - cached, 1), steps)
        return prefill_s + step_s * steps

    def _costs(self, request: Request, prompt: float, uncached: float, steps: float = 0) -> _Costs:
        weights = self._speed.weights
        if not self._speed.batches:
            return _Costs(weights.own_prefill * uncached, weights.steps * request.choices)
        prefill_s = uncached * (weights.prefill + weights.attention * (prompt - uncached / 2))
        context = prompt + (steps or request.output_tokens) / 2
        held_share = max(1 / self._slots(), context / self._kv.last_limit)
        step_s = weights.sequences + weights.context * context + weights.steps * min(held_share, 1)
        return _Costs(prefill_s, step_s * request.choices)
