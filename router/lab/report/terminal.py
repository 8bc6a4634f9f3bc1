"""Reports and progress on a terminal. Text is never read as Rich markup or as escape codes."""

import io
import re
import time
from typing import Self

import rich.progress
import rich.table
import rich.text
from rich import box
from rich.console import Console

from router.lab.report.parts import LabReport, Plot, Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_INTERVAL_S = 10.0
_MAX_WHOLE_CHARS = 16
_TONE_STYLES = {"good": "bold green", "mixed": "bold yellow", "bad": "bold red"}


def plain(text: str, style: str = "") -> rich.text.Text:
    return rich.text.Text(_CONTROL.sub("\N{REPLACEMENT CHARACTER}", text), style)


def open_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False)
    if isinstance(console.file, io.TextIOWrapper):
        # A name that the locale cannot spell must not cost the results of a long run.
        console.file.reconfigure(errors="backslashreplace")
    if not console.is_terminal:
        # A pipe has no width, and Rich's guess of 80 would fold the tables.
        console.width = 160
    return console


def print_report(report: LabReport, console: Console) -> None:
    console.print(plain(report.verdict.text, _TONE_STYLES[report.verdict.tone]), end="\n\n")
    console.print(plain(report.title, "bold"))
    if report.subtitle:
        console.print(plain(report.subtitle, "dim"))
    if report.stats:
        grid = rich.table.Table.grid(padding=(0, 2))
        for stat in report.stats:
            grid.add_row(plain(stat.label), plain(stat.value, "bold"), plain(stat.detail, "dim"))
        console.print("", grid)
    for section in report.sections:
        if isinstance(section, Plot) or section.html_only:
            continue
        console.print()
        console.print(plain(section.title, "bold"))
        if isinstance(section, Table):
            console.print(_table(section), crop=False)
            if section.note:
                console.print(plain(section.note, "dim"))
        else:
            console.print(plain(section.body), soft_wrap=section.code)


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False, header_style=""
    )
    for index, name in enumerate(table.columns):
        # On a narrow terminal headings and sentences wrap, but figures and words stay whole.
        cells = [row[index] for row in table.rows]
        numeric = table.is_numeric(index)
        parts = [*name.split(), *(cells if numeric else " ".join(cells).split())]
        drawn.add_column(
            plain(name),
            justify="right" if numeric else "left",
            overflow="fold",
            min_width=min(max(map(len, parts), default=0), _MAX_WHOLE_CHARS),
        )
    for index, row in enumerate(table.rows):
        drawn.add_row(*map(plain, row), style="bold green" if index in table.highlight else "")
    return drawn


class Progress:
    """A bar on standard error. Where that is not a terminal, a line every ten seconds."""

    def __init__(self, label: str, total: float) -> None:
        self._label = label
        self._console = open_console(stderr=True)
        self._logged_at = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(label, total=total, status="")

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def advance(self, steps: float = 1, status: str = "") -> None:
        self.update(self._bar.tasks[0].completed + steps, status)

    def update(self, done: float, status: str = "", *, total: float | None = None) -> None:
        self._bar.update(self._task, completed=done, total=total, status=status)
        if not self._console.is_terminal and time.monotonic() - self._logged_at >= _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            share = self._bar.tasks[0].percentage
            self._console.print(plain(f"{self._label} {share:.0f}% {status}".rstrip()))
