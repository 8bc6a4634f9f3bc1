"""The routes that take a prompt. They are plain ASGI, as a framework costs too much CPU here."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic

from starlette.types import Receive, Scope, Send

from router.api.access import KeyExpired
from router.api.asgi import RequestHeaders, request_id
from router.api.caller_rules import CallerRules
from router.api.chat_reply import ChatReply
from router.api.messages.reply import MessagesReply
from router.api.models import fallbacks_for, find_model, name_for_log, only_model
from router.api.openrouter import read_provider
from router.api.overrides import add_header_overrides, read_body_overrides
from router.api.responses.reply import ResponsesReply
from router.api.translation.tools import ignore_hosted_tools
from router.api.upload import Upload
from router.config.keys import KeyConfig
from router.dispatch.exchange import Exchange
from router.errors import ApiError, shutting_down
from router.gateway import Gateway
from router.policy.types import Request
from router.record import RequestRecord
from router.telemetry.views import describe_budget, describe_candidate, describe_move

ApiReply = ChatReply | ResponsesReply | MessagesReply


@dataclass(slots=True)
class _Parsed:
    """What is known of a request so far, for the log if it is refused."""

    key_name: str = ""
    asked_model: str = ""


@dataclass
class CompletionRoute:
    gateway: Gateway
    rules: CallerRules
    new_reply: Callable[[Scope, Send, str], ApiReply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, headers = self.gateway, dict(scope["headers"])
        reply = self.new_reply(scope, send, request_id(headers))
        upload, parsed = Upload(gateway, receive, reply.wire), _Parsed()
        gateway.in_flight += 1
        try:
            exchange = await self._parse(headers, upload, reply, parsed)
        except ApiError as error:
            self._log_refusal(reply.request_id, error, parsed)
            await reply.refuse(error)
        else:
            await self._answer(exchange, reply)
        finally:
            gateway.in_flight -= 1
            if parsed.key_name:
                gateway.in_flight_by_key[parsed.key_name] -= 1
            upload.release()

    async def _parse(
        self, headers: RequestHeaders, upload: Upload, reply: ApiReply, parsed: _Parsed
    ) -> Exchange:
        """Check the key and the limits, read the body, and resolve the model and the budget."""
        gateway, limits, arrived_at = self.gateway, self.gateway.config.limits, monotonic()
        key_name, key = self.rules.current().access.authenticate(headers)
        if key_name:
            parsed.key_name = key_name
            gateway.in_flight_by_key[key_name] += 1
        self._require_room(key_name, key)
        body = await upload.read(headers)
        upload_s = monotonic() - arrived_at
        fields, payload = await upload.parse(lambda: reply.parse(body, key_name, limits))
        reply.wants_stream = payload.stream
        is_named = fields.model or payload.operation == "chat"
        asked_name = fields.model if is_named else only_model(gateway, key)
        parsed.asked_model = asked_name
        model_name, model, class_suffix = await find_model(gateway, asked_name, key)
        payload.model = "" if model.report_model == "served" else asked_name
        payload.adapter = model.adapter
        if reply.hosted_tools:
            reply.headers.append(ignore_hosted_tools(reply.hosted_tools, model))

        overrides, provider = read_body_overrides(fields.routing), read_provider(fields.provider)
        provider.add_overrides(overrides)
        add_header_overrides(overrides, headers)
        if overrides.class_ is None:
            overrides.class_ = class_suffix
        budgets = self.rules.current().budgets
        budget, constraints = budgets.resolve(overrides, provider, key, model.class_, payload)
        if not payload.runs_model:
            budget = replace(budget, may_hold=False, may_queue=False)
        asked = overrides.continuation
        payload.continuation = model.continuation if asked is None else asked

        team = gateway.config.team_of(key_name)
        request = Request(
            model=model_name,
            backends=gateway.fleet.backends_for(model_name, payload),
            budget=budget,
            arrived_at=arrived_at,
            prompt_bytes=payload.prompt_bytes,
            prompt_tokens_max=payload.prompt_tokens_max,
            max_tokens=payload.max_tokens,
            choices=payload.results if payload.generates else 1,
            prompts=payload.prompts,
            runs_model=payload.runs_model,
            streamed=payload.stream,
            key=key_name,
            team=team,
            prefix_blocks=payload.cache_blocks(),
            media_parts=payload.media_parts,
            has_history=payload.has_history,
            constraints=constraints,
        )
        record = RequestRecord(
            request_id=reply.request_id,
            arrived_unix_s=time.time() - (monotonic() - arrived_at),
            model=model_name,
            key=key_name,
            team=team,
            budget=budget,
            streamed=payload.stream,
            max_tokens=payload.max_tokens if payload.generates else None,
            prompt_bytes=payload.prompt_bytes,
            operation=payload.operation,
            upload_s=upload_s,
            traceparent=headers.get(b"traceparent", b"").decode("latin-1") or None,
            tracestate=headers.get(b"tracestate", b"").decode("latin-1") or None,
        )
        may_fall_back = model.fallbacks and provider.allow_fallbacks and not payload.model_specific
        fallbacks = fallbacks_for(model, key) if may_fall_back else ()
        return Exchange(gateway.services, payload, request, record, reply, fallbacks)

    def _require_room(self, key_name: str, key: KeyConfig | None) -> None:
        """The counts include this request."""
        gateway, limits = self.gateway, self.gateway.config.limits
        if gateway.draining:
            raise shutting_down()
        if key and key.max_in_flight and gateway.in_flight_by_key[key_name] > key.max_in_flight:
            message = (
                f"Key {key_name} is at its limit of open requests, {key.max_in_flight} "
                "(max_in_flight). Try again when one has ended."
            )
            raise ApiError(429, "concurrency_limit_exceeded", message, retry_after_s=1)
        if gateway.in_flight > limits.in_flight:
            message = f"The gateway has {limits.in_flight} requests open (limits.in_flight)."
            raise ApiError(503, "overloaded", f"{message} Try again later.", retry_after_s=1)

    def _log_refusal(self, request_id: str, error: ApiError, parsed: _Parsed) -> None:
        key_name = error.key_name if isinstance(error, KeyExpired) else parsed.key_name
        model = name_for_log(self.gateway, parsed.asked_model, self.rules.current().access)
        self.gateway.telemetry.request_refused(request_id, error, key_name, model)

    async def _answer(self, exchange: Exchange, reply: ApiReply) -> None:
        reply.wire.watch(exchange.interrupt)
        self.gateway.exchanges.add(exchange)
        if reply.wants_stream and (keepalive_s := self.gateway.config.timeouts.keepalive_s):
            reply.keep_alive(keepalive_s)
        try:
            await exchange.run()
        finally:
            reply.stop_keepalive()
            self.gateway.exchanges.discard(exchange)
            reply.wire.unwatch()


class PreviewRoute(CompletionRoute):
    """Answers with the decision, and sends nothing upstream."""

    async def _answer(self, exchange: Exchange, reply: ApiReply) -> None:
        decision = exchange.preview()
        route = {
            "object": "route",
            "model": decision.request.model,
            "action": decision.action,
            "backend": decision.chosen.backend if decision.chosen else None,
            "reason": decision.reason,
            "changes": await exchange.changes_for(decision),
            "moved_from": describe_move(decision.moved_from),
            "budget": describe_budget(decision.request.budget),
            "candidates": [describe_candidate(candidate) for candidate in decision.candidates],
        }
        await reply.json(route)


class TokenCountRoute(CompletionRoute):
    """Answers with the policy's estimate of the prompt, and sends nothing upstream."""

    async def _answer(self, exchange: Exchange, reply: ApiReply) -> None:
        await reply.json({"input_tokens": exchange.count_input_tokens()})
