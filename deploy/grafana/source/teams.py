"""What does each team get of the owned backends, are its budgets met, and what does it spend?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.source.panels import Panel, figure, graph, label_filter, page
from deploy.grafana.source.queries import GATEWAY, JUDGED, MET, Metrics, ratio

_TEAMS = Metrics(f'{GATEWAY.matchers}, team=~"$team"')
_REQUESTS = "router_team_requests_total"
_METERED = "router_team_cost_usd_total"
_OWNED = "router_team_owned_usd_total"
_TURNED_AWAY = 'result=~"rejected|refused"'


def teams() -> Dashboard:
    filters = [label_filter("team", GATEWAY.series(_METERED))]
    return page("teams", "teams", [_figures(), _shares(), _budgets(), _spend()], filters)


def _figures() -> list[Panel]:
    return [
        figure(
            "Budgets met",
            "Over the time range. Requests that were turned away or cancelled are left out.",
            "percentunit",
            ratio(_TEAMS.total(_REQUESTS, MET), _TEAMS.total(_REQUESTS, JUDGED)),
            decimals=2,
        ),
        figure(
            "Requests turned away",
            "Over the time range: by a full queue, a cap, a rate, or a mistake in the request.",
            "locale",
            f"round({_TEAMS.total(_REQUESTS, _TURNED_AWAY)})",
            red_from=1,
        ),
        figure(
            "Metered spend",
            "Over the time range, for every attempt.",
            "currencyUSD",
            _TEAMS.total(_METERED),
            decimals=2,
        ),
        figure(
            "Owned spend",
            "Over the time range: the part of hourly prices that paid for these teams' work.",
            "currencyUSD",
            _TEAMS.total(_OWNED),
            decimals=2,
        ),
    ]


def _shares() -> list[Panel]:
    def share(title: str, about: str, unit: str, name: str) -> Panel:
        # Each replica reports the figure of all replicas, so they are not added up.
        query = _TEAMS.now(name, by="team, backend", combine="max")
        panel = graph(title, about, unit, {"{{team}} on {{backend}}": query})
        return panel.max(1).no_value("No team is using an owned backend")

    return [
        share(
            "Share used",
            "The team's part of the backend's engine time. It may use what others leave.",
            "percentunit",
            "router_team_used_share_ratio",
        ),
        share(
            "Share entitled to",
            "The team's weight, over the weights of all the teams that are using the backend.",
            "percentunit",
            "router_team_entitled_share_ratio",
        ),
        share(
            "Giving way",
            "The team asks for more than its share, so its requests wait, spill or are refused.",
            "bool_yes_no",
            "router_team_over_share",
        ),
    ]


def _budgets() -> list[Panel]:
    met = ratio(_TEAMS.rate(_REQUESTS, MET, "team"), _TEAMS.rate(_REQUESTS, JUDGED, "team"))
    turned_away = ratio(
        _TEAMS.rate(_REQUESTS, _TURNED_AWAY, "team"), _TEAMS.rate(_REQUESTS, by="team")
    )
    return [
        graph(
            "Budgets met by team",
            "Requests that were turned away are left out: see the next panel.",
            "percentunit",
            {"{{team}}": met},
        ).max(1),
        graph(
            "Turned away by team",
            "The share of the team's requests that were rejected or refused.",
            "percentunit",
            {"{{team}}": turned_away},
        ).max(1),
        graph(
            "Requests by team",
            "Counted as each ends, whatever its result.",
            "reqps",
            {"{{team}}": _TEAMS.rate(_REQUESTS, by="team")},
            stacked=True,
        ),
    ]


def _spend() -> list[Panel]:
    return [
        graph(
            "Metered dollars an hour",
            "Every attempt, whether or not its answer was used.",
            "currencyUSD",
            {"{{team}}": f"3600 * {_TEAMS.rate(_METERED, by='team')}"},
            stacked=True,
        ),
        graph(
            "Owned dollars an hour",
            "Hourly prices, divided by each team's share of the work. Idle time is no team's.",
            "currencyUSD",
            {"{{team}}": f"3600 * {_TEAMS.rate(_OWNED, by='team')}"},
            stacked=True,
        ),
        graph(
            "Engines kept busy",
            "Engine seconds a second, counted as each request ends. 1 is a whole endpoint.",
            "short",
            {"{{team}}": _TEAMS.rate("router_team_engine_seconds_total", by="team")},
            stacked=True,
        ),
    ]
