"""One OpenAI-compatible server: the kind `openai`, and the base of the others."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from math import inf
from time import monotonic
from typing import Any, ClassVar, get_args
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from backends.error_replies import ErrorReply, classify
from backends.errors import Broken, NoAdapter, Rejected, TimedOut, Unsuited, UpstreamError
from backends.field_rules import FieldRules, lacks, with_max_tokens
from backends.http import Pool, Response
from backends.http.tls import Tls
from backends.http.two_roots import TwoRootPool
from backends.models import UpstreamModel, name_some, read_models
from backends.options import GUARDED, WITHHELD, Defaults, in_use
from backends.payload import ASSISTANT, NULL, Message, Operation, Payload
from backends.reasoning import ReasoningField, is_named, names_in, with_reasoning_as
from backends.types import EngineLoad, Quota
from backends.urls import api_root, other_root

LOOKUP_TIMEOUT_S = 5.0
_MAX_LOOKUP_BYTES = 16 << 20
# gpt-oss takes only low, medium and high.
_GPT_OSS_EFFORTS = {"none": "low", "xhigh": "high", "max": "high"}
_NO_SUCH_ROUTE = (404, 405, 501)
_BLANK = (NULL, msgspec.Raw(b"[]"))


@dataclass(frozen=True, slots=True)
class Target:
    """Where a server is, and what the operator says about it."""

    url: str
    address: str | None = None
    api_key: str | None = field(default=None, repr=False)
    google_auth: bool = False
    tls: Tls = field(default_factory=Tls)
    pass_fields: frozenset[str] = frozenset()
    prefill: bool | None = None
    rules: FieldRules = field(default_factory=FieldRules)


class Prepared(Struct, frozen=True):
    """A request as it was asked, its body for one server, and what was changed for that server."""

    payload: Payload
    body: dict[str, Any]
    changes: list[str]
    # The names for earlier reasoning with which the server has just rejected this request.
    refused: frozenset[str] = frozenset()


class Upstream:
    # Request fields that this kind of server refuses or silently ignores.
    unsupported: ClassVar[Defaults] = {}
    bare_host_path: ClassVar[str] = "/v1"
    # Whether the server may go on working, and billing, after its caller has hung up.
    bills_cancelled: ClassVar[bool] = False
    reports_running_usage: ClassVar[bool] = False
    # Whether a server of this kind is sure to have /models. If so, a failure there counts.
    lists_models: ClassVar[bool] = False
    # The name for reasoning in history, if all servers of this kind take it.
    known_reasoning_field: ClassVar[str | None] = None
    # Those that it may have. Which it really has depends on its model and its flags.
    operations: tuple[Operation, ...] = get_args(Operation)

    def __init__(self, target: Target) -> None:
        self.target = target
        self.url = api_root(target.url, self.bare_host_path)
        self.model = UpstreamModel("")
        self.reasoning_field = ReasoningField(self.known_reasoning_field or "reasoning_content")
        # It was asked for its models, and replied with no list. Some kinds are never asked.
        self.withholds_models = False
        self._path = urlsplit(self.url).path
        self._pool = Pool(self.url, target.address, target.tls)
        if other_url := other_root(target.url, self.bare_host_path):
            self._pool = TwoRootPool(self.url, other_url, target.address, target.tls)
        self._passed = target.pass_fields.union(target.rules.rename_fields)
        self._withheld = WITHHELD.union(GUARDED) - self._passed
        # Most requests have none of these, and skip the checks on their values.
        self._checked = (self.unsupported.keys() | GUARDED.keys()) - self._passed
        self._drops_effort = "reasoning_effort" in target.rules.drop_fields
        # The operations that it has answered.
        self._answered: set[Operation] = set()

    def close(self) -> None:
        self._pool.close()

    async def list_models(self) -> list[UpstreamModel] | None:
        """What the server offers, or `None` if it has no way to say."""
        try:
            body = await self._look_up(f"{self._path}/models")
            models = None if body is None else read_models(body)
        except (Broken, Rejected, Unsuited) as error:
            # A hosted API may keep its list from a key that can chat, or shape it as it likes.
            if self.lists_models or error.status not in (200, 400, 403, 422, 500):
                raise
            models = None
        self.withholds_models = models is None
        return models

    def find_model(self, models: list[UpstreamModel] | None, wanted: str | None) -> UpstreamModel:
        """The wanted model among those that the server lists, or else the server's own."""
        if wanted is None:
            bases = [model for model in models or () if not model.parent]
            if len(bases) != 1:
                advice = "set its model" if models else "check its url and key, or set its model"
                raise Broken(f"offers {name_some(models)}; {advice}")
            return bases[0]
        # Some servers answer to any name, or to aliases that they do not list.
        fallback = (
            replace(models[0], id=wanted) if models and len(models) == 1 else UpstreamModel(wanted)
        )
        return next((model for model in models or () if model.id == wanted), fallback)

    def adapters(self, models: list[UpstreamModel]) -> set[str]:
        """The listed LoRA adapters of its model."""
        return {model.id for model in models if model.parent == self.model.id}

    def other_names(self, models: list[UpstreamModel]) -> set[str]:
        """The further ids under which its model is listed."""
        source, bases = self.model.source, [model for model in models if not model.parent]
        return {model.id for model in bases if source and model.source == source} - {self.model.id}

    async def read_load(self) -> EngineLoad | None:
        """The engine's own gauges, or `None` if it shows none."""
        return None

    def read_quota(self, headers: Mapping[bytes, bytes]) -> Quota | None:
        return None

    @property
    def can_prefill(self) -> bool:
        """Whether the server carries on from a final assistant message."""
        return bool(self.target.prefill)

    @property
    def default_max_tokens(self) -> int | None:
        """The highest token limit that is sent when the caller gave none."""
        default = self.target.rules.default_max_tokens
        return default and min(default, self._most_output_tokens or default)

    def hides_reasoning(self, payload: Payload) -> bool:
        """A server that hid it would be silent while its model thinks, and look dead.

        So a stream is asked for with its reasoning, which is then taken out here.
        """
        if not payload.stream:
            return False
        asked, preset = payload.options, self.target.rules.set_fields
        form = asked.get("reasoning_format", preset.get("reasoning_format"))
        shown = asked.get("include_reasoning", preset.get("include_reasoning"))
        return form == "hidden" or shown is False

    def rejection_reason(self, payload: Payload) -> str | None:
        """Why this server would fail the request or change its meaning, if it would."""
        if payload.operation not in self.operations:
            return f"has no {payload.operation} route"
        return self._unsupported(self._adapt(payload, []))

    def prepare(self, payload: Payload, refused: frozenset[str] = frozenset()) -> Prepared:
        changes: list[str] = []
        asked, payload = payload, self._adapt(payload, changes)
        body = self._options(payload)
        hint = None if self._drops_effort else payload.effort_hint
        if hint and (effort := self._nearest_effort(hint)):
            body.setdefault("reasoning_effort", effort)
        body["model"] = payload.adapter or self.model.id
        if payload.messages:
            name = self._reasoning_name(refused)
            body["messages"] = self._messages(payload, name)
            if not name and names_in(payload.messages):
                changes.append("dropped reasoning from earlier answers")
        else:
            body |= payload.texts
        if payload.stream:
            body["stream"] = True
            body["stream_options"] = {"include_usage": True}
            if payload.running_usage and self.reports_running_usage:
                body["stream_options"]["continuous_usage_stats"] = True
        if payload.runs_model:
            self.target.rules.set_and_rename(body, changes)
        if self.hides_reasoning(payload):
            body.pop("include_reasoning", None)
            if body.get("reasoning_format") == "hidden":
                body["reasoning_format"] = "parsed"
        return Prepared(asked, body, changes, refused)

    def may_take_another_form(self, error: UpstreamError) -> bool:
        """Whether `prepare_again`, which reads every message, is worth asking."""
        return not self.known_reasoning_field and error.code in (Rejected.code, Unsuited.code)

    def prepare_again(self, request: Prepared, error: UpstreamError) -> Prepared | None:
        """The request in another form, if the server may have rejected only the form."""
        sent = names_in(request.body.get("messages", [])) - request.refused
        was_renamed = not request.refused and sent - names_in(request.payload.messages)
        if not (was_renamed or any(is_named(name, error.detail) for name in sent)):
            return None
        return self.prepare(request.payload, request.refused | sent)

    async def send(self, request: Prepared, trace: Mapping[str, str], connect_s: float) -> Response:
        """The response may have any status: see `read_error`."""
        response = await self._pool.request(
            "POST",
            self._route(request.payload.operation),
            {**self._auth_headers(), **trace},
            msgspec.json.encode(request.body),
            connect_s=connect_s,
        )
        if response.status == 200:
            self._answered.add(request.payload.operation)
            if request.refused:
                self.reasoning_field.note_refused(request.refused, monotonic())
        return response

    async def send_once(self, payload: Payload, connect_s: float) -> Response:
        """For a check. Any status but 200 raises its `UpstreamError`."""
        request = self.prepare(payload)
        response = await self.send(request, {}, connect_s)
        if response.status == 200:
            return response
        with closing(response):
            raise await self.read_error(response, request)

    async def read_error(self, response: Response, request: Prepared) -> UpstreamError:
        return self._classify_for(request, await _read_error(response))

    def _classify_for(self, request: Prepared, reply: ErrorReply) -> UpstreamError:
        """A missing route or adapter is no fault: the server goes on with what it does have."""
        payload = request.payload
        about_model = reply.status == 404 and "model" in reply.message.lower()
        if about_model and payload.adapter:
            return NoAdapter(f"has not loaded the adapter {payload.adapter}", status=404)
        # Most servers have chat, so only one that has said so is believed to lack it.
        may_lack = payload.operation != "chat" or self._lacks_chat(reply)
        is_new = payload.operation not in self._answered
        if reply.status in _NO_SUCH_ROUTE and may_lack and is_new and not about_model:
            summary = f"has no {payload.operation} route for its model ({reply.status})"
            return Unsuited(summary, status=reply.status)
        return self.classify(reply)

    def classify(self, reply: ErrorReply) -> UpstreamError:
        secrets = [value.removeprefix("Bearer ") for value in self._auth_headers().values()]
        # A Vertex URL names the project.
        secrets += re.findall(r"/projects/([^/]{6,})", self._path)
        return classify(reply.without(secrets))

    def _auth_headers(self) -> dict[str, str]:
        key = self.target.api_key
        return {"authorization": f"Bearer {key}"} if key else {}

    def _lacks_chat(self, reply: ErrorReply) -> bool:
        """Its model list shows that the URL is right, and this is its framework's own 404."""
        return bool(self.model.context_tokens) and reply.message == "Not Found"

    def _route(self, operation: Operation) -> str:
        if operation in ("tokenize", "detokenize"):
            return f"{self._path.removesuffix('/v1')}/{operation}"
        return f"{self._path}/{'chat/completions' if operation == 'chat' else operation}"

    @property
    def _most_output_tokens(self) -> int | None:
        return self.model.max_output_tokens or self.model.context_tokens

    def _unstated_max_tokens(self) -> int | None:
        return self.default_max_tokens

    def _adapt(self, payload: Payload, changes: list[str]) -> Payload:
        """The changes that come before the request is checked against this server."""
        rules = self.target.rules
        if rules.drop_fields:
            payload = rules.drop(payload, changes)
        if payload.max_tokens is None:
            if default := self._unstated_max_tokens():
                changes.append(f"set max_tokens to {default}")
                return with_max_tokens(payload, default)
        elif rules.clamp_max_tokens and payload.max_tokens > (
            most := self._most_output_tokens or inf
        ):
            changes.append(f"lowered max_tokens to {most}")
            return with_max_tokens(payload, int(most))
        return payload

    def _unsupported(self, payload: Payload) -> str | None:
        options = payload.options
        if not self._checked.isdisjoint(options) and (why := self._unsupported_fields(options)):
            return why
        if options.get("continue_final_message") and payload.generates and not self.can_prefill:
            return "is not known to support continue_final_message"
        if "tools" in options and (kind := self._hosted_tool(options["tools"])):
            return f"takes a {kind} tool only if its pass_fields lists it"
        most = self._most_output_tokens
        if most and payload.max_tokens and payload.max_tokens > most:
            return f"allows at most {most} output tokens; clamp_max_tokens: true would allow it"
        return None

    def _unsupported_fields(self, options: Mapping[str, Any]) -> str | None:
        guarded = [it for it in in_use(options, GUARDED, self._passed) if self._guards(it, options)]
        if names := in_use(options, self.unsupported, self._passed):
            # Name all of them, so that one change to the config is enough.
            names = list(dict.fromkeys(names + guarded))
            return lacks(", ".join(names), *names)
        return f"takes {guarded[0]} only if its pass_fields lists it" if guarded else None

    def _hosted_tool(self, tools: list[dict[str, Any]]) -> str | None:
        """A tool that the provider runs itself is billed apart, outside any reservation."""
        if "tools" in self._passed:
            return None
        kinds = (str(tool.get("type") or "function")[:64] for tool in tools)
        allowed = {"function", "custom", *self._passed}
        return next((kind for kind in kinds if kind not in allowed), None)

    def _guards(self, name: str, options: Mapping[str, Any]) -> bool:
        """Whether a guarded field is kept from the server, given the value that it has here."""
        return True

    def _options(self, payload: Payload) -> dict[str, Any]:
        options = dict(payload.options)
        for name in self._withheld.intersection(options):
            if self._guards(name, options):
                del options[name]
        return options

    def _nearest_effort(self, effort: str) -> str | None:
        return _GPT_OSS_EFFORTS.get(effort, effort) if self.model.is_gpt_oss else effort

    def _messages(self, payload: Payload, reasoning_name: str | None) -> list[Message]:
        return [
            self._with_reasoning_as(reasoning_name, _without_blanks(it))
            if it["role"] == ASSISTANT
            else it
            for it in payload.messages
        ]

    def _with_reasoning_as(self, name: str | None, message: Message) -> Message:
        return with_reasoning_as(name, message)

    def _reasoning_name(self, refused: frozenset[str]) -> str | None:
        return self.reasoning_field.name(monotonic(), refused)

    async def _look_up(self, path: str) -> bytes | None:
        """The body of a GET, or `None` if the server has no such route."""
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                response = await self._pool.request(
                    "GET", path, self._auth_headers(), connect_s=LOOKUP_TIMEOUT_S
                )
                try:
                    if response.status in _NO_SUCH_ROUTE:
                        return None
                    if response.status != 200:
                        raise self.classify(await _read_error(response))
                    return await response.read_all(_MAX_LOOKUP_BYTES)
                finally:
                    response.release()
        except TimeoutError:
            raise TimedOut(f"did not answer within {LOOKUP_TIMEOUT_S:g} s") from None


def _without_blanks(message: Message) -> Message:
    """Clients send earlier replies back with null and empty fields, which strict servers refuse."""
    return {name: raw for name, raw in message.items() if raw not in _BLANK or name == "content"}


async def _read_error(response: Response) -> ErrorReply:
    try:
        body = await response.read_all(_MAX_LOOKUP_BYTES)
    except UpstreamError:
        body = b""
    return ErrorReply.from_http(response.status, response.headers, body)
