"""Usage rows in the shared store's two formats. No I/O.

Format v1 has usage by key, model and backend. Replicas of the first release read and write only
that, and cannot parse any more labels. Format v2 adds the team, the class and the later totals.
A replica writes its usage in both, so v1 stays complete for those that run beside it, or after it.
What v1 holds beyond v2 is therefore the first release's usage, and needs no rewriting.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec.structs import astuple

from router.state.usage import Caller, Row, Totals, UsageLabels, UsageRows

# How many of `Totals` each format is read for. A later release may append more.
_V1_TOTALS, _V2_TOTALS = 7, len(Totals.__struct_fields__)
# Sums of the same floats differ with their order.
_ROUNDING_SHARE, _ROUNDING_USD = 1e-9, 1e-12


class PackedRow(msgspec.Struct, array_like=True):
    format: Literal["v1", "v2"]
    writer: str
    day: str
    # A JSON array.
    labels: str
    totals: tuple[float, ...]
    # What the store was given of this row before. `None` means the same as `totals`.
    earlier: tuple[float, ...] | None


def pack_rows(rows: Iterable[tuple[Row, Totals | None]]) -> list[PackedRow]:
    packed = []
    for (writer, labels, totals), earlier in rows:
        now = astuple(totals)
        before = None if earlier is totals else astuple(earlier) if earlier else ()
        is_first_release = labels.model and not labels.class_
        if not is_first_release:
            packed.append(PackedRow("v2", writer, labels.day, _json(labels[1:]), now, before))
            # Rows that differ only in these must stay apart, or the largest would replace the rest.
            writer = f"{writer}:{labels.team}:{labels.class_}"
        now, before = now[:_V1_TOTALS], before and before[:_V1_TOTALS]
        if is_first_release or any(now):
            packed.append(PackedRow("v1", writer, labels.day, _json(labels[1:4]), now, before))
    return packed


def label_patterns(caller: Caller | None) -> list[str]:
    """The arguments of `read_usage.lua`: globs that match at least the labels that are wanted."""
    if not caller:
        return ["*"]
    key, team = (re.sub(r"[][*?\\]", r"\\\g<0>", _json(name)) for name in caller)
    return [rf"\[{key},*", f"*,{team},*"] if caller.team else [rf"\[{key},*"]


def unpack_day(day: str, reply: str, caller: Caller | None) -> UsageRows:
    """The rows in a reply of `read_usage.lua`."""
    v1, v2 = msgspec.json.decode(reply, type=tuple[dict[str, str], dict[str, str]])
    usage = [_unpack(day, labels, totals, _V2_TOTALS) for labels, totals in v2.items()]
    in_v2: defaultdict[tuple[str, ...], Totals] = defaultdict(Totals)
    for labels, totals in usage:
        in_v2[labels[:4]] += totals
    for labels, totals in (_unpack(day, *row, _V1_TOTALS) for row in v1.items()):
        rest = list(map(_excess, astuple(totals), astuple(in_v2[labels[:4]])))
        if any(rest):
            first_release = Totals(*rest)  # type: ignore[arg-type]
            first_release.fastest_cost_usd = first_release.cost_usd
            usage.append((labels, first_release))
    return [row for row in usage if caller.owns(row[0])] if caller else usage


def _unpack(day: str, labels: str, totals: str, width: int) -> tuple[UsageLabels, Totals]:
    decode = msgspec.json.decode
    return UsageLabels(day, *decode(labels)), Totals(*decode(totals)[:width])


def _excess(whole: float, part: float) -> float:
    rounding = whole * _ROUNDING_SHARE + _ROUNDING_USD if isinstance(whole - part, float) else 0
    return whole - part if whole - part > rounding else 0


def _json(value: str | tuple[str, ...]) -> str:
    return msgspec.json.encode(value).decode()
