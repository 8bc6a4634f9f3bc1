"""Groq's API. It refuses what it does not know, so its requests are built from allow-lists."""

import asyncio
import re
from collections.abc import Mapping
from decimal import Decimal
from importlib import import_module
from typing import Any, ClassVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from backends.error_replies import ErrorReply
from backends.errors import (
    Blocked,
    Broken,
    Busy,
    Rejected,
    TimedOut,
    Unreachable,
    Unsuited,
    UpstreamError,
)
from backends.field_rules import lacks
from backends.models import UpstreamModel, name_some
from backends.options import (
    OPENAI_ONLY,
    PENALTIES_AND_BIASES,
    VLLM_SAMPLING,
    VLLM_SWITCHES,
    Defaults,
)
from backends.payload import NULL, Message, Payload, first_byte
from backends.types import Bucket, Price, Quota
from backends.upstream import LOOKUP_TIMEOUT_S, Prepared, Upstream

DEFAULT_URL = "https://api.groq.com/openai/v1"

FIELDS = frozenset(
    {
        "citation_options",
        "compound_custom",
        "disable_tool_validation",
        "documents",
        "function_call",
        "functions",
        "include_reasoning",
        "max_completion_tokens",
        "parallel_tool_calls",
        "reasoning_effort",
        "reasoning_format",
        "response_format",
        "search_settings",
        "seed",
        "stop",
        "temperature",
        "tool_choice",
        "tools",
        "top_p",
        "user",
    }
)
# Groq's docs refuse `name` though its SDK allows it. Only a function's result needs one.
MESSAGE_FIELDS = {
    b'"assistant"': ("role", "content", "tool_calls", "function_call", "reasoning"),
    b'"tool"': ("role", "content", "tool_call_id"),
    b'"function"': ("role", "content", "name"),
}
_PART_FIELDS = ("type", "text", "image_url")
_EMPTY_TEXT = Raw(b'""')
_TIERS = ("auto", "on_demand", "flex")
# With no limit Groq stops at 2,048 tokens, which cuts answers that vLLM would finish. The model's
# own maximum would be worse, as Groq counts the limit against the quota.
_GROQS_MAX_TOKENS, _DEFAULT_MAX_TOKENS = 2048, 8192
# The names under which chat templates take the switch for reasoning.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_MAX_STOPS = 4
_MAX_TOOLS = 128
# Where Groq refuses what vLLM serves: its cap on output, its subset of JSON Schema, and JSON mode
# beside tools or with no mention of JSON in the prompt.
_STRICTER_FIELDS = ("max_completion_tokens", "response_format")
_STRICTER_RULES = re.compile(r"cannot be combined with|must contain the word")
# In a JSON Schema, these hold data and not further schemas.
_SCHEMA_VALUES = ("const", "default", "enum", "examples")
_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 1e-3}

_decode_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_decode_object_or_null = msgspec.json.Decoder(dict[str, Raw] | None).decode


