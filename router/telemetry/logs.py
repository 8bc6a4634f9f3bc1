"""The log: one line for each request, and the gateway's other messages, on standard output.

A request's line skips the `logging` module, which alone would cost more than all the metrics.
"""

import atexit
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from backends.replies import Json
from router.config.schema import TelemetryConfig
from router.telemetry.line_writer import LineWriter

_VERSION = 1
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_COLORS = {"met": 32, "missed": 31, "error": 31, "rejected": 33, "refused": 33, "warning": 33}
_encode = msgspec.json.Encoder().encode


class _LogHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        # If standard output was closed at start-up, descriptor 1 may now be a socket.
        descriptor = sys.__stdout__.fileno() if sys.__stdout__ else os.open(os.devnull, os.O_WRONLY)
        self.writer = LineWriter(descriptor)
        self.terminal = os.isatty(descriptor)
        self.text = self.terminal
        self._colored = self.terminal and not os.environ.get("NO_COLOR")

    def write(self, event: str, entries: Iterable[Json], level: str = "info") -> None:
        if self.text:
            for fields in entries:
                self.writer.write(self._as_text(event, fields, level).encode(errors="replace"))
            return
        shared = {"time": datetime.now(UTC), "level": level, "event": event, "version": _VERSION}
        head = _encode(shared)[:-1]
        for fields in entries:
            self.writer.write(b"%b,%b\n" % (head, _encode(fields)[1:]))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
            if record.exc_info and record.exc_info[0]:
                # Log only the type and traceback: an exception's message could quote a request.
                kind, _, frames = record.exc_info
                message += f"\n{''.join(traceback.format_tb(frames))}{kind.__name__}"
            message = message.encode(errors="replace").decode()
            fields = {"logger": record.name, "message": message}
            self.write("message", [fields], record.levelname.lower())
        except Exception:
            self.handleError(record)

    def _as_text(self, event: str, fields: Json, level: str) -> str:
        if event == "request":
            word, rest = fields["result"], _request_text(fields)
        elif event == "refused":
            word, rest = event, _refusal_text(fields)
        else:
            word, rest = level, fields["message"].rstrip()
        padded = f"{word:9}"
        if self._colored and word in _COLORS:
            padded = f"\x1b[{_COLORS[word]}m{padded}\x1b[0m"
        rest = _CONTROL.sub("\ufffd", rest).replace("\n", "\n    ")
        return f"{datetime.now():%H:%M:%S} {padded} {rest}\n"


def _refusal_text(fields: Json) -> str:
    names = [f"{name} {fields[name]}" for name in ("key", "model") if fields[name]]
    return "  ".join(["{status} {error_code}".format_map(fields), *names, fields["request_id"]])


def _request_text(fields: Json) -> str:
    parts = [f"{fields['model']}:{fields['budget']['class']}"]
    if fields["backend"]:
        parts[0] += f" -> {fields['backend']} ({fields['reason']})"
    if fields["team"]:
        parts.append(f"team {fields['team']}")
    if fields["operation"] != "chat":
        parts.append(fields["operation"])
    if fields["fallback_from"]:
        parts.append(f"in place of {fields['fallback_from']}")
    if move := fields["moved_from"]:
        parts.append("moved from {endpoint} ({why})".format_map(move))
    if fields["error_code"]:
        parts.append(f"{fields['status']} {fields['error_code']}")
    if fields["ttft_ms"] is not None:
        parts.append(f"first {fields['ttft_ms']:.0f} ms")
    parts.append(f"total {fields['latency_ms']:.0f} ms")
    parts.append(f"{fields['input_tokens']}+{fields['output_tokens']} tokens")
    if fields["cached_tokens"]:
        parts[-1] += f" ({fields['cached_tokens']} cached)"
    if fields["cost_usd"]:
        parts.append(f"${fields['cost_usd']:.6f}")
    return "  ".join([*parts, fields["request_id"]])


_log: _LogHandler | None = None


def set_up_logging(config: TelemetryConfig) -> None:
    """Take over the process's logging. Until this is called, requests are not logged."""
    global _log
    if _log is None:
        _log = _LogHandler()
        logging.getLogger().addHandler(_log)
        logging.captureWarnings(True)
        atexit.register(_log.writer.close)
    configure(config)


def configure(config: TelemetryConfig) -> None:
    if _log is None:
        return
    _log.text = _log.terminal if config.log_format == "auto" else config.log_format == "text"
    level = logging.getLevelNamesMapping()[config.log_level.upper()]
    logging.getLogger().setLevel(max(level, logging.WARNING))
    for package in ("router", "backends"):
        logging.getLogger(package).setLevel(level)


def log_events(event: str, entries: Iterable[Json]) -> None:
    if _log:
        _log.write(event, entries)


def dropped_lines() -> int:
    return _log.writer.dropped if _log else 0
