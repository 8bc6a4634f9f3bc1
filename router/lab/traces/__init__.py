"""Read a trace into a workload. The format is told from the content, never from the file's name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path

from router.lab.errors import LabError
from router.lab.traces.errors import BadLine
from router.lab.traces.files import DelimitedFile, is_filler, json_records, open_lines
from router.lab.traces.gateway_log import is_gateway_log, read_gateway_log
from router.lab.traces.hints import Hints, parse_hints
from router.lab.traces.litellm import is_litellm_log, read_litellm_log
from router.lab.traces.reader import Reader
from router.lab.traces.weka import Replay, is_weka, replay_weka
from router.lab.workload import Workload
from router.policy.budget import BUILT_IN_CLASSES, Budget

__all__ = ["load_trace", "read_trace"]

_HEAD_LINES = 5000
# With `first`, a file that is in time order for this many rows beyond it is read no further.
_LOOK_AHEAD_ROWS = 5000
_DEFAULT_REPLAY = Replay()


def read_trace(path: Path | str, *, first: int | None = None) -> Workload:
    return load_trace(Path(path), first=first)[0]


def load_trace(
    path: Path,
    *,
    first: int | None = None,
    hints: Sequence[str] = (),
    classes: Mapping[str, Budget] = BUILT_IN_CLASSES,
    replay: Replay = _DEFAULT_REPLAY,
) -> tuple[Workload, list[str]]:
    """The earliest `first` arrivals, from time 0, and a warning for all that was assumed."""
    parsed_hints = parse_hints(hints)
    try:
        with open_lines(path) as lines:
            workload, warnings = _read(lines, first, parsed_hints, classes, replay)
    except LabError as error:
        raise LabError(f"{path}{',' if isinstance(error, BadLine) else ':'} {error}") from None
    workload = sorted(workload, key=lambda arrival: arrival.at_s)[:first]
    if start_s := workload[0].at_s:
        workload = [replace(it, at_s=round(it.at_s - start_s, 6)) for it in workload]
    return workload, [f"{path.name}: {warning}" for warning in warnings]


def _read(
    lines: Iterator[str],
    first: int | None,
    hints: Hints,
    classes: Mapping[str, Budget],
    replay: Replay,
) -> tuple[Workload, list[str]]:
    head = list(islice(lines, _HEAD_LINES))
    opening = next((line.strip() for line in head if not is_filler(line)), None)
    if opening is None:
        raise LabError("it is empty.")
    lines = chain(head, lines)
    if is_gateway_log(head):
        return read_gateway_log(lines, opening)
    if is_weka(head):
        return replay_weka(lines, first, replay)
    if opening.startswith(("{", "[")):
        delimiter, records = None, json_records(lines, hints.columns)
    else:
        table = DelimitedFile(lines, hints.columns)
        delimiter, records = table.delimiter, table.records()

    leading = list(islice(records, 1))
    records = chain(leading, records)
    if leading and is_litellm_log(leading[0].names) and not hints.columns:
        return read_litellm_log(records, hints, delimiter)

    held = list(islice(records, first and first + _LOOK_AHEAD_ROWS))
    reader = Reader(hints, classes, delimiter)
    if first and len(held) == first + _LOOK_AHEAD_ROWS:
        workload = reader.read(held)
        if len(workload) >= first and all(a.at_s <= b.at_s for a, b in pairwise(workload)):
            return workload, reader.warnings
        held += records
        reader = Reader(hints, classes, delimiter)
    return reader.read(held), reader.warnings
