"""The gateway's routes, as one ASGI app."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from backends.payload import Operation
from router.api.admin import admin_routes, page_routes
from router.api.anthropic_errors import MESSAGES_PATH, anthropic_error
from router.api.asgi import request_id
from router.api.caller_rules import CallerRules
from router.api.capacity import capacity_routes
from router.api.chat_reply import ChatReply
from router.api.completions import CompletionRoute, PreviewRoute, TokenCountRoute
from router.api.messages.reply import MessagesReply, TokenCountReply
from router.api.models import describe_model, find_model, names_for
from router.api.openapi import REPLY_HEADERS, describe_completion_routes
from router.api.operations import OperationReply
from router.api.paths import find_prefix, route_path
from router.api.responses.recent import RecentItems
from router.api.responses.reply import ResponsesReply
from router.api.upload import small_body
from router.api.usage import team_usage_routes, usage_routes
from router.errors import ApiError, invalid, shutting_down
from router.gateway import Gateway
from router.record import EndpointStatus

# A fixed list, so that no upstream's operator routes can be reached.
_OPERATIONS: dict[str, Operation] = {
    "/v1/completions": "completions",
    "/v1/embeddings": "embeddings",
    "/v1/rerank": "rerank",
    "/v1/score": "score",
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
}


def create_app(gateway: Gateway, extra_admin_routes: Sequence[APIRouter] = ()) -> ASGIApp:
    rules = CallerRules(gateway)
    completions = {
        "/v1/chat/completions": CompletionRoute(gateway, rules, ChatReply),
        "/v1/responses": CompletionRoute(gateway, rules, partial(ResponsesReply, RecentItems())),
        MESSAGES_PATH: CompletionRoute(gateway, rules, MessagesReply),
        f"{MESSAGES_PATH}/count_tokens": TokenCountRoute(gateway, rules, TokenCountReply),
        "/v1/route": PreviewRoute(gateway, rules, ChatReply),
    }
    for path, operation in _OPERATIONS.items():
        completions[path] = CompletionRoute(gateway, rules, partial(OperationReply, operation))

    async def require_admin(request: Request) -> None:
        rules.current().access.require_admin(dict(request.headers.raw))

    api = FastAPIOffline(title="latency-router", version=version("latency-router"), redoc_url=None)
    api.include_router(_model_routes(gateway, rules))
    api.include_router(team_usage_routes(gateway, rules))
    api.include_router(_probe_routes(gateway))
    api.include_router(page_routes())
    admin = admin_routes(gateway), usage_routes(gateway), capacity_routes(gateway)
    for routes in (*admin, *extra_admin_routes):
        api.include_router(routes, prefix="/admin", dependencies=[Depends(require_admin)])
    for path, route in completions.items():
        api.router.add_route(path, route, methods=["POST"], include_in_schema=False)  # type: ignore[arg-type]
    for error in (ApiError, HTTPException, RequestValidationError):
        api.add_exception_handler(error, _error_response)
    generate = api.openapi
    api.openapi = lambda: describe_completion_routes(generate())  # type: ignore[method-assign]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path not in completions:
            prefix = find_prefix(scope, gateway.config.server.root_path)
            path = route_path(path, prefix)
            # In ASGI the path includes the root path.
            scope = {**scope, "root_path": prefix, "path": prefix + path}
        route = completions.get(path) if scope["method"] == "POST" else None
        await (route(scope, receive, send) if route else api(scope, small_body(receive), send))

    if origins := gateway.config.server.cors_origins:
        return CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=sorted([*REPLY_HEADERS, "request-id", "retry-after", "x-should-retry"]),
        )
    return app


def _model_routes(gateway: Gateway, rules: CallerRules) -> APIRouter:
    routes = APIRouter(prefix="/v1/models", tags=["OpenAI"])

    entry = partial(describe_model, gateway)

    @routes.get("")
    async def list_models(request: Request) -> dict[str, Any]:
        """The models that the caller's key may use, and their aliases other than patterns."""
        _, key = rules.authenticate(request)
        await gateway.fleet.list_models_again()
        names = names_for(gateway, key)
        return {"object": "list", "data": [entry(name, names[name]) for name in names]}

    @routes.get("/{model:path}")
    async def retrieve_model(model: str, request: Request) -> dict[str, Any]:
        _, key = rules.authenticate(request)
        model_name, _, class_name = await find_model(gateway, model, key)
        return entry(model if class_name is None else model.rpartition(":")[0], model_name)

    return routes


def _probe_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["Probes"])
    has_reached_backend = False

    @routes.get("/health")
    async def health() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> dict[str, str]:
        """The gateway has reached a backend since it started, and is not draining."""
        nonlocal has_reached_backend
        if gateway.draining:
            raise shutting_down()
        # A later outage hits every replica alike. If all left their load balancer, callers would
        # get a refused connection in place of the 503 that names the cause.
        has_reached_backend |= any(map(_was_reached, gateway.fleet.statuses()))
        if not has_reached_backend:
            raise ApiError(503, "no_backend_available", "No backend has answered yet. See the log.")
        return {"status": "ready"}

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics."""
        media_type = "text/plain; version=0.0.4; charset=utf-8"
        return Response(await gateway.telemetry.scrape(), media_type=media_type)

    return routes


def _was_reached(endpoint: EndpointStatus) -> bool:
    """One that is down and has a model was reached, and has failed a poll since."""
    return endpoint.state != "down" or endpoint.upstream_model is not None


async def _error_response(request: Request, cause: Exception) -> Response:
    path = request.scope["path"].removeprefix(request.scope["root_path"])
    headers = {"x-request-id": request_id(dict(request.headers.raw))}
    if isinstance(cause, ApiError):
        error = cause
    elif isinstance(cause, RequestValidationError):
        problem = cause.errors()[0]
        param = str(problem["loc"][-1])[:64]
        error = invalid(f"Invalid {param}: {problem['msg']}.", param)
    elif isinstance(cause, HTTPException) and cause.status_code == 405:
        headers |= cause.headers or {}
        message = f"This route takes {headers.get('Allow', 'another method')}."
        error = ApiError(405, "method_not_allowed", message)
    elif isinstance(cause, HTTPException) and cause.status_code == 413:
        error = ApiError(413, "request_too_large", cause.detail)
    else:
        error = ApiError(404, "not_found", _why_not_found(path))
    headers |= {name.decode(): value.decode() for name, value in error.headers()}
    if path.startswith(MESSAGES_PATH) or "anthropic-version" in request.headers:
        headers["request-id"] = headers["x-request-id"]
        return JSONResponse(anthropic_error(error, headers["request-id"]), error.status, headers)
    return JSONResponse(error.body(), error.status, headers)


def _why_not_found(path: str) -> str:
    if path.startswith(("/v1/responses/", "/v1/conversations")):
        return "The gateway stores no responses. POST the whole conversation to /v1/responses."
    if path.startswith(f"/v1{MESSAGES_PATH}"):
        hint = "An Anthropic client's base URL must not end in /v1."
    elif path.startswith(("/v1/v1/", "/v1/openai/")):
        hint = "This client adds /v1 by itself, so its base URL must not end in that."
    else:
        hint = "/docs lists those that there are. Behind a proxy's prefix, set server.root_path."
    return f"There is no such route. {hint}"
