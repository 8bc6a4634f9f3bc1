"""Trying a tool call. A server that lacks a parser for them answers 200 and drops the call."""

import asyncio
from contextlib import closing

from msgspec import Raw

from backends.errors import UpstreamError
from backends.payload import Payload
from backends.replies import AnswerReader
from backends.upstream import Upstream
from backends.vllm import Vllm
from router.cli.findings import Finding
from router.config.schema import Config

# A reasoning model thinks first.
_MAX_TOKENS = 512
_QUESTION = Raw(b'"What is the weather in Oslo? Call the get_weather tool."')
_FUNCTION = {
    "name": "get_weather",
    "description": "Gives a city's weather now.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
# The choice is left to the model, as agents leave it: a forced call does not use the parser.
_TRIAL = Payload(
    [{"role": Raw(b'"user"'), "content": _QUESTION}],
    {"tools": [{"type": "function", "function": _FUNCTION}], "max_tokens": _MAX_TOKENS},
    max_tokens=_MAX_TOKENS,
)


async def check_tools(name: str, upstream: Upstream, config: Config) -> list[Finding]:
    """It only warns, as a backend that nobody sends tools is sound without them."""
    try:
        async with asyncio.timeout(limit_s := config.timeouts.first_token_s):
            if await _calls_the_tool(upstream, config):
                return []
        problem = "made no tool call when asked for one"
    except TimeoutError:
        problem = f"made no tool call within {limit_s:g} s"
    except UpstreamError as error:
        problem = f"failed a request with a tool: it {error.summary}"
    advice = "Agents cannot work through it"
    if isinstance(upstream, Vllm):
        parser = "openai" if upstream.model.is_gpt_oss else "NAME"
        advice = (
            f"For agents, start vLLM with --enable-auto-tool-choice --tool-call-parser={parser}"
        )
    return [("warn", f"{name}: {problem}. {advice}")]


async def _calls_the_tool(upstream: Upstream, config: Config) -> bool:
    with closing(await upstream.send_once(_TRIAL, config.timeouts.connect_s)) as response:
        body = await response.read_all(config.limits.reply_bytes, "limits.reply_bytes")
    answer = AnswerReader("", 1, upstream.classify, config.limits.event_bytes).read_whole(body)
    return any(choice["message"].get("tool_calls") for choice in answer["choices"])
