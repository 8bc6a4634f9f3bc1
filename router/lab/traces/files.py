"""From a file, however it was saved, to its records: names and cells, each with its line."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from router.lab.errors import LabError
from router.lab.traces.columns import (
    REQUIRED,
    count_required,
    find_columns,
    simplify,
    unit_of_name,
    unit_of_word,
)
from router.lab.traces.errors import BadLine, quote

_NOT_TEXT = {
    b"PK\x03\x04": "a zip file or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"version https://git-lfs": "a Git LFS pointer, without the data",
}
_HEADER_WITHIN_LINES = 50
# A log may keep each prompt in a cell, and the csv module stops at 128 KiB by default.
_MAX_CELL_CHARS = 64 << 20
_DELIMITERS = ",;\t| "
_SUMMARY_WORDS = {"total", "totals", "grandtotal", "sum", "average", "mean"}
_COMMENTS = ("#", "//", "```")
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]|(?:#|//|```).*)*")


class Record(NamedTuple):
    line: int
    names: tuple[str, ...]
    cells: Sequence[Any]


@contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    """Reads once from start to end, so that a pipe will do."""
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek()[:2] == b"\x1f\x8b" else file
            start = raw.peek(64)
            for magic, what in _NOT_TEXT.items():
                if start.startswith(magic):
                    raise LabError(f"it is {what}. Give CSV or JSON Lines, plain or gzipped.")
            wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            if b"\0\0\0" in start[:64]:
                raise LabError("it is not text. Give CSV or JSON Lines, plain or gzipped.")
            # What is read is ASCII, so text in another encoding can only spoil unused columns.
            text = io.TextIOWrapper(raw, encoding="utf-16" if wide else "utf-8", errors="replace")
            yield (line.lstrip("\ufeff").replace("\0", "") for line in text)
    except (OSError, EOFError, zlib.error) as error:
        raise LabError(f"cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def is_filler(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(_COMMENTS)


def json_records(lines: Iterator[str], chosen: Mapping[str, str]) -> Iterator[Record]:
    """JSON Lines, an array, indented objects one after another, or one object around an array."""
    for line, value in json_values(lines):
        if not isinstance(value, dict):
            raise BadLine(line, f"{quote(value)} is not a JSON object.")
        record = _flatten(line, value)
        lists = [
            cell
            for cell in record.cells
            if isinstance(cell, list) and cell and isinstance(cell[0], dict)
            if count_required(_flatten(line, cell[0]).names, chosen) == 3
        ]
        if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):
            yield from (_flatten(line, item) for item in lists[0])
        else:
            yield record


def json_values(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, start=1):
        if is_filler(line):
            continue
        try:
            value = msgspec.json.decode(line.strip().removesuffix(","), type=dict)
        except (msgspec.DecodeError, RecursionError):
            yield from _scan_json(line + "".join(lines), number)
            return
        yield number, value


def _scan_json(text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Slower, but it lets a value span lines, and it says where one goes wrong."""
    decoder, line, start, end = json.JSONDecoder(), first_line, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {first_line + error.lineno - 1}, column {error.colno}"
            raise BadLine(line, f"this is not valid JSON: {error.msg} ({where}).") from None
        except (ValueError, RecursionError):
            raise BadLine(line, "this JSON is too deep, or holds too long a number.") from None
        yield line, value
    if text.lstrip().startswith("[") and "]" not in text[end:]:
        raise BadLine(line, "the JSON array does not end. Was the file cut short?")


def _flatten(line: int, value: dict[str, Any]) -> Record:
    flat = {}
    pending = [("", value)]
    for prefix, fields in pending:
        for key, cell in fields.items():
            if isinstance(cell, dict):
                pending.append((f"{prefix}{key}.", cell))
            else:
                flat[prefix + key] = cell
    return Record(line, tuple(flat), list(flat.values()))


class DelimitedFile:
    """Delimited text. Titles above the header, a row of units and totals are passed over."""

    def __init__(self, lines: Iterator[str], chosen: Mapping[str, str]) -> None:
        csv.field_size_limit(_MAX_CELL_CHARS)
        head = list(islice(lines, _HEADER_WITHIN_LINES))
        index, self.delimiter, header = _find_header(head, chosen)
        self._header = index + 1, tuple(name.strip() for name in header)
        self._lines = chain(head[index + 1 :], lines)
        self._chosen = chosen

    def records(self) -> Iterator[Record]:
        line, header = self._header
        names, first_line = header, line
        time = find_columns(line, names, self._chosen)["time"]
        reader = csv.reader(
            self._lines, delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        try:
            for row in reader:
                # A quoted cell may span lines: a row is known by its first.
                number, line = line + 1, first_line + reader.line_num
                cells = [cell.strip() for cell in row] + [""] * (len(names) - len(row))
                # A spreadsheet's `#REF!` begins like a comment, but its row has counts.
                if cells[0].startswith(_COMMENTS) and not any(map(str.isdigit, cells)):
                    continue
                if not cells[time][:1].isdigit():
                    if _is_decoration(cells) or tuple(cells[: len(header)]) == header:
                        continue
                    if number == first_line + 1 and not re.search(r"\d", "".join(cells)):
                        names = tuple(map(_with_unit, names, cells))
                        continue
                if any(cells[len(names) :]):
                    raise BadLine(
                        number,
                        f"it has {len(row)} cells, but the header has {len(names)}. "
                        f"Put quotes around any cell that holds {self.delimiter!r}.",
                    )
                yield Record(number, names, cells)
        except csv.Error as error:
            raise BadLine(line + 1, f"{error}. Is a quote left open?") from None


def _find_header(head: Sequence[str], chosen: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The line's index, the delimiter and the names that give the most required columns."""
    splits = []
    for index, line in enumerate(head):
        for delimiter in _DELIMITERS if line.strip() else "":
            names = _split(line, delimiter)
            # Look no further than need be: the rows below may hold whole prompts.
            if (found := count_required(names, chosen)) == len(REQUIRED):
                return index, delimiter, names
            splits.append((found, (index, delimiter, names)))
    return max(splits, key=lambda split: split[0])[1]


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _is_decoration(cells: Sequence[str]) -> bool:
    """An empty row, a rule or a row of totals."""
    return not "".join(cells).strip("-:= ") or any(
        simplify(cell) in _SUMMARY_WORDS for cell in cells
    )


def _with_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit_of_word(unit) and not unit_of_name(name) else name
