"""What open requests hold in memory, as a multiple of what counts towards `total_body_bytes`.

python -m benchmarks.body_memory
"""

import asyncio
import gc
import tracemalloc
from contextlib import closing

import uvloop

from benchmarks.size.bodies import APIS, encoded
from tests.support.caller import Caller, request_bytes
from tests.support.gateway import HELLO, eventually, gateway_for

_REQUESTS = 8
_TEXT = "Read the file, and mend the parser. " * 30_000
_CHAT, _RESPONSES = APIS["chat"][0], APIS["Responses"][0]


def bodies():
    """Yields what each body is mostly, its route, and its fields."""
    for api, (path, turn, field) in APIS.items():
        limit = {"max_tokens": 64} if api == "Messages" else {}
        for kind, content, count in (("Text", _TEXT, 1), ("Short messages", "Go on.", 20_000)):
            messages = [{"role": "user", "content": content}] * count
            yield f"{kind}, through {api}", path, {field: messages, **limit}
        yield f"Tools, through {api}", path, {field: HELLO, "tools": turn()["tools"] * 6, **limit}
    yield "Empty lists", _CHAT, {"messages": HELLO, "extra": [[]] * 100_000}
    yield "Short numbers", _CHAT, {"messages": HELLO, "extra": [0.5] * 250_000}
    yield "`instructions` with an emoji", _RESPONSES, {"input": "Hi", "instructions": f"{_TEXT}🙂"}


async def multiple(path, fields):
    """Measured while the requests wait on a backend that never answers."""
    waiting = []

    async def stay_silent(reader, writer):
        with closing(writer):
            if await reader.read(4) == b"POST":
                waiting.append(writer)
            else:
                writer.write(b"HTTP/1.1 404 Not Found\r\n")
                writer.write(b"content-length: 0\r\nconnection: close\r\n\r\n")
            while await reader.read(2**16):
                pass

    body = encoded(fields, escaped=True)
    async with await asyncio.start_server(stay_silent, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        backends = {
            "silent": {"kind": "openai", "url": url, "model": "any", "price": {"hourly": 0}}
        }
        async with gateway_for(backends, routing={"hold": False}) as served:
            callers = [await Caller.connect(served.url) for _ in range(_REQUESTS)]
            tracemalloc.start()
            for caller in callers:
                caller.send(request_bytes(body, path=path))
            await eventually(lambda: len(waiting) == _REQUESTS, within_s=120)
            # The last body is still on its way to the backend.
            await asyncio.sleep(0.5)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0] / served.gateway.held_body_bytes
            tracemalloc.stop()
            for caller in callers:
                caller.hang_up()
    return held


if __name__ == "__main__":
    for kind, path, fields in bodies():
        print(f"{kind}: {uvloop.run(multiple(path, fields)):.1f}", flush=True)
