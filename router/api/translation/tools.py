"""Tools in chat's form, and hosted tools: those that a provider would run, and no backend does."""

import re
from collections.abc import Mapping
from typing import Any

from backends.replies import Json
from router.api.json_body import without_nulls
from router.api.translation.request import unsupported
from router.config.schema import ModelConfig
from router.errors import ApiError, invalid

IGNORED_TOOLS_HEADER = "x-router-ignored-tools"

# Each hosted tool's type, by the field that offers it.
HostedTools = Mapping[str, str]

# OpenAI's and Anthropic's. A suffix is a variant or a date, as in `web_search_20250305`.
_HOSTED_TYPE = re.compile(
    r"(advisor|clock|code_execution|code_interpreter|file_search|image_generation|mcp|wait"
    r"|programmatic_tool_calling|tool_search|video_read|web_fetch|web_search)(_[a-z0-9_]{1,32})?"
)
_MAX_TYPES_IN_HEADER = 16


def is_hosted(tool_type: Any) -> bool:
    return isinstance(tool_type, str) and bool(_HOSTED_TYPE.fullmatch(tool_type))


def ignore_hosted_tools(hosted: HostedTools, model: ModelConfig) -> tuple[bytes, bytes]:
    """The reply header that names them. Raises `ApiError` if the model is set to reject them."""
    if model.hosted_tools == "reject":
        param, tool_type = next(iter(hosted.items()))
        raise unsupported(
            param,
            f"no backend runs the hosted tool {tool_type}, and this model has hosted_tools: "
            "reject. Offer a function, and run it in your own code.",
        )
    types = list(dict.fromkeys(hosted.values()))[:_MAX_TYPES_IN_HEADER]
    return IGNORED_TOOLS_HEADER.encode(), ", ".join(types).encode()


def hosted_tool_demanded(tool_type: str) -> ApiError:
    return unsupported(
        "tool_choice",
        f"it demands the hosted tool {tool_type}, which no backend runs. "
        "Offer a function, and run it in your own code.",
    )


def chat_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None = None
) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": without_nulls(fields)}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_options(
    tools: list[Json], choice: str | Json, parallel: bool | None, hosted: HostedTools
) -> Json:
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice != "required":
        return {}
    if hosted:
        raise hosted_tool_demanded(next(iter(hosted.values())))
    raise invalid("tool_choice asks for a tool, but none is offered.", "tool_choice")
