"""The caller. It sends the same bytes to every gateway, and checks that each answer is whole."""

import itertools
import json
import re
from time import monotonic, monotonic_ns

from backends.http import Pool
from benchmarks.overhead.gateways import KEY

_TOKEN = re.compile(rb'" t(\d+)"')
_PROSE = 'She said, "the tide turns at noon", and wrote it in the log with the rest.\n'
_numbers = itertools.count()


class WrongAnswer(Exception):
    pass


class Client:
    def __init__(self, url, tokens, prompt_bytes=1000, gap_ms=None, headers=None, model="chat"):
        """With `gap_ms`, answers are streamed at that pace."""
        prompt = (_PROSE * (prompt_bytes // len(_PROSE) + 1))[:prompt_bytes]
        if gap_ms is not None:
            prompt = f"gap-{gap_ms} {prompt}"
        # No two prompts begin alike.
        body = {"model": model, "messages": [{"role": "user", "content": f"%d. {prompt}"}]}
        body["max_tokens"] = self._tokens = tokens
        body["stream"] = gap_ms is not None
        self._before, self._after = json.dumps(body).encode().split(b"%d")
        self._headers = {"authorization": f"Bearer {KEY}", **(headers or {})}
        self._pool = Pool(url)
        # Streams that have had their first token and not their last.
        self.open = 0
        self.first_token_s = []
        self.token_delay_s = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.close()

    async def whole(self):
        body = await (await self._send()).read_all(1 << 20)
        if body.count(b" word") != self._tokens:
            raise WrongAnswer(body[:300])

    async def stream(self):
        sent_at = monotonic()
        response = await self._send()
        tokens, unfinished, events = 0, b"", b""
        while data := await response.read():
            events, _, unfinished = (unfinished + data).rpartition(b"\n\n")
            for sent_us in _TOKEN.findall(events):
                if not tokens:
                    self.first_token_s.append(monotonic() - sent_at)
                    self.open += 1
                tokens += 1
                self.token_delay_s.append(monotonic_ns() / 1e9 - int(sent_us) / 1e6)
        self.open -= 1
        if tokens != self._tokens or not events.endswith(b"[DONE]"):
            raise WrongAnswer(f"{tokens} of {self._tokens} tokens, then {events[-300:]}")

    async def _send(self):
        body = b"%b%d%b" % (self._before, next(_numbers), self._after)
        response = await self._pool.request(
            "POST", "/v1/chat/completions", self._headers, body, connect_s=60
        )
        if response.status != 200:
            raise WrongAnswer(f"{response.status} {(await response.read_all(1 << 20))[:300]}")
        return response
