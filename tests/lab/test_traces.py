import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.lab.errors import LabError
from router.lab.traces import load_trace
from router.policy.budget import BUILT_IN_CLASSES, Budget

HEADER = "time_s,input_tokens,output_tokens\n"
EXPECTED = [(0, 1200, 80), (1.5, 30, 7)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def load(content, *hints, first=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_trace(path, hints=hints, first=first)

    return load


def shape(workload):
    return [(it.at_s, it.input_tokens, it.output_tokens) for it in workload]


def timed(first, second, column="timestamp"):
    return f'{column},input_tokens,output_tokens\n"{first}",1200,80\n"{second}",30,7\n'


PLAIN = HEADER + "0,1200,80\n1.5,30,7\n"
OBJECTS = [
    {"arrival_ms": 500, "usage": {"prompt_tokens": 1200, "completion_tokens": 80}},
    {"usage": {"completion_tokens": "7", "prompt_tokens": 30.0}, "arrival_ms": 2000, "note": "x"},
]
SAME = {
    "plain": PLAIN,
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2023-11-16 18:15:46.6805900,1200,80\r\n2023-11-16 18:15:48.1805900,30,7",
    "mooncake": '{"timestamp": 0, "input_length": 1200, "output_length": 80, "hash_ids": [0,1,2]}\n'
    '{"timestamp": 1500, "input_length": 30, "output_length": 7, "hash_ids": [3]}\n',
    "gzip": gzip.compress(PLAIN.encode()),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "latin-1": "by,time_s,input_tokens,output_tokens\nZoë,0,1200,80\n,1.5,30,7".encode("latin-1"),
    "old mac": PLAIN.replace("\n", "\r"),
    "german excel": "sep=;\nTime (s);Input tokens;Output tokens;\n0;1.200;80;\n1,5;30;7;\n;;;\n",
    "report": f'Usage, March\n\n{HEADER}s,tokens,tokens\n0,"1,200",80\n,,\n1.5,30,7\nTotal,1230,87',
    "units row": "time,input_tokens,output_tokens\nms,,\n0,1200,80\n1500,30,7\n",
    "units in cells": timed("0 ms", "1.5 s"),
    "markdown": "```\n| t_s | isl | osl |\n|---|---|---|\n| 0 | 1200 | 80 |\n| 1.5 | 30 | 7 |\n```",
    "two files joined": f"{HEADER}0,1200,80\n# the second\n{HEADER}1.5,30,7\n",
    "newest first": HEADER + "11.5,30,7\n10,1.2e3,80\n",
    "date and time apart": "Date,Time,isl,osl\n2024-01-01,23:59:59,1200,80\n"
    "2024-01-02,00:00:00.5,30,7\n",
    "arrival before other times": "timestamp,request_time,arrival_s,isl,osl\n9,3,0,1200,80\n"
    "4,1,1.5,30,7\n",
    "unix seconds": timed(1700000000, 1700000001.5),
    "unix milliseconds": timed(1700000000000, 1700000001500),
    "unix nanoseconds": timed(1700000000000000000, 1700000001500000000),
    "zones": timed("2024-03-10T12:00:00Z", "2024-03-10 17:30:01.5 +0530"),
    "month first": timed("12/31/2024 11:59:59 PM", "1/1/2025 12:00:00.5 AM"),
    "day first": timed("31.12.2024 23:59:59", "01.01.2025 00:00:00,5"),
    "either order on one day": timed("03/04/2024 10:00:00", "03/04/2024 10:00:01.5"),
    "month names": timed("Mar 4, 2024, 10:00:00 UTC", "04/Mar/2024:11:00:01.5 +0100"),
    "clock past midnight": timed("23:59:59", "0:00:00.5"),
    "json lines": "// exported\n" + "\n\n".join(map(json.dumps, OBJECTS)),
    "json array": json.dumps(OBJECTS, indent=2),
    "indented objects": "\n".join(json.dumps(it, indent=2) for it in OBJECTS),
    "wrapped array": json.dumps({"requests": OBJECTS}),
}


@pytest.mark.parametrize("name", SAME)
def test_a_trace_reads_alike_however_it_was_saved(load, name):
    workload, warnings = load(SAME[name])
    assert shape(workload) == EXPECTED
    assert warnings == []


@pytest.mark.parametrize(
    ("content", "message", "hint"),
    [
        (timed(0, 1500), "line 3: the time '1500' could be in seconds or in milli", "unit=ms"),
        (timed(45355.5, 45355.5 + 1.5 / 86400), "line 3.*a spreadsheet's date", "unit=days"),
        (
            timed("01/02/2024 23:59:59", "02/02/2024 00:00:00.5"),
            "line 3.*its day or its month first",
            "dates=dmy",
        ),
        ("t_s;isl;osl\n0;1200;80\n1.500;30;7\n", "line 3.*fraction or", "decimal=point"),
        (
            "t_s,input_length,prompt_tokens,osl\n0,4800,1200,80\n1.5,120,30,7\n",
            "line 1: 'input_length' and 'prompt_tokens' could each be",
            "input=prompt_tokens",
        ),
        (PLAIN.replace("time_s", "wann_s"), "line 1: there is no time column", "time=wann_s"),
        (PLAIN + "2,,5\n", "line 4: 'input_tokens' is empty", "bad_rows=skip"),
    ],
)
def test_an_unclear_trace_names_the_line_and_the_hint_that_settles_it(load, content, message, hint):
    with pytest.raises(LabError, match=message) as caught:
        load(content)
    assert f"--trace-hint {hint.partition('=')[0]}=" in str(caught.value)
    assert shape(load(content, hint)[0]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (HEADER, "no request"),
        (bytes(100), "not text"),
        (b"PK\x03\x04...", "Excel"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "cannot read it"),
        (PLAIN + "2,1,200,5\n", "line 4: it has 4 cells"),
        (PLAIN + "2,-5,5\n", "line 4: 'input_tokens' holds '-5'"),
        (PLAIN + "2,1.234,5\n", "line 4: 'input_tokens' holds '1.234'"),
        (PLAIN + "#REF!,5,5\n", "line 4: 'time_s' holds '#REF!'"),
        (PLAIN + '2,5,"5\n3,5,5\n', "line 4.*quote"),
        (timed("15:46.7", "15:50.9"), "line 2: 'timestamp' holds '15:46.7'"),
        (timed(0, 1700000000), "line 2: the time '0' is not a Unix time"),
        (timed("2024-03-10 12:00:00Z", "2024-03-10 12:00:01"), "line 3.*no zone"),
        (json.dumps(OBJECTS[0]) + '\n{"arrival_ms": 3, "us', "line 2: this is not valid JSON"),
        (json.dumps(OBJECTS)[:-1], "does not end"),
        ("t_s,isl,osl,ttft_budget\n0,5,5,600\n", "line 2: 'ttft_budget'.*_ms or _s"),
    ],
)
def test_a_bad_trace_names_the_cause(load, content, message):
    with pytest.raises(LabError, match=message):
        load(content)


def test_a_missing_file_and_a_bad_hint_are_named(load, tmp_path):
    with pytest.raises(LabError, match=r"nowhere\.csv: cannot read it: No such file"):
        load_trace(tmp_path / "nowhere.csv")
    with pytest.raises(LabError, match="unit=weeks is none of"):
        load(PLAIN, "unit=weeks")


def test_an_assumed_unit_is_said(load):
    workload, [warning] = load(timed(0, 1.5))
    assert shape(workload) == EXPECTED
    assert "read as s, so it lasts 1.5 s" in warning


def test_burstgpt_is_in_seconds_and_its_failed_requests_are_left_out(load):
    workload, [warning] = load(
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "10,ChatGPT,500,20,520,Conversation log\n50,GPT-4,9,0,9,API log\n"
        "130,GPT-4,400,200,600,API log\n"
    )
    assert shape(workload) == [(0, 500, 20), (120, 400, 200)]
    assert "line 3" in warning


def test_budgets_and_streaming_are_read_but_a_measured_time_is_no_budget(load):
    content = (
        "t_s,isl,osl,class,stream,ttft_budget_ms,latency_ms\n"
        "0,5,5,Voice,TRUE,300,9\n1,5,5,batch,no,,9\n2,5,5,,,250,9\n3,5,5,gold,1,,9\n"
    )
    workload, [unknown, measured] = load(content)
    assert [arrival.budget for arrival in workload] == [
        Budget("voice", ttft_s=0.3, tpot_s=0.05),
        BUILT_IN_CLASSES["batch"],
        Budget("custom", ttft_s=0.25),
        None,
    ]
    assert [arrival.streamed for arrival in workload] == [True, False, True, True]
    assert "'gold' at line 5" in unknown
    assert "--trace-hint latency=latency_ms" in measured
    assert load(content, "latency=latency_ms")[0][3].budget == Budget("custom", latency_s=0.009)


def hashed(*prompts):
    return "\n".join(
        json.dumps({"timestamp": 0, "input_length": tokens, "output_length": 1, "hash_ids": ids})
        for tokens, ids in prompts
    )


def test_only_whole_blocks_after_the_same_beginning_are_shared(load):
    workload, _ = load(hashed((1100, [7, 8, 9]), (1024, [7, 5]), (1024, [6, 8])))
    assert [arrival.prefix_blocks for arrival in workload] == [(0, 1), (0, 2), (3, 4)]


def test_smaller_blocks_are_gathered(load):
    ids = list(range(64))
    workload, [warning] = load(hashed((1024, ids), (1024, [*ids[:63], 99])))
    assert [arrival.prefix_blocks for arrival in workload] == [(0, 1), (0, 2)]
    assert "cover 16 tokens" in warning


def test_first_stops_reading_a_file_in_order_but_not_one_in_reverse(load):
    rows = [f"{second},{second + 1},1\n" for second in range(6000)]
    earliest = [(0, 1, 1), (1, 2, 1)]
    assert shape(load(HEADER + "".join(rows) + "never,read", first=2)[0]) == earliest
    assert shape(load(HEADER + "".join(reversed(rows)), first=2)[0]) == earliest


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([it for it in SAME.values() if isinstance(it, str)]), st.data())
def test_a_damaged_trace_is_read_or_refused_but_never_crashes(load, content, data):
    start = data.draw(st.integers(0, len(content)))
    end = start + data.draw(st.integers(0, 6))
    noise = data.draw(st.text('019²٣.,;:-+e"{}[]\n\0 xT/', max_size=6))
    try:
        workload, _ = load(content[:start] + noise + content[end:])
    except LabError as error:
        assert "trace" in str(error)
    else:
        assert workload[0].at_s == 0
        assert all(arrival.input_tokens > 0 < arrival.output_tokens for arrival in workload)


