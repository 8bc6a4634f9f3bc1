"""A Responses request's tools as chat functions, and the way back from a function's name.

| Tool                        | Function                                    |
|-----------------------------|---------------------------------------------|
| In a `namespace`            | `namespace__name`, as vLLM names it         |
| `custom`                    | Takes one string, `input`                   |
| `tool_search`, client-run   | `tool_search`. What it finds is offered too |
"""

import json
from typing import Annotated, Any, Literal, NamedTuple
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from backends.replies import Json
from router.api.allowed_tools import offer_only
from router.api.json_body import convert
from router.api.json_limits import MAX_TOOLS, too_many
from router.api.translation.request import type_named, unsupported
from router.api.translation.tools import (
    chat_tool,
    hosted_tool_demanded,
    is_hosted,
    named_choice,
    tool_options,
)
from router.errors import invalid

TOOL_SEARCH = "tool_search"
# The longest function name that OpenAI's chat API allows.
_MAX_NAME_CHARS = 64


class _FunctionTool(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _InputFormat(Struct):
    syntax: str = ""
    definition: str = ""


class _CustomTool(Struct):
    name: str
    description: str | None = None
    format: _InputFormat | None = None


class _SearchTool(Struct):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _NamespaceTool(Struct):
    name: Annotated[str, Meta(max_length=256)]
    tools: list[dict[str, Any]]
    description: str | None = None


class CalledTool(NamedTuple):
    """A tool as the caller knows it."""

    type: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class Toolset:
    """A tool with `defer_loading` is offered at once: adding it later would lose the cache."""

    def __init__(self) -> None:
        self.hosted: dict[str, str] = {}
        # Both by the function's name.
        self._functions: dict[str, Json] = {}
        self._tools: dict[str, CalledTool] = {}
        self._added = 0

    def add(self, entries: list[Json], at: str) -> list[str]:
        """Offer these after the earlier ones. Returns the names of their functions."""
        names = []
        for index, entry in enumerate(entries):
            kind, entry_at = entry.get("type", "function"), f"{at}[{index}]"
            if kind == "namespace":
                names += self._add_namespace(convert(entry, _NamespaceTool, entry_at), entry_at)
            elif _is_hosted_entry(entry):
                self.hosted[f"{entry_at}.type"] = kind
            else:
                names.append(self._add_tool(entry, entry_at))
        return names

    def options(self, choice: str | Json, parallel: bool | None) -> Json:
        """The chat request's `tools`, `tool_choice` and `parallel_tool_calls`."""
        functions = list(self._functions.values())
        match choice:
            case str():
                pass
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*listed]}:
                names = (self._chosen(entry) for entry in listed if not self._is_left_out(entry))
                functions, choice = offer_only(names, functions), mode
            case {"type": kind} if self._is_left_out(choice):
                raise hosted_tool_demanded(kind)
            case {"type": "function" | "custom" | "tool_search"}:
                choice = named_choice(self._chosen(choice))
            case _:
                raise unsupported(
                    "tool_choice",
                    "give none, auto, required, a function, or allowed_tools with mode and tools.",
                )
        return tool_options(functions, choice, parallel, self.hosted)

    def called(self, function_name: str) -> CalledTool:
        if tool := self._tools.get(function_name):
            return tool
        # Instructions name a tool without its namespace, and a model may follow them.
        matches = [tool for tool in self._tools.values() if tool.name == function_name]
        return matches[0] if len(matches) == 1 else CalledTool("function", function_name)

    def _add_namespace(self, namespace: _NamespaceTool, at: str) -> list[str]:
        # The model reads the namespace's description once, before that of its first tool.
        return [
            self._add_tool(
                entry,
                f"{at}.tools[{index}]",
                namespace.name,
                "" if index else namespace.description,
            )
            for index, entry in enumerate(namespace.tools)
        ]

    def _add_tool(
        self, entry: Json, at: str, namespace: str | None = None, preface: str | None = None
    ) -> str:
        self._added += 1
        if self._added > MAX_TOOLS:
            raise too_many(MAX_TOOLS, "tools")
        strict = None
        match entry.get("type", "function"):
            case "function":
                function = convert(entry, _FunctionTool, at)
                tool, strict = CalledTool("function", function.name, namespace), function.strict
                description, parameters = function.description, function.parameters
            case "custom":
                custom = convert(entry, _CustomTool, at)
                tool = CalledTool("custom", custom.name, namespace)
                description, parameters = custom.description, _one_string(custom.format)
            case "tool_search" if not namespace:
                search = convert(entry, _SearchTool, at)
                tool = CalledTool("tool_search", TOOL_SEARCH)
                description, parameters = search.description, search.parameters
            case kind:
                raise unsupported(
                    f"{at}.type",
                    f"the gateway has no tool of {type_named(kind)}. "
                    "Offer a tool of the type function, and run it in your own code.",
                )
        name = function_name(tool.name, namespace)
        if self._tools.setdefault(name, tool) != tool:
            raise invalid(f"{at} would have the same name in chat as another tool.", at)
        if preface:
            description = f"{preface}\n\n{description or ''}".rstrip()
        self._functions.setdefault(name, chat_tool(name, description, parameters, strict))
        return name

    def _is_left_out(self, choice: Any) -> bool:
        kind = choice.get("type") if isinstance(choice, dict) else None
        return is_hosted(kind) and not (kind == TOOL_SEARCH and TOOL_SEARCH in self._tools)

    def _chosen(self, choice: Any) -> str:
        name: str | None
        match choice:
            case {"type": "tool_search"}:
                name = TOOL_SEARCH
            case {"name": str(name), "namespace": str(namespace)}:
                name = function_name(name, namespace)
            case {"name": str(name)}:
                pass
            case _:
                name = None
        if name not in self._functions:
            raise invalid("tool_choice must give the name of a function in tools.", "tool_choice")
        return name


def function_name(name: str, namespace: str | None) -> str:
    """It depends on no other tool, so a call in the history keeps its name from turn to turn."""
    if not namespace:
        return name
    flat = f"{namespace}__{name}"
    if len(flat) <= _MAX_NAME_CHARS:
        return flat
    digest = f"t{crc32(flat.encode()):08x}_"
    return digest + flat[len(digest) - _MAX_NAME_CHARS :]


def tools_shown(entries: list[Json]) -> list[Json]:
    """The tools that a response lists: those that the model was offered."""
    return [
        msgspec.to_builtins(convert(entry, _FunctionTool))
        if entry.get("type", "function") == "function"
        else entry
        for entry in entries
        if not _is_hosted_entry(entry)
    ]


def custom_input(arguments: str) -> str:
    """A model may misname the one argument, or write the input with no JSON around it."""
    match parse_arguments(arguments):
        case {"input": str(text)}:
            return text
        case dict(fields) if len(fields) == 1:
            [only] = fields.values()
            return only if isinstance(only, str) else arguments
    return arguments


def parse_arguments(arguments: str) -> Any:
    """The text itself if it is not JSON, so that the client can tell the model what was wrong."""
    try:
        return json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return arguments


def _is_hosted_entry(entry: Json) -> bool:
    kind = entry.get("type")
    return is_hosted(kind) and not (kind == TOOL_SEARCH and entry.get("execution") == "client")


def _one_string(text_format: _InputFormat | None) -> Json:
    about = "The tool's whole input, as plain text."
    if text_format and text_format.definition:
        about += f" It must match this {text_format.syntax} grammar:\n{text_format.definition}"
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": about}},
        "required": ["input"],
        "additionalProperties": False,
    }
