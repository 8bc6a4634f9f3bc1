"""From records to arrivals: the meaning of each cell."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from router.lab.errors import LabError
from router.lab.traces import numbers, times
from router.lab.traces.blocks import Chain, infer_block_tokens, read_hashes
from router.lab.traces.columns import FIELDS, LIMITS, find_columns, simplify, unit_of_name
from router.lab.traces.errors import BadLine, quote, quote_name
from router.lab.traces.files import Record
from router.lab.traces.hints import Hints
from router.lab.words import counted
from router.lab.workload import BLOCK_TOKENS, Arrival, Workload
from router.policy.budget import Budget

_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "none", ""), True)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_NO_VALUE = (None, "", "null", "NULL", "None", "NaN", "nan", "NA", "-")
_SKIP = "To leave such rows out, use --trace-hint bad_rows=skip."


class _Cell(NamedTuple):
    column: str
    value: Any


_ABSENT = _Cell("", None)


@dataclass(slots=True)
class _TraceRow:
    line: int
    time: _Cell
    input_tokens: int
    output_tokens: int
    hashes: Sequence[Hashable]
    streamed: bool
    budget: Budget | None


class Reader:
    """Reads one list of records. `delimiter` is `None` for JSON."""

    def __init__(self, hints: Hints, classes: Mapping[str, Budget], delimiter: str | None) -> None:
        self.warnings: list[str] = []
        self._hints = hints
        self._classes = {simplify(name): budget for name, budget in classes.items()}
        self._delimiter = delimiter
        self._decimal = "point"
        self._layouts: dict[tuple[str, ...], dict[str, int]] = {}
        self._unknown_classes: dict[str, int] = {}

    def read(self, records: Sequence[Record]) -> Workload:
        """Arrivals in the order of the records."""
        self._decimal = self._hints.decimal or self._find_decimal(records)
        requests, faults = [], []
        for record in records:
            try:
                requests.append(self._request(record.line, self._cells(record)))
            except BadLine as fault:
                if self._hints.bad_rows == "stop":
                    raise
                faults.append(fault)
        if faults and not requests:
            raise faults[0]
        if faults:
            self.warnings.append(f"Left out {counted(len(faults), 'bad row')}, such as {faults[0]}")
        if empty := [it.line for it in requests if not (it.input_tokens and it.output_tokens)]:
            requests = [it for it in requests if it.input_tokens and it.output_tokens]
            self.warnings.append(
                f"Left out {counted(len(empty), 'failed request')} with no input or no output "
                f"tokens, the first at line {empty[0]}."
            )
        if not requests:
            raise LabError("it holds no request with both input and output tokens.")
        self._warn_of_unused(records[0].names)
        chain = Chain(self._block_tokens(requests))
        return [
            Arrival(
                at_s,
                request.input_tokens,
                request.output_tokens,
                chain.blocks(request.hashes, request.input_tokens),
                request.streamed,
                request.budget,
            )
            for request, at_s in zip(requests, self._times(requests, records[0]), strict=True)
        ]

    def _layout(self, record: Record) -> dict[str, int]:
        line, names, _ = record
        if names not in self._layouts:
            layout = self._layouts[names] = find_columns(line, names, self._hints.columns)
            if dates := [i for i, name in enumerate(names) if simplify(name) == "date"]:
                layout["date"] = dates[0]
        return self._layouts[names]

    def _cells(self, record: Record) -> dict[str, _Cell]:
        _, names, values = record
        cells = {field: _Cell(names[i], values[i]) for field, i in self._layout(record).items()}
        column, time = cells["time"]
        if "date" in cells and re.match(r"\d\d?:", str(time)):
            cells["time"] = _Cell(column, f"{cells['date'].value} {time}")
        return cells

    def _find_decimal(self, records: Sequence[Record]) -> str:
        if self._delimiter is None or not records:
            return "point"
        layout = self._layout(records[0])

        def marked(*fields: str) -> list[tuple[int, str]]:
            places = [layout[field] for field in fields if field in layout]
            cells = ((line, row[place]) for line, _, row in records for place in places)
            return [(line, it) for line, it in cells if ("." in it or "," in it) and ":" not in it]

        return numbers.find_decimal(
            marked("time", *LIMITS), marked("input", "output"), self._delimiter
        )

    def _request(self, line: int, cells: dict[str, _Cell]) -> _TraceRow:
        def bad(field: str, expected: str) -> BadLine:
            column, value = cells[field]
            found = "is empty" if value in (None, "") else f"holds {quote(value)}"
            return BadLine(line, f"{quote_name(column)} {found}, where {expected} belongs. {_SKIP}")

        if not times.is_time(cells["time"].value, self._decimal):
            raise bad("time", "a number or a time such as 2025-01-31 18:15:46.680")
        counts = []
        for field in ("input", "output"):
            if (tokens := numbers.count(cells[field].value, self._decimal)) is None:
                raise bad(field, "a whole number of tokens")
            counts.append(tokens)
        hashes = read_hashes(cells["blocks"].value) if "blocks" in cells else ()
        if hashes is None:
            raise bad("blocks", "a list of block ids")
        streamed = _FLAGS.get(simplify(str(cells["stream"].value))) if "stream" in cells else True
        if streamed is None:
            raise bad("stream", "true or false")
        limits: dict[str, Any] = {}
        for field in LIMITS:
            column, value = cells.get(field, _ABSENT)
            if value not in _NO_VALUE:
                amount, unit = numbers.measure(value, self._decimal) or (0, None)
                if amount <= 0 or not (unit := unit or unit_of_name(column)):
                    raise bad(field, "a time above 0, with _ms or _s ending the column's name,")
                limits[f"{field}_s"] = round(amount * times.SECONDS[unit], 9)
        budget = self._budget(line, cells.get("class", _ABSENT).value, limits)
        return _TraceRow(line, cells["time"], counts[0], counts[1], hashes, streamed, budget)

    def _budget(self, line: int, name: Any, limits: dict[str, Any]) -> Budget | None:
        named = None if name in _NO_VALUE else self._classes.get(simplify(str(name)))
        if limits:
            return replace(named or Budget("custom"), **limits)
        if named is None and name not in _NO_VALUE:
            self._unknown_classes.setdefault(quote(name), line)
        return named

    def _warn_of_unused(self, names: Sequence[str]) -> None:
        used = {field for layout in self._layouts.values() for field in layout}
        for field in FIELDS:
            if self._hints.columns.get(field) and field not in used:
                raise LabError(f"it has no column {self._hints.columns[field]!r} for {field}.")
        if self._unknown_classes:
            name, line = next(iter(self._unknown_classes.items()))
            known = ", ".join(budget.class_name for budget in self._classes.values())
            self.warnings.append(
                f"Rows whose class is none of {known} have no budget of their own, such as {name} "
                f"at line {line}."
            )
        for name in names:
            field = simplify(name).removesuffix("ms")
            if field in LIMITS and field not in used and field not in self._hints.columns:
                self.warnings.append(
                    f"{name!r} was taken for a measured time and not read. If it is a budget, "
                    f"use --trace-hint {field}={name}."
                )

    def _block_tokens(self, requests: Sequence[_TraceRow]) -> int:
        if self._hints.block_tokens:
            return self._hints.block_tokens
        size = infer_block_tokens((it.input_tokens, len(it.hashes)) for it in requests)
        if size != BLOCK_TOKENS:
            self.warnings.append(
                f"Each of its hashes was taken to cover {size} tokens. If that is wrong, use "
                "--trace-hint block_tokens=N."
            )
        return size

    def _times(self, requests: Sequence[_TraceRow], first: Record) -> list[float]:
        column = requests[0].time.column
        for request in requests:
            if request.time.column != column:
                own, usual = quote_name(request.time.column), quote_name(column)
                raise BadLine(request.line, f"its time is in {own}, where others use {usual}.")
        cells = [(request.line, request.time.value) for request in requests]
        if numbers.measure(cells[0][1], self._decimal) is None:
            return times.from_dates(cells, self._hints.dates, self.warnings)

        names = set(map(simplify, first.names))
        unit = self._hints.unit or unit_of_name(column)
        if unit is None and {"timestamp", "requesttokens", "responsetokens", "logtype"} <= names:
            unit = "s"  # BurstGPT
        mooncake = {"timestamp", "inputlength", "outputlength"} <= names
        bailian = mooncake and {"chatid", "parentchatid"} <= names
        resembles = times.Format(mooncake, "hashids" in names, bailian)
        return times.from_numbers(cells, self._decimal, unit, resembles, self.warnings)