def mooncake_names(*times, **fields):
    rows = ({"timestamp": at, "input_length": 30, "output_length": 7, **fields} for at in times)
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("times", "fields"),
    [
        ((0.0, 61.114, 62.5), {}),
        ((0.0, 61.114, 62.5), {"hash_ids": [1]}),
    ],
)
def test_seconds_under_mooncakes_names_are_not_taken_for_milliseconds(load, times, fields):
    with pytest.raises(LabError, match="could be in seconds or in milliseconds"):
        load(mooncake_names(*times, **fields))
    workload, _ = load(mooncake_names(*times, **fields), "unit=s")
    assert tuple(it.at_s for it in workload) == times


def test_bailian_is_in_seconds(load):
    fields = {"chat_id": 1, "parent_chat_id": -1, "type": "text", "turn": 1, "hash_ids": [1]}
    workload, warnings = load(mooncake_names(0.0, 61.114, 62.5, **fields))
    assert ([it.at_s for it in workload], warnings) == ([0, 61.114, 62.5], [])


BAILIAN = {"chat_id": 1, "parent_chat_id": -1, "hash_ids": [1]}


def test_unix_milliseconds_under_bailians_names_are_not_taken_for_seconds(load):
    times = [1_700_000_000_000 + ms for ms in (0, 61_114, 62_500)]
    workload, _ = load(mooncake_names(*times, **BAILIAN))
    assert [it.at_s for it in workload] == [0, 61.114, 62.5]


