"""Continuing a broken plain-text stream on another backend."""

from dataclasses import replace

from msgspec import Raw, structs

from backends.errors import Broken, Busy
from backends.payload import ASSISTANT, Payload
from backends.replies import Json, encode
from router.dispatch.attempt import Attempt

# With any of these the answer is not plain text, or a second engine could not pick up its state.
_NOT_PLAIN = (
    "tools",
    "functions",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "logprobs",
    "echo",
    "audio",
    "min_tokens",
)


def is_continuable(payload: Payload) -> bool:
    options = payload.options
    return (
        payload.continuation
        and payload.stream
        and payload.operation == "chat"
        and options.get("n", 1) == 1
        and options.get("response_format", {}).get("type", "text") == "text"
        and not any(map(options.get, _NOT_PLAIN))
        and payload.messages[-1]["role"] != ASSISTANT
    )


class Continuation:
    """Sees every chunk on its way out, and makes those of a later backend fit the earlier ones."""

    def __init__(self, payload: Payload) -> None:
        payload.running_usage = True
        self._payload = payload
        # As counted by the first backend, if its stream broke.
        self.prompt_tokens: int | None = None
        self._pieces: list[str] = []
        self._first: Json | None = None
        self._resumed = False
        # Whitespace that the caller has, and that the next backend will write again.
        self._overlap = ""

    def resume(self, broken: Attempt) -> Payload | None:
        """The chat that asks for the rest of the answer, if another backend can write that."""
        payload, request, reader = self._payload, broken.flight.request, broken.reader
        if not (isinstance(broken.error, Broken | Busy) and reader.plain_text):
            return None
        if broken.endpoint.upstream.model.is_gpt_oss:
            return None
        usage = reader.counted()
        if usage and broken.record.role != "continuation":
            self.prompt_tokens = usage.input_tokens
        # Not the tokens billed: that estimate errs high, and would end the answer early.
        tokens_sent = max(reader.deltas, usage.output_tokens if usage else 0)
        tokens_left = request.max_tokens - tokens_sent if request.max_tokens else None
        if tokens_left is not None and tokens_left <= 0:
            return None
        request.max_tokens = tokens_left
        request.prompt_tokens_max += 2 * broken.record.output_tokens
        # The caller is watching a stalled answer, so it does not wait for a cheaper backend.
        request.budget = replace(request.budget, may_hold=False, may_queue=False)

        # A trailing space tokenises differently from the one that starts the next word.
        text = "".join(self._pieces)
        prefix = text.rstrip()
        self._resumed, self._overlap = True, text[len(prefix) :]

        options = dict(payload.options)
        for name in options.keys() & {"max_tokens", "max_completion_tokens"}:
            options[name] = tokens_left
        messages = payload.messages
        if prefix:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
            messages = [*messages, {"role": ASSISTANT, "content": Raw(encode(prefix))}]
        return structs.replace(payload, messages=messages, options=options, max_tokens=tokens_left)

    def pass_on(self, chunks: list[Json]) -> None:
        for chunk in chunks:
            self._first = self._first or chunk
            if self._resumed:
                chunk["id"], chunk["created"] = self._first.get("id"), self._first.get("created")
            for choice in chunk["choices"]:
                delta = choice["delta"]
                if self._resumed:
                    delta.pop("role", None)
                if isinstance(content := delta.get("content"), str):
                    delta["content"] = self._skip_overlap(content)
                    self._pieces.append(delta["content"])

    def _skip_overlap(self, content: str) -> str:
        while content and self._overlap:
            if content[0] == self._overlap[0]:
                content, self._overlap = content[1:], self._overlap[1:]
            else:
                self._overlap = ""
        return content
