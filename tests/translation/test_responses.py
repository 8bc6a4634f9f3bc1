"""POST /v1/responses on the wire."""

import asyncio
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai import APIError
from openai.types.responses import Response

from router.api.responses.fields import ResponsesRequest
from router.api.responses.recent import RecentItems
from router.api.responses.request import parse_request
from router.errors import ApiError
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import DONE, MODEL, USAGE, Scripted, call_delta, chat_call, chunk, says
from tests.translation.responses_wire import (
    CLOCK,
    SCHEMA,
    WEATHER,
    either_way,
    events_in,
    post,
    respond,
)

PICTURE = "data:image/png;base64,AAAA"


def types_of(events):
    return [event["type"].removeprefix("response.") for event in events]


def calls_in(response):
    return [
        (item["call_id"], item["name"], item["arguments"])
        for item in response["output"]
        if item["type"] == "function_call"
    ]


async def test_plain_input_sends_nothing_but_the_prompt(served, upstream):
    unused = {"tools": [], "include": [], "parallel_tool_calls": True, "truncation": "auto"}
    empty = {"previous_response_id": None, "background": False, "store": True}
    response = await respond(served, **unused, **empty)

    hello = [{"role": "user", "content": "Hello"}]
    assert upstream.calls[0].body == {"model": MODEL, "messages": hello}
    assert Response.model_validate(response).output_text == "Hi there."
    assert (response["model"], response["status"], response["store"]) == (
        "chat",
        "completed",
        False,
    )


async def test_settings_reach_the_backend_in_chat_form_and_are_repeated(served, upstream):
    place = {"name": "place", "schema": SCHEMA, "strict": True}
    repeated = {
        "instructions": "Be brief.",
        "max_output_tokens": 50,
        "temperature": 0.0,
        "top_p": 0.5,
        "tool_choice": {"type": "function", "name": "weather"},
        "parallel_tool_calls": False,
        "metadata": {"team": "web"},
    }
    response = await respond(
        served,
        tools=[WEATHER],
        text={"format": {"type": "json_schema", **place}},
        reasoning={"effort": "low"},
        top_k=5,
        priority=-1,
        **repeated,
    )

    function = {"name": "weather", "description": "Look", "parameters": SCHEMA}
    assert upstream.calls[0].body == {
        "model": MODEL,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello"},
        ],
        "max_completion_tokens": 50,
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 5,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": place},
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
    }
    assert repeated.items() <= response.items()
    assert response["tools"] == [WEATHER | {"strict": None}]
    assert response["text"]["format"] == {"type": "json_schema", "description": None, **place}


async def test_allowed_tools_offers_only_those(served, upstream):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}
    await respond(served, tools=[WEATHER, CLOCK], tool_choice=choice)

    sent = upstream.calls[0].body
    assert sent["tools"] == [{"type": "function", "function": {"name": "clock"}}]
    assert sent["tool_choice"] == "required"


async def test_items_become_one_chat_message_a_turn(served, upstream):
    def text(words, kind="input_text"):
        return {"type": kind, "text": words}

    image = {"type": "input_image", "image_url": PICTURE, "detail": "auto"}
    await respond(
        served,
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": [text("Use Celsius.")]},
            {"role": "user", "content": [text("Where is this?"), image | {"detail": "low"}]},
            {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]},
            {"type": "message", "role": "assistant", "content": [text("Oslo.", "output_text")]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call", "call_id": "b", "name": "clock", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [text("Snow"), image]},
            {"type": "function_call_output", "call_id": "b", "output": "Noon"},
            {"type": "reasoning", "summary": [text("Cut short.", "summary_text")]},
            {"role": "user", "content": [text("Thanks")]},
        ],
    )

    low = {"type": "image_url", "image_url": {"url": PICTURE, "detail": "low"}}
    calls = [chat_call("a", "weather"), chat_call("b", "clock")]
    assert upstream.calls[0].body["messages"] == [
        {"role": "system", "content": "Be brief.\n\nUse Celsius."},
        {"role": "user", "content": [text("Where is this?", "text"), low]},
        {"role": "assistant", "reasoning": "Hm.", "content": "Oslo.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Snow"},
        {"role": "tool", "tool_call_id": "b", "content": "Noon"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]},
        {"role": "user", "content": "Thanks"},
    ]


