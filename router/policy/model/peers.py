"""What replicas of the gateway tell each other, so that each decides for the whole load.

Replicas share no clock, so a report holds only durations and running totals. Its field names
are a stored format: replicas of different releases read each other's reports.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from math import inf
from typing import Annotated, Any, Literal
from zlib import crc32

import msgspec

from backends.types import Bucket
from router.policy import tuning
from router.policy.model.batch import PEER_PREFILLS_S, PeerLoad
from router.policy.model.conversations import Conversations, LastTurn
from router.policy.model.endpoint import EndpointModel
from router.policy.model.miss_penalty import MissPenalties
from router.policy.model.quota import RateLimit
from router.policy.model.shares import Shares, TeamReport
from router.policy.types import EndpointSpec, Request

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
_Interference = Annotated[list[float], msgspec.Meta(min_length=7, max_length=7)]


class _QuotaReport(msgspec.Struct):
    taken: _Amount
    # The bucket as this replica estimates it, and how old the reading behind that is.
    bucket: Bucket | None
    age_s: float


class _LoadReport(msgspec.Struct):
    sequences: _Amount
    tokens: _Amount
    backlog_s: _Amount
    # The interference of each of PEER_PREFILLS_S with this replica's running requests.
    harm: _Interference
    # Running totals of the prompts that it has sent.
    prefill: _Amount
    attention: _Amount
    quotas: tuple[_QuotaReport, _QuotaReport]
    # Running totals of its prompts, their tokens, and the tokens that it expected to be cached.
    prompts: tuple[_Amount, _Amount, _Amount] = (0, 0, 0)
    # See `_fingerprint`.
    fingerprint: int = -1
    # As `harm`, for teams within their share. It is left out while no team is over.
    within_share_harm: _Interference | None = None


class _Use(msgspec.Struct, array_like=True):
    """A prompt's blocks were used on an endpoint. `number` counts up for each replica."""

    number: int
    model: str
    endpoint: str
    blocks: Sequence[int]
    prompt_bytes: int
    has_history: bool


class _ReplicaReport(msgspec.Struct):
    version: Literal[1]
    endpoints: dict[str, _LoadReport]
    # By class: `MissPenalties.own_steps`.
    steps: dict[str, float]
    # The latest ones. Each is repeated for a while, as a reader may skip a report.
    uses: list[_Use] = []
    # By backend, then by team.
    teams: dict[str, dict[str, TeamReport]] = {}


class Peers:
    def __init__(
        self,
        miss_penalties: MissPenalties,
        conversations: Mapping[str, Conversations],
        shares: Mapping[str, Shares],
    ) -> None:
        self._shares = shares
        self._miss_penalties = miss_penalties
        self._reports: dict[str, _ReplicaReport] = {}
        self._heard_at: dict[str, float] = {}
        self._conversations = conversations
        self._uses: deque[tuple[float, _Use]] = deque(maxlen=tuning.MAX_SHARED_USES)
        self._use_numbers = count(1)

    def note_use(self, request: Request, endpoint: str, now: float) -> None:
        """Tell the other replicas, so that a conversation's next turn finds its cache from any."""
        if self._reports:
            number, blocks = next(self._use_numbers), request.prefix_blocks
            use = _Use(
                number, request.model, endpoint, blocks, request.prompt_bytes, request.has_history
            )
            self._uses.append((now, use))

    def export(self, endpoints: Mapping[str, EndpointModel], now: float) -> dict[str, Any]:
        loads = {name: _describe(endpoint, now) for name, endpoint in endpoints.items()}
        uses = [use for at, use in self._uses if at > now - tuning.SHARE_USE_FOR_S]
        teams = {name: shares.export(now) for name, shares in self._shares.items() if shares.teams}
        report: dict[str, Any] = msgspec.to_builtins(
            _ReplicaReport(1, loads, dict(self._miss_penalties.own_steps), uses, teams)
        )
        return report

    def merge(
        self,
        peers: Mapping[str, Mapping[str, Any]],
        endpoints: Mapping[str, EndpointModel],
        now: float,
    ) -> None:
        reports = {}
        own_names = {_fingerprint(endpoint.spec): name for name, endpoint in endpoints.items()}
        for peer, export in peers.items():
            try:
                reports[peer] = msgspec.convert(export, _ReplicaReport)
            except msgspec.ValidationError:
                # During an upgrade, another version's load is left to the engines' gauges.
                continue
            _rename_endpoints(reports[peer], own_names)
        for peer, report in reports.items():
            known = self._reports[peer].uses if peer in self._reports else []
            for use in report.uses:
                endpoint = endpoints.get(use.endpoint)
                if endpoint and not (known and use.number <= known[-1].number):
                    endpoint.prefix_cache.use(use.blocks, now)
                    turn = LastTurn(
                        use.endpoint, now, len(use.blocks), use.prompt_bytes, use.has_history
                    )
                    self._conversations[use.model].use(use.blocks, turn)
            before = self._reports.get(peer, report).steps
            for class_name, total in report.steps.items():
                if step := total - before.get(class_name, 0.0):
                    self._miss_penalties.move(class_name, step)
        for backend, shares in self._shares.items():
            shares.merge([report.teams.get(backend, {}) for report in reports.values()], now)
        # All reports are passed in whenever one is new. An unchanged one keeps its first time.
        heard_at = self._heard_at = {
            peer: self._heard_at[peer] if report == self._reports.get(peer) else now
            for peer, report in reports.items()
        }
        for name, endpoint in endpoints.items():
            endpoint.sync(now)
            loads, prefill_done_at = [], []
            for peer, report in reports.items():
                if load := report.endpoints.get(name):
                    loads.append(load)
                    prefill_done_at.append(heard_at[peer] + load.backlog_s)
                    earlier = self._reports.get(peer, report).endpoints.get(name, load)
                    _catch_up(endpoint, earlier, load, heard_at[peer], now)
            endpoint.batch.peers = PeerLoad(
                sum(load.sequences for load in loads),
                sum(load.tokens for load in loads),
                max(prefill_done_at, default=now),
                _added_up([load.harm for load in loads]),
                _added_up([load.within_share_harm or load.harm for load in loads]),
            )
        self._reports = reports


