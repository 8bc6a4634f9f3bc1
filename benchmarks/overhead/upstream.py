"""An upstream that costs almost nothing and keeps a fixed pace, in vLLM's wire format.

A request sets the answer's length with `max_tokens`, and the time between tokens in its prompt.
Each streamed token is the time at which it was sent. Under `/engine-N` it also has gauges.
"""

import asyncio
import json
import re
import sys
from time import monotonic, monotonic_ns

import httptools
import uvloop

MODEL = "bench"

_MAX_TOKENS = re.compile(rb'"max_(?:completion_)?tokens": ?(\d+)')
_GAP_MS = re.compile(rb"gap-(\d+)")
_STREAM = re.compile(rb'"stream": ?true')
_HEAD = b'{"id":"chatcmpl-9f3c1b7e5d2a4c68","created":1760000000,"model":"%b",' % MODEL.encode()
_CHUNK = b'data: %b"object":"chat.completion.chunk","choices":%%b}\n\n' % _HEAD
_DELTA = _CHUNK % b'[{"index":0,"delta":%b,"logprobs":null,"finish_reason":%b,"token_ids":null}]'
_TOKEN = _DELTA % (b'{"content":" t%d"}', b"null")
_USAGE = b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}'
_WHOLE = _HEAD + (
    b'"object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant",'
    b'"content":"%b"},"logprobs":null,"finish_reason":"length"}],%b}'
)
_MODELS = json.dumps({"object": "list", "data": [{"id": MODEL, "max_model_len": 262_144}]})
# An idle engine. As in vLLM's 50 kB, nearly all of it is histograms.
_LABELS = b'engine="0",model_name="%b"' % MODEL.encode()
_METRICS = b"".join(
    b"vllm:%b{%b} 0.0\n" % (name, _LABELS)
    for name in (b"num_requests_running", b"num_requests_waiting", b"kv_cache_usage_perc")
) + b"".join(
    b'vllm:request_decode_time_seconds_bucket{%b,le="%d.0"} 0.0\n' % (_LABELS, bound)
    for bound in range(560)
)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.path, self.pieces = url, []

    def on_body(self, piece):
        self.pieces.append(piece)

    def on_message_complete(self):
        if self.path.endswith(b"/chat/completions"):
            self.answer(b"".join(self.pieces))
        elif self.path.endswith(b"/models"):
            self.reply(_MODELS.encode())
        elif self.path.startswith(b"/engine-") and self.path.endswith(b"/metrics"):
            self.reply(_METRICS)
        else:
            self.reply(b"{}", 200 if self.path == b"/health" else 404)

    def answer(self, body):
        tokens, prompt_tokens = int(_MAX_TOKENS.search(body)[1]), len(body) // 4
        usage = _USAGE % (prompt_tokens, tokens, prompt_tokens + tokens)
        if not _STREAM.search(body):
            self.reply(_WHOLE % (b" word" * tokens, usage))
            return
        self.transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\n\r\n"
            + _framed(_DELTA % (b'{"role":"assistant","content":""}', b"null"))
        )
        self.send_token(tokens, monotonic(), int(_GAP_MS.search(body)[1]) / 1000, usage)

    def send_token(self, left, due_at, gap_s, usage):
        if self.transport.is_closing():
            return
        data = _framed(_TOKEN % (monotonic_ns() // 1000))
        if left > 1:
            due_at += gap_s
            loop = asyncio.get_running_loop()
            loop.call_later(due_at - monotonic(), self.send_token, left - 1, due_at, gap_s, usage)
        else:
            ending = _DELTA % (b"{}", b'"length"') + _CHUNK % (b"[]," + usage)
            data += _framed(ending + b"data: [DONE]\n\n") + _framed(b"")
        self.transport.write(data)

    def reply(self, body, status=200):
        self.transport.write(
            b"HTTP/1.1 %d OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
            % (status, len(body), body)
        )


def _framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def _serve(port):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", port, backlog=8192)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
