"""Runs a policy against simulated backends in virtual time.

This stands in for `dispatch.exchange`, with the same policy, retry rules and health rules. A fault
fails a call as it is sent: nothing times out, and no stream breaks. The policy is shown only what a
gateway would see, so true answer lengths and the engines' speeds stay hidden.

Conversations are closed loop: a later turn is sent `think_s` after the one before it ended.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from typing import Any, Protocol

from backends.errors import Busy, TooLong, Unsuited, UpstreamError
from backends.sim.engine import Engine
from backends.sim.fleet import Fleet
from backends.sim.hosted import Hosted
from backends.sim.model import Job, Refused
from backends.types import BYTES_PER_TOKEN, EngineLoad, Quota, Usage
from router.config.schema import Retries
from router.dispatch.retry import RetryBudget, RetryState
from router.fleet.health import Health
from router.lab.scores import Result, Run
from router.lab.streams import Chunking, VirtualStream
from router.lab.workload import BLOCK_TOKENS, Arrival, Workload
from router.policy.budget import BUILT_IN_CLASSES
from router.policy.types import (
    PREFIX_BLOCK_BYTES,
    Decision,
    EndpointSpec,
    Flight,
    FlightStatus,
    HealthView,
    Request,
)


class Router(Protocol):
    """The part of `Policy` that a baseline needs too."""

    def add(self, spec: EndpointSpec, health: HealthView) -> None: ...
    def observe_load(self, name: str, load: EngineLoad, now: float) -> None: ...
    def observe_quota(self, flight: Flight, quota: Quota) -> None: ...
    def route(self, request: Request, now: float) -> Decision: ...
    def next_poll_at(self) -> float | None: ...
    def poll(self, now: float) -> Iterable[Decision]: ...
    def advance(self, flight: Flight, tokens: int, now: float) -> None: ...
    def finish(
        self, flight: Flight, status: FlightStatus, usage: Usage | None, now: float
    ) -> None: ...
    def close(self, request: Request, met: bool | None) -> None: ...


class Replica(Router, Protocol):
    def export_shared(self, now: float) -> dict[str, Any]: ...
    def import_shared(self, peers: Mapping[str, Mapping[str, Any]], now: float) -> None: ...


@dataclass(frozen=True, slots=True)
class Conditions:
    """What the gateway is shown, and what happens to the fleet behind its back."""

    # Off, a stream shows only its first token and its last. That is several times faster, and
    # makes no difference to a router that does not watch tokens.
    every_token: bool = True
    # A stream's chunks are reported together about this often, at the time that the last arrives.
    # 0 reports each on its own.
    advance_period_s: float = 0.1
    # After a stream's first token, as with speculative decoding or vLLM's `stream_interval`.
    tokens_per_chunk: int = 1
    # The share of answers that end in a tool call, which the backend sends only when it is whole.
    buffered_share: float = 0.0
    # Each of those opens with this many tokens of text, drawn evenly. With 0 it is silent.
    buffered_after_tokens: Sequence[int] = (0, 8)
    # Off, engines leave `cached_tokens` out of usage, as vLLM does by default.
    engines_report_cached: bool = True
    # Each request's `key` is its conversation's number. Only baselines are told this.
    name_conversations: bool = False
    # A later turn that falls due after this time is not sent, and its conversation ends.
    until_s: float = inf
    # How often engines report their gauges, if at all.
    load_period_s: float | None = 0.5
    # How far a prompt's bytes per token vary, as a standard deviation.
    prompt_noise: float = 0.05
    max_tokens: int | None = None
    # Each request's token limit is its true length, as a load test sends it.
    exact_max_tokens: bool = False
    # (time, endpoint, multiple of its usual speed)
    speed_changes: Sequence[tuple[float, str, float]] = ()
    # (from, until, endpoint, the error with which it fails each call meanwhile)
    faults: Sequence[tuple[float, float, str, UpstreamError]] = ()
    retries: Retries = field(default_factory=Retries)
    # Traffic that reaches an endpoint by another way.
    bypass: Mapping[str, Workload] = field(default_factory=dict)
    # Replicas report this often, and after each send. The others hear it this much later.
    share_period_s: float = 0.2
    share_delay_s: float = 0.002


_DEFAULT = Conditions()


def run(
    router: Router,
    workload: Workload,
    fleet: Fleet,
    seed: int = 0,
    conditions: Conditions = _DEFAULT,
    progress: Callable[[int], bool | None] | None = None,
) -> Run:
    """Serve the workload with a new router.

    `progress` is given the count of arrivals so far. If it returns true, no more are sent.
    """
    return _World([router], fleet, seed, conditions).serve(workload, progress)


def run_replicas(
    replicas: Sequence[Replica],
    workload: Workload,
    fleet: Fleet,
    seed: int = 0,
    conditions: Conditions = _DEFAULT,
) -> Run:
    """Spread the workload at random over several gateways that exchange their state."""
    world = _World(replicas, fleet, seed, conditions)
    reports: dict[str, Mapping[str, Any]] = {}

    def deliver(sender: int, report: Mapping[str, Any]) -> None:
        reports[str(sender)] = report
        for number, replica in enumerate(replicas):
            if number != sender:
                peers = {peer: reports[peer] for peer in reports if peer != str(number)}
                replica.import_shared(peers, world.now)

    def publish(sender: int) -> None:
        report = replicas[sender].export_shared(world.now)
        world.at(world.now + conditions.share_delay_s, partial(deliver, sender, report))

    world.on_send = publish
    for number in range(len(replicas)):
        period_s = conditions.share_period_s
        world.repeat(period_s * number / len(replicas), period_s, partial(publish, number))
    return world.serve(workload, None)


@dataclass(slots=True, eq=False)
class _VirtualServer:
    spec: EndpointSpec
    model: Engine | Hosted
    streams: dict[Job, VirtualStream] = field(default_factory=dict)
    # The streams that have not been reported in this period, and when the next period begins.
    unreported: list[VirtualStream] = field(default_factory=list)
    report_at: float = 0.0


@dataclass(slots=True, eq=False)
class _VirtualGateway:
    number: int
    router: Router
    retry_budget: RetryBudget
    healths: dict[EndpointSpec, Health] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class _VirtualExchange:
    gateway: _VirtualGateway
    request: Request
    retries: RetryState
    result: Result
    # Its place in the workload.
    position: int
    chunking: Chunking
    jobs: dict[Job, tuple[_VirtualServer, Flight, Decision]] = field(default_factory=dict)


class _World:
    def __init__(
        self, routers: Sequence[Router], fleet: Fleet, seed: int, conditions: Conditions
    ) -> None:
        self.now = 0.0
        self.on_send: Callable[[int], None] = lambda _: None
        self._gateways = [
            _VirtualGateway(number, router, RetryBudget(Random(f"jitter {number} {seed}")))
            for number, router in enumerate(routers)
        ]
        self._conditions = conditions
        self._rng = Random(f"gateway {seed}")
        self._backends = [backend.name for backend in fleet]
        self._exchanges: dict[Request, _VirtualExchange] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._servers: dict[str, _VirtualServer] = {}
        self._seed = seed
        self._workload: Workload = []
        # When each request that is due will be sent, and its place in the workload.
        self._due: list[tuple[float, int]] = []
        self._next_turns: dict[int, int] = {}
        stride_s = conditions.advance_period_s if conditions.every_token else inf
        if conditions.every_token and conditions.tokens_per_chunk > 1:
            # Each stream completes its chunks at different steps.
            stride_s = 0.0
        for backend in fleet:
            for name in backend.endpoint_names:
                rng = Random(f"{name} {seed}")
                model = backend.model(rng, stride_s=stride_s)
                context_tokens = backend.profile.context_tokens
                spec = EndpointSpec(
                    name, backend.name, backend.kind, backend.price, name, context_tokens
                )
                self._servers[name] = _VirtualServer(spec, model)
                for gateway in self._gateways:
                    gateway.healths[spec] = health = Health()
                    gateway.router.add(spec, health)
                has_gauges = spec.kind in ("vllm", "tpu")
                if conditions.load_period_s and has_gauges and isinstance(model, Engine):
                    self.repeat(0, conditions.load_period_s, partial(self._gauge, name, model))
        for at, name, speed in conditions.speed_changes:
            self.at(at, partial(self._servers[name].model.set_speed, speed, at))
        for name, workload in conditions.bypass.items():
            for arrival in workload:
                job = Job(arrival.input_tokens, arrival.output_tokens)
                self.at(arrival.at_s, partial(self._servers[name].model.submit, job, arrival.at_s))

    def at(self, at: float, action: Callable[[], None]) -> None:
        heappush(self._timers, (at, next(self._order), action))

    def repeat(self, at: float, period_s: float, action: Callable[[], None]) -> None:
        def again() -> None:
            action()
            self.at(self.now + period_s, again)

        self.at(at, again)

    def serve(self, workload: Workload, progress: Callable[[int], bool | None] | None) -> Run:
        results: list[Result] = []
        self._plan(workload)
        due = self._due
        servers, timers = list(self._servers.values()), self._timers
        routers = [gateway.router for gateway in self._gateways]
        while due or self._exchanges:
            at = due[0][0] if due else inf
            due_server = due_router = None
            for server in servers:
                if server.model.next_at < at:
                    at, due_server = server.model.next_at, server
            for router in routers:
                poll_at = router.next_poll_at()
                if poll_at is not None and poll_at < at:
                    at, due_router = poll_at, router
            if timers and timers[0][0] < at:
                self.now, _, action = heappop(timers)
                action()
                continue
            self.now = max(at, self.now)
            if due_router:
                for decision in list(due_router.poll(self.now)):
                    self._carry_out(self._exchanges[decision.request], decision)
            elif due_server:
                self._step(due_server)
            else:
                results.append(self._arrive(heappop(due)[1]))
                if progress and len(results) % 200 == 0 and progress(len(results)):
                    due.clear()
                    self._next_turns.clear()
        return Run(results)

    def _plan(self, workload: Workload) -> None:
        self._workload = workload
        last_turns: dict[int | None, int] = {}
        for position, arrival in enumerate(workload):
            if arrival.think_s is not None and arrival.conversation in last_turns:
                self._next_turns[last_turns[arrival.conversation]] = position
            else:
                heappush(self._due, (arrival.at_s, position))
            if arrival.conversation is not None:
                last_turns[arrival.conversation] = position

    def _gauge(self, name: str, engine: Engine) -> None:
        capacity = engine.profile.kv_tokens
        load = EngineLoad(
            engine.running,
            engine.waiting,
            engine.kv_used / capacity,
            capacity,
            engine.cache_queries,
            engine.cache_hits,
        )
        for gateway in self._gateways:
            gateway.router.observe_load(name, load, self.now)

    def _arrive(self, position: int) -> Result:
        conditions, arrival = self._conditions, self._workload[position]
        if arrival.think_s is not None:
            arrival = replace(arrival, at_s=self.now)
        prompt_bytes = _prompt_bytes(arrival, self._rng.lognormvariate(0, conditions.prompt_noise))
        request = Request(
            "chat",
            self._backends,
            arrival.budget or BUILT_IN_CLASSES["standard"],
            self.now,
            prompt_bytes,
            max(prompt_bytes, arrival.input_tokens),
            arrival.output_tokens if conditions.exact_max_tokens else conditions.max_tokens,
            streamed=arrival.streamed,
            key=arrival.team,
            team=arrival.team,
            prefix_blocks=arrival.prefix_blocks,
            has_history=arrival.think_s is not None,
        )
        if conditions.name_conversations and arrival.conversation is not None:
            request.key = str(arrival.conversation)
        gateway = self._rng.choice(self._gateways)
        gateway.retry_budget.deposit(conditions.retries.share)
        retries = RetryState(request, conditions.retries, gateway.retry_budget)
        result, chunking = Result(arrival, request.budget), self._chunking(position)
        exchange = _VirtualExchange(gateway, request, retries, result, position, chunking)
        self._exchanges[request] = exchange
        self._decide(exchange)
        return exchange.result

    def _chunking(self, position: int) -> Chunking:
        conditions, text_tokens = self._conditions, None
        if conditions.buffered_share:
            # Seeded by the request, so that every router meets the same tool calls.
            rng = Random(f"tool call {position} {self._seed}")
            if rng.random() < conditions.buffered_share:
                text_tokens = rng.choice(conditions.buffered_after_tokens)
        return Chunking(conditions.tokens_per_chunk, text_tokens)

    def _decide(self, exchange: _VirtualExchange) -> None:
        gateway, request = exchange.gateway, exchange.request
        request.ruled_out_endpoints = exchange.retries.update_exclusions(gateway.healths, self.now)
        self._carry_out(exchange, gateway.router.route(request, self.now))

    def _carry_out(self, exchange: _VirtualExchange, decision: Decision) -> None:
        gateway, retries = exchange.gateway, exchange.retries
        if decision.flight and retries.attempts_left <= 0:
            gateway.router.finish(decision.flight, "unsent", None, self.now)
        elif decision.flight:
            self._attempt(exchange, decision, decision.flight)
        elif decision.action != "hold":
            wait_s = retries.wait_after_refusal(decision, gateway.healths, self.now)
            self._retry_or_give_up(exchange, wait_s, decision.reason)

    def _attempt(self, exchange: _VirtualExchange, decision: Decision, flight: Flight) -> None:
        gateway, retries, result = exchange.gateway, exchange.retries, exchange.result
        self.on_send(gateway.number)
        retries.started()
        server, health = self._servers[flight.endpoint.name], gateway.healths[flight.endpoint]
        health.flights.add(flight)
        arrival, max_tokens = result.arrival, exchange.request.max_tokens
        output_tokens = min(arrival.output_tokens, max_tokens or arrival.output_tokens)
        job = Job(arrival.input_tokens, output_tokens, arrival.prefix_blocks, max_tokens, exchange)
        error = self._submit(server, job)
        if isinstance(server.model, Hosted):
            gateway.router.observe_quota(flight, server.model.quota(self.now))
        result.attempts.append((server.spec.name, error.code if error else None))
        if error is None:
            result.hedged |= flight.hedge
            exchange.jobs[job] = (server, flight, decision)
            return
        retries.failed(flight, health, error, self.now)
        self._finish(exchange, flight, "failed")
        if not exchange.jobs:
            wait_s = retries.wait_after_failure(gateway.healths, self.now)
            self._retry_or_give_up(exchange, wait_s, error.code)

    def _submit(self, server: _VirtualServer, job: Job) -> UpstreamError | None:
        for from_s, until_s, name, fault in self._conditions.faults:
            if name == server.spec.name and from_s <= self.now < until_s:
                return fault
        try:
            server.model.submit(job, self.now)
        except Refused as refusal:
            if refusal.retry_after_s:
                return Busy("is rate limited", status=429, retry_after_s=refusal.retry_after_s)
            too_much = TooLong if refusal.reason == "context" else Unsuited
            return too_much(f"cannot take it ({refusal.reason})", status=400)
        return None

    def _retry_or_give_up(self, exchange: _VirtualExchange, wait_s: float | None, why: str) -> None:
        if wait_s is None:
            exchange.result.reason = why
            self._close(exchange, None)
        elif wait_s:
            self.at(self.now + wait_s, partial(self._decide, exchange))
        else:
            self._decide(exchange)

    def _step(self, server: _VirtualServer) -> None:
        now, model = self.now, server.model
        started, finished = model.step()
        if server.streams:
            self._report_streams(server)
        for job in started:
            exchange = job.tag
            if exchange and exchange.request.streamed and not exchange.chunking.silent:
                flight, router = self._win(exchange, job), exchange.gateway.router
                exchange.result.ttft_s = now - exchange.request.arrived_at
                router.advance(flight, 1, now)
                if self._conditions.every_token:
                    stream = VirtualStream(job, flight, exchange.chunking, router.advance)
                    if isinstance(model, Engine):
                        server.streams[job] = stream
                    else:
                        self._follow_hosted(model, stream, 1)
        for job in finished:
            if job.tag:
                self._complete(job.tag, job)

    def _report_streams(self, server: _VirtualServer) -> None:
        now, period_s = self.now, self._conditions.advance_period_s
        if now >= server.report_at:
            server.unreported = list(server.streams.values())
            server.report_at = (now // period_s + 1) * period_s if period_s else now
        if server.unreported:
            produced = server.model.produced
            server.unreported = [
                it for it in server.unreported if not it.report(produced(it.job, now), now)
            ]

    def _follow_hosted(self, model: Hosted, stream: VirtualStream, tokens: int) -> None:
        """A hosted call has no event between its first token and its last, so this sets timers."""
        timing = model.timings.get(stream.job)
        if timing is None:
            return
        stream.report(tokens, self.now)
        size = stream.chunking.tokens_per_chunk
        tokens += size * max(1, int(self._conditions.advance_period_s / timing.per_token_s / size))
        if tokens < stream.job.output_tokens:
            at = timing.first_token_at + (tokens - 1) * timing.per_token_s
            self.at(at, partial(self._follow_hosted, model, stream, tokens))

    def _win(self, exchange: _VirtualExchange, winner: Job) -> Flight:
        """The first job to give output wins, and any other is cancelled."""
        for job in [job for job in exchange.jobs if job is not winner]:
            server, flight, _ = exchange.jobs.pop(job)
            # A hosted API is assumed to bill a cancelled call in full.
            hosted = isinstance(server.model, Hosted)
            tokens = job.output_tokens if hosted else server.model.produced(job, self.now)
            server.model.cancel(job, self.now)
            cost_usd = server.spec.price.cost_usd(job.input_tokens, tokens, job.cached_tokens)
            exchange.result.cost_usd += cost_usd
            self._finish(exchange, flight, "cancelled")
        flight = exchange.jobs[winner][1]
        exchange.gateway.healths[flight.endpoint].answered(flight.sent_at, self.now)
        exchange.retries.answered(self.now)
        return flight

    def _complete(self, exchange: _VirtualExchange, job: Job) -> None:
        request, result, now = exchange.request, exchange.result, self.now
        if result.ttft_s is None:
            self._win(exchange, job)
        server, flight, decision = exchange.jobs.pop(job)
        server.streams.pop(job, None)
        if request.streamed:
            if result.ttft_s is None:
                result.ttft_s = now - request.arrived_at
            if rest := exchange.chunking.total(job.output_tokens) - flight.chunks:
                exchange.gateway.router.advance(flight, rest, now)
        usage = result.usage = Usage(job.input_tokens, job.output_tokens, job.cached_tokens)
        if isinstance(server.model, Engine) and not self._conditions.engines_report_cached:
            usage = Usage(job.input_tokens, job.output_tokens)
        exchange.gateway.healths[flight.endpoint].completed(flight.sent_at)
        self._finish(exchange, flight, "completed", usage)
        result.backend, result.endpoint = server.spec.backend, server.spec.name
        result.reason, result.predicted = decision.reason, decision.chosen
        result.held_s = flight.sent_at - request.arrived_at
        result.latency_s = now - request.arrived_at
        price = server.spec.price
        result.cost_usd += price.cost_usd(job.input_tokens, job.output_tokens, job.cached_tokens)
        result.met = request.budget.met(result.ttft_s, result.latency_s, job.output_tokens)
        self._close(exchange, result.met)

    def _finish(
        self,
        exchange: _VirtualExchange,
        flight: Flight,
        status: FlightStatus,
        usage: Usage | None = None,
    ) -> None:
        exchange.gateway.healths[flight.endpoint].flights.discard(flight)
        exchange.gateway.router.finish(flight, status, usage, self.now)
        exchange.result.owned_usd += flight.owned_usd

    def _close(self, exchange: _VirtualExchange, met: bool | None) -> None:
        del self._exchanges[exchange.request]
        exchange.gateway.router.close(exchange.request, met)
        if (position := self._next_turns.get(exchange.position)) is not None:
            at = self.now + (self._workload[position].think_s or 0.0)
            if at < self._conditions.until_s:
                heappush(self._due, (at, position))


def _prompt_bytes(arrival: Arrival, noise: float) -> int:
    """The gateway hashes blocks of a fixed number of bytes, so only the remainder can vary."""
    blocks = len(arrival.prefix_blocks)
    rest_tokens = max(arrival.input_tokens - blocks * BLOCK_TOKENS, 0)
    rest_bytes = round(rest_tokens * BYTES_PER_TOKEN * noise)
    if blocks and rest_tokens < BLOCK_TOKENS:
        rest_bytes = min(rest_bytes, PREFIX_BLOCK_BYTES - 1)
    return blocks * PREFIX_BLOCK_BYTES + rest_bytes