def _describe(endpoint: EndpointModel, now: float) -> _LoadReport:
    endpoint.sync(now)
    batch = endpoint.batch
    return _LoadReport(
        batch.own,
        max(batch.own_tokens, 0.0),
        max(batch.prefill_done_at - now, 0.0),
        _interference(endpoint, True, now),
        batch.sent_prefill,
        batch.sent_attention,
        (_quota(endpoint.quota.tokens, now), _quota(endpoint.quota.requests, now)),
        endpoint.prefix_cache.own_sent,
        _fingerprint(endpoint.spec),
        _interference(endpoint, False, now) if endpoint.shares.over else None,
    )


def _interference(endpoint: EndpointModel, with_all: bool, now: float) -> list[float]:
    penalty = endpoint.interference.own_penalty
    return [penalty(prefill_s, 0.0, now, inf, with_all) for prefill_s in PEER_PREFILLS_S]


def _added_up(of_peers: list[list[float]]) -> list[float]:
    return [sum(penalties) for penalties in zip(*of_peers, strict=True)]


def _fingerprint(spec: EndpointSpec) -> int:
    """The same for one server on every replica. Its name depends on each replica's reloads."""
    return crc32(f"{spec.backend} {spec.identity or spec.name}".encode())


def _rename_endpoints(report: _ReplicaReport, own_names: Mapping[int, str]) -> None:
    """A server that this replica does not recognise keeps its name, unless that is taken."""
    loads = report.endpoints
    names = {
        name: own_names[load.fingerprint]
        for name, load in loads.items()
        if load.fingerprint in own_names
    }
    taken = set(names.values())
    names |= {name: name for name in loads if name not in names and name not in taken}
    report.endpoints = {names[name]: load for name, load in loads.items() if name in names}
    for use in report.uses:
        use.endpoint = names.get(use.endpoint, "")


def _quota(limit: RateLimit, now: float) -> _QuotaReport:
    bucket = limit.estimate(now)
    return _QuotaReport(limit.own_taken, bucket, now - limit.read_at if bucket else 0.0)


def _catch_up(
    endpoint: EndpointModel, earlier: _LoadReport, load: _LoadReport, heard_at: float, now: float
) -> None:
    """Account for what a peer did between two of its reports."""
    endpoint.batch.add_peer_prefill(
        max(load.prefill - earlier.prefill, 0.0), max(load.attention - earlier.attention, 0.0)
    )
    prompts, tokens, cached = (
        max(total - before, 0) for total, before in zip(load.prompts, earlier.prompts, strict=True)
    )
    endpoint.prefix_cache.sent(prompts, tokens, cached, own=False)
    limits = (endpoint.quota.tokens, endpoint.quota.requests)
    for limit, before, quota in zip(limits, earlier.quotas, load.quotas, strict=True):
        limit.take(max(quota.taken - before.taken, 0.0), now, own=False)
        if quota.bucket:
            limit.observe_peer(quota.bucket, heard_at - quota.age_s, now)