@pytest.mark.parametrize(
    ("times", "fields"),
    [
        ((0, 61_114, 62_500), BAILIAN),
        ((0, 61_114, 62_500), {"chat_id": 1, "parent_chat_id": -1}),
        ((0, 1, 3), BAILIAN),
        ((0, 61, 62), {"hash_ids": [1]}),
        ((0.0, 61.0, 62.0), {"hash_ids": [1]}),
        (range(0, 2000, 5), {"hash_ids": [1]}),
    ],
)
def test_whole_times_that_could_be_seconds_are_milliseconds_with_a_warning(load, times, fields):
    workload, [warning] = load(mooncake_names(*times, **fields))
    assert [it.at_s for it in workload] == [at / 1000 for at in times]
    assert "read as ms" in warning


@pytest.mark.parametrize(
    ("name", "shown"),
    [("Tell me a secret. " * 9, 30), ("k" * 200_000, 200)],
    ids=["prompt", "huge"],
)
def test_an_error_cuts_a_name_that_is_a_prompt_or_is_huge(load, name, shown):
    with pytest.raises(LabError, match="there is no input column") as caught:
        load(json.dumps({"time_s": 0, name: 1}))
    assert f"'{name[:shown]}...'" in str(caught.value)


def test_an_error_gives_long_nested_names_whole(load):
    counts = {f"count_{number}": 5 for number in range(30)}
    row = {"time_s": 0, "attributes": {"gen_ai_response_metadata": counts}}
    with pytest.raises(LabError, match="there is no input column") as caught:
        load(json.dumps(row))
    for name in counts:
        assert f"'attributes.gen_ai_response_metadata.{name}'" in str(caught.value)
