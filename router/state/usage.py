"""Usage by day, key, model, backend, team and class, as running totals.

A process writes each day's totals under a random id, and they only grow. A store keeps the largest
totals that it has seen from each writer, so a row that arrives twice or late changes nothing.
Recovery from a full disk, a lost reply or an emptied store is therefore just resending rows.
"""

import logging
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from operator import add
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

log = logging.getLogger(__name__)

# How many days with usage stay in memory. They are counted, not dated, so that a clock that jumps
# makes nothing look old.
KEPT_DAYS = 40


class UsageLabels(NamedTuple):
    # In UTC, such as 2026-01-31.
    day: str
    key: str
    # Empty in a row of the hourly bill, which has only a day and a backend.
    model: str
    backend: str
    # Both are empty in rows of the first release. Every request has a class.
    team: str = ""
    class_: str = ""


# As queries, reports and the ledger's file spell them.
LABEL_NAMES = tuple(name.removesuffix("_") for name in UsageLabels._fields)


class Totals(Struct, gc=False):
    """Stores keep these in this order. Add new ones at the end."""

    # These four count the answers that callers received, complete or not.
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # The cost of every attempt. The next two are parts of it, and can overlap.
    cost_usd: float = 0.0
    hedged_usd: float = 0.0
    estimated_usd: float = 0.0
    # The attempts' part of hourly prices.
    owned_usd: float = 0.0
    # Savings are this less `cost_usd`. They can fall, so they cannot be stored themselves.
    # In rows of the first release it equals `cost_usd`.
    fastest_cost_usd: float = 0.0
    # Requests, answered or not, by whether they met their budget.
    met: int = 0
    missed: int = 0
    # Only in rows of the hourly bill: what the backend cost, busy or idle.
    hourly_usd: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(add, astuple(self), astuple(other)))


class Row(NamedTuple):
    writer: str
    labels: UsageLabels
    totals: Totals


# The same labels can appear more than once: add them up.
UsageRows = list[tuple[UsageLabels, Totals]]


class Caller(NamedTuple):
    """Who asks for a report of their own usage, or whose usage an admin asks for."""

    key: str
    # Empty where no keys are set.
    team: str

    def owns(self, labels: UsageLabels) -> bool:
        """Its team's rows, and its key's from before it had that team."""
        return labels.key == self.key or (labels.team == self.team != "")


class UsageCounters:
    """This process's totals."""

    def __init__(self) -> None:
        self.replica_id = secrets.token_hex(8)
        self._totals: dict[UsageLabels, Totals] = {}
        # By day, in the order in which the days began.
        self._writers: dict[str, str] = {}
        self._of_key: defaultdict[str, set[UsageLabels]] = defaultdict(set)
        self._of_team: defaultdict[str, set[UsageLabels]] = defaultdict(set)
        self._change_sets: list[set[UsageLabels]] = []

    def track_changes(self) -> set[UsageLabels]:
        """Returns a set that collects the labels of changed totals. The caller clears it."""
        self._change_sets.append(changed := set[UsageLabels]())
        return changed

    def edit(self, labels: UsageLabels) -> Totals:
        for changed in self._change_sets:
            changed.add(labels)
        if (totals := self._totals.get(labels)) is None:
            if labels.day not in self._writers:
                self._begin(labels.day)
            totals = self._totals[labels] = Totals()
            self._of_key[labels.key].add(labels)
            self._of_team[labels.team].add(labels)
        return totals

    def labels(self) -> Collection[UsageLabels]:
        return self._totals.keys()

    def rows(self, only: Iterable[UsageLabels] | None = None) -> list[Row]:
        """Returns copies, so that another thread may read them."""
        return [
            Row(self._writers[labels.day], labels, Totals(*astuple(self._totals[labels])))
            for labels in (self._totals if only is None else only)
            if labels in self._totals
        ]

    def scan(self, first_day: str, last_day: str, caller: Caller | None) -> Iterator[Row]:
        """Another thread may do the iterating, which can be long. The totals are not copies."""
        writers = self._writers.copy()
        if caller:
            of_team = self._of_team.get(caller.team, ()) if caller.team else ()
            rows = {it: self._totals[it] for it in (*self._of_key.get(caller.key, ()), *of_team)}
        else:
            rows = self._totals.copy()
        return (
            Row(writers[labels.day], labels, totals)
            for labels, totals in rows.items()
            if first_day <= labels.day <= last_day
        )

    def _begin(self, day: str) -> None:
        # If the clock returns to a forgotten day, a new id keeps its stored totals from being
        # replaced by ones that start from zero.
        self._writers[day] = secrets.token_hex(8)
        if len(self._writers) > KEPT_DAYS:
            self._forget(next(iter(self._writers)))

    def _forget(self, day: str) -> None:
        forgotten = {labels for labels in self._totals if labels.day == day}
        if any(forgotten & changed for changed in self._change_sets):
            log.error("Usage of %s is dropped: it could not be stored for %d days.", day, KEPT_DAYS)
        for changed in self._change_sets:
            changed.difference_update(forgotten)
        for labels in forgotten:
            del self._totals[labels]
            self._of_key[labels.key].remove(labels)
            self._of_team[labels.team].remove(labels)
        del self._writers[day]
