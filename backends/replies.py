"""Reading an answer, streamed or whole, into one form whichever backend made it. No I/O.

An answer is whole only when every choice has a finish reason that says so. Neither `[DONE]` nor
the end of the connection is proof: a proxy can add those to a stream that died.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from backends.chunk_fast_path import ChunkTemplate
from backends.error_replies import ErrorReply
from backends.errors import Broken, UpstreamError
from backends.reasoning import NAMES as REASONING_NAMES
from backends.sse import EventParser
from backends.types import Usage

Json = dict[str, Any]
Classifier = Callable[[ErrorReply], UpstreamError]

# Any other reason, such as vLLM's `abort`, is taken to mean that the answer was cut.
_FINISH_REASONS = {
    **{name: name for name in ("stop", "length", "tool_calls", "content_filter", "function_call")},
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "model_length", "repetition"), "length"),
    "tool_use": "tool_calls",
}
_NOT_TEXT = ("reasoning", "tool_calls", "function_call", "refusal", "audio")
# What code that walks a reply raises when the reply has another shape.
MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, RecursionError)

_decode = msgspec.json.Decoder().decode


class AnswerReader:
    """Reads one chat answer. Usage is removed from the chunks and kept in `usage`."""

    _EXPECTED = "a chat completion"

    def __init__(
        self,
        model: str,
        choices: int,
        classify: Classifier,
        max_event_bytes: int,
        hides_reasoning: bool = False,
    ) -> None:
        self._hides_reasoning = hides_reasoning
        self.model = model
        self._classify = classify
        self._parser = EventParser(max_event_bytes)
        self._template: ChunkTemplate | None = None
        self._unfinished = set(range(choices))
        self._calling_tools: set[int] = set()
        # Deltas with content so far. Each holds at least one token.
        self.deltas = 0
        # The size of all that the model has written, hidden reasoning too, and the spaces in it.
        self.output_bytes = self.spaces = 0
        # The field that held reasoning, as the server named it.
        self.reasoning_name = ""
        self.plain_text = True
        self.finished = self.reached_limit = False
        self.done = False
        self.error: UpstreamError | None = None
        # The latest usage report. Backends repeat it or send running totals, so it is not summed.
        self.usage: Json | None = None
        # The chunk with usage and no choices, kept for its other fields.
        self.usage_chunk: Json | None = None

    def feed(self, data: bytes) -> list[Json]:
        """The chunks in a stream's next bytes. Those before an error are still returned.

        Empty `data` marks the end of the stream. The next call may overwrite the returned chunks.
        """
        if self._template and (chunks := self._template.match(data)):
            self.deltas += 1
            self._measure(self._template.text)
            return chunks
        whole, usage = self._parser.between_events, self.usage
        chunks = self._read_events(data)
        alone = whole and len(chunks) == 1 and data.count(b"\n") == 2 and data.endswith(b"\n\n")
        plain = alone and self.usage is usage and not (self.done or self.error)
        if self._hides_reasoning and b'"reasoning' in data:
            plain = False
        self._template = ChunkTemplate.of(data, chunks[0]) if plain else None
        return chunks

    def read_whole(self, body: bytes) -> Json:
        """An answer that was not streamed."""
        try:
            completion = self._read_envelope(_decode_leniently(body))
            for choice in completion["choices"]:
                self._read_message(choice)
        except MISSHAPEN:
            raise Broken(f"sent a reply that is not {self._EXPECTED}") from None
        if not self.finished:
            raise Broken("sent an answer with no finish reason")
        return completion

    def counted(self) -> Usage | None:
        """The token counts that the backend has reported, if it has reported any."""
        return self._counts(self.usage or {})

    def reasoning_tokens(self) -> int:
        """Those of the counted output tokens that the backend says, or implies, were reasoning."""
        usage, counted = self.usage or {}, self.counted()
        written = _count(usage, "completion_tokens", "output_tokens")
        stated = _count(usage.get("completion_tokens_details"), "reasoning_tokens")
        return max(stated, counted.output_tokens - written if counted else 0)

    def _counts(self, usage: Json) -> Usage | None:
        """A count that is missing or unreadable is 0, unless the total gives it."""
        prompt = _count(usage, "prompt_tokens", "input_tokens")
        output = _count(usage, "completion_tokens", "output_tokens")
        total = _count(usage, "total_tokens")
        if not (prompt or output or total):
            return None
        if output and not prompt:
            prompt = max(total - output, 0)
        # Some providers leave reasoning out of `completion_tokens`, and still bill it.
        reasoning = _count(usage.get("completion_tokens_details"), "reasoning_tokens")
        output = max(output + reasoning if reasoning > output else output, total - prompt)
        details = usage.get("prompt_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        known = isinstance(cached, int) and 0 <= cached <= prompt
        return Usage(prompt, output, cached if known else None)

    def _read_events(self, data: bytes) -> list[Json]:
        chunks = []
        self.done = not data
        try:
            for name, payload in self._parser.feed(data):
                if payload.startswith(b"[DONE]"):
                    self.done = True
                    break
                if payload and name != b"ping" and (chunk := self._read_chunk(name, payload)):
                    chunks.append(chunk)
        except UpstreamError as error:
            self.error = error
        except MISSHAPEN:
            self.error = Broken(f"sent an event that is not {self._EXPECTED} chunk")
        return chunks

    def _read_chunk(self, name: bytes, payload: bytes) -> Json | None:
        if name == b"error":
            raise self._classify(ErrorReply.from_json(_decode_or_text(payload)))
        usage_before = self.usage
        chunk = self._read_envelope(_decode_leniently(payload))
        choices = chunk.get("choices")
        if not choices:
            chunk["choices"] = []
            if self.usage is usage_before:
                return chunk
            self.usage_chunk = chunk
            return None
        deltas, finished, size = self.deltas, self.finished, self.output_bytes
        try:
            for choice in choices:
                self._read_delta(choice)
        except Exception:
            # The caller will never see this chunk, so do not count its tokens or its finish.
            self.deltas, self.finished = deltas, finished
            raise
        only_hidden = self._hides_reasoning and self.deltas == deltas and self.output_bytes > size
        return None if only_hidden and not any(it.get("finish_reason") for it in choices) else chunk

    def _read_envelope(self, reply: Json) -> Json:
        if reply.get("error") or reply.get("object") == "error":
            raise self._classify(ErrorReply.from_json(reply))
        usage = reply.pop("usage", None)
        if x_groq := reply.pop("x_groq", None):
            if x_groq.get("error"):
                raise self._classify(ErrorReply.from_json(x_groq))
            # In an unstreamed answer, `x_groq.usage` holds cache figures and no token counts.
            if not usage and "prompt_tokens" in (x_groq.get("usage") or ()):
                usage = x_groq["usage"]
        if usage:
            self.usage = dict(usage)
        reply["model"] = self.model
        return reply

    def _read_message(self, choice: Json) -> None:
        self._read_output(choice, choice["message"])

    def _read_delta(self, choice: Json) -> None:
        if (delta := choice.get("delta")) is None:
            delta = choice["delta"] = {}
        self._read_output(choice, delta)

    def _read_output(self, choice: Json, output: Json) -> None:
        if "reasoning" in output or "reasoning_content" in output or self._hides_reasoning:
            self._read_reasoning(choice, output)
        if content := output.get("content"):
            self._measure(content)
        # Most deltas hold content and nothing else.
        if (len(output) > 1 or not content) and any(map(output.get, _NOT_TEXT)):
            self.deltas += 1
            self.plain_text = False
            for name in ("tool_calls", "function_call", "refusal"):
                self._measure(output.get(name) or "")
            if output.get("tool_calls"):
                self._calling_tools.add(choice.get("index", 0))
        elif content:
            self.deltas += 1
        if reason := choice.get("finish_reason"):
            self._finish(choice, reason)

    def _read_reasoning(self, choice: Json, output: Json) -> None:
        name = next((it for it in REASONING_NAMES if output.get(it)), "")
        text = output.get(name)
        output.pop("reasoning_content", None)
        output["reasoning"] = text or output.get("reasoning")
        if text:
            self.reasoning_name = name
            self._measure(text)
        if self._hides_reasoning:
            for hidden in ("reasoning", "reasoning_details", "thinking", "thinking_blocks"):
                output.pop(hidden, None)
            if text:
                # These would spell it out.
                choice.update(dict.fromkeys(choice.keys() & {"logprobs", "token_ids"}))

    def _measure(self, written: Any) -> None:
        """Text, or the strings inside a tool call."""
        if isinstance(written, str):
            is_ascii = written.isascii()
            self.output_bytes += len(written if is_ascii else written.encode(errors="replace"))
            self.spaces += written.count(" ")
        elif isinstance(written, list | dict):
            for part in written.values() if isinstance(written, dict) else written:
                self._measure(part)

    def _finish(self, choice: Json, reason: str) -> None:
        if reason not in _FINISH_REASONS:
            named = reason if re.fullmatch(r"[a-z_]{1,40}", reason) else "unknown"
            raise Broken(f"gave up on the answer (finish reason: {named})")
        index, reason = choice.get("index", 0), _FINISH_REASONS[reason]
        # vLLM ends a call to a named tool with `stop`, and Groq with `tool_calls`.
        calling = reason == "stop" and index in self._calling_tools
        choice["finish_reason"] = "tool_calls" if calling else reason
        self.reached_limit |= reason == "length"
        self._unfinished.discard(index)
        self.finished = not self._unfinished


def _count(counts: Any, *names: str) -> int:
    for name in names if isinstance(counts, dict) else ():
        if isinstance(value := counts.get(name), (int, float)) and 0 < value < 2**32:
            return int(value)
    return 0


def encode(value: Any) -> bytes:
    """JSON for the caller. A lone surrogate is kept, as the next chunk may complete the pair."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def _decode_leniently(payload: bytes) -> Any:
    try:
        return _decode(payload)
    except ValueError:
        # The standard library also takes lone surrogates, and -Infinity as a logprob.
        return json.loads(payload, parse_constant=lambda _: -9999.0)


def _decode_or_text(payload: bytes) -> Any:
    try:
        return _decode(payload)
    except ValueError:
        return payload.decode(errors="replace")
