"""Trying each backend as the gateway would use it."""

import asyncio
import logging
from contextlib import closing, suppress
from random import Random
from time import monotonic

from msgspec import Raw

from backends.errors import Broken, TimedOut, Unsuited, UpstreamError
from backends.payload import Operation, Payload
from backends.results import READERS
from backends.upstream import Upstream
from router.cli.check_tools import check_tools
from router.cli.findings import Finding
from router.config.schema import Config
from router.fleet.backend import Backend
from router.fleet.endpoint import Endpoint
from router.fleet.fleet import Fleet
from router.policy.policy import Policy

_MAX_TOKENS = 16
_TEXT = Raw(b'"Say hello."')
_LIMIT = {"max_tokens": _MAX_TOKENS}
# Tried in turn, until one is what the server's model is for. A base model has no chat template.
_TRIALS = (
    Payload([{"role": Raw(b'"user"'), "content": _TEXT}], _LIMIT, True, _MAX_TOKENS),
    Payload([], _LIMIT, True, _MAX_TOKENS, "completions", {"prompt": _TEXT}),
    Payload([], {}, operation="embeddings", texts={"input": _TEXT}),
    Payload([], {}, operation="rerank", texts={"query": _TEXT, "documents": Raw(b'["Hello."]')}),
)


async def check_backends(config: Config) -> list[Finding]:
    # The findings say all that the fleet would log.
    logging.getLogger("router.fleet").setLevel(logging.ERROR)
    running = {name: entry for name, entry in config.backends.items() if not entry.launch}
    fleet = Fleet(config, Policy(config.routing.settings(), Random()))
    fleet.configure(config.model_copy(update={"backends": running}))
    try:
        await fleet.wait_for_discovery(running)
        checks = [_check_backend(it, fleet.backends.get(it), config) for it in config.backends]
        return [finding for group in await asyncio.gather(*checks) for finding in group]
    finally:
        await fleet.close()


async def _check_backend(name: str, backend: Backend | None, config: Config) -> list[Finding]:
    if backend is None:
        return [("ok", f"{name}: its command exists; `serve` starts it, so it was not tried")]
    if not backend.endpoints:
        return [("FAIL", f"{name}: the host name in {backend.config.url[0]} does not resolve")]
    checks = [_check_endpoint(it, config) for it in backend.endpoints.values()]
    return [finding for group in await asyncio.gather(*checks) for finding in group]


async def _check_endpoint(endpoint: Endpoint, config: Config) -> list[Finding]:
    name, upstream = endpoint.name, endpoint.upstream
    if endpoint.health.draining:
        return [("ok", f"{name}: is drained, so it was not tried")]
    try:
        if not (spec := endpoint.spec):
            raise endpoint.down_error
        if await _is_asleep(upstream):
            raise Broken("is asleep")
        operation, took_s = await _try_in_turn(upstream, config)
    except UpstreamError as error:
        detail = f": {error.detail}" if error.detail else ""
        code = f" [{error.upstream_code}]" if error.upstream_code else ""
        return [("FAIL", f"{name}: {upstream.url} {error.summary}{code}{detail}")]
    details = ["reachable"]
    if endpoint.config.api_key or endpoint.config.auth:
        details.append("key accepted")
    details.append(f"model {upstream.model.id or '(unnamed)'}")
    if endpoint.adapters:
        details.append(f"adapters {', '.join(sorted(endpoint.adapters))}")
    if spec.context_tokens:
        details.append(f"context {spec.context_tokens}")
    details.append(f"price {spec.price.describe()}")
    what = "first token" if operation == "chat" else f"no chat, but {operation}"
    details.append(f"{what} in {1000 * took_s:.0f} ms")
    warnings = await check_tools(name, upstream, config) if operation == "chat" else []
    return [("ok", f"{name}: {'; '.join(details)}"), *warnings]


async def _is_asleep(upstream: Upstream) -> bool:
    with suppress(UpstreamError):
        return bool((load := await upstream.read_load()) and load.asleep)
    return False


async def _try_in_turn(upstream: Upstream, config: Config) -> tuple[Operation, float]:
    """What the server answered, and in how many seconds. If it takes none, the error is chat's."""
    errors = []
    for payload in _TRIALS:
        try:
            return payload.operation, await _time_first_output(upstream, payload, config)
        except UpstreamError as error:
            errors.append(error)
            lacks_it = isinstance(error, Unsuited) or error.status in (404, 501)
            if not (lacks_it or "chat template" in error.detail) or len(upstream.operations) == 1:
                break
    raise errors[0]


async def _time_first_output(upstream: Upstream, payload: Payload, config: Config) -> float:
    timeouts, limits, sent_at = config.timeouts, config.limits, monotonic()
    reader = READERS[payload.operation]("", 1, upstream.classify, limits.event_bytes)
    try:
        async with asyncio.timeout(timeouts.first_token_s):
            with closing(await upstream.send_once(payload, timeouts.connect_s)) as response:
                if not payload.stream:
                    body = await response.read_all(limits.reply_bytes, "limits.reply_bytes")
                    reader.read_whole(body)
                while not (reader.deltas or reader.finished):
                    if reader.error or not (data := await response.read()):
                        raise reader.error or Broken("ended its stream with no token")
                    reader.feed(data)
    except TimeoutError:
        raise TimedOut(f"sent no first token within {timeouts.first_token_s:g} s") from None
    return monotonic() - sent_at
