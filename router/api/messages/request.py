"""From the body of a Messages request to a chat request."""

from typing import Any

from msgspec import Struct

from backends.payload import Payload
from backends.replies import Json
from router.api.chat_request import Fields
from router.api.json_body import convert
from router.api.messages.fields import CountTokensRequest, MessagesRequest
from router.api.messages.history import chat_messages
from router.api.translation.request import chat_request, read_fields, type_named, unsupported
from router.api.translation.tools import (
    HostedTools,
    chat_tool,
    hosted_tool_demanded,
    is_hosted,
    named_choice,
    tool_options,
)
from router.errors import invalid

_REFUSED = {
    "thread": "the gateway stores no conversations. Send the earlier turns in messages.",
    "compaction": "the gateway compacts nothing. Ask the model for a summary.",
    "container": "the gateway runs no code. Offer a tool, and run it in your own code.",
}
# Options of Anthropic's own service. They mean nothing to a chat backend.
_DROPPED = (
    "billing_policy",
    "cache_control",
    "context_management",
    "diagnostics",
    "fallback_credit_token",
    "fallbacks",
    "inference_geo",
    "metadata",
    "resumption",
    "safeguards",
    "server_timeout_minutes",
    "service_tier",
    "speed",
)
# The fields that only `MessagesRequest` has are the same in chat.
_CONSUMED = frozenset((*CountTokensRequest.__struct_fields__, *_REFUSED, *_DROPPED))
# The smallest `budget_tokens` that asks for each effort. Anthropic's own minimum is 1,024.
_MEDIUM_BUDGET_TOKENS, _HIGH_BUDGET_TOKENS = 4096, 16_384


class _ClientTool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


def parse_request(
    body: bytes, shape: type[CountTokensRequest] = MessagesRequest
) -> tuple[CountTokensRequest, HostedTools, Fields, Payload]:
    stated = read_fields(body, _REFUSED)
    asked = convert(stated, shape)
    messages = chat_messages(asked.system, asked.messages)
    tools, hosted = _tools(asked)
    parallel = False if asked.tool_choice.disable_parallel_tool_use else None
    translated = {
        "model": asked.model,
        "messages": messages,
        "stop": asked.stop_sequences or None,
        **tool_options(tools, _tool_choice(asked), parallel, hosted),
    }
    if output := asked.output_config.format or asked.output_format:
        schema = {"name": "output", "schema": output.schema}
        translated["response_format"] = {"type": "json_schema", "json_schema": schema}
    if _is_prefill(messages[-1]):
        translated |= {"continue_final_message": True, "add_generation_prompt": False}
    fields, chat = chat_request(stated, _CONSUMED, translated)
    chat.effort_hint = _effort(asked)
    return asked, hosted, fields, chat


def _tools(asked: CountTokensRequest) -> tuple[list[Json], HostedTools]:
    """A tool with `defer_loading` is offered at once: adding it later would lose the cache."""
    tools, hosted = [], {"mcp_servers": "mcp"} if asked.mcp_servers else {}
    for index, entry in enumerate(asked.tools):
        kind, at = entry.get("type") or "custom", f"tools[{index}]"
        if kind == "custom":
            tool = convert(entry, _ClientTool, at)
            tools.append(chat_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        elif is_hosted(kind):
            hosted[f"{at}.type"] = kind
        else:
            raise unsupported(
                f"{at}.type",
                f"the gateway has no tool of {type_named(kind)}. "
                "Give the tool a name and an input_schema, and no type.",
            )
    return tools, hosted


def _tool_choice(asked: CountTokensRequest) -> str | Json:
    choice = asked.tool_choice
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    for tool in asked.tools:
        if choice.name and tool.get("name") == choice.name:
            if is_hosted(tool.get("type")):
                raise hosted_tool_demanded(tool["type"])
            return named_choice(choice.name)
    raise invalid("tool_choice.name must be the name of a tool in tools.", "tool_choice.name")


def _is_prefill(last: Json) -> bool:
    """Whether the answer is to carry on from the final message."""
    return last["role"] == "assistant" and "tool_calls" not in last


def _effort(asked: CountTokensRequest) -> str | None:
    thinking = asked.thinking
    if thinking and thinking.type == "disabled":
        return "none"
    if asked.output_config.effort or not (thinking and thinking.budget_tokens):
        return asked.output_config.effort
    # Only a vLLM with a reasoning parser takes a limit in tokens. Others would refuse the request.
    if thinking.budget_tokens >= _HIGH_BUDGET_TOKENS:
        return "high"
    return "medium" if thinking.budget_tokens >= _MEDIUM_BUDGET_TOKENS else "low"
