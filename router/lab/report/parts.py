"""What a report is made of. Every string is plain text: each renderer does its own escaping."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NO_VALUE = "-"
_NUMBER = re.compile(r"[-+<>~]?\s?\$?\d[\d,.]*\s?(%|[a-zµ/]{1,5})?")


@dataclass(frozen=True, slots=True)
class Conclusion:
    """The verdict in plain words, with which a report opens. The tone only colours it."""

    text: str
    tone: Literal["good", "mixed", "bad"]


@dataclass(frozen=True, slots=True)
class Stat:
    """A headline figure."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    # Indexes of the rows to pick out.
    highlight: Collection[int] = ()
    html_only: bool = False

    def is_numeric(self, column: int) -> bool:
        """Whether the column should be aligned to the right."""
        cells = [row[column] for row in self.rows if row[column] not in ("", NO_VALUE)]
        return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= len(cells)


@dataclass(frozen=True, slots=True)
class Plot:
    """`draw` is called only for the HTML page. Labelled series get a legend."""

    title: str
    draw: "Callable[[Axes], object]"
    note: str = ""
    wide: bool = False


@dataclass(frozen=True, slots=True)
class Text:
    title: str
    body: str
    # Keep the lines as they are, in a fixed-width face.
    code: bool = False
    html_only: bool = False


Section = Table | Plot | Text


@dataclass(slots=True)
class LabReport:
    command: str
    verdict: Conclusion
    title: str
    subtitle: str = ""
    stats: Sequence[Stat] = ()
    warnings: Sequence[str] = ()
    sections: Sequence[Section] = ()
    # What `--json` prints, after `version`, `command` and `verdict`. Dataclasses are fine.
    data: Mapping[str, Any] = field(default_factory=dict)
    # Of that JSON. Raise it when a field is removed or changes its meaning.
    version: int = 1


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NO_VALUE
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.09995 else 0}f} ms"
    return f"{seconds:,.{2 if seconds < 10 else 1}f} s"


def percent(share: float | None, target: float = 1.0) -> str:
    """A share that is short of its target, or of the whole, never rounds up to it."""
    if share is None:
        return NO_VALUE
    if round(share, 9) < target <= round(share, 3):
        share = math.floor(1000 * share) / 1000
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def usd(dollars: float | None) -> str:
    """Whole dollars from 1,000, cents from 1, and three significant digits below that."""
    if dollars is None:
        return NO_VALUE
    size = abs(dollars)
    places = 0 if size == 0 or size >= 1000 else max(2, 2 - math.floor(math.log10(size)))
    return f"{'-' if dollars < 0 else ''}${size:,.{min(places, 8)}f}"
