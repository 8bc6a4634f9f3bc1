"""From the body of a Responses request to a chat request."""

import msgspec

from backends.payload import Payload
from backends.replies import Json
from router.api.chat_request import Fields
from router.api.json_body import convert
from router.api.responses.fields import JsonObject, JsonSchema, ResponsesRequest
from router.api.responses.history import Recall, chat_messages
from router.api.responses.tools import Toolset
from router.api.translation.request import chat_request, read_fields
from router.errors import invalid

_SEND_IT_ALL = "the gateway stores no conversations. Send the earlier turns in input."
_REFUSED = {
    "previous_response_id": _SEND_IT_ALL,
    "conversation": _SEND_IT_ALL,
    "background": "the gateway stores no responses. Wait for the answer, or set stream to true.",
    "prompt": "the gateway stores no prompts. Send the text in instructions and input.",
    "context_management": "the gateway compacts nothing. Shorten input yourself.",
    "messages": "this is the Responses API. Send them as input, or use /v1/chat/completions.",
}
# Options of features that the gateway lacks. They mean nothing to a chat backend.
_DROPPED = (
    "access_programs",
    "background_options",
    "client_metadata",
    "image",
    "storage_routing",
    "stream_options",
    "truncation",
)
_SAME_IN_CHAT = {
    "model",
    "stream",
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "prompt_cache_key",
    "safety_identifier",
    "user",
}
_CONSUMED = {*ResponsesRequest.__struct_fields__, *_REFUSED, *_DROPPED} - _SAME_IN_CHAT


def parse_request(body: bytes, recall: Recall) -> tuple[ResponsesRequest, Toolset, Fields, Payload]:
    stated = read_fields(body, _REFUSED)
    if "input" not in stated:
        raise invalid("input is missing. Give a string, or a list of messages.", "input")
    asked, toolset = convert(stated, ResponsesRequest), Toolset()
    toolset.add(asked.tools, "tools")
    # The history can add tools.
    messages = chat_messages(asked.instructions, asked.input, recall, toolset)
    translated = _options(asked) | toolset.options(asked.tool_choice, asked.parallel_tool_calls)
    translated["messages"] = messages
    return asked, toolset, *chat_request(stated, _CONSUMED, translated)


def _options(asked: ResponsesRequest) -> Json:
    options: Json = {
        "max_completion_tokens": asked.max_output_tokens,
        "reasoning_effort": asked.reasoning.effort,
        "verbosity": asked.text.verbosity,
    }
    match asked.text.format:
        case JsonSchema() as schema:
            fields = msgspec.to_builtins(schema)
            options["response_format"] = {"type": fields.pop("type"), "json_schema": fields}
        case JsonObject():
            options["response_format"] = {"type": "json_object"}
    if asked.top_logprobs or "message.output_text.logprobs" in asked.include:
        options |= {"logprobs": True, "top_logprobs": asked.top_logprobs}
    return options