@either_way
@pytest.mark.parametrize("by_reference", [False, True], ids=["items", "references"])
async def test_output_sent_back_is_the_message_it_came_from(served, upstream, stream, by_reference):
    calls = [chat_call("a", "weather", '{"city":"Tromsø"}'), chat_call("b", "clock")]
    said = {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": calls}
    upstream.script = says(said)
    items = (await respond(served, stream=stream))["output"]
    if by_reference:
        items = [{"type": "item_reference", "id": item["id"]} for item in items]

    await respond(served, input=[{"role": "user", "content": "Hello"}, *items])
    assert upstream.calls[1].body["messages"][1:] == [said]


async def test_store_false_keeps_nothing_and_only_reasoning_may_go_missing(served, upstream):
    upstream.script = says({"reasoning": "Hm.", "content": "Hi."})
    reasoning, message = (await respond(served, store=False))["output"]
    hello = {"role": "user", "content": "Hello"}

    await respond(served, input=[hello, {"id": reasoning["id"]}])
    assert upstream.calls[1].body["messages"] == [hello]

    error = (await post(served, input=[hello, {"id": message["id"]}])).json()["error"]
    assert (error["code"], error["param"]) == ("item_not_found", "input[1]")
    assert "store: false" in error["message"]


async def test_a_key_cannot_refer_to_another_keys_answer(upstream):
    upstream.script = says({"reasoning": "Hm.", "content": "Hi."})
    keys = {name: {"key": f"{name}-key"} for name in ("web", "ops")}
    web, ops = ({"authorization": f"Bearer {name}-key"} for name in keys)
    async with gateway_for({"gpu": upstream.config()}, keys=keys) as served:
        output = (await respond(served, headers=web))["output"]
        reasoning, message = ({"id": item["id"]} for item in output)

        refused = await post(served, ops, input=[message])
        assert refused.json()["error"]["code"] == "item_not_found"
        said = {"role": "assistant", "content": "Hi."}
        await respond(served, headers=ops, input=[reasoning, said])
        await respond(served, headers=web, input=[reasoning, message])

    sent = [call.body["messages"] for call in upstream.calls[1:]]
    assert sent == [[said], [said | {"reasoning": "Hm."}]]


async def test_with_no_room_for_recent_output_nothing_is_kept(upstream):
    async with gateway_for({"gpu": upstream.config()}, limits={"recent_output_bytes": 0}) as served:
        [message] = (await respond(served))["output"]
        reply = await post(served, input=[{"id": message["id"]}])
    assert reply.json()["error"]["code"] == "item_not_found"


async def test_references_cannot_multiply_an_answer(served):
    [message] = (await respond(served))["output"]
    reply = await post(served, input=2 * [{"id": message["id"]}])
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input[1]")


def test_recent_items_give_up_the_least_used_and_never_outgrow_their_limit():
    recent = RecentItems()
    recent.limit_to(3000)
    for name in "ab":
        recent.keep("web", {"id": name, "text": "x" * 1000})
    recent.recall("web", "a")
    recent.keep("web", {"id": "c", "text": "x" * 1000})
    recent.keep("web", {"id": "d", "text": "x" * 3000})
    assert [name for name in "abcd" if recent.recall("web", name)] == ["a", "c"]

    recent.limit_to(0)
    assert not any(recent.recall("web", name) for name in "abcd")


def test_a_busy_key_pushes_out_only_its_own_items():
    recent = RecentItems()
    recent.limit_to(4000)
    recent.keep("quiet", {"id": "q", "text": "x" * 1000})
    for name in "abcd":
        recent.keep("busy", {"id": name, "text": "x" * 1000})
    assert recent.recall("quiet", "q")
    assert [name for name in "abcd" if recent.recall("busy", name)] == ["c", "d"]


async def test_several_items_of_one_turn_become_paragraphs(served, upstream):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    first, empty, last = ({"role": "assistant", "content": text} for text in ("One.", "", "Two."))
    await respond(served, input=[thought, first, empty, thought, last])
    assert upstream.calls[0].body["messages"] == [
        {"role": "assistant", "reasoning": "Hm.\n\nHm.", "content": "One.\n\nTwo."}
    ]


async def test_the_whole_sequence_of_events(served, upstream):
    upstream.script = lambda call: call.stream(
        chunk({"role": "assistant", "content": ""}),
        chunk({"reasoning_content": "Hm"}),
        chunk({"reasoning": ".", "content": "On"}),
        chunk(" it."),
        chunk(call_delta(0, "", "a", "weather")),
        chunk(call_delta(0, '{"city":')),
        chunk(call_delta(0, '"Oslo"}'), "tool_calls"),
        chunk(choices=[], usage=USAGE),
        DONE,
    )
    events = events_in(await post(served, stream=True))

    def text_item(stem):
        deltas = [f"{stem}.delta", f"{stem}.delta", f"{stem}.done"]
        return ["output_item.added", "content_part.added", *deltas, "content_part.done"]

    assert types_of(events) == [
        *("created", "in_progress"),
        *(*text_item("reasoning_text"), "output_item.done"),
        *(*text_item("output_text"), "output_item.done"),
        *("output_item.added", *2 * ["function_call_arguments.delta"]),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    first, last = events[0]["response"], events[-1]["response"]
    assert (first["id"], first["status"], first["output"]) == (last["id"], "in_progress", [])
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == last["output"]
    for event in events[2:-1]:
        item_id = event.get("item_id") or event["item"]["id"]
        assert item_id == last["output"][event["output_index"]]["id"]
    assert calls_in(last) == [("a", "weather", '{"city":"Oslo"}')]


async def test_reasoning_comes_as_a_summary_if_one_is_asked_for(served, upstream):
    upstream.script = says({"reasoning": "Hm.", "content": "Hi."})
    events = events_in(await post(served, stream=True, reasoning={"summary": "auto"}))

    assert types_of(events)[3:7] == [
        "reasoning_summary_part.added",
        "reasoning_summary_text.delta",
        "reasoning_summary_text.done",
        "reasoning_summary_part.done",
    ]
    summary = events[-1]["response"]["output"][0]["summary"]
    assert summary == [{"type": "summary_text", "text": "Hm."}]


@pytest.mark.parametrize(
    "deltas",
    [
        [(0, "{", "a", "weather"), (1, "", "b", "clock"), (0, "}")],
        [(0, "{}", "a", "weather"), (0, "{}", "b", "clock")],
        [(None, "{", "a", "weather"), (None, "}", "a", "weather"), (None, None, "b", "clock")],
        [(0, None, "a"), (0, "{}", None, "weather"), (1, "{}", "b", "clock")],
    ],
    ids=["interleaved", "one index", "no index", "name comes late"],
)
async def test_calls_are_told_apart_however_they_are_streamed(served, upstream, deltas):
    chunks = [chunk(call_delta(*delta)) for delta in deltas]
    upstream.script = lambda call: call.stream(*chunks, chunk(None, "tool_calls"), DONE)
    response = await respond(served, stream=True)
    assert calls_in(response) == [("a", "weather", "{}"), ("b", "clock", "{}")]


async def test_a_token_is_not_held_back(served, upstream):
    seen = asyncio.Event()

    async def script(call):
        await call.start()
        await call.send(chunk("Hi"))
        await seen.wait()
        await call.send(chunk("!", "stop"), DONE)
        await call.end()

    upstream.script = script
    async with served.openai().responses.stream(model="chat", input="Hello") as stream:
        async for event in stream:
            if event.type == "response.output_text.delta":
                seen.set()
        assert (await stream.get_final_response()).output_text == "Hi!"


async def test_a_character_split_between_chunks_arrives_whole(served, upstream):
    halves = [chunk("?").replace(b"?", half) for half in (rb"\ud83d", rb"\ude00")]
    upstream.script = lambda call: call.stream(*halves, chunk(None, "stop"), DONE)
    last_event = (await post(served, stream=True)).text.split("data: ")[-1]
    [message] = json.loads(last_event)["response"]["output"]
    assert message["content"][0]["text"] == "😀"

    upstream.script = says({"content": "Hi"})
    await respond(served, input=[{"id": message["id"]}])
    assert upstream.calls[1].body["messages"] == [{"role": "assistant", "content": "😀"}]


@either_way
@pytest.mark.parametrize(
    ("finish_reason", "reason"),
    [("length", "max_output_tokens"), ("content_filter", "content_filter")],
)
async def test_a_cut_answer_is_incomplete(served, upstream, stream, finish_reason, reason):
    upstream.script = says({"content": "Hi th"}, finish_reason)
    response = await respond(served, stream=stream)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": reason}


@either_way
@pytest.mark.parametrize(
    ("said", "part"),
    [
        ({"refusal": "No."}, {"type": "refusal", "refusal": "No."}),
        ({"content": None}, {"type": "output_text", "text": "", "annotations": [], "logprobs": []}),
    ],
    ids=["refusal", "nothing"],
)
async def test_an_answer_with_no_text_is_still_a_message(served, upstream, stream, said, part):
    upstream.script = says(said)
    [message] = (await respond(served, stream=stream))["output"]
    assert message["content"] == [part]


@either_way
async def test_logprobs(served, upstream, stream):
    token = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}
    tokens = [token | {"top_logprobs": [token]}]
    upstream.script = says({"content": "Hi"}, logprobs={"content": tokens})
    response = await respond(served, stream=stream, top_logprobs=1)

    assert {"logprobs": True, "top_logprobs": 1}.items() <= upstream.calls[0].body.items()
    assert response["output"][0]["content"][0]["logprobs"] == tokens


@either_way
async def test_budgets_failover_usage_and_metrics_are_those_of_chat(stream):
    details = {
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    async with (
        Scripted(lambda call: call.reply({"error": "down"}, 500)) as gpu,
        Scripted(says({"content": "Hi"}, usage=USAGE | details)) as groq,
        gateway_for({"gpu": gpu.config(), "groq": groq.config("groq")}) as served,
    ):
        order = {"order": ["gpu", "groq"]}
        reply = await post(served, stream=stream, model="chat:batch", provider=order)
        response = events_in(reply)[-1]["response"] if stream else reply.json()

        assert reply.headers["x-router-backend"] == "groq"
        assert reply.headers["x-router-reason"] == "failover"
        assert response["usage"] == {
            "input_tokens": 10,
            "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
            "output_tokens": 3,
            "output_tokens_details": {"reasoning_tokens": 2},
            "total_tokens": 13,
            "cost": pytest.approx(16e-6),
        }
        met = {"class": "batch", "result": "met"}
        assert await eventually(lambda: served.metric("router_budget_total", **met)) == 1
        assert await served.metric("router_tokens_total", backend="groq", type="output") == 3


async def test_a_broken_stream_ends_in_failure_and_finishes_no_call(served, upstream):
    whole_call = chunk(call_delta(0, "{}", "a", "clock"))
    upstream.script = lambda call: call.stream(chunk("On it."), whole_call, DONE)
    events = events_in(await post(served, stream=True))

    assert types_of(events)[-3:] == ["function_call_arguments.delta", "error", "failed"]
    error, response = events[-2], events[-1]["response"]
    assert error["code"] == "backend_failed"
    assert response["status"] == "failed"
    assert response["error"] == {"code": "server_error", "message": error["message"]}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


async def test_a_broken_stream_raises_in_the_sdk(served, upstream):
    upstream.script = lambda call: call.stream(chunk("Hi"))
    stream = await served.openai().responses.create(model="chat", input="Hello", stream=True)
    with pytest.raises(APIError, match="Backend gpu"):
        async for _ in stream:
            pass


async def test_hanging_up_stops_the_backend(served, upstream):
    async def script(call):
        await call.start()
        await call.send(chunk("Hi"))
        await call.hang()

    upstream.script = script
    body = {"model": "chat", "input": "Hello", "stream": True}
    async with served.http.stream("POST", "/v1/responses", json=body) as reply:
        assert reply.status_code == 200
    assert await eventually(lambda: upstream.calls[0].hung_up)


@either_way
async def test_an_error_before_any_token_is_an_http_error_in_this_apis_words(
    served, upstream, stream
):
    refusal = {"error": {"message": "Unknown keyword", "param": "response_format"}}
    upstream.script = lambda call: call.reply(refusal, 400)
    reply = await post(served, stream=stream)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "text.format")


@either_way
async def test_an_answer_of_another_shape_is_an_error_not_a_gap(served, upstream, stream):
    upstream.script = says({"content": [{"type": "text", "text": "Hi"}]})
    reply = await post(served, stream=stream)
    error = events_in(reply)[-2] if stream else reply.json()["error"]
    assert error["code"] == "backend_failed"


def user(part):
    return {"input": [{"role": "user", "content": [part]}]}


async def test_what_needs_a_store_or_a_hosted_tool_is_refused_with_the_way_out(served, upstream):
    picture = {"type": "input_image", "image_url": PICTURE}
    for body, param, advice in [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "earlier turns in input"),
        ({"conversation": "conv_1"}, "conversation", "earlier turns in input"),
        ({"background": True}, "background", "set stream"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "instructions"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "Shorten"),
        ({"messages": [{}], "input": None}, "messages", "/v1/chat/completions"),
        ({"n": 2}, "n", "/v1/chat/completions"),
        ({"tools": [CLOCK, {"type": "shell"}]}, "tools[1].type", "shell. Offer a tool"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "a function"),
        ({"input": [{"type": "mcp_call"}]}, "input[0].type", "function_call"),
        (user({"type": "input_file"}), "input[0].content[0].type", "input_text"),
        (user({"type": "input_image", "file_id": "f"}), "input[0].content[0].file_id", "image_url"),
        ({"input": [{"role": "system", "content": [picture]}]}, "input[0].content", "user"),
    ]:
        reply = await post(served, **body)
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (400, "unsupported_parameter"), body
        assert error["param"] == param
        assert param in error["message"] and advice in error["message"]
    assert not upstream.calls


