"""Which usage rows the shared store still needs, and which it has confirmed. No I/O."""

from heapq import nlargest
from typing import NamedTuple

from router.state.calendar import Today
from router.state.usage import Row, Totals, UsageCounters, UsageLabels

# A backlog goes in batches, so that no script keeps the store busy for long.
_BATCH_ROWS = 500


class UsageBatch(NamedTuple):
    own: list[Row]
    # Rows that earlier processes left in the ledger's file.
    inherited: list[Row]
    # Whether it is part of a backlog, so that the store may still lack usage after it.
    is_backlog: bool


# Stands in for a batch while no rows may be sent.
HELD_BACK = UsageBatch([], [], is_backlog=False)


class Delivery:
    def __init__(self, counters: UsageCounters) -> None:
        # By day, the last confirmed update that delivered to it. The store keeps the same number,
        # and so can tell when it has lost that day.
        self.receipts: dict[str, int] = {}
        self._counters = counters
        self._changed = counters.track_changes()
        self._confirmed: dict[tuple[str, UsageLabels], Totals] = {}
        self._inherited: list[Row] = []
        self._unsent_inherited: list[Row] = []

    @property
    def has_backlog(self) -> bool:
        return self.has_unsent_inherited or len(self._changed) > _BATCH_ROWS

    @property
    def has_unsent(self) -> bool:
        return self.has_unsent_inherited or bool(self._changed)

    @property
    def has_unsent_inherited(self) -> bool:
        return bool(self._unsent_inherited)

    @property
    def is_at_last_batch(self) -> bool:
        return len(self._unsent_inherited) <= _BATCH_ROWS

    def inherit(self, rows: list[Row]) -> None:
        self._inherited, self._unsent_inherited = rows, list(rows)

    def take(self, all_own: bool) -> UsageBatch:
        """Follow with `confirm` or `put_back`. Caps can be checked only against `all_own` rows."""
        labels = self._changed
        if not all_own and len(labels) > _BATCH_ROWS:
            labels = set(nlargest(_BATCH_ROWS, labels))
        own, inherited = self._counters.rows(labels), self._unsent_inherited[-_BATCH_ROWS:]
        self._changed.difference_update(labels)
        return UsageBatch(own, inherited, bool(inherited or self._changed))

    def with_earlier_totals(self, batch: UsageBatch) -> list[tuple[Row, Totals | None]]:
        """Each row, and what the store was given of it before. Inherited rows count as given."""
        own = [(row, self._confirmed.get((row.writer, row.labels))) for row in batch.own]
        return own + [(row, row.totals) for row in batch.inherited]

    def confirm(self, batch: UsageBatch, number: int) -> None:
        for row in batch.own:
            self._confirmed[row.writer, row.labels] = row.totals
        for row in batch.own + batch.inherited:
            self.receipts[row.labels.day] = number
        del self._unsent_inherited[len(self._unsent_inherited) - len(batch.inherited) :]

    def put_back(self, batch: UsageBatch) -> None:
        self._changed.update(row.labels for row in batch.own)

    def resend_all(self) -> None:
        self.receipts.clear()
        self._changed.update(self._counters.labels())
        self._unsent_inherited = list(self._inherited)

    def forget_old(self, today: Today) -> None:
        """Call when the day changes. The store lets the receipts of older days expire."""
        oldest_day = today.recent_days[0]
        self.receipts = {day: number for day, number in self.receipts.items() if day >= oldest_day}
        kept = self._counters.labels()
        self._confirmed = {row: totals for row, totals in self._confirmed.items() if row[1] in kept}
