"""Answers that run longer than predicted: what they will take of an engine and of its KV memory.

Lengths are learned as answers end, and the short ones end first. By then a flood of long answers
would have filled the engine. So those still running count too: a team's mean length is all the
tokens written for it, over the answers that have ended.
"""

from collections import defaultdict
from math import exp, inf

from router.policy import tuning
from router.policy.model.batch import Batch
from router.policy.model.engine_time import EngineTime
from router.policy.model.shares import Shares, Team
from router.policy.types import Flight


class LongAnswers:
    def __init__(self, batch: Batch, engine_time: EngineTime, shares: Shares) -> None:
        self._batch, self._engine_time, self._shares = batch, engine_time, shares
        self._check_at = -inf
        # How much more KV memory this gateway's running answers are expected to need at once.
        self.growth_tokens = 0.0

    def note_end(self, flight: Flight) -> None:
        if team := self._shares.teams.get(flight.request.team):
            team.answers += 1
            team.answer_tokens += self._batch.progress(flight)

    def check(self, now: float) -> None:
        if now < self._check_at:
            return
        self._check_at, self.growth_tokens = now + tuning.LONG_ANSWERS_CHECK_S, 0.0
        by_team: defaultdict[str, dict[Flight, float]] = defaultdict(dict)
        for flight in self._engine_time.flights:
            by_team[flight.request.team][flight] = self._batch.progress(flight)
        for name, written in by_team.items():
            if team := self._shares.teams.get(name):
                self._check_team(team, written, now)

    def _check_team(self, team: Team, written: dict[Flight, float], now: float) -> None:
        """Its use counts what has been written, and its demand what the answers are heading for."""
        mean_tokens = _mean_tokens(team, written)
        growth_tokens = demand_s = 0.0
        for flight, tokens in written.items():
            request = flight.request
            if tokens > request.output_tokens:
                engine_s = self._engine_time.at_length_s(flight, tokens)
                self._shares.correct(team.name, engine_s - flight.engine_s, now)
                flight.engine_s = engine_s
            expected = min(max(request.output_tokens, mean_tokens), request.limit_tokens)
            growth_tokens += tuning.PEAK_LENGTH_SHARE * expected - tokens
            kept = exp((flight.sent_at - now) / tuning.DEMAND_WINDOW_S)
            demand_s += kept * self._engine_time.at_length_s(flight, expected)
        team.fade(now)
        team.asked_s = max(team.asked_s, demand_s)
        self.growth_tokens += max(growth_tokens, 0.0)


def _mean_tokens(team: Team, written: dict[Flight, float]) -> float:
    """0 while no answer is overlong, as any burst begins with many running and none ended."""
    factor = tuning.OVERLONG_FACTOR
    if all(tokens < factor * flight.request.output_tokens for flight, tokens in written.items()):
        return 0.0
    total = sum(written.values())
    mean = (team.answer_tokens + total) / (team.answers + 1)
    return min(mean, tuning.MAX_FURTHER_GROWTH_FACTOR * total / len(written))
