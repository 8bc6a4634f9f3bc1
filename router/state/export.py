"""Usage reports: the ledger filtered, grouped, and written as JSON or CSV."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from router.state.usage import LABEL_NAMES, Caller, Totals, UsageRows

# Spreadsheets read columns by position, so new ones go at the end.
_COLUMNS = (
    *("requests", "input_tokens", "cached_tokens", "output_tokens"),
    *("cost_usd", "hedged_usd", "estimated_usd", "owned_usd", "saved_usd", "met", "missed"),
)
# Some spreadsheets skip leading white space, and take the full-width signs too.
_FORMULA_START = re.compile(r"[\s=+\-@\uff1d\uff0b\uff0d\uff20]")


class Export:
    """Its methods take time in proportion to the usage, so call them in a thread."""

    def __init__(
        self,
        usage: UsageRows,
        only: Mapping[str, str],
        by: Sequence[str],
        caller: Caller | None = None,
    ) -> None:
        """With a caller, `usage` is what it owns."""
        self._usage, self._only, self._by, self._caller = usage, only, by, caller

    def json(self) -> bytes:
        groups = self._groups()
        total = _columns(sum(groups.values(), Totals()))
        report = {"object": "list", "data": self._rows(groups), "total": total}
        # Idle time is nobody's, and takes every row to work out.
        is_of_one = self._caller or owner_asked_for(self._only)
        return msgspec.json.encode(report if is_of_one else report | self._idle())

    def csv(self) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow([*self._by, *_COLUMNS])
        writer.writerows(map(_cell, row.values()) for row in self._rows(self._groups()))
        return text.getvalue().encode()

    def _groups(self) -> dict[tuple[str, ...], Totals]:
        only = [(LABEL_NAMES.index(name), value) for name, value in self._only.items()]
        by = [LABEL_NAMES.index(name) for name in self._by]
        groups: defaultdict[tuple[str, ...], Totals] = defaultdict(Totals)
        for labels, totals in self._usage:
            if self._caller and labels.team != self._caller.team:
                # Hidden before the filters, so that they cannot test for another team's name.
                labels = labels._replace(team="")
            if labels.model and all(labels[index] == value for index, value in only):
                groups[tuple(labels[index] for index in by)] += totals
        return groups

    def _rows(self, groups: Mapping[tuple[str, ...], Totals]) -> list[dict[str, Any]]:
        return [
            dict(zip(self._by, group, strict=True)) | _columns(groups[group])
            for group in sorted(groups)
        ]

    def _idle(self) -> dict[str, Any]:
        """The hourly bill, and the part that no request used. It has only a day and a backend."""
        bill_usd: defaultdict[tuple[str, str], float] = defaultdict(float)
        owned_usd: defaultdict[tuple[str, str], float] = defaultdict(float)
        for labels, totals in self._usage:
            if labels.backend == self._only.get("backend", labels.backend):
                bill_usd[labels.day, labels.backend] += totals.hourly_usd
                owned_usd[labels.day, labels.backend] += totals.owned_usd
        by = [name for name in self._by if name in ("day", "backend")]
        groups: defaultdict[tuple[str, ...], list[tuple[str, str]]] = defaultdict(list)
        billed = [part for part, usd in bill_usd.items() if usd]
        for day, backend in billed:
            groups[tuple(day if name == "day" else backend for name in by)].append((day, backend))

        def columns(parts: list[tuple[str, str]]) -> dict[str, float]:
            return {
                "hourly_usd": _rounded(sum(bill_usd[it] for it in parts)),
                "idle_usd": _rounded(sum(max(bill_usd[it] - owned_usd[it], 0) for it in parts)),
            }

        rows = [dict(zip(by, it, strict=True)) | columns(groups[it]) for it in sorted(groups)]
        return {"idle": rows, "idle_total": columns(billed)}


def owner_asked_for(only: Mapping[str, str]) -> Caller | None:
    """The key or team that the filters name. Only its rows need be read."""
    owner = Caller(only.get("key", ""), only.get("team", ""))
    return owner if any(owner) else None


def _columns(totals: Totals) -> dict[str, float]:
    values = msgspec.structs.asdict(totals)
    values["saved_usd"] = totals.fastest_cost_usd - totals.cost_usd
    return {
        name: _rounded(values[name]) if name.endswith("_usd") else values[name] for name in _COLUMNS
    }


def _rounded(usd: float) -> float:
    # Adding 0.0 turns -0.0 and an int into a plain float.
    return round(usd, 12) + 0.0


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        # A model's name can come from a backend, and a spreadsheet would run it as a formula.
        return f"'{value}" if _FORMULA_START.match(value) else value
    return f"{value:.12f}".rstrip("0").rstrip(".")
