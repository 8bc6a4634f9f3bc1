"""The policy's surface: what a driver asks it, and what the driver reports back.

For each request a driver calls `route`, then `advance` and `finish` for each flight, then `close`.
It calls `poll` whenever `next_poll_at` has come. The choice itself is in `_decide`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import inf
from random import Random
from typing import Any

from backends.types import EngineLoad, Quota, Usage
from router.policy import probe, score, tuning
from router.policy.deadlines import set_deadlines
from router.policy.demand import TeamDemand
from router.policy.filter import eligible_again_at, filter_endpoints, refusal_for, worst_cost_usd
from router.policy.hedge import Hedger
from router.policy.model import snapshot
from router.policy.model.conversations import Conversations, LastTurn
from router.policy.model.endpoint import EndpointModel
from router.policy.model.lengths import LengthModel
from router.policy.model.lru import LruDict
from router.policy.model.miss_penalty import MissPenalties
from router.policy.model.peers import Peers
from router.policy.model.speed import SpeedModel
from router.policy.queue import Queue, overdue_at
from router.policy.scaling.advisor import Advice, Scale
from router.policy.scaling.scaling import Scaling
from router.policy.score import Option, Ranking
from router.policy.shortlist import Shortlister
from router.policy.types import (
    Candidate,
    Decision,
    EndpointSpec,
    Flight,
    FlightStatus,
    HealthView,
    Move,
    Request,
    Settings,
    TeamShare,
)

_MAX_SAVED_ENDPOINTS = 256


class Policy:
    def __init__(self, settings: Settings, rng: Random) -> None:
        # A config reload may replace this at any time.
        self.settings = settings
        self._rng = rng
        self._endpoints: dict[str, EndpointModel] = {}
        # Where each open flight is. That endpoint may have been removed since.
        self._flights: dict[Flight, EndpointModel] = {}
        self._shortlist = Shortlister(self._endpoints, rng)
        self._queue = Queue()
        self._hedger = Hedger()
        self._lengths = LengthModel()
        # By model.
        self._conversations: defaultdict[str, Conversations] = defaultdict(Conversations)
        self._miss_penalties = MissPenalties()
        self._demand = TeamDemand()
        self._peers = Peers(self._miss_penalties, self._conversations, self._demand.shares)
        # It draws its own numbers, so that advice cannot change a decision.
        self._scaling = Scaling(self._endpoints, Random(str(rng.getstate())))
        # By endpoint identity.
        self._saved: LruDict[str, snapshot.SavedEndpoint] = LruDict(_MAX_SAVED_ENDPOINTS)
        # What a request costs on its dearest backend, on average.
        self._typical_usd = 0.0
        self._sent = 0

    # Deciding

    def route(self, request: Request, now: float) -> Decision:
        """Decide for a new request, or again for one whose attempts have all failed."""
        self._queue.discard(request)
        self._estimate(request, now, will_run=True)
        return self._place(request, now)

    def preview(self, request: Request, now: float) -> Decision:
        """What `route` would decide, if it scored every endpoint. It learns nothing."""
        self._estimate(request, now, will_run=False)
        return self._decide(request, now, score_all=True)[0]

    def count_input_tokens(self, request: Request) -> int:
        self._lengths.estimate(request)
        return request.input_tokens

    def next_poll_at(self) -> float | None:
        """When `poll` next has work. Read it again after `route`, `finish` and `poll`."""
        at = min(self._queue.due_at, self._hedger.due_at)
        return at if at < inf else None

    def poll(self, now: float) -> Iterator[Decision]:
        """The decisions that have come due: hedges, and the ends of holds."""
        while self._hedger.due_at <= now:
            if hedge := self._hedge(self._hedger.pop_due(), now):
                yield hedge
        if self._queue.due_at <= now:
            for request in self._queue.pop_due(now, self._demand.turn_of):
                decision = self._place(request, now)
                if decision.action != "hold":
                    yield decision

    def _decide(
        self, request: Request, now: float, score_all: bool = False
    ) -> tuple[Decision, Ranking, Option | None]:
        """Filter, score, then send, hold or refuse. Nothing changes until `_place` acts on it."""
        request.over_share = self._demand.is_over_share(request, self.settings, now)
        request.miss_penalty = self._miss_penalties.of(request)
        shortlist = None if score_all else self._shortlist.draw(request, now)
        endpoints = shortlist or self._shortlist.all_for(request)
        ranking, rejected = self._rank(request, endpoints, now, score_all)
        ranking.is_shortlist = bool(shortlist)
        if shortlist and not ranking.options:
            # Whether to retry, and which error to give, depends on every endpoint's verdict.
            ranking, rejected = self._rank(request, self._shortlist.all_for(request), now, False)
        options, candidates = ranking.options, ranking.candidates + rejected
        if not options:
            refusal = refusal_for(rejected)
            return Decision(request, refusal, refusal, candidates), ranking, None

        rejects_miss = request.budget.on_miss == "reject"
        if rejects_miss:
            options.sort(key=lambda option: (option.blocked, not option.fits))
        unreachable = rejects_miss and not options[0].fits

        if chosen := probe.find(request, options, unreachable, now):
            decision = Decision(request, "send", "probe")
        elif unreachable:
            decision = Decision(request, "unreachable", "unreachable")
        elif wait := self._queue.decide(request, ranking, self.settings, now):
            decision = wait
        else:
            chosen = options[0]
            decision = Decision(request, "send", score.reason_for_best(request, options))

        score.set_verdicts(request, options, chosen)
        decision.candidates, decision.chosen = candidates, chosen.candidate if chosen else None
        decision.moved_from = _move(decision)
        return decision, ranking, chosen

    def _rank(
        self, request: Request, endpoints: list[EndpointModel], now: float, score_all: bool
    ) -> tuple[Ranking, list[Candidate]]:
        """The endpoints that pass the filter, scored, and those that do not."""
        eligible, rejected = filter_endpoints(request, endpoints, now)
        conversations, typical_usd = self._conversations[request.model], self._typical_usd
        ranking = score.rank(request, eligible, conversations, typical_usd, now, score_all)
        if rejected and eligible and request.budget.may_hold:
            best = ranking.options[0]
            for endpoint in endpoints:
                # Pricing looks up the prefix cache, so it comes last.
                at = eligible_again_at(request, endpoint, now)
                is_sooner = at < ranking.cheaper_back_at
                if is_sooner and score.is_clearly_cheaper(request, endpoint, best, now):
                    ranking.cheaper_back_at = at
        return ranking, rejected

    def _estimate(self, request: Request, now: float, will_run: bool) -> None:
        if not self.settings.prefix_cache:
            request.prefix_blocks = ()
        is_new = not request.input_tokens
        self._lengths.estimate(request)
        if is_new:
            self._conversations[request.model].recognise(request, now, learn=will_run)
        set_deadlines(request)
        request.late = request.overdue = False

    def _place(self, request: Request, now: float) -> Decision:
        decision, ranking, chosen = self._decide(request, now)
        request.avoidable_miss |= ranking.has_choice and any(
            it.fits and not it.blocked for it in ranking.options
        )
        self._demand.note_decision(decision, ranking, chosen, now)
        self._scaling.note_decision(decision, ranking, chosen, now)
        if chosen:
            decision.flight = self._open_flight(request, chosen, now, decision.reason == "probe")
            self._note_admission(decision.flight, chosen, ranking, now)
        elif decision.action == "hold":
            self._queue.add(decision, ranking, self.settings, now)
        elif decision.action == "unreachable":
            for option in ranking.options:
                option.endpoint.skipped += 1
        return decision

    def _hedge(self, flight: Flight, now: float) -> Decision | None:
        request, endpoint = flight.request, self._flights[flight]
        endpoints = self._shortlist.draw(request, now) or self._shortlist.all_for(request)
        others = [it for it in endpoints if it is not endpoint]
        ranking, rejected = self._rank(request, others, now, score_all=True)
        if not ranking.options or (backup := ranking.options[0]).blocked:
            self._hedger.check_again(flight, now)
            return None
        if not self._hedger.approve(flight, endpoint, backup, now):
            return None
        score.set_verdicts(request, ranking.options, backup)
        hedge, candidates = self._open_flight(request, backup, now), ranking.candidates + rejected
        decision = Decision(request, "send", "hedge", candidates, backup.candidate, hedge)
        if request.last_endpoint == endpoint.spec.name:
            decision.moved_from = Move(endpoint.spec.name, "too_slow")
        return decision

    def _open_flight(
        self, request: Request, option: Option, now: float, is_probe: bool = False
    ) -> Flight:
        endpoint, is_hedge = option.endpoint, bool(request.flights)
        spec, worst_usd = endpoint.spec, worst_cost_usd(request, endpoint.spec)
        flight = Flight(
            request, spec, now, request.input_tokens, worst_usd, option.forecast, is_hedge, is_probe
        )
        self._sent += 1
        endpoint.turn = self._sent
        flight.first_token_due_at = now + option.forecast.ttft_s
        endpoint.in_flight += 1
        request.flights.append(flight)
        self._flights[flight] = endpoint
        endpoint.open(flight, now)
        self._note_use(flight, now)
        return flight

    def _note_use(self, flight: Flight, now: float) -> None:
        request, name = flight.request, flight.endpoint.name
        if blocks := request.prefix_blocks:
            turn = LastTurn(name, now, len(blocks), request.prompt_bytes, request.has_history)
            self._conversations[request.model].use(blocks, turn)
            self._peers.note_use(request, name, now)

    def _note_admission(self, flight: Flight, chosen: Option, ranking: Ranking, now: float) -> None:
        request, settings = flight.request, self.settings
        overdue = now >= overdue_at(request, settings) and not chosen.fits
        self._queue.note_admission(overdue)
        for other in ranking.options:
            if other is not chosen and probe.could_win(other, chosen):
                other.endpoint.skipped += 1
        gain = tuning.TYPICAL_COST_GAIN if self._typical_usd else 1.0
        self._typical_usd += gain * (ranking.dearest_usd - self._typical_usd)
        if settings.hedge_share and ranking.has_choice:
            self._hedger.deposit(settings.hedge_share * ranking.dearest_usd, self._typical_usd)
            self._hedger.watch(flight, chosen.endpoint)

    # Learning from requests

    def advance(self, flight: Flight, chunks: int, now: float) -> None:
        """A stream delivered chunks with content. This is called for each, so it must be cheap."""
        endpoint = self._flights[flight]
        flight.chunks += chunks
        flight.last_token_at = endpoint.last_chunk_at = now
        if flight.first_token_at is None:
            endpoint.first_token(flight, now)
        elif flight.ttft_unlearned and flight.chunks >= tuning.STREAMING_CHUNKS:
            endpoint.learn_ttft(flight, now)

    def observe_quota(self, flight: Flight, quota: Quota) -> None:
        """Take the rate limits from the headers of a flight's reply."""
        self._flights[flight].quota.observe(flight, quota)

    def finish(self, flight: Flight, status: FlightStatus, usage: Usage | None, now: float) -> None:
        """End a flight, exactly once. `usage` is as the backend reported it."""
        flight.request.flights.remove(flight)
        endpoint = self._flights.pop(flight)
        endpoint.in_flight -= 1
        if not flight.request.runs_model:
            status = "unsent"
        usage = usage if usage and _is_possible(usage, flight) else None
        endpoint.finish(flight, status, usage, now)
        if status == "completed":
            self._note_use(flight, now)
            if usage:
                self._lengths.learn(flight.request, usage)
                self._scaling.note_answer(flight, endpoint, usage)
        self._queue.wake(flight.endpoint.backend, now)

    def close(self, request: Request, met: bool | None) -> None:
        """End a request, after its flights. `met` is `None` if routing did not decide that."""
        self._queue.discard(request)
        self._demand.stop_waiting(request)
        self._scaling.close(request, met)
        if request.avoidable_miss and request.runs_model and met is not None:
            self._miss_penalties.learn(request, met)

    # The fleet

    def add(self, spec: EndpointSpec, health: HealthView) -> None:
        """Add an endpoint, or update the one of that name and keep what is known of it."""
        self._shortlist.reset()
        # One that was removed and comes back still has its open flights.
        known = self._endpoints.get(spec.name) or next(
            (it for it in self._flights.values() if it.spec.name == spec.name), None
        )
        if known and (known.spec.kind, known.spec.identity) == (spec.kind, spec.identity):
            known.spec, known.health = spec, health
            known.shares.healths[spec.name] = health
            self._endpoints[spec.name] = known
            return
        self.remove(spec.name)
        shares = self._demand.shares[spec.backend]
        endpoint = EndpointModel(spec, health, shares, -self._rng.random())
        self._endpoints[spec.name], shares.healths[spec.name] = endpoint, health
        if saved := self._saved.get(spec.identity):
            saved.apply(endpoint)

    def remove(self, name: str) -> None:
        """Stop choosing an endpoint. Its open flights can still be advanced and finished."""
        if endpoint := self._endpoints.pop(name, None):
            self._shortlist.reset()
            del endpoint.shares.healths[name]
            self._save(endpoint)

    def observe_load(self, name: str, load: EngineLoad, now: float) -> None:
        """Take a reading of the engine's own gauges."""
        if endpoint := self._endpoints.get(name):
            endpoint.observe_load(load, now)

    @property
    def endpoint_count(self) -> int:
        return len(self._endpoints)

    def speed_of(self, name: str) -> SpeedModel | None:
        """What has been learned of an endpoint's speed, for reading only."""
        endpoint = self._endpoints.get(name)
        return endpoint.speed if endpoint else None

    def team_shares(self, now: float, backend: str | None = None) -> list[TeamShare]:
        """The teams that have lately asked for owned capacity: of one backend, or of all."""
        return self._demand.team_shares(now, backend)

    def scale(self, scales: Mapping[str, Scale]) -> None:
        """Advise on the replicas of these backends from now on."""
        self._scaling.configure(scales)

    def scaling_advice(self, now: float) -> dict[str, Advice]:
        """By backend."""
        return self._scaling.advice(now)

    # Other replicas, and restarts

    def export_shared(self, now: float) -> dict[str, Any]:
        """This replica's load and quota readings, as JSON values, for the other replicas."""
        return self._peers.export(self._endpoints, now) | {"scaling": self._scaling.export(now)}

    def import_shared(self, peers: Mapping[str, Mapping[str, Any]], now: float) -> None:
        """Replace what is known of the other replicas with their latest exports, by replica id."""
        self._peers.merge(peers, self._endpoints, now)
        self._scaling.merge({peer: it.get("scaling") for peer, it in peers.items()}, now)

    def snapshot(self) -> dict[str, Any]:
        """What has been learned, as JSON values with a `version`."""
        for endpoint in self._endpoints.values():
            self._save(endpoint)
        return snapshot.save(self._saved, self._lengths, self._miss_penalties)

    def restore(self, values: Mapping[str, Any]) -> None:
        """Start from a snapshot, before any `add`. A damaged one only raises `ValueError`."""
        for identity, saved in snapshot.load(values, self._lengths, self._miss_penalties).items():
            self._saved.put(identity, saved)

    def _save(self, endpoint: EndpointModel) -> None:
        if endpoint.spec.identity and endpoint.speed.observed_at is not None:
            self._saved.put(endpoint.spec.identity, snapshot.SavedEndpoint.of(endpoint))


def _is_possible(usage: Usage, flight: Flight) -> bool:
    """Nothing is learned from counts that cannot be true."""
    request = flight.request
    fits = usage.output_tokens <= request.most_output_tokens(flight.endpoint)
    return fits and usage.input_tokens <= request.prompt_tokens_max


def _move(decision: Decision) -> Move | None:
    """Why a conversation leaves the endpoint of its last turn, if it does."""
    request, name = decision.request, decision.request.last_endpoint
    if not (name and decision.chosen) or decision.chosen.endpoint == name:
        return None
    last = next(
        (candidate for candidate in decision.candidates if candidate.endpoint == name), None
    )
    if last is None:
        return Move(name, "removed")
    last_tokens = request.input_tokens * min(request.last_prompt_bytes / request.prompt_bytes, 1)
    lost_cache = last.ttft_s is not None and last.cached_tokens < last_tokens / 2
    return Move(name, "evicted" if lost_cache else last.verdict)
