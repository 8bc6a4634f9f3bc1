"""A column of times as seconds from its earliest. Where it could mean two things, this stops."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from router.lab.traces.errors import BadLine, quote
from router.lab.traces.numbers import measure

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "minutes": 60.0, "days": 86_400.0}

# The years 2001 to 2096, in seconds since 1970 and as a spreadsheet's count of days.
_UNIX_S = (1e9, 4e9)
_SERIAL_DAYS = (36_892, 71_590)
# Bare numbers that are closer than this on average would be 100 requests a second as milliseconds.
_SURELY_SECONDS_GAP = 10
# A Mooncake trace that would be shorter than this may be in seconds.
_MOONCAKE_SPAN_MS = 1_000
_DATE_AND_CLOCK = re.compile(
    r"(?:(?P<date>.+?)(?:[ ,T]+|:))??(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?P<fraction>[.,]\d+)?)?\s*(?P<half>[AP]M)?"
    r"\s*(?P<utc>Z|UTC|GMT)?\s*(?P<offset>[+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DATES_BY_ORDER = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y")}
_NO_DATE = date(1970, 1, 1)

# A line, and its cell of the column.
Cells = Sequence[tuple[int, Any]]


class Format(NamedTuple):
    """The published formats whose column names a trace has. Others borrow the names, so they only
    hint at its unit: Mooncake's times are whole milliseconds, and Bailian's are seconds."""

    mooncake: bool
    has_hashes: bool
    bailian: bool


def is_time(cell: Any, decimal: str) -> bool:
    return measure(cell, decimal) is not None or any(
        _moment(cell, order) for order in _DATES_BY_ORDER
    )


def from_numbers(
    cells: Cells, decimal: str, unit: str | None, resembles: Format, warnings: list[str]
) -> list[float]:
    """A cell's own unit comes before `unit`."""
    numbers = []
    for line, cell in cells:
        if (number := measure(cell, decimal)) is None:
            raise BadLine(line, f"the time {quote(cell)} is not a number, as those before it are.")
        numbers.append(number)
    unit = unit or numbers[0][1]
    unit = unit or _infer_unit(cells, [value for value, _ in numbers], resembles, warnings)
    return _from_earliest([value * SECONDS[own or unit] for value, own in numbers])


def _infer_unit(cells: Cells, values: list[float], resembles: Format, warnings: list[str]) -> str:
    low, high = min(values), max(values)
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_S[0] <= high * SECONDS[unit] <= _UNIX_S[1]:
            if low * SECONDS[unit] >= _UNIX_S[0]:
                return unit
            line, cell = cells[values.index(low)]
            raise BadLine(
                line, f"the time {quote(cell)} is not a Unix time in {unit}, as others are."
            )
    if low == high:
        return "s"
    line, cell = cells[values.index(high)]
    dense = (high - low) / (len(values) - 1) < _SURELY_SECONDS_GAP
    whole = all(value.is_integer() for value in values)
    if resembles.bailian and not whole:
        return "s"
    if resembles.mooncake and resembles.has_hashes and whole and high < _UNIX_S[0]:
        if not (dense or resembles.bailian or high - low < _MOONCAKE_SPAN_MS):
            return "ms"
        unit = "ms"
    elif _SERIAL_DAYS[0] <= low and high <= min(low + 366, _SERIAL_DAYS[1]):
        raise BadLine(
            line,
            f"the time {quote(cell)} could be a spreadsheet's date or a count of seconds. "
            "Say which with --trace-hint unit=days or unit=s.",
        )
    elif dense:
        unit = "s"
    elif resembles.mooncake and whole:
        unit = "ms"
    else:
        raise BadLine(
            line,
            f"the time {quote(cell)} could be in seconds or in milliseconds. Say which with "
            "--trace-hint unit=s or unit=ms, or name the column time_s or time_ms.",
        )
    warnings.append(
        f"Its times have no unit and were read as {unit}, so it lasts "
        f"{(high - low) * SECONDS[unit]:,.1f} s. If that is wrong, use --trace-hint unit=s|ms|us."
    )
    return unit


def from_dates(cells: Cells, order: str | None, warnings: list[str]) -> list[float]:
    """`order` says whether the day or the month comes first. A time with no zone is read as UTC."""
    readings, faults = [], []
    # ISO dates read alike in both orders, and reading is most of the time that a trace takes.
    iso = all(isinstance(cell, str) and cell[4:5] == "-" for _, cell in cells)
    for choice in [order or "dmy"] if order or iso else _DATES_BY_ORDER:
        moments = [_moment(cell, choice) for _, cell in cells]
        if None in moments:
            faults.append(moments.index(None))
        else:
            readings.append(_elapsed_s(cells, [moment for moment in moments if moment]))
    if not readings:
        line, cell = cells[max(faults)]
        raise BadLine(line, f"the time {quote(cell)} is not a date in the form of the others.")
    for (line, cell), one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise BadLine(
                line,
                f"the date {quote(cell)} could have its day or its month first. "
                "Say which with --trace-hint dates=dmy or dates=mdy.",
            )
    if len(cells) > len(set(readings[0])) and not any(at_s % 60 for at_s in readings[0]):
        warnings.append(
            "Its times are whole minutes, so each minute's requests arrive as one burst. "
            "Did a spreadsheet drop the seconds?"
        )
    return readings[0]


def _elapsed_s(cells: Cells, moments: list[datetime]) -> list[float]:
    first = moments[0]
    for (line, cell), moment in zip(cells, moments, strict=True):
        if (moment.tzinfo is None) != (first.tzinfo is None):
            raise BadLine(
                line, f"of the times {quote(cells[0][1])} and {quote(cell)}, one has no zone."
            )
        if (moment.date() == _NO_DATE) != (first.date() == _NO_DATE):
            raise BadLine(
                line, f"of the times {quote(cells[0][1])} and {quote(cell)}, one has no date."
            )
    if first.date() == _NO_DATE:
        # With no date, each time is taken to be within half a day of the one before.
        for index in range(1, len(moments)):
            days = round((moments[index - 1] - moments[index]) / timedelta(days=1))
            moments[index] += timedelta(days=days)
    earliest = min(moments)
    return [(moment - earliest).total_seconds() for moment in moments]


def _from_earliest(times_s: list[float]) -> list[float]:
    earliest = min(times_s)
    return [round(at_s - earliest, 6) for at_s in times_s]


def _moment(cell: Any, order: str) -> datetime | None:
    if not isinstance(cell, str) or ":" not in cell:
        return None
    with suppress(ValueError):
        return datetime.fromisoformat(cell)
    match = _DATE_AND_CLOCK.fullmatch(cell.strip()[:80])
    # `18:15` alone could be hours and minutes, or minutes and seconds.
    if match is None or not (match["date"] or match["second"]):
        return None
    day = _date(match["date"], order) if match["date"] else _NO_DATE
    if day is None:
        return None
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "PM")
    clock = f"{hour:02}:{match['minute']}:{match['second'] or '00'}{match['fraction'] or ''}"
    try:
        moment = datetime.fromisoformat(f"{day}T{clock}{match['offset'] or ''}")
    except ValueError:
        return None
    return moment.replace(tzinfo=UTC) if match["utc"] and not match["offset"] else moment


@lru_cache(maxsize=1024)
def _date(text: str, order: str) -> date | None:
    words = " ".join(re.findall(r"[^\W_]+", text))
    for form in (*_DATES, *_DATES_BY_ORDER[order]):
        with suppress(ValueError):
            return datetime.strptime(words, form).date()
    return None
