"""An answer in the form of OpenAI's Responses API."""

import time
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import ClassVar

import msgspec
from starlette.types import Scope, Send

from backends.payload import Payload
from backends.replies import Json
from router.api.chat_request import Fields
from router.api.responses.fields import JsonSchema, PlainText, ResponsesRequest
from router.api.responses.output import OutputItems
from router.api.responses.recent import RecentItems
from router.api.responses.request import parse_request
from router.api.responses.tools import tools_shown
from router.api.translation.answer import new_id, usage_detail
from router.api.translation.reply import TranslatedReply
from router.config.schema import Limits
from router.errors import ApiError

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# A failed response takes only OpenAI's own codes. The `error` event has the gateway's.
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesReply(TranslatedReply):
    _PARAMS: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_completion_tokens": "max_output_tokens",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    def __init__(self, recent: RecentItems, scope: Scope, send: Send, request_id: str) -> None:
        super().__init__(scope, send, request_id)
        self._recent = recent
        self._sequence = count()

    def parse(self, body: bytes, key_name: str, limits: Limits) -> tuple[Fields, Payload]:
        self._recent.limit_to(limits.recent_output_bytes)
        recall = partial(self._recent.recall, key_name)
        asked, toolset, fields, chat = parse_request(body, recall)
        self._key_name, self._store, self.hosted_tools = key_name, asked.store, toolset.hosted
        self._blank = _blank_response(asked)
        as_summary = bool(asked.reasoning.summary)
        self._output = OutputItems(self._emit, toolset, reasoning_as_summary=as_summary)
        self._answer, self._max_answer_bytes = self._output.answer, limits.reply_bytes
        return fields, chat

    def _begin(self) -> None:
        self._emit("response.created", {"response": self._blank})
        self._emit("response.in_progress", {"response": self._blank})

    def _read(self, choice: Json) -> None:
        self._output.add(choice, self.streaming)

    def _finish(self, usage: Json) -> Json:
        reason = _INCOMPLETE.get(self._output.answer.finish_reason)
        status = "incomplete" if reason else "completed"
        self._output.close(status)
        items = self._output.json()
        if self._store:
            for item in items:
                self._recent.keep(self._key_name, item)
        response = self._blank | {
            "status": status,
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": {"reason": reason} if reason else None,
            "output": items,
            "usage": _usage(usage),
        }
        self._emit(f"response.{status}", {"response": response})
        return response

    def _fail(self, error: ApiError) -> None:
        # The flat fields are the documented event. Only a nested `error` makes the Python SDK
        # raise, and without that a loop over the deltas would take a cut answer for a whole one.
        flat = {"code": error.code, "message": error.message, "param": error.param}
        self._emit("error", flat | error.body())
        self._output.abandon()
        cause = {"code": _FAILURE_CODES.get(error.status, "server_error"), "message": error.message}
        failed = {"status": "failed", "error": cause, "output": self._output.json()}
        self._emit("response.failed", {"response": self._blank | failed})

    def _heartbeat(self) -> bytes:
        # Codex counts only events as activity, so one that changes nothing follows the comment.
        if not self._begun:
            self._begin_once()
        elif self._output.has_items:
            self._output.send_empty_delta()
        else:
            # These two can be as long as a prompt, and have been sent already.
            brief: Json = self._blank | {"instructions": None, "tools": []}
            self._emit("response.in_progress", {"response": brief})
        return super()._heartbeat() + self._take_events()

    def _emit(self, kind: str, fields: Json) -> None:
        super()._emit(kind, {"sequence_number": next(self._sequence), **fields})


def _blank_response(fields: ResponsesRequest) -> Json:
    """A response repeats the settings that it was made with.

    The Open Responses schema allows no null for some. If unset, they show OpenAI's defaults.
    """
    text_format = msgspec.to_builtins(fields.text.format or PlainText())
    if isinstance(fields.text.format, JsonSchema):
        text_format = {"description": None, "strict": False} | text_format
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": fields.model,
        "output": [],
        "usage": None,
        "background": False,
        "frequency_penalty": fields.frequency_penalty,
        "instructions": fields.instructions,
        "max_output_tokens": fields.max_output_tokens,
        "max_tool_calls": fields.max_tool_calls,
        "metadata": fields.metadata,
        "parallel_tool_calls": fields.parallel_tool_calls is not False,
        "presence_penalty": fields.presence_penalty,
        "previous_response_id": None,
        "prompt_cache_key": fields.prompt_cache_key,
        "reasoning": msgspec.to_builtins(fields.reasoning),
        "safety_identifier": fields.safety_identifier,
        "service_tier": "default",
        "store": False,
        "temperature": 1.0 if fields.temperature is None else fields.temperature,
        "text": {"format": text_format, "verbosity": fields.text.verbosity or "medium"},
        "tool_choice": fields.tool_choice,
        "tools": tools_shown(fields.tools),
        "top_logprobs": fields.top_logprobs,
        "top_p": 1.0 if fields.top_p is None else fields.top_p,
        "truncation": "disabled",
        "user": fields.user,
    }


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {
            name: usage_detail(usage, "prompt", name)
            for name in ("cached_tokens", "cache_write_tokens")
        },
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {
            "reasoning_tokens": usage_detail(usage, "completion", "reasoning_tokens")
        },
        "total_tokens": usage["total_tokens"],
        "cost": usage["cost"],
    }
