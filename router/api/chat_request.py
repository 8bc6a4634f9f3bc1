"""A chat request's body: checking it, without decoding the prompt."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from backends.payload import ASSISTANT, NULL, Message, Payload, decode_items, first_byte
from router.api.allowed_tools import translate_allowed_tools
from router.api.json_body import convert, decode, decode_any, split_object
from router.api.json_limits import MAX_TOOLS, too_many
from router.api.openrouter import translate_reasoning
from router.api.overrides import Routing
from router.api.prompt import measure_prompt
from router.errors import invalid

TokenLimit = Annotated[int, Meta(ge=1, le=2**31)]

# Fields besides the messages that a template can write into the prompt.
_IN_PROMPT = ("tools", "functions", "response_format", "documents")
_FOR_THE_GATEWAY = ("model", "stream", "stream_options", "routing", "provider")
# At the top level one of these would go upstream as an unknown field, and limit nothing.
_ONLY_IN_ROUTING = frozenset(Routing.__struct_encode_fields__)
# Comparing with these costs less than checking a role's type.
_USUAL_ROLES = (Raw(b'"user"'), ASSISTANT)
_TEXT = Raw(b'"text"')
# Content parts that not every backend takes, but that are text of any length.
_OTHER_TEXT = ("refusal", "thinking")


class StreamOptions(Struct):
    include_usage: bool | None = None


class Fields(Struct):
    """The fields that the gateway reads. The backend checks the others."""

    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0)] | None = None
    stop: str | list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    response_format: dict[str, Any] | None = None
    routing: dict[str, Any] | None = None
    provider: dict[str, Any] | None = None


class _ToolCall(Struct):
    function: dict[str, Raw] | None = None


_objects = msgspec.json.Decoder(list[dict[str, Raw]])
_tool_calls = msgspec.json.Decoder(list[_ToolCall] | None)


def parse_chat(body: bytes) -> tuple[Fields, Payload]:
    raw = split_object(body)
    raw_messages = raw.pop("messages", NULL)
    options = read_options(raw)
    fields = take_fields(options)
    if "reasoning" in options:
        translate_reasoning(options)
    choice = options.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        options["tool_choice"], fields.tools = translate_allowed_tools(choice, fields.tools or [])
        options["tools"], raw["tools"] = fields.tools, Raw(msgspec.json.encode(fields.tools))
    if not fields.tools:
        _drop_tool_settings(options)

    if raw_messages == NULL or not (messages := decode(raw_messages, _objects, "messages")):
        raise invalid("messages must be a list of at least one message.", "messages")
    part_types: set[str] = set()
    media: list[Raw] = []
    answered = has_history = False
    for index, message in enumerate(messages):
        role = message.get("role", NULL)
        if role not in _USUAL_ROLES and first_byte(role) != b'"':
            raise invalid(f"messages[{index}] needs a role.", f"messages[{index}].role")
        has_history, answered = answered, answered or role == ASSISTANT
        for part_type, part in _check_message(message, index):
            part_types.add(part_type)
            if part_type not in _OTHER_TEXT:
                media.append(part)

    in_prompt = [raw[name] for name in _IN_PROMPT if name in options]
    prompt_bytes, prompt_tokens_max, prefix_blocks = measure_prompt(in_prompt, raw_messages, media)
    max_tokens = fields.max_completion_tokens or fields.max_tokens
    if fields.max_completion_tokens and fields.max_tokens:
        # Servers differ on which of the two wins, and only one is reserved for.
        options["max_tokens"] = max_tokens
    return fields, Payload(
        messages,
        options,
        fields.stream,
        max_tokens,
        results=fields.n,
        media=part_types,
        prompt_bytes=prompt_bytes,
        prompt_tokens_max=prompt_tokens_max,
        prefix_blocks=prefix_blocks,
        media_parts=len(media),
        has_history=has_history,
    )


def read_options(raw: dict[str, Raw]) -> dict[str, Any]:
    return {name: decode_any(value, name) for name, value in raw.items() if value != NULL}


def take_fields(options: dict[str, Any], read_as: dict[str, Any] | None = None) -> Fields:
    """Check the fields that the gateway reads, and remove those that no backend is to see."""
    fields = convert(options | read_as if read_as else options, Fields)
    if fields.tools and len(fields.tools) > MAX_TOOLS:
        raise too_many(MAX_TOOLS, "tools")
    for name in _FOR_THE_GATEWAY:
        options.pop(name, None)
    if not _ONLY_IN_ROUTING.isdisjoint(options):
        name = min(_ONLY_IN_ROUTING.intersection(options))
        raise invalid(f'{name} belongs inside routing: "routing": {{"{name}": ...}}.', name)
    return fields


def _drop_tool_settings(options: dict[str, Any]) -> None:
    """With no tool offered these ask for nothing, yet vLLM and OpenAI refuse them."""
    options.pop("tools", None)
    options.pop("parallel_tool_calls", None)
    if options.pop("tool_choice", "auto") not in ("auto", "none"):
        raise invalid("tool_choice asks for a tool, but tools offers none.", "tool_choice")


def _check_message(message: Message, index: int) -> list[tuple[str, Raw]]:
    """Returns the type and the JSON of each content part that is not text."""
    if "tool_calls" in message:
        decode(message["tool_calls"], _tool_calls, f"messages[{index}].tool_calls")
    content = message.get("content", NULL)
    if first_byte(content) in b'"n':
        return []
    field = f"messages[{index}].content"
    if first_byte(content) != b"[":
        raise invalid(f"{field} must be a string or a list of content parts.", field)
    types = {
        position: str(decode_any(part["type"], field))
        for position, part in enumerate(decode(content, _objects, field))
        if part.get("type", _TEXT) != _TEXT and "text" not in part
    }
    parts = decode_items(content) if types else []
    return [(part_type, parts[position]) for position, part_type in types.items()]
