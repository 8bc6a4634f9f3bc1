"""LiteLLM's spend logs and standard logging payloads, as each is exported."""

import csv
import io
import json
from datetime import UTC, datetime

import pytest

from router.lab.errors import LabError
from router.lab.traces import load_trace

START_S = 1_798_000_000
TIMES = ("startTime", "completionStartTime", "endTime")


def payload(at_s, ttft_s=0.25, latency_s=1.0, **fields):
    start_s = START_S + at_s
    return {
        "id": f"chatcmpl-{at_s}",
        "call_type": "acompletion",
        "status": "success",
        "stream": ttft_s < latency_s or None,
        "cache_hit": None,
        "response_cost": 0.002,
        "prompt_tokens": 1200,
        "completion_tokens": 80,
        **dict(zip(TIMES, (start_s, start_s + ttft_s, start_s + latency_s), strict=True)),
        "model": "openai/gpt-oss-120b",
        "model_group": "chat",
        "custom_llm_provider": "groq",
        "api_base": "https://user:SECRET@api.example.com/v1",
        "metadata": {"user_api_key_hash": "SECRET", "usage_object": {"prompt_tokens": 1}},
        "messages": [{"role": "user", "content": "SECRET"}],
        **fields,
    }


def spend_row(call):
    row = {key: value for key, value in call.items() if key != "stream"}
    row["request_id"], row["spend"] = row.pop("id"), row.pop("response_cost")
    times = {key: datetime.fromtimestamp(call[key], UTC).isoformat(" ") for key in TIMES}
    return row | times | {"cache_hit": str(call["cache_hit"]), "api_key": "SECRET"}


def json_lines(calls):
    return "".join(json.dumps(call) + "\n" for call in calls)


def as_csv(calls, delimiter=",", decimal="."):
    rows = [spend_row(call) for call in calls]
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(row | {"spend": str(row["spend"]).replace(".", decimal)} for row in rows)
    return text.getvalue()


CALLS = [
    payload(2, 1.5, 1.5, response_cost=5e-05, messages="SECRET, " * 20_000),
    payload(0),
    payload(0),
    payload(3, status="failure", completion_tokens=0),
    payload(4, cache_hit=True),
    payload(5, call_type="aembedding"),
]
EXPORTS = {
    "payloads as JSON lines": json_lines,
    "payloads as an array": json.dumps,
    "a page of spend logs": lambda calls: json.dumps({"data": [*map(spend_row, calls)]}, indent=1),
    "spend logs as CSV": as_csv,
    "spend logs from a spreadsheet": lambda calls: as_csv(calls, ";", ","),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_gives_the_same_requests(tmp_path, export):
    path = tmp_path / "log"
    path.write_text(EXPORTS[export](CALLS))
    workload, warnings = load_trace(path)
    assert [
        (it.at_s, it.input_tokens, it.streamed, it.logged.cost_usd, it.logged.latency_s)
        for it in workload
    ] == [(0, 1200, True, 0.002, 1.0), (2, 1200, False, 5e-05, 1.5)]
    assert warnings == [
        "log: Left out 1 repeated row, 1 failed request, 1 response cache hit, "
        "1 embedding or other non-chat call."
    ]
    assert "SECRET" not in repr(workload)


@pytest.mark.parametrize("field", ["response_cost", "prompt_tokens", "endTime"])
def test_a_bad_value_is_named_by_its_line_or_left_out(tmp_path, field):
    path = tmp_path / "log"
    path.write_text(json_lines([payload(0), payload(1, **{field: "much"})]))
    with pytest.raises(LabError, match=r"line 2: .* holds 'much'"):
        load_trace(path)
    assert load_trace(path, hints=["bad_rows=skip"])[1] == ["log: Left out 1 bad row."]


def test_calls_with_no_id_are_not_repeats_for_starting_together(tmp_path):
    path = tmp_path / "log"
    path.write_text(json.dumps([payload(0, id=None)] * 2))
    workload, warnings = load_trace(path)
    assert (len(workload), warnings) == (2, [])
