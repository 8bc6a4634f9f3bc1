"""Are budgets being met, what does that cost, and where do requests go?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.source.panels import Panel, figure, graph, page, with_limit
from deploy.grafana.source.queries import (
    FIXED_USD_PER_S,
    GATEWAY,
    JUDGED,
    MET,
    METERED_USD_PER_S,
    OUTPUT,
    ratio,
)

_BUDGETS = "router_budget_total"
_TARGET = GATEWAY.now("router_budget_target_ratio", by="class", combine="max")


def overview() -> Dashboard:
    return page("overview", "overview", [_figures(), _budgets(), _traffic(), _money(), _gateway()])


def _figures() -> list[Panel]:
    met = ratio(GATEWAY.total(_BUDGETS, MET, "class"), GATEWAY.total(_BUDGETS, JUDGED, "class"))
    backends = GATEWAY.now("router_backend_info", by="backend", combine="max")
    serving = GATEWAY.now("router_endpoint_healthy", by="backend", combine="max")
    return [
        figure(
            "Budgets met",
            "Over the time range. Errors are misses; rejected and cancelled requests are left out.",
            "percentunit",
            ratio(GATEWAY.total(_BUDGETS, MET), GATEWAY.total(_BUDGETS, JUDGED)),
            decimals=2,
        ),
        figure(
            "Classes below target",
            "Classes that met a smaller share of budgets than their target, over the time range.",
            "none",
            f"sum({met} < bool {_TARGET})",
            red_from=1,
        ),
        figure(
            "Dollars an hour",
            "Metered and fixed, at the present rate.",
            "currencyUSD",
            f"3600 * ({METERED_USD_PER_S} + {FIXED_USD_PER_S})",
            decimals=2,
        ),
        figure(
            "Output tokens a second",
            "Counted as streams run.",
            "locale",
            f"round({GATEWAY.rate('router_tokens_total', OUTPUT)})",
        ),
        figure(
            "Backends down",
            "Backends with no endpoint in rotation.",
            "none",
            f"count({backends}) - sum({serving} or 0 * {backends})",
            red_from=1,
        ),
        figure("Replicas up", "Gateways that answer a scrape.", "none", GATEWAY.now("up")),
    ]


def _budgets() -> list[Panel]:
    met = ratio(GATEWAY.rate(_BUDGETS, MET, "class"), GATEWAY.rate(_BUDGETS, JUDGED, "class"))
    shares = graph(
        "Budgets met by class",
        "A class with no traffic has no line.",
        "percentunit",
        {"{{class}}": met},
    )
    burn = graph(
        "Burn rate by class",
        "Misses as a multiple of what the class's target allows. Under 1 is on target.",
        "suffix:x",
        {"{{class}}": ratio(f"1 - {met}", f"1 - {_TARGET}")},
    )
    return [shares.axis_soft_min(0.9).max(1), with_limit(burn, 1)]


def _traffic() -> list[Panel]:
    return [
        graph(
            "Requests by result",
            "Refused requests never had a budget: a bad key or body, or a full gateway.",
            "reqps",
            {
                "{{result}}": GATEWAY.rate(_BUDGETS, by="result"),
                "refused": GATEWAY.rate("router_refused_requests_total"),
            },
            stacked=True,
            colours={
                "met": "green",
                "missed": "red",
                "rejected": "orange",
                "refused": "yellow",
                "cancelled": "blue",
            },
        ),
        graph(
            "Where requests went",
            "By the backend whose answer or error the caller got.",
            "reqps",
            {"{{backend}}": GATEWAY.rate("router_requests_total", 'backend!="none"', "backend")},
            stacked=True,
        ),
        graph(
            "Why they went there",
            "The policy's reason for each attempt, and for each request that it did not send.",
            "reqps",
            {"{{reason}}": GATEWAY.active("router_decisions_total", "reason")},
            stacked=True,
        ),
    ]


def _money() -> list[Panel]:
    ttft = "router_time_to_first_token_seconds"
    return [
        graph(
            "Dollars an hour",
            "Fixed is paid whether the hardware is busy or idle. Metered is paid by the token.",
            "currencyUSD",
            {"fixed": f"3600 * {FIXED_USD_PER_S}", "metered": f"3600 * {METERED_USD_PER_S}"},
            stacked=True,
            colours={"fixed": "purple", "metered": "yellow"},
        ),
        graph(
            "Output tokens a second",
            "Counted as streams run.",
            "short",
            {"{{backend}}": GATEWAY.rate("router_tokens_total", OUTPUT, "backend")},
            stacked=True,
        ),
        graph(
            "First token",
            "From arrival, for streams. It includes time that a loose budget was held on purpose.",
            "s",
            {f"p{n}": GATEWAY.quantile(n / 100, ttft) for n in (50, 90, 99)},
        ),
    ]


def _gateway() -> list[Panel]:
    cpu = graph(
        "Gateway CPU",
        "A replica can use one core. Add replicas before it nears that.",
        "percentunit",
        {"{{instance}}": GATEWAY.rate("process_cpu_seconds_total", by="instance")},
    )
    return [
        graph(
            "Gateway's own delay, p99",
            "Before dispatch, less time held; and how late the event loop runs, which tokens feel.",
            "s",
            {
                "before dispatch": GATEWAY.quantile(0.99, "router_gateway_delay_seconds"),
                "event loop": GATEWAY.quantile(0.99, "router_event_loop_lag_seconds"),
            },
        ),
        with_limit(cpu, 0.8),
        graph(
            "Gateway memory",
            "Resident, for each replica.",
            "bytes",
            {"{{instance}}": GATEWAY.now("process_resident_memory_bytes", by="instance")},
        ),
    ]
