"""LiteLLM's logs: rows of its `LiteLLM_SpendLogs` table, or its `StandardLoggingPayload`.

The two name most fields alike. Both also hold keys and perhaps prompts, which are dropped as each
record is read.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from router.lab.errors import LabError
from router.lab.traces import numbers, times
from router.lab.traces.columns import simplify
from router.lab.traces.errors import BadLine, quote
from router.lab.traces.files import Record
from router.lab.traces.hints import Hints
from router.lab.words import counted
from router.lab.workload import Arrival, Logged, Workload, host_of

# Our name for each field that is read, by its simplified name in either format.
_FIELDS = {
    "requestid": "id",
    "id": "id",
    "calltype": "call_type",
    "status": "status",
    "cachehit": "cache_hit",
    "starttime": "startTime",
    "completionstarttime": "completionStartTime",
    "endtime": "endTime",
    "prompttokens": "prompt_tokens",
    "completiontokens": "completion_tokens",
    "spend": "spend",
    "responsecost": "spend",
    "stream": "stream",
    "model": "model",
    "modelgroup": "model_group",
    "apibase": "api_base",
    "customllmprovider": "provider",
}
_TIMES = ("startTime", "completionStartTime", "endTime")
_TOKENS = ("prompt_tokens", "completion_tokens")
_NO_VALUE = (None, "", "null", "NULL", "None", "\\N")
# Such as `acompletion`, `atext_completion`, `aresponses` and `anthropic_messages`.
_GENERATING = re.compile("completion|responses|messages|generate_content")
# A spend log has no `stream`, but gives an unstreamed answer its end as its first token's time.
_SAME_MOMENT_S = 0.002


class _Call(NamedTuple):
    line: int
    # Only the fields that have a value.
    cells: dict[str, Any]

    def is_true(self, field: str) -> bool:
        return str(self.cells.get(field)).lower() in ("true", "t", "1", "yes")


def is_litellm_log(names: tuple[str, ...]) -> bool:
    fields = _places(names).keys()
    return {"startTime", *_TOKENS} <= fields and bool({"spend", "call_type"} & fields)


def read_litellm_log(
    records: Iterable[Record], hints: Hints, delimiter: str | None
) -> tuple[Workload, list[str]]:
    left_out: Counter[str] = Counter()
    calls, seen = [], set()
    for line, names, values in records:
        cells = {field: values[place] for field, place in _places(names).items()}
        call = _Call(line, {field: it for field, it in cells.items() if it not in _NO_VALUE})
        identity = str(call.cells.get("id")), str(call.cells.get("startTime"))
        if "id" in call.cells and identity in seen:
            left_out["repeated row"] += 1
        elif why := _why_not_replayed(call):
            left_out[why] += 1
        else:
            calls.append(call)
        seen.add(identity)

    decimal = hints.decimal or _find_decimal(calls, delimiter)
    answered = []
    for call in calls:
        if fault := _find_fault(call, decimal):
            if hints.bad_rows == "stop":
                raise fault
            left_out["bad row"] += 1
        elif all(numbers.count(call.cells[field], decimal) for field in _TOKENS):
            answered.append(call)
        else:
            left_out["failed request"] += 1
    counts = ", ".join(counted(count, why) for why, count in left_out.items())
    warnings = [f"Left out {counts}."] if left_out else []
    if not answered:
        raise LabError(" ".join(["it is LiteLLM's log, but of no answered request.", *warnings]))
    pairs = zip(answered, _times_s(answered, hints, decimal, warnings), strict=True)
    return [_arrival(call, times_s, decimal) for call, times_s in pairs], warnings


@lru_cache(maxsize=256)
def _places(names: tuple[str, ...]) -> dict[str, int]:
    simple = map(simplify, names)
    return {_FIELDS[name]: place for place, name in enumerate(simple) if name in _FIELDS}


def _why_not_replayed(call: _Call) -> str | None:
    # LiteLLM may log each attempt at a request, so replaying failures would count some twice.
    if str(call.cells.get("status")).lower() == "failure":
        return "failed request"
    if call.is_true("cache_hit"):
        return "response cache hit"
    if not _GENERATING.search(str(call.cells.get("call_type", "completion")).lower()):
        return "embedding or other non-chat call"
    return None


def _find_decimal(calls: Sequence[_Call], delimiter: str | None) -> str:
    def marked(*fields: str) -> list[tuple[int, str]]:
        cells = ((line, cells.get(field, "")) for line, cells in calls for field in fields)
        return [(line, it) for line, it in cells if ("." in it or "," in it) and ":" not in it]

    if delimiter is None:
        return "point"
    return numbers.find_decimal(marked("spend", *_TIMES), marked(*_TOKENS), delimiter)


def _find_fault(call: _Call, decimal: str) -> BadLine | None:
    cells = call.cells
    expected = {
        field: "a whole number of tokens"
        for field in _TOKENS
        if numbers.count(cells.get(field), decimal) is None
    }
    for field in _TIMES:
        if (field in cells or field == "startTime") and not times.is_time(
            cells.get(field), decimal
        ):
            expected[field] = "a time"
    if "spend" in cells and _spend_usd(call, decimal) is None:
        expected["spend"] = "an amount in dollars"
    for field, what in expected.items():
        found = f"holds {quote(cells[field])}" if field in cells else "is empty"
        name = "its cost" if field == "spend" else repr(field)
        return BadLine(
            call.line,
            f"{name} {found}, where {what} belongs. "
            "To leave such rows out, use --trace-hint bad_rows=skip.",
        )
    return None


def _spend_usd(call: _Call, decimal: str) -> float | None:
    cell = call.cells.get("spend")
    match numbers.quantity(cell.strip("$ ") if isinstance(cell, str) else cell, decimal):
        case (amount, "" | "USD") if amount >= 0:
            return amount
    return None


def _times_s(
    calls: Sequence[_Call], hints: Hints, decimal: str, warnings: list[str]
) -> list[dict[str, float]]:
    """Each call's times by field. All are read as one column, so that they share a zero."""
    cells = [(line, cells[field]) for line, cells in calls for field in _TIMES if field in cells]
    if numbers.measure(cells[0][1], decimal) is None:
        column = times.from_dates(cells, hints.dates, warnings)
    else:
        unpublished = times.Format(mooncake=False, has_hashes=False, bailian=False)
        column = times.from_numbers(cells, decimal, hints.unit, unpublished, warnings)
    read = iter(column)
    return [{field: next(read) for field in _TIMES if field in call.cells} for call in calls]


def _arrival(call: _Call, times_s: dict[str, float], decimal: str) -> Arrival:
    start_s = times_s["startTime"]
    ttft_s, latency_s = (
        round(times_s[field] - start_s, 6) if field in times_s else None for field in _TIMES[1:]
    )
    if "stream" in call.cells:
        streamed = call.is_true("stream")
    else:
        streamed = ttft_s is None or latency_s is None or latency_s - ttft_s > _SAME_MOMENT_S
    cells = call.cells
    logged = Logged(
        str(cells.get("model_group") or cells.get("model", "")),
        _spend_usd(call, decimal),
        ttft_s,
        latency_s,
        host_of(str(cells.get("api_base", ""))),
        on_vllm=cells.get("provider") in ("hosted_vllm", "vllm"),
    )
    input_tokens, output_tokens = (numbers.count(cells[field], decimal) or 0 for field in _TOKENS)
    return Arrival(start_s, input_tokens, output_tokens, streamed=streamed, logged=logged)
