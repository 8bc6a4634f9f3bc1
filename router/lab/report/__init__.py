"""One description of a result, shown three ways: on a terminal, as JSON and as an HTML page."""

from router.lab.report.output import ReportOutput
from router.lab.report.parts import (
    Conclusion,
    LabReport,
    Plot,
    Stat,
    Table,
    Text,
    duration,
    percent,
    usd,
)
from router.lab.report.plots import COLORS, MUTED
from router.lab.report.terminal import Progress

__all__ = [
    "COLORS",
    "MUTED",
    "Conclusion",
    "LabReport",
    "Plot",
    "Progress",
    "ReportOutput",
    "Stat",
    "Table",
    "Text",
    "duration",
    "percent",
    "usd",
]