class Groq(Upstream):
    unsupported: ClassVar[Defaults] = {
        **PENALTIES_AND_BIASES,
        **VLLM_SAMPLING,
        **VLLM_SWITCHES,
        **OPENAI_ONLY,
    }
    bare_host_path = "/openai/v1"
    bills_cancelled = True
    known_reasoning_field = "reasoning"
    operations = ("chat",)
    # As the latest reply gave it.
    _tokens_per_minute: int | None = None

    async def list_models(self) -> list[UpstreamModel]:
        # The SDK is slow to import, and is of no use to a gateway without Groq.
        await asyncio.to_thread(import_module, "groq")
        import groq
        import httpx
        from groq.types import ModelListResponse

        try:
            async with groq.AsyncGroq(
                api_key=self.target.api_key,
                base_url=self.url,
                timeout=LOOKUP_TIMEOUT_S,
                max_retries=0,
                http_client=httpx.AsyncClient(transport=self._pool.httpx_transport()),
            ) as client:
                listing = await client.get("/models", cast_to=ModelListResponse)
            entries = [entry.to_dict(warnings=False) for entry in listing.data]
            return [_read_model(entry) for entry in entries if entry.get("active", True)]
        except groq.APIStatusError as error:
            reply = ErrorReply.from_http(error.status_code, {}, error.response.content)
            raise self.classify(reply) from None
        except groq.APITimeoutError:
            raise TimedOut(f"did not answer within {LOOKUP_TIMEOUT_S:g} s") from None
        except groq.APIConnectionError as error:
            if isinstance(error.__cause__, UpstreamError):
                raise error.__cause__ from None
            raise Unreachable("could not be reached") from None
        except (groq.APIError, ValueError, LookupError, TypeError, AttributeError):
            raise Broken("did not answer /models with a list of models; check its url") from None

    def find_model(self, models: list[UpstreamModel] | None, wanted: str | None) -> UpstreamModel:
        for model in models or ():
            if model.id == wanted:
                return model
        raise Broken(
            f"does not serve {wanted}, which may be retired; it offers {name_some(models)}"
        )

    def read_quota(self, headers: Mapping[bytes, bytes]) -> Quota | None:
        tokens = _read_bucket(headers, b"tokens", window_s=60)
        requests = _read_bucket(headers, b"requests", window_s=86_400)
        if tokens:
            self._tokens_per_minute = int(tokens.limit)
        return Quota(tokens, requests) if tokens or requests else None

    @property
    def can_prefill(self) -> bool:
        # Prefill is documented for Groq, but not with gpt-oss.
        return not self.model.is_gpt_oss if self.target.prefill is None else self.target.prefill

    @property
    def default_max_tokens(self) -> int:
        most = self._most_output_tokens or _DEFAULT_MAX_TOKENS
        return super().default_max_tokens or min(_DEFAULT_MAX_TOKENS, most)

    def _unstated_max_tokens(self) -> int:
        if self.target.rules.default_max_tokens or not self._tokens_per_minute:
            return self.default_max_tokens
        # A limit as large as a small plan's quota would have every request refused.
        return min(self.default_max_tokens, max(self._tokens_per_minute // 4, _GROQS_MAX_TOKENS))

    def _classify_for(self, request: Prepared, reply: ErrorReply) -> UpstreamError:
        """The first request on a small plan is how its quota is learned, so it is sent again."""
        if _exceeds_quota(reply) and request.payload.max_tokens is None:
            if stated := re.search(r"\bLimit (\d{1,12})\b", reply.message):
                self._tokens_per_minute = int(stated[1])
            sent = request.body.get("max_completion_tokens") or request.body.get("max_tokens") or 0
            if self._unstated_max_tokens() < sent:
                return Busy("needs a lower token limit than it was sent", status=429)
        return super()._classify_for(request, reply)

    def _adapt(self, payload: Payload, changes: list[str]) -> Payload:
        """Groq has `reasoning_effort` in place of the template's switches for reasoning."""
        payload = super()._adapt(payload, changes)
        switches = payload.options.get("chat_template_kwargs")
        if not isinstance(switches, dict) or "chat_template_kwargs" in self._passed:
            return payload
        effort = None
        for name, value in switches.items():
            if name == "reasoning_effort" and value in self._efforts():
                effort = effort or value
            elif name in _THINKING_SWITCHES and value is False and "none" in self._efforts():
                effort = "none"
            # A model that can reason does so by default.
            elif not (
                name in _THINKING_SWITCHES and value is True and self.model.reasons is not False
            ):
                return payload
        options = dict(payload.options)
        del options["chat_template_kwargs"]
        if effort and self._drops_effort:
            changes.append("dropped chat_template_kwargs")
        elif effort and "reasoning_effort" not in options:
            options["reasoning_effort"] = effort
            changes.append("translated chat_template_kwargs to reasoning_effort")
        return replace(payload, options=options)

    def _unsupported(self, payload: Payload) -> str | None:
        options = payload.options
        if isinstance(stop := options.get("stop"), list) and len(stop) > _MAX_STOPS:
            return f"allows at most {_MAX_STOPS} stop strings"
        if len(tools := options.get("tools", ())) > _MAX_TOOLS:
            return f"allows at most {_MAX_TOOLS} tools"
        if tools and any(tool.get("type") == "custom" for tool in tools):
            return "does not support custom tools"
        if options.get("temperature", 0) > 2:
            return "allows a temperature of at most 2"
        if (effort := options.get("reasoning_effort")) and effort not in self._efforts():
            return lacks("this reasoning_effort with this model", "reasoning_effort")
        if payload.media and (payload.media != {"image_url"} or self.model.reads_images is False):
            return "does not support this kind of content part with this model"
        return super()._unsupported(payload)

    def classify(self, reply: ErrorReply) -> UpstreamError:
        status = reply.status
        if _exceeds_quota(reply):
            # Waiting cannot help this request, and smaller ones still fit.
            summary = "has a rate limit that this one request exceeds; shorten it or max_tokens"
            return Unsuited(summary, status=status)
        if reply.code == "model_decommissioned":
            return Blocked("has retired this model", status=status)
        error = super().classify(reply)
        stricter = reply.param in _STRICTER_FIELDS or _STRICTER_RULES.search(reply.message)
        if error.code == Rejected.code and stricter:
            summary = f"cannot take this request ({status})"
            return Unsuited(summary, status=status, detail=error.detail, param=error.param)
        # The header is rounded, and an error inside a stream has none.
        wait = re.search(r"try again in ([\d.hms]+)", reply.message)
        if isinstance(error, Busy) and wait and error.retry_after_s is None:
            error.retry_after_s = parse_duration_s(wait[1])
        return error

    def _efforts(self) -> tuple[str, ...]:
        if self.model.is_gpt_oss:
            return ("low", "medium", "high")
        if self.model.reasons is False:
            return ("none",)
        return ("none", "default", "low", "medium", "high")

    def _nearest_effort(self, effort: str) -> str | None:
        if self.model.is_gpt_oss:
            return super()._nearest_effort(effort)
        # Its other reasoning models differ in the levels that they take, but all can turn it off.
        return effort if effort == "none" and self.model.reasons else None

    def _options(self, payload: Payload) -> dict[str, Any]:
        options = {
            name: value
            for name, value in payload.options.items()
            if (name in FIELDS and value != []) or name in self._passed
        }
        if "tools" in options:
            options["tools"] = _without_empty_required(options["tools"])
        if payload.max_tokens:
            options["max_completion_tokens"] = payload.max_tokens
        if payload.options.get("service_tier") in _TIERS:
            options["service_tier"] = payload.options["service_tier"]
        if self.model.reasons is False:
            for name in ("reasoning_effort", "reasoning_format", "include_reasoning"):
                options.pop(name, None)
        elif "reasoning_format" in options:
            options.pop("include_reasoning", None)
        elif self.model.reasons and not self.model.is_gpt_oss:
            # By default such a model puts its reasoning in the content.
            shown = options.pop("include_reasoning", True)
            options["reasoning_format"] = "parsed" if shown else "hidden"
        return options

    def _messages(self, payload: Payload, reasoning_name: str | None) -> list[Message]:
        return [self._message(it) for it in super()._messages(payload, reasoning_name)]

    def _reasoning_name(self, refused: frozenset[str]) -> str | None:
        return "reasoning" if self.model.reasons or self.model.is_gpt_oss else None

    def _message(self, message: Message) -> Message:
        names = MESSAGE_FIELDS.get(bytes(message["role"]), ("role", "content"))
        kept = _pick(message, names)
        if "content" in kept and first_byte(kept["content"]) == b"[":
            parts = [_pick(part, _PART_FIELDS) for part in _decode_objects(kept["content"])]
            kept["content"] = Raw(msgspec.json.encode(parts))
        if "tool_calls" in kept and (calls := _decode_objects(kept.pop("tool_calls"))):
            kept["tool_calls"] = Raw(msgspec.json.encode([_tool_call(call) for call in calls]))
        if kept.keys().isdisjoint(("content", "tool_calls", "function_call")):
            # A reply that ran out of tokens while reasoning has no content.
            kept["content"] = _EMPTY_TEXT
        return kept


def parse_duration_s(text: str) -> float | None:
    """A duration in Go's format, such as 26ms or 2m59.56s."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|h|m|s)", text)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) if parts else None


def _exceeds_quota(reply: ErrorReply) -> bool:
    too_large = reply.status == 413 or reply.message.startswith("Request too large")
    return too_large and reply.code == "rate_limit_exceeded"


def _pick(values: dict[str, Raw], names: tuple[str, ...]) -> dict[str, Raw]:
    return {name: values[name] for name in names if values.get(name, NULL) != NULL}


def _without_empty_required(schema: Any) -> Any:
    """Groq refuses `required` with no properties, as a tool that takes no arguments may have."""
    if isinstance(schema, list):
        return [_without_empty_required(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("required") == [] and not schema.get("properties"):
        schema = {name: value for name, value in schema.items() if name != "required"}
        schema["properties"] = {}
    return {
        name: value if name in _SCHEMA_VALUES else _without_empty_required(value)
        for name, value in schema.items()
    }


def _tool_call(call: dict[str, Raw]) -> dict[str, Any]:
    # SDKs leave their own keys on a replayed call, such as `index` and `parsed_arguments`.
    function = _decode_object_or_null(call.get("function", NULL)) or {}
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function.get("name"), "arguments": function.get("arguments")},
    }


def _read_bucket(headers: Mapping[bytes, bytes], unit: bytes, window_s: float) -> Bucket | None:
    try:
        limit = int(headers[b"x-ratelimit-limit-" + unit])
        remaining = int(headers[b"x-ratelimit-remaining-" + unit])
    except (KeyError, ValueError):
        return None
    return Bucket(limit, remaining, window_s) if limit > 0 else None


def _read_model(entry: dict[str, Any]) -> UpstreamModel:
    features, inputs = entry.get("supported_features"), entry.get("input_modalities")
    return UpstreamModel(
        entry["id"],
        entry.get("context_window"),
        entry.get("max_completion_tokens"),
        _read_price(entry.get("pricing") or {}),
        reasons=None if features is None else "reasoning" in features,
        reads_images=None if inputs is None else "image" in inputs,
    )


def _read_price(pricing: dict[str, Any]) -> Price | None:
    """Groq lists USD per token, as strings. A price that cannot be read is never guessed."""

    def per_million(name: str) -> float | None:
        try:
            usd = Decimal(str(pricing[name])) * 1_000_000
        except (KeyError, ArithmeticError):
            return None
        return float(usd) if usd.is_finite() and usd >= 0 else None

    prompt, completion = per_million("prompt"), per_million("completion")
    if prompt is None or completion is None:
        return None
    return Price(prompt, completion, per_million("input_cache_read"))
