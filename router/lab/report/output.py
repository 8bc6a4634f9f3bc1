"""Where a report goes. Standard output carries the result and nothing else."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import msgspec

from router.config.errors import needs_extra
from router.lab.errors import LabError
from router.lab.report.page import render_html
from router.lab.report.parts import LabReport
from router.lab.report.terminal import open_console, plain, print_report


class ReportOutput:
    """Make this before a long run: it refuses at once a page that could not be written after."""

    def __init__(self, as_json: bool = False, out: Path | None = None) -> None:
        self._as_json = as_json
        self._out = out
        self._can_plot = importlib.util.find_spec("matplotlib") is not None
        if out is None:
            return
        if out.suffix.lower() not in (".html", ".htm"):
            raise LabError(
                f"--out writes an HTML page, so name it REPORT.html, not {out}. "
                "For JSON, use --json > FILE."
            )
        check_writable(out)
        if not self._can_plot:
            _warn(
                f"{out} will have its tables but no plots, as matplotlib is not installed. After "
                "make run, add it with .venv/bin/pip install matplotlib. Any other install "
                f"{needs_extra('lab')}."
            )

    def emit(self, report: LabReport) -> None:
        try:
            self._print(report)
        finally:
            # A pipe that closes early, as in `| head`, must not lose a long run's page.
            self._write_page(report)

    def _print(self, report: LabReport) -> None:
        if self._as_json:
            document = {"version": report.version, "command": report.command}
            document |= {"verdict": report.verdict.text, **report.data}
            document.setdefault("warnings", report.warnings)
            sys.stdout.flush()
            sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
            sys.stdout.flush()
        else:
            print_report(report, open_console())
        for warning in report.warnings:
            _warn(warning)

    def _write_page(self, report: LabReport) -> None:
        if self._out is None:
            return
        page = render_html(report, with_plots=self._can_plot)
        try:
            self._out.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise LabError(f"Cannot write {self._out}: {error.strerror}.") from None
        open_console(stderr=True).print(plain(f"Wrote {self._out}"), soft_wrap=True)


def _warn(text: str) -> None:
    open_console(stderr=True).print(plain(f"Warning: {text}", "yellow"), soft_wrap=True)


def check_writable(path: Path) -> None:
    """Fail now if `path` could not be written later. It is left as it was."""
    try:
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except FileNotFoundError:
        raise LabError(f"Cannot write {path}: there is no folder {path.parent}.") from None
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}.") from None
