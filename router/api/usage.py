"""The routes of the usage ledger, the caps and the stores."""

import asyncio
from collections.abc import Callable
from datetime import date
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from router.api.admin_teams import describe_cap
from router.api.caller_rules import CallerRules
from router.errors import invalid
from router.gateway import Gateway
from router.state.export import Export, owner_asked_for
from router.state.usage import LABEL_NAMES, Caller

_LABELS = ", ".join(LABEL_NAMES)
# One URL gives each key another report, and proxies do not know that `x-api-key` is a credential.
_NO_STORE = {"cache-control": "no-store"}


class UsageQuery(BaseModel):
    # Reject unknown parameters, or a misspelt filter would silently return everything.
    model_config = ConfigDict(extra="forbid")

    first_day: date = Field(date.min, alias="from", description="The first day, in UTC")
    last_day: date = Field(date.max, alias="to", description="The last day, which is included")
    key: str | None = None
    model: str | None = None
    backend: str | None = None
    team: str | None = None
    class_: str | None = Field(None, alias="class")
    group_by: str = Field("day,key,model,backend", description=f"Any of {_LABELS}")


async def _report(
    gateway: Gateway, query: UsageQuery, caller: Caller | None, write: Callable[[Export], bytes]
) -> bytes:
    by = list(dict.fromkeys(query.group_by.replace(",", " ").split()))
    if not set(by) <= set(LABEL_NAMES):
        raise invalid(f"group_by takes any of {_LABELS}.", "group_by")
    if query.first_day > query.last_day:
        raise invalid("`from` is after `to`.", "from")
    given = query.model_dump(by_alias=True, exclude_none=True)
    only = {name: value for name, value in given.items() if name in LABEL_NAMES}
    days = query.first_day.isoformat(), query.last_day.isoformat()
    usage = await gateway.accounts.usage(*days, caller, owner_asked_for(only))
    return await asyncio.to_thread(write, Export(usage, only, by, caller))


async def _json(gateway: Gateway, query: UsageQuery, caller: Caller | None = None) -> Response:
    body = await _report(gateway, query, caller, Export.json)
    return Response(body, media_type="application/json", headers=_NO_STORE)


async def _csv(gateway: Gateway, query: UsageQuery, caller: Caller | None = None) -> Response:
    body = await _report(gateway, query, caller, Export.csv)
    headers = {"content-disposition": 'attachment; filename="usage.csv"', **_NO_STORE}
    return Response(body, media_type="text/csv", headers=headers)


def team_usage_routes(gateway: Gateway, rules: CallerRules) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["Usage"])

    async def authenticate(request: Request) -> Caller:
        key_name, _ = rules.authenticate(request)
        return Caller(key_name, gateway.config.team_of(key_name))

    @routes.get("/usage")
    async def team_usage_json(
        query: Annotated[UsageQuery, Query()], caller: Annotated[Caller, Depends(authenticate)]
    ) -> Response:
        """Requests, tokens, dollars and budgets met, of the caller's own team."""
        return await _json(gateway, query, caller)

    @routes.get("/usage.csv", response_class=Response)
    async def team_usage_csv(
        query: Annotated[UsageQuery, Query()], caller: Annotated[Caller, Depends(authenticate)]
    ) -> Response:
        """The same as CSV."""
        return await _csv(gateway, query, caller)

    return routes


def usage_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["Admin"])
    accounts = gateway.accounts

    @routes.get("/usage")
    async def usage_json(query: Annotated[UsageQuery, Query()]) -> Response:
        """Requests, tokens, dollars and budgets met on all replicas, and the cost of idle time."""
        return await _json(gateway, query)

    @routes.get("/usage.csv", response_class=Response)
    async def usage_csv(query: Annotated[UsageQuery, Query()]) -> Response:
        """The same as CSV, without idle time."""
        return await _csv(gateway, query)

    @routes.get("/spend")
    async def spend() -> dict[str, Any]:
        """Each spend cap, how much of it is gone, and when it resets."""
        await accounts.refresh()
        caps = [
            {
                **describe_cap(cap),
                "spent_usd": round(cap.spent_usd, 12),
                "reserved_usd": round(cap.account.reserved_usd, 12),
                "resets_at": accounts.local.today().resets_at(cap.period),
            }
            for cap in accounts.local.caps()
        ]
        return {"object": "list", "data": caps}

    @routes.get("/state")
    async def state() -> dict[str, Any]:
        """Whether the ledger's file and the shared store work, and how many replicas there are."""
        stores = {
            name: {"up": not status.problem, "problem": status.problem or None}
            for name, status in accounts.store_statuses.items()
        }
        return {"replicas": accounts.replicas, "stores": stores}

    return routes
