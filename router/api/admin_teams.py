"""The lists behind /admin/teams and /admin/keys: searched, sorted, and a page at a time.

They read only this process's memory, never the ledger, because the status page polls them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from time import monotonic
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from backends.replies import Json
from router.config.schema import Config
from router.gateway import Gateway
from router.state.limits import Cap
from router.telemetry.callers import CallerCounters

_UNUSED = CallerCounters()
# A list of what may be shown, so that a secret never is.
_KEY_SETTINGS = {"admin", "expires", "max_in_flight", "classes"}


class ListQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    search: str = Field("", description="Part of a team's or a key's name, in any case")
    sort: Literal["requests", "spend", "cap", "name"] = "requests"
    offset: int = Field(0, ge=0)
    limit: int = Field(50, ge=1, le=500)


class _Index:
    """The teams, keys and caps of one config, so that a poll need not gather thousands again."""

    def __init__(self, config: Config, caps: Iterable[Cap]) -> None:
        self.config = config
        self.members: dict[str, list[str]] = {team: [] for team in config.teams}
        for key in config.keys:
            self.members.setdefault(config.team_of(key), []).append(key)
        # What a search looks in, by name and in order of name.
        self.team_texts = {it: _text(it, *self.members[it]) for it in sorted(self.members)}
        self.key_texts = {it: _text(it, config.team_of(it)) for it in sorted(config.keys)}
        # By scope, then name.
        self.caps: defaultdict[str, dict[str, list[Cap]]] = defaultdict(dict)
        for cap in caps:
            scope, name = cap.account.scope, cap.account.name
            self.caps[scope].setdefault(name, []).append(cap)
            # A key that is a team of its own brings its caps.
            if scope == "key" and self.members.get(name) == [name]:
                self.caps["team"].setdefault(name, []).append(cap)


class TeamLists:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._callers = gateway.telemetry.counters.callers
        self._index: _Index | None = None

    def teams(self, query: ListQuery) -> Json:
        index, shares = self._current(), defaultdict(list)
        for share in self._gateway.policy.team_shares(monotonic()):
            fields = share._asdict()
            shares[fields.pop("team")].append(fields)
        page = _page(query, index.team_texts, self._callers.teams, index.caps["team"])
        for row in page["data"]:
            name = row["name"]
            weight = index.config.weight_of(name)
            row |= {"weight": weight, "keys": len(index.members[name]), "shares": shares[name]}
        return page

    def keys(self, query: ListQuery) -> Json:
        index = self._current()
        page = _page(query, index.key_texts, self._callers.keys, index.caps["key"])
        for row in page["data"]:
            row["team"] = index.config.team_of(row["name"])
            row |= index.config.keys[row["name"]].model_dump(mode="json", include=_KEY_SETTINGS)
        return page

    def backend_caps(self) -> list[Json]:
        return [
            describe_cap(it) for caps in self._current().caps["backend"].values() for it in caps
        ]

    def _current(self) -> _Index:
        """Also brings the counters up to date, and the caps to the present day."""
        config, accounts = self._gateway.config, self._gateway.accounts.local
        self._gateway.telemetry.refresh()
        accounts.today()
        if not self._index or self._index.config is not config:
            self._index = _Index(config, accounts.caps())
        return self._index


def _page(
    query: ListQuery,
    texts: Mapping[str, str],
    counters: Mapping[str, CallerCounters],
    caps: Mapping[str, Sequence[Cap]],
) -> Json:
    def size(name: str) -> float:
        if query.sort == "cap":
            return max(map(_used_share, caps[name])) if name in caps else -1
        caller = counters.get(name, _UNUSED)
        if query.sort == "spend":
            return caller.cost_usd + caller.owned_usd
        return caller.recent_requests

    search = query.search.strip()
    wanted = _text(search)
    names = [name for name, text in texts.items() if wanted in text]
    if query.sort != "name":
        names.sort(key=size, reverse=True)
    if search in texts:
        names.insert(0, names.pop(names.index(search)))
    rows = [
        _describe(name, counters.get(name, _UNUSED), caps.get(name, ()))
        for name in names[query.offset : query.offset + query.limit]
    ]
    return {"data": rows, "matched": len(names), "total": len(texts)}


def _describe(name: str, caller: CallerCounters, caps: Sequence[Cap]) -> Json:
    return {
        "name": name,
        **caller.recent_results,
        "cost_usd": caller.cost_usd,
        "owned_usd": caller.owned_usd,
        "busy_s": caller.busy_s,
        "caps": [describe_cap(cap) for cap in caps],
    }


def describe_cap(cap: Cap) -> Json:
    return {
        "scope": cap.account.scope,
        "name": cap.account.name,
        "period": cap.period,
        "cap_usd": cap.limit_usd,
        "spent_usd": cap.spent_usd,
    }


def _used_share(cap: Cap) -> float:
    return cap.spent_usd / cap.limit_usd if cap.limit_usd else 1


def _text(*names: str) -> str:
    return "\n".join(names).casefold()
