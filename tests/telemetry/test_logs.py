import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from router.lab.traces import read_trace
from router.telemetry.line_writer import LineWriter
from tests.support.gateway import eventually, gateway_process
from tests.support.scripted import Scripted

PROMPT = [{"role": "user", "content": "a private prompt"}]
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


async def logged(home, **telemetry):
    """All that a gateway prints for two answers, a failure and a wrong key."""
    async with Scripted() as up:
        config = {
            "backends": {"paid": up.config(api_key="private-1", price={"input": 1, "output": 2})},
            "models": {"chat": {"backends": ["paid"]}},
            "keys": {"web": {"key": "private-2", "team": "search"}},
            "retries": {"max_attempts": 1},
            "telemetry": telemetry,
        }
        (home / "router.yaml").write_text(yaml.safe_dump(config))
        async with gateway_process(home, "serve", "--config", "router.yaml") as served:
            served.http.headers["authorization"] = "Bearer private-2"
            headers = {"x-request-id": "one", "traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
            await served.chat(headers, model="chat:batch", messages=PROMPT, stream=True)
            await served.chat({"x-latency-budget-ms": "60000"}, messages=PROMPT)
            up.script = lambda call: call.reply({"error": {"message": "a private prompt"}}, 500)
            await served.chat(messages=PROMPT)
            await served.chat({"authorization": "Bearer private-3"})
    assert "private" not in "".join(served.output)
    return served.output


async def test_each_request_has_one_json_line_that_can_be_replayed(tmp_path):
    output = await logged(tmp_path)
    lines = [json.loads(line) for line in output if line.startswith("{")]
    first, second, failed, refused = (line for line in lines if line["event"] != "message")

    expected = {
        "event": "request",
        "version": 1,
        "request_id": "one",
        "trace_id": TRACE_ID,
        "key": "web",
        "team": "search",
        "backend": "paid",
        "verdicts": {"paid": "chosen"},
        "result": "met",
        "input_tokens": 10,
        "output_tokens": 3,
        "cost_usd": 16e-6,
    }
    assert {name: first[name] for name in expected} == expected
    assert 0 < first["attempts"][0]["sent_ms"] < first["ttft_ms"] <= first["latency_ms"]
    assert second["ttft_ms"] is None
    assert (failed["result"], failed["attempts"][0]["status"]) == ("missed", "failed")
    assert (refused["event"], refused["error_code"]) == ("refused", "invalid_api_key")
    assert refused["team"] is None

    (tmp_path / "gateway.log").write_text("".join(output))
    workload = read_trace(tmp_path / "gateway.log")
    assert [(it.budget.latency_s, it.streamed, it.output_tokens) for it in workload] == [
        (120, True, 3),
        (60, False, 3),
        (None, False, 3),
    ]

    page = (Path(__file__).parents[2] / "docs/observability.md").read_text()
    assert {*first, *first["budget"], *first["attempts"][0]} <= set(re.findall(r"`(\w+)`", page))


async def test_the_text_format_reads_as_a_sentence(tmp_path):
    text = "".join(await logged(tmp_path, log_format="text"))

    assert re.search(
        r"^[\d:]{8} met +chat:batch -> paid \(\w+\)  team search  first \d+ ms  total \d+ ms  "
        r"10\+3 tokens  \$0.000016  one$",
        text,
        re.MULTILINE,
    )
    assert re.search(r"missed .* 502 \w+", text)
    assert re.search(r"refused +401 invalid_api_key", text)


def test_a_message_cannot_forge_a_line_or_quote_an_exception():
    program = """
import logging
from router.config.schema import TelemetryConfig
from router.telemetry import logs

for log_format in ("json", "text"):
    logs.set_up_logging(TelemetryConfig(log_format=log_format))
    try:
        raise ValueError("private".upper())
    except ValueError:
        logging.getLogger("backends").exception("said %s", "\\x1b[2J\\ud800\\n12:00:00 met")
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    as_json, first, *rest = output.splitlines()

    assert json.loads(as_json)["message"].endswith("ValueError")
    assert "error" in first
    assert all(line.startswith("    ") for line in rest)
    assert "\x1b" not in output
    assert "PRIVATE" not in output


async def test_a_reader_that_stalls_loses_whole_lines_and_blocks_nobody():
    read_end, write_end = os.pipe()
    writer, lines = LineWriter(write_end), 60_000
    for number in range(lines):
        writer.write(b"%099d\n" % number)

    with os.fdopen(read_end, "rb") as pipe:
        reading = asyncio.create_task(asyncio.to_thread(pipe.readlines))
        await asyncio.to_thread(writer.close, 60)
        os.close(write_end)
        numbers = list(map(int, await reading))

    assert writer.dropped == lines - len(numbers) > 0
    assert numbers == sorted(set(numbers))


async def test_a_closed_pipe_only_counts_the_loss():
    read_end, write_end = os.pipe()
    os.close(read_end)
    writer = LineWriter(write_end)
    writer.write(b"lost\n")

    await eventually(lambda: writer.dropped == 1)
    writer.close()
    os.close(write_end)
