"""The gateway's own JSON log, among whatever else a terminal, Docker or Kubernetes put there."""

import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

from router.lab.errors import LabError
from router.lab.traces.errors import BadLine
from router.lab.traces.files import json_values
from router.lab.traces.numbers import MAX_TOKENS
from router.lab.words import counted
from router.lab.workload import Arrival, Logged, Workload
from router.policy.budget import BUILT_IN_CLASSES, Budget, OnMiss

_VERSION = 1
# The backslashes are for a line that a log driver has wrapped in a JSON string.
_EVENT = re.compile(r'"event\\?": ?\\?"request\\?"')
_GENERATING = ("chat", "completions")
_OWN_FIELD = "arrived_unix_s"
# How a log begins once a tool such as jq has indented it, or gathered it into an array.
_REFORMATTED = re.compile(r"\{$|\[\s*(\{|$)")
_AS_TEXT = re.compile(r"  total \d+ ms  \d+\+\d+ tokens  ")

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Limit = Annotated[float, msgspec.Meta(gt=0, le=1e15)] | None


class _LoggedBudget(msgspec.Struct, frozen=True):
    name: str = msgspec.field(name="class", default="custom")
    latency_ms: _Limit = None
    ttft_ms: _Limit = None
    tpot_ms: _Limit = None
    max_cost_usd: float | None = None
    target: float = 0.99
    on_miss: OnMiss = "best_effort"

    def as_budget(self) -> Budget:
        return Budget(
            self.name,
            latency_s=self.latency_ms and self.latency_ms / 1000,
            ttft_s=self.ttft_ms and self.ttft_ms / 1000,
            tpot_s=self.tpot_ms and self.tpot_ms / 1000,
            max_cost_usd=self.max_cost_usd,
            target=self.target,
            may_hold=self.name not in BUILT_IN_CLASSES or BUILT_IN_CLASSES[self.name].may_hold,
            on_miss=self.on_miss,
        )


class _Entry(msgspec.Struct):
    arrived_unix_s: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    input_tokens: _Tokens
    output_tokens: _Tokens
    streamed: bool
    budget: _LoggedBudget
    status: int
    model: str = ""
    max_tokens: int | None = None
    operation: str = "chat"
    error_code: str | None = None
    cost_usd: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None

    def as_logged(self) -> Logged:
        ttft_s = self.ttft_ms and self.ttft_ms / 1000
        latency_s = self.latency_ms and self.latency_ms / 1000
        if not self.output_tokens or self.error_code:
            return Logged(self.model, self.cost_usd, ttft_s, math.inf)
        return Logged(self.model, self.cost_usd, ttft_s, latency_s, served_free=self.cost_usd == 0)


class _Envelope(msgspec.Struct):
    version: int = 0
    # Docker's json-file driver, and journald.
    log: str = ""
    message: str = msgspec.field(name="MESSAGE", default="")


def is_gateway_log(head: Sequence[str]) -> bool:
    if any(_OWN_FIELD in line for line in head) and any(map(_EVENT.search, head)):
        return True
    if any(" tokens  " in line and _AS_TEXT.search(line) for line in head):
        raise LabError(
            "it is the gateway's log as text, which has no budgets or exact times. Send the log "
            "to a file or a pipe, or set telemetry.log_format to json."
        )
    return False


def read_gateway_log(lines: Iterator[str], opening: str) -> tuple[Workload, list[str]]:
    numbered: Iterator[tuple[int, str]] = enumerate(lines, start=1)
    if _REFORMATTED.match(opening):
        numbered = ((number, json.dumps(value)) for number, value in json_values(lines))
    entries, damaged, warnings = [], [], []
    for number, line in numbered:
        if _EVENT.search(line):
            try:
                entries.append(_decode(number, line))
            except msgspec.DecodeError as error:
                damaged.append(f"line {number}: {error}")
    if damaged:
        warnings.append(f"Left out {counted(len(damaged), 'damaged line')}, such as {damaged[0]}.")
    if others := sum(it.operation not in _GENERATING for it in entries):
        warnings.append(f"Left out {counted(others, 'request')} for vectors, scores or token ids.")
        entries = [it for it in entries if it.operation in _GENERATING]

    # A request that the gateway turned away for load was demand all the same. A mistake was not.
    demand = [it for it in entries if it.input_tokens and (it.output_tokens or _wanted_answer(it))]
    lengths = [entry.output_tokens for entry in demand if entry.output_tokens]
    if not lengths:
        raise LabError(
            " ".join(["it is the gateway's log, but of no answered request.", *warnings])
        )
    if len(demand) < len(entries):
        warnings.append(f"Left out {counted(len(entries) - len(demand), 'invalid request')}.")
    if len(lengths) < len(demand):
        warnings.append(
            f"{counted(len(demand) - len(lengths), 'request')} got no answer, so each was given "
            "the length of another's."
        )

    rng = random.Random(0)
    budgets = {budget: budget.as_budget() for budget in {entry.budget for entry in demand}}
    return [
        Arrival(
            entry.arrived_unix_s,
            entry.input_tokens,
            entry.output_tokens or min(rng.choice(lengths), entry.max_tokens or MAX_TOKENS),
            streamed=entry.streamed,
            budget=budgets[entry.budget],
            logged=entry.as_logged(),
        )
        for entry in demand
    ], warnings


def _wanted_answer(entry: _Entry) -> bool:
    return not 400 <= entry.status < 499 or entry.status == 429


def _decode(number: int, line: str) -> _Entry:
    text = line[line.find("{") : line.rfind("}") + 1]
    envelope = msgspec.json.decode(text, type=_Envelope, strict=False)
    if wrapped := envelope.log or envelope.message:
        return _decode(number, wrapped)
    if envelope.version > _VERSION:
        raise BadLine(number, f"a log of version {envelope.version} needs a newer latency-router.")
    return msgspec.json.decode(text, type=_Entry, strict=False)
