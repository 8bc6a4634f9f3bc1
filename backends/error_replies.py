"""Reading an upstream's error, in any of its shapes, and placing it in the error tree.

Known wordings only save a call. An unknown 400 is `Rejected`, and `dispatch.retry` then finds out
whose fault it is.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Self

import msgspec

from backends.errors import (
    Blocked,
    Broken,
    Busy,
    Filtered,
    Rejected,
    TooLong,
    Unsuited,
    Unsupported,
    UpstreamError,
)

_MAX_PLACEHOLDER_CHARS = 5
_MAX_MESSAGE_CHARS = 600
_TOO_LONG = re.compile(
    r"maximum context length|maximum model length|cannot be greater than max_model_len"
    r"|context_length_exceeded|exceed_context_size_error|context window",
    re.IGNORECASE,
)
# As vLLM, OpenAI and llama.cpp word it.
_CONTEXT_TOKENS = re.compile(r"(?:context|model) (?:length|size) (?:is |of |\()(\d{1,9})\b")
# The request is sound, but this server was built or started without something that it needs.
_LACKING = re.compile(
    r"unsupported|not supported|does not support|tool choice requires|requires --"
    r"|not a multimodal model",
    re.IGNORECASE,
)
_FAILED_GENERATION_CODES = ("tool_use_failed", "json_validate_failed", "output_parse_failed")
_CONTENT_REFUSAL = re.compile(r"content_(filter|policy)|moderation|safety", re.IGNORECASE)
_ACCOUNT_CODE = re.compile(
    r"blocked_api_access|FAILED_PRECONDITION|API_KEY_INVALID|billing|insufficient_(quota|credit)"
    r"|(account|organization)_(deactivated|delinquent|restricted|suspended)"
    r"|model_terms_required"
)
# Matched only at the start. The rest may quote a caller, who must not be able to block a backend.
_ACCOUNT_MESSAGE = re.compile(
    r"(your |this )?(credit balance is|API key (is )?not valid|(account|organi[sz]ation) "
    r"(has been|is) (blocked|deactivated|disabled|restricted|suspended))",
    re.IGNORECASE,
)
_ACCOUNT_IDS = re.compile(
    r"\b(org|proj|acct)[_-]\w+|\b(projects|billingAccounts)/[^\s`'\"]+|\b[\w.+-]{1,64}@\w[\w.-]+"
    r"|\b(project|account|workspace|tenant)([ _-]?(id|number))?\W{1,4}(?=[\w-]*\d)[\w-]{6,}",
    re.IGNORECASE,
)
# From its key `input` on, a validation error quotes the request. Elsewhere the word names a field.
_QUOTED_INPUT = re.compile(r"""[,{]\s*['"]input['"]:.*|input_value=.*""", re.DOTALL)
_STATUS_BY_WORD = {"invalid_request_error": 400, "rate_limit_exceeded": 429}


@dataclass(frozen=True, slots=True)
class ErrorReply:
    status: int
    message: str
    code: str = ""
    type: str = ""
    param: str | None = None
    retry_after_s: float | None = None
    # The model wrote something that the server could not parse.
    failed_generation: bool = False

    @classmethod
    def from_http(cls, status: int, headers: Mapping[bytes, bytes], body: bytes) -> Self:
        try:
            value = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            value = body.decode(errors="replace")
        return replace(cls.from_json(value), status=status, retry_after_s=_retry_after_s(headers))

    @classmethod
    def from_json(cls, value: Any) -> Self:
        """Nested under `error`, flat as in old vLLM, in a list as Google's can be, or bare text."""
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            value = value.get("error") or value
        if not isinstance(value, dict):
            return cls(500, str(value))
        code, kind, param = (_word(value.get(name)) for name in ("code", "type", "param"))
        stated = [value.get(name) for name in ("status_code", "code", "status")]
        status = next((n for n in stated if isinstance(n, int) and 400 <= n < 600), None)
        return cls(
            status or _STATUS_BY_WORD.get(code) or _STATUS_BY_WORD.get(kind, 500),
            str(value.get("message") or value.get("detail") or ""),
            # Google's `code` is a number, and its `status` a word.
            code or _word(value.get("status")),
            kind,
            param or None,
            failed_generation="failed_generation" in value,
        )

    def without(self, secrets: Iterable[str]) -> Self:
        """This reply with the operator's keys and account ids taken out, and kept short."""

        def scrub(text: str) -> str:
            for secret in secrets:
                # A placeholder key, such as `x`, must not garble the words that tell errors apart.
                form = r"(?<!\w){}(?!\w)" if len(secret) <= _MAX_PLACEHOLDER_CHARS else "{}"
                text = re.sub(form.format(re.escape(secret)), "[key]", text, flags=re.ASCII)
            return _ACCOUNT_IDS.sub("[account]", text)

        return replace(
            self,
            # Cut twice, so that a key at the cut is still found, and a huge text is not searched.
            message=scrub(self.message[: 16 * _MAX_MESSAGE_CHARS])[:_MAX_MESSAGE_CHARS],
            code=_word(scrub(self.code)),
            param=_word(scrub(self.param or "")) or None,
        )


def classify(reply: ErrorReply) -> UpstreamError:
    status = reply.status
    summary = f"answered {status}"
    if 400 <= status < 500 and _CONTENT_REFUSAL.search(f"{reply.code} {reply.type}"):
        return Filtered("refused the content", status=400, detail=reply.message, code=reply.code)
    if 400 <= status < 500 and _is_about_account(reply):
        summary = f"refuses all requests until its operator acts ({status})"
        return Blocked(summary, status=status, upstream_code=reply.code)
    if status in (429, 498, 503, 529):
        # Messages about limits describe the operator's account, so they are not passed on.
        state = "rate-limited" if status == 429 else "full"
        return Busy(f"is {state} ({status})", status=status, retry_after_s=reply.retry_after_s)
    if status in (401, 403):
        return Broken(f"refused the gateway's key ({status})", status=status)
    if status == 404:
        return Broken("has no such model or route (404)", status=status)
    if status < 400:
        return Broken(f"{summary}; redirects are not followed", status=status)
    if status not in (400, 413, 422):
        return Broken(summary, status=status, detail=reply.message)

    if reply.failed_generation or reply.code in _FAILED_GENERATION_CODES:
        code = reply.code if reply.code in _FAILED_GENERATION_CODES else "output_parse_failed"
        return Unsuited(f"made output that failed its own check ({code})", status=status, code=code)

    error: type[UpstreamError] = Rejected
    words = own_words(reply.message)
    if _TOO_LONG.search(f"{words} {reply.code} {reply.type}"):
        error, summary = TooLong, "has too short a context"
    elif status == 413 or _LACKING.search(words):
        error = Unsuited if status == 413 else Unsupported
        summary = f"cannot take this request ({status})"
    return error(
        summary, status=status, detail=reply.message, param=reply.param, upstream_code=reply.code
    )


def stated_context_tokens(message: str) -> int | None:
    """The context length that a `TooLong` error's text gives."""
    stated = _CONTEXT_TOKENS.search(re.sub(r"(?<=\d),(?=\d{3})", "", message))
    return int(stated[1]) if stated else None


def own_words(message: str) -> str:
    return _QUOTED_INPUT.sub("", message)


def _is_about_account(reply: ErrorReply) -> bool:
    if reply.status == 429 and reply.retry_after_s is not None:
        # It will pass by itself.
        return False
    by_code = _ACCOUNT_CODE.search(f"{reply.code} {reply.type}")
    return bool(reply.status == 402 or by_code or _ACCOUNT_MESSAGE.match(reply.message))


def _word(value: Any) -> str:
    """An identifier from an upstream, which may reach a log. Anything else is dropped."""
    return value if isinstance(value, str) and re.fullmatch(r"[\w.\[\]-]{1,64}", value) else ""


def _retry_after_s(headers: Mapping[bytes, bytes]) -> float | None:
    text = headers.get(b"retry-after", b"").decode("latin-1")
    try:
        wait_s = float(text)
    except ValueError:
        try:
            wait_s = (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError):
            return None
    return max(wait_s, 0.0) if math.isfinite(wait_s) else None