async def test_bad_input_names_the_field_and_quotes_nothing(served, upstream):
    secret = "my secret plan"
    for body, param in [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": [secret]}, "input[0]"),
        ({"input": [{"role": secret, "content": "x"}]}, "input[0].role"),
        ({"input": [{"type": secret}]}, "input[0].type"),
        ({"input": [{"type": [secret]}]}, "input[0].type"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output", "output": secret}]}, "input[0]"),
        (user({"type": "input_text", "text": 7}), "input[0].content[0].text"),
        (user({"type": "input_image"}), "input[0].content[0]"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": secret}, "tools"),
        ({"tools": [{"type": "function", "function": {"name": "clock"}}]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "name": secret}}, "tool_choice"),
        ({"text": {"format": {"type": secret}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format"),
        ({"routing": {"latency_ms": -1}}, "routing.latency_ms"),
    ]:
        reply = await post(served, **body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), body
        assert secret not in reply.text
    assert not upstream.calls


WORDS = st.sampled_from(
    [
        *("type", "role", "content", "text", "id", "name", "output", "call_id", "mode", "tools"),
        *("user", "assistant", "message", "reasoning", "function", "function_call_output"),
        *("item_reference", "input_image", "image_url", "refusal", "allowed_tools", "auto"),
    ]
)
VALUES = st.recursive(
    WORDS | st.sampled_from([None, True, 0, -1, 1.5, 10**30, ""]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(WORDS, values, max_size=4),
    max_leaves=10,
)


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(st.sampled_from(ResponsesRequest.__struct_fields__), VALUES, st.booleans())
def test_any_json_is_translated_or_refused_with_a_400(field, value, as_item):
    odd = {"input": [value]} if as_item else {field: value}
    body = json.dumps({"model": "chat", "input": "Hello", "tools": [CLOCK], **odd})
    try:
        *_, chat = parse_request(body.encode(), recall={}.get)
    except ApiError as error:
        assert error.status == 400
    else:
        assert chat.messages


async def test_asking_for_a_stored_response_says_that_there_are_none(served):
    response = await respond(served)
    reply = await served.http.get(f"/v1/responses/{response['id']}")
    assert reply.status_code == 404
    assert "stores no responses" in reply.json()["error"]["message"]


async def test_openapi_describes_the_route_and_its_example_works(served):
    reply = await served.http.get("/openapi.json")
    document = reply.json()
    operation = document["paths"]["/v1/responses"]["post"]
    body = operation["requestBody"]["content"]["application/json"]

    assert {"input", "tools", "text", "routing"} <= body["schema"]["properties"].keys()
    assert "text/event-stream" in operation["responses"]["200"]["content"]
    referred_to = set(re.findall(r"#/components/schemas/(\w+)", reply.text))
    assert referred_to <= document["components"]["schemas"].keys()
    assert (await respond(served, **body["example"]))["status"] == "completed"
