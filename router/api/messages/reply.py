"""An answer in the form of Anthropic's Messages API."""

from collections.abc import Mapping
from typing import ClassVar

from starlette.types import Scope, Send

from backends.payload import Payload
from backends.replies import Json
from router.api.anthropic_errors import anthropic_error
from router.api.chat_request import Fields
from router.api.messages.fields import CountTokensRequest, MessagesRequest
from router.api.messages.output import ContentBlocks
from router.api.messages.request import parse_request
from router.api.translation.answer import new_id, usage_detail
from router.api.translation.reply import TranslatedReply
from router.config.schema import Limits
from router.errors import ApiError

# A backend counts tokens only at the end. The counts in `message_delta` replace these.
_NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0}


class MessagesReply(TranslatedReply):
    _REQUEST: ClassVar[type[CountTokensRequest]] = MessagesRequest
    _PARAMS: ClassVar[Mapping[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
        "stop": "stop_sequences",
    }

    def __init__(self, scope: Scope, send: Send, request_id: str) -> None:
        super().__init__(scope, send, request_id)
        self.headers = [(b"request-id", request_id.encode())]

    def parse(self, body: bytes, key_name: str, limits: Limits) -> tuple[Fields, Payload]:
        asked, self.hosted_tools, fields, chat = parse_request(body, self._REQUEST)
        self._blank = _blank_message(asked.model)
        show_thinking = not (asked.thinking and asked.thinking.type == "disabled")
        self._blocks = ContentBlocks(self._emit, asked.stop_sequences, show_thinking)
        self._answer, self._max_answer_bytes = self._blocks.answer, limits.reply_bytes
        return fields, chat

    def _begin(self) -> None:
        self._emit("message_start", {"message": self._blank})

    def _read(self, choice: Json) -> None:
        self._blocks.add(choice, self.streaming)

    def _finish(self, usage: Json) -> Json:
        content, stop = self._blocks.finish()
        counts = _usage(usage) | {"cost": usage["cost"]}
        self._emit("message_delta", {"delta": stop, "usage": counts})
        self._emit("message_stop", {})
        return self._blank | {"content": content, **stop, "usage": counts}

    def _fail(self, error: ApiError) -> None:
        self._emit("error", self._error_body(error))

    def _error_body(self, error: ApiError) -> Json:
        return anthropic_error(error, self.request_id)

    def _heartbeat(self) -> bytes:
        # `message_start` must be the first event, and only it names the model that answers.
        if not self._begun:
            return super()._heartbeat()
        self._emit("ping", {})
        return self._take_events()


class TokenCountReply(MessagesReply):
    _REQUEST = CountTokensRequest


def _blank_message(model: str) -> Json:
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(_NO_USAGE),
    }


def _usage(usage: Json) -> Json:
    """Anthropic's three input counts add up to the prompt, where chat's details are parts of it."""
    read = usage_detail(usage, "prompt", "cached_tokens")
    uncached = usage["prompt_tokens"] - read
    written = min(usage_detail(usage, "prompt", "cache_write_tokens"), uncached)
    counts: Json = {
        "input_tokens": uncached - written,
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": read,
        "output_tokens": usage["completion_tokens"],
    }
    if thinking := usage_detail(usage, "completion", "reasoning_tokens"):
        counts["output_tokens_details"] = {"thinking_tokens": thinking}
    return counts
