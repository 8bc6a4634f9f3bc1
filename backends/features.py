"""What sets a request apart from plain chat. A server can fail one feature and serve the rest."""

from msgspec import Raw

from backends.options import GUARDED, NOT_IN_VLLM, OPENAI_ONLY, PENALTIES_AND_BIASES, VLLM_SAMPLING
from backends.payload import Payload

# The gateway's own words, never the caller's, so that they can be logged. Empty for plain chat.
Features = frozenset[str]
PLAIN: Features = frozenset()

_ORDINARY = frozenset({"max_tokens", "max_completion_tokens", "temperature", "top_p", "user"})
_KNOWN = frozenset(
    {"tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"}
    | {"include_reasoning", "seed", "stop", "dimensions"}
).union(PENALTIES_AND_BIASES, VLLM_SAMPLING, OPENAI_ONLY, NOT_IN_VLLM, GUARDED)
_INSTRUCTING_ROLES = (Raw(b'"system"'), Raw(b'"developer"'))
_PROMPT_STEPS_KB = (16, 64, 256, 1024)
_MAX_TOKENS_STEPS = (4096, 16_384, 65_536)


def features_of(payload: Payload) -> Features:
    options = payload.options
    names = [
        name if name in _KNOWN else "other fields"
        for name, value in options.items()
        if name not in _ORDINARY and value is not False
    ]
    if options.get("temperature") == 0:
        names.append("temperature 0")
    if options.get("tool_choice") not in (None, "auto", "none"):
        names.append("a forced tool call")
    if isinstance(form := options.get("response_format"), dict) and "json_schema" in form:
        names.append("a JSON schema")
    if payload.messages and payload.messages[0]["role"] in _INSTRUCTING_ROLES:
        names.append("a system message")
    if payload.operation != "chat":
        names.append(f"the {payload.operation} route")
    if payload.adapter:
        names.append(f"the adapter {payload.adapter}")
    if payload.media_parts:
        names.append("an image" if payload.media_parts == 1 else "several images")
    if step := _last_step(_PROMPT_STEPS_KB, payload.prompt_bytes // 1000):
        names.append(f"a prompt over {step} kB")
    if step := _last_step(_MAX_TOKENS_STEPS, payload.max_tokens or 0):
        names.append(f"max_tokens over {step}")
    return frozenset(names)


def _last_step(steps: tuple[int, ...], size: int) -> int:
    return max(step for step in steps if step < size) if size > steps[0] else 0
