"""Where does the money go, and how well does the policy choose?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.source.panels import Panel, figure, graph, page, with_limit
from deploy.grafana.source.queries import (
    FIXED_USD_PER_S,
    GATEWAY,
    MET,
    METERED_USD_PER_S,
    OUTPUT,
    ratio,
)

_COST = "router_cost_usd_total"
_FASTEST = "router_fastest_cost_usd_total"


def cost() -> Dashboard:
    rows = [_figures(), _spend(), _efficiency(), _caches(), _predictions(), _rescues()]
    return page("cost", "cost and routing quality", rows)


def _figures() -> list[Panel]:
    spent, fastest = GATEWAY.total(_COST), GATEWAY.total(_FASTEST)
    met_per_s = GATEWAY.rate("router_budget_total", MET)
    return [
        figure("Metered spend", "Every attempt, over the time range.", "currencyUSD", spent, 2),
        figure(
            "Saved against the fastest",
            "Metered dollars, against sending each request to its fastest backend.",
            "currencyUSD",
            f"{fastest} - {spent}",
            decimals=2,
        ),
        figure(
            "Share saved",
            "Of what the fastest backend would have billed. Fixed costs are left out.",
            "percentunit",
            f"1 - {ratio(spent, fastest)}",
        ),
        figure(
            "Share spent on hedges",
            "Of metered dollars, over the time range.",
            "percentunit",
            ratio(GATEWAY.total("router_hedge_cost_usd_total"), spent),
            decimals=1,
        ),
        figure(
            "Fixed, an hour",
            "The hourly prices of all endpoints, busy or idle.",
            "currencyUSD",
            f"3600 * {FIXED_USD_PER_S}",
            decimals=2,
        ),
        figure(
            "Cost of 1,000 budgets met",
            "Metered and fixed dollars, at the present rate.",
            "currencyUSD",
            ratio(f"1000 * ({METERED_USD_PER_S} + {FIXED_USD_PER_S})", met_per_s),
            decimals=2,
        ),
    ]


def _spend() -> list[Panel]:
    used = ratio(
        GATEWAY.series("router_spend_cap_used_usd"), GATEWAY.series("router_spend_cap_usd")
    )
    caps = graph(
        "Spend caps used",
        "For teams, keys and backends that set spend_usd. Days and months are UTC.",
        "percentunit",
        {"{{scope}} {{name}}, {{period}}": f"max by (scope, name, period) ({used})"},
    )
    return [
        graph(
            "Metered dollars an hour",
            "Every attempt, whether or not its answer was used.",
            "currencyUSD",
            {"{{backend}}": f"3600 * {GATEWAY.rate(_COST, by='backend')}"},
            stacked=True,
        ),
        graph(
            "Against always the fastest, an hour",
            "The same tokens, priced on the backend that was predicted to finish each first.",
            "currencyUSD",
            {
                "spent": f"3600 * {METERED_USD_PER_S}",
                "always the fastest": f"3600 * {GATEWAY.rate(_FASTEST)}",
            },
        ),
        with_limit(caps, 1).no_value("No caps are set"),
    ]


def _efficiency() -> list[Panel]:
    tokens_per_s = GATEWAY.rate("router_tokens_total", OUTPUT, "backend")
    usd_per_s = (
        f"{GATEWAY.rate(_COST, by='backend')} + {GATEWAY.rent('router_fixed_cost_usd_total')}"
    )
    return [
        graph(
            "Dollars per million output tokens",
            "All of a backend's cost, input and fixed too. Idle hardware is dear.",
            "currencyUSD",
            {"{{backend}}": ratio(f"1e6 * ({usd_per_s})", tokens_per_s)},
        ),
        graph(
            "Energy per output token",
            "An estimate from the watts in the config.",
            "joule",
            {"{{backend}}": ratio(GATEWAY.rent("router_energy_joules_total"), tokens_per_s)},
        ).no_value("No backend sets watts"),
    ]


def _caches() -> list[Panel]:
    def engine(counter: str) -> str:
        # Every replica reads the same engine.
        return GATEWAY.rate(counter, by="endpoint", combine="max")

    hits = engine("router_engine_cache_hit_tokens_total")
    moves = GATEWAY.active("router_conversation_moves_total", "backend, reason")
    return [
        graph(
            "Engines' prefix cache hits",
            "The share of prompt tokens, by vLLM's own counters, from every client.",
            "percentunit",
            {"{{endpoint}}": ratio(hits, engine("router_engine_cache_query_tokens_total"))},
        ).max(1),
        graph(
            "Input tokens found in a cache",
            "As each backend reports. vLLM needs --enable-prompt-tokens-details.",
            "percentunit",
            {
                "{{backend}}": ratio(
                    GATEWAY.rate("router_cached_tokens_total", by="backend"),
                    GATEWAY.rate("router_tokens_total", 'type="input"', "backend"),
                )
            },
        ).max(1),
        graph(
            "Conversations moved",
            "By the backend that they left, and why. A moved turn usually starts on a cold cache.",
            "reqps",
            {"from {{backend}}: {{reason}}": moves},
            stacked=True,
        ).no_value("None has moved"),
    ]


def _predictions() -> list[Panel]:
    def error(title: str, of: str) -> Panel:
        histogram, where = "router_prediction_error_ratio", f'of="{of}"'
        return graph(
            f"{title}: measured / predicted, p90",
            "Above 1, a tenth of answers were at least that many times slower than predicted.",
            "suffix:x",
            {"{{backend}}": GATEWAY.quantile(0.9, histogram, where, "backend")},
        )

    held = ratio(
        GATEWAY.rate("router_held_seconds_sum", by="class"),
        GATEWAY.rate("router_held_seconds_count", by="class"),
    )
    return [
        error("First token", "ttft"),
        error("Whole answer", "latency"),
        graph(
            "Time held, mean",
            "Spent in the gateway, waiting for a cheaper or a free backend.",
            "s",
            {"{{class}}": held},
        ).axis_soft_max(0.1),
    ]


def _rescues() -> list[Panel]:
    return [
        graph(
            "Decisions by backend and reason",
            "One for each attempt. Backend none is a request that was not sent.",
            "reqps",
            {
                "{{backend}}: {{reason}}": GATEWAY.active(
                    "router_decisions_total", "backend, reason"
                )
            },
            stacked=True,
        ),
        graph(
            "Hedges and failovers",
            "A hedge races a late attempt. A failover or continuation follows a failed one.",
            "reqps",
            {
                "hedge {{result}}": GATEWAY.rate("router_hedges_total", by="result"),
                "{{role}}": GATEWAY.rate("router_failovers_total", by="role"),
            },
        ).axis_soft_max(0.1),
    ]
