"""The status page, and the routes under /admin that it reads."""

import re
from contextlib import suppress
from importlib.resources import files
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.routing import NoMatchFound

from backends.replies import Json, encode
from router.api.admin_teams import ListQuery, TeamLists
from router.errors import ApiError
from router.gateway import Gateway
from router.record import RequestRecord, Result
from router.telemetry.status import Status
from router.telemetry.views import describe_decision

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
}


class DecisionQuery(BaseModel):
    """Unknown parameters are ignored, unlike on other routes: callers' programs may send some."""

    limit: int = Field(50, ge=1, le=500)
    result: Literal[Result, "open"] | None = None
    backend: str | None = None
    request_id: str | None = None
    key: str | None = Field(None, description="The key's name in the config")
    team: str | None = None
    model: str | None = None
    class_: str | None = Field(None, alias="class")
    # Not an offset, which new requests would shift between one page and the next.
    before: int | None = Field(None, description="The `next_before` of the previous page")

    def allows(self, record: RequestRecord) -> bool:
        """The filters that do not depend on whether the request is still open."""
        return (
            (self.before is None or record.position < self.before)
            and self.key in (None, record.key)
            and self.team in (None, record.team)
            and self.model in (None, record.model)
            and self.class_ in (None, record.budget.class_name)
        )


def page_routes() -> APIRouter:
    """The page's files. They hold no data, so they need no key."""
    routes = APIRouter(include_in_schema=False)
    page = {file.name: file for file in (files("router.telemetry") / "page").iterdir()}

    @routes.api_route("/page/{name}", methods=["GET", "HEAD"])
    async def page_file(name: str) -> Response:
        media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
        if name not in page or not media_type:
            raise ApiError(404, "not_found", "The status page has no such file. It is at /.")
        return Response(page[name].read_bytes(), headers=_PAGE_HEADERS, media_type=media_type)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def index(request: Request) -> Response:
        html = page["index.html"].read_text(encoding="utf-8")
        if prefix := request.scope["root_path"]:
            # Relative links would lose the prefix when its last slash is left off.
            html = re.sub(r'(href|src)="(?=\w)', rf'\1="{prefix}/', html)
        return Response(html, headers=_PAGE_HEADERS, media_type="text/html")

    return routes


def admin_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["Admin"])
    telemetry, recent = gateway.telemetry, gateway.telemetry.recent
    lists = TeamLists(gateway)

    def describe(record: RequestRecord) -> Json:
        return describe_decision(record, recent.is_open(record))

    @routes.get("/status")
    async def status(request: Request) -> Response:
        """Budgets by class, the backends, and five minutes of token rates."""
        extras = {
            "backend_caps": lists.backend_caps(),
            "demo": _is_demo(request),
            "draining": gateway.draining,
        }
        return _json(Status(telemetry).overview() | extras)

    @routes.get("/backends")
    async def backends() -> Response:
        """Each backend's token rate, latency and spend, with its endpoints' health and load."""
        return _json({"data": Status(telemetry).backends()})

    @routes.get("/teams")
    async def teams(query: Annotated[ListQuery, Query()]) -> Response:
        """Each team's weight, shares, recent results, spend since start-up, and caps."""
        return _json(lists.teams(query))

    @routes.get("/keys")
    async def keys(query: Annotated[ListQuery, Query()]) -> Response:
        """Each key's name, team, recent results, spend since start-up, and caps."""
        return _json(lists.keys(query))

    @routes.get("/decisions")
    async def decisions(query: Annotated[DecisionQuery, Query()]) -> Response:
        """The latest requests to have ended or, with `result=open`, those still running."""
        found = filter(query.allows, recent.find(query.result, query.backend, query.request_id))
        page = list(islice(found, query.limit))
        next_before = page[-1].position if next(found, None) else None
        return _json({"data": [describe(record) for record in page], "next_before": next_before})

    @routes.get("/decisions/{request_id}")
    async def decision(request_id: str) -> Response:
        """One request, open or ended, by its `x-request-id`."""
        if record := next(recent.find(request_id=request_id), None):
            return _json(describe(record))
        raise ApiError(
            404,
            "request_not_found",
            f"No request with this id is among this replica's last {recent.ended.maxlen} "
            "(telemetry.recent_requests). Look for it in the log.",
        )

    return routes


def _is_demo(request: Request) -> bool:
    with suppress(NoMatchFound):
        return bool(request.app.url_path_for("demo"))
    return False


def _json(value: Json) -> Response:
    # FastAPI's own encoder would hold up the loop for milliseconds at each of the page's polls.
    headers = {"cache-control": "no-store"}
    return Response(encode(value), headers=headers, media_type="application/json")
