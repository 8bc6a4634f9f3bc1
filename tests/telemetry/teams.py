"""A gateway's teams, and stand-ins for what its policy says of them."""

from router.policy.types import TeamShare
from router.telemetry import Telemetry

TEAMS = {"search": {"weight": 3}, "unstaffed": {}}
KEYS = {
    "web": {"key": "web-key", "team": "search", "spend_usd": {"day": 50}},
    "indexer": {"key": "indexer-key", "team": "search"},
    "evals": {"key": "evals-key", "rate": {"requests_per_minute": 1}, "spend_usd": {"month": 0.01}},
    "ops": {"key": "ops-key", "admin": True},
}
SHARES = [TeamShare("search", "gpu", 0.75, 0.6, False), TeamShare("evals", "gpu", 0.25, 0.4, True)]
METERED = {"input": 1, "output": 2}
# Ten tokens in and three out, at that price.
ANSWER_USD = 16e-6
BUSY_S, OWNED_USD = 2.0, 0.25


def bearer(key_name):
    return {"authorization": f"Bearer {key_name}-key"}


def many_keys(count):
    return {f"app-{number:04}": {"key": f"app-{number:04}-key"} for number in range(count)}


def fix_shares(served, shares=SHARES):
    def team_shares(now, backend=None):
        return [share for share in shares if backend in (None, share.backend)]

    served.gateway.policy.team_shares = team_shares


def fix_owned_use(monkeypatch):
    """Every attempt takes BUSY_S of an engine, for OWNED_USD."""
    attempt_ended = Telemetry.attempt_ended

    def with_use(self, record, attempt):
        attempt.busy_s, attempt.owned_usd = BUSY_S, OWNED_USD
        attempt_ended(self, record, attempt)

    monkeypatch.setattr(Telemetry, "attempt_ended", with_use)
