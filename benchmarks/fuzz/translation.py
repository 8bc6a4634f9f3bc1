"""Fuzzes the Messages and Responses translations, in both directions.

An input's first line is a request, and each later line is a choice of the backend's answer. The
only exception allowed is an `ApiError`, and the prompt must be one that strict templates take.
"""

import json
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["router.api"]):
    from router.api.json_limits import check_shape
    from router.api.messages import request as messages
    from router.api.messages.output import ContentBlocks
    from router.api.responses import request as responses
    from router.api.responses.output import OutputItems
    from router.api.responses.tools import tools_shown

from backends.replies import encode
from benchmarks.fuzz.harness import fuzz
from router.config.schema import Limits
from router.errors import ApiError
from tests.support.scripted import call_delta

MAX_DEPTH = Limits().json_depth
TEXT = {"type": "text", "text": "x-anthropic-billing-header: 1\né"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A"}}
DOCUMENT = {"type": "document", "title": "t", "source": {"type": "content", "content": [TEXT]}}
FOUND = {"type": "search_result", "source": "s", "title": "t", "content": [TEXT]}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE, FOUND], "is_error": True}
MESSAGES = {
    "max_tokens": 9,
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [DOCUMENT, {"type": "tool_reference", "tool_name": "f"}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, TEXT, USE]},
        {"role": "system", "content": "Note"},
        {"role": "user", "content": [RESULT]},
    ],
    "tools": [{"name": "f", "input_schema": {}}, {"type": "web_search_20250305", "name": "w"}],
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"format": {"type": "json_schema", "schema": {}}},
    "stop_sequences": ["END"],
}
CUSTOM = {"type": "custom", "name": "c", "format": {"syntax": "lark", "definition": "d"}}
NAMESPACE = {"type": "namespace", "name": "n", "description": "d", "tools": [{"name": "f"}, CUSTOM]}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "custom_tool_call", "call_id": "a", "name": "c", "namespace": "n", "input": "x"},
        {"type": "tool_search_call", "call_id": "b", "arguments": {}},
        {"role": "developer", "content": "Note"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "1"},
        {"type": "tool_search_output", "call_id": "b", "tools": [NAMESPACE]},
    ],
    "tools": [CUSTOM, {"type": "tool_search", "execution": "client"}, {"type": "web_search"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CUSTOM]},
}
ANSWER = [
    {"delta": {"reasoning": "Hm", "content": "\ud83d"}},
    {"delta": call_delta(0, '{"input":', "a", "c")},
    {"delta": call_delta(1, "{}", "b", "tool_search")},
    {"delta": call_delta(0, '"x"}'), "finish_reason": "stop", "stop_reason": "END"},
]
WORDS = [
    *("any", "none", "required", "disabled", "url", "redacted_thinking", "mcp_servers", "length"),
    *("output_format", "effort", "max", "additional_tools", "function", "function_call", "refusal"),
    *("function_call_output", "input_image", "image_url", "n__f", "null", " ", "[", "\ude00"),
]


def check_prompt(chat):
    roles = [json.loads(bytes(message["role"])) for message in chat.messages]
    assert roles and set(roles[1:]) <= {"user", "assistant", "tool"}


def emit(kind, fields):
    json.loads(encode(fields))


def as_message(body, choices):
    asked, _, _, chat = messages.parse_request(body)
    check_prompt(chat)
    blocks = ContentBlocks(emit, asked.stop_sequences, show_thinking=True)
    for choice in choices:
        blocks.add(choice, streamed=True)
    emit("message", blocks.finish())


def as_response(body, choices):
    asked, toolset, _, chat = responses.parse_request(body, {}.get)
    check_prompt(chat)
    emit("tools", tools_shown(asked.tools))
    items = OutputItems(emit, toolset, reasoning_as_summary=False)
    for choice in choices:
        items.add(choice, streamed=True)
    items.close("completed")


def target(data):
    body, *lines = data.split(b"\n")
    choices = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            choices.append(json.loads(line))
    # `AnswerReader` lets no other shape through.
    choices = [it for it in choices if isinstance(it, dict) and isinstance(it.get("delta"), dict)]
    choices = [it for it in choices if it.get("finish_reason") in (None, "stop", "length")]
    for translate in (as_message, as_response):
        try:
            check_shape(body, MAX_DEPTH)
            translate(body, choices)
        except ApiError as error:
            assert error.status in (400, 502) and len(error.message) < 1000


if __name__ == "__main__":
    lines = [[{"model": "chat", **request}, *ANSWER] for request in (MESSAGES, RESPONSES)]
    fuzz(target, ["\n".join(map(json.dumps, seed)).encode() for seed in lines], WORDS)
