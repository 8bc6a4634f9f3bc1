"""Large request bodies: a coding agent's turn in each API, and bodies that are far larger."""

import inspect
import json
from functools import partial
from time import monotonic

import psutil

from benchmarks.overhead.gateways import started
from benchmarks.size.meters import call, cpu_per_call_us, require, with_longest_stall_ms

# Source code, so that it has the quotes, backslashes and brackets of what an agent reads.
_CODE = inspect.getsource(json.decoder)
# 38 bytes in JSON, or 74 with Unicode escapes.
_CHINESE = "潮水在中午转向了。记下来\n"
_SYSTEM = "You are a coding agent. Read before you edit, and run the tests afterwards.\n" * 160
_SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": "string", "description": "What it is for, in one line."}
        for name in ("path", "pattern", "mode", "text")
    },
    "required": ["path"],
}
_TOOLS = [(f"tool_{number}", "Says when to use this tool. " * 40) for number in range(20)]
_ASK, _SAID, _ARGUMENTS = "Mend the parser.", "I will read the next file.", {"path": "src/parse.py"}
# With the tools and the system prompt, these make 400 KB.
_RESULTS = [(f"call_{n}", _CODE[50 * n : 50 * n + 3200]) for n in range(100)]


def _chat():
    messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _ASK}]
    function = {"name": "tool_0", "arguments": json.dumps(_ARGUMENTS)}
    for call_id, text in _RESULTS:
        calls = [{"id": call_id, "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": _SAID, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
    functions = [{"name": n, "description": about, "parameters": _SCHEMA} for n, about in _TOOLS]
    tools = [{"type": "function", "function": it} for it in functions]
    return {"messages": messages, "tools": tools, "max_tokens": 64}


def _messages():
    messages = [{"role": "user", "content": _ASK}]
    for call_id, text in _RESULTS:
        use = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": _ARGUMENTS}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": _SAID}, use]})
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        messages.append({"role": "user", "content": [result]})
    tools = [{"name": n, "description": about, "input_schema": _SCHEMA} for n, about in _TOOLS]
    return {"system": _SYSTEM, "messages": messages, "tools": tools, "max_tokens": 64}


def _responses():
    items = [{"role": "user", "content": _ASK}]
    function = {"name": "tool_0", "arguments": json.dumps(_ARGUMENTS)}
    for call_id, text in _RESULTS:
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": _SAID}]})
        items.append({"type": "function_call", "call_id": call_id, **function})
        items.append({"type": "function_call_output", "call_id": call_id, "output": text})
    functions = [{"name": n, "description": about, "parameters": _SCHEMA} for n, about in _TOOLS]
    tools = [{"type": "function", **it} for it in functions]
    return {"instructions": _SYSTEM, "input": items, "tools": tools, "max_output_tokens": 64}


APIS = {
    "chat": ("/v1/chat/completions", _chat, "messages"),
    "Messages": ("/v1/messages", _messages, "messages"),
    "Responses": ("/v1/responses", _responses, "input"),
}


def encoded(fields, escaped=False):
    body = {"model": "chat", **fields}
    return json.dumps(body, separators=(",", ":"), ensure_ascii=escaped).encode()


async def _answered(gateway, path, body):
    status, reply = await call(gateway, path, body)
    require(status == 200 and reply.count(b" word") == 64, reply)


async def agent_turn(upstream_url):
    async with started("latency-router", upstream_url) as gateway:
        for name, (path, turn, _) in APIS.items():
            send = partial(_answered, gateway, path, encoded(turn()))
            cpu_us = await cpu_per_call_us(gateway, send, clients=4)
            yield f"A 400 KB agent turn through {name}, ms", cpu_us / 1000


async def huge_bodies(upstream_url):
    text, short = _CODE * (19_000_000 // len(_CODE)), {"role": "user", "content": "Go on."}
    kinds = {
        # Just too small to be worked on in a thread.
        "2 MB of text": [{"role": "user", "content": text[:1_900_000]}],
        "20 MB of text": [{"role": "user", "content": text}],
        "20 MB of Chinese": [{"role": "user", "content": _CHINESE * (20_000_000 // 38)}],
        "20 MB of Chinese, escaped": [{"role": "user", "content": _CHINESE * (20_000_000 // 74)}],
        "90,000 messages": [short] * 90_000,
        "600,000 messages": [short] * 600_000,
    }
    for kind, messages in kinds.items():
        stalls_ms, times_s = [], []
        async with started("latency-router", upstream_url) as gateway:
            for path, turn, field in APIS.values():
                body = encoded(turn() | {field: messages}, escaped="escaped" in kind)
                began_at = monotonic()
                sending = call(gateway, path, body)
                (status, reply), stall_ms = await with_longest_stall_ms(gateway, sending)
                require(status == (413 if len(messages) == 600_000 else 200), reply)
                stalls_ms.append(stall_ms)
                times_s.append(monotonic() - began_at - 0.2)
            yield f"{kind}: longest stall, ms", max(stalls_ms)
            yield f"{kind}: longest time to its {status}, s", max(times_s)
            yield f"{kind}: peak resident memory, MiB", _peak_mib(gateway.process)


def _peak_mib(process: psutil.Process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
