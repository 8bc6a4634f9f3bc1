"""`/admin/capacity`: the advice on each hourly backend's replicas, in figures and in a sentence."""

from collections import Counter
from time import monotonic

from fastapi import APIRouter

from backends.replies import Json
from router.gateway import Gateway
from router.policy.scaling.advisor import Advice, Outlook, Scale

_MISSES = ", for requests that have nowhere to spill and are missing their budgets"


def capacity_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["Admin"])

    @routes.get("/capacity")
    async def capacity() -> Json:
        """For each backend with an hourly price: how many replicas would cost least, and why."""
        scales, advised = gateway.config.scales(), gateway.policy.scaling_advice(monotonic())
        statuses = gateway.fleet.statuses()
        listed = Counter(it.backend for it in statuses if it.state not in ("draining", "drained"))
        return {
            "data": [
                _describe(name, advice, scales[name], max(listed[name] - advice.now.replicas, 0))
                for name, advice in advised.items()
            ]
        }

    return routes


def _describe(backend: str, advice: Advice, scale: Scale, starting: int) -> Json:
    now, desired = advice.now, advice.desired
    return {
        "backend": backend,
        "replicas": now.replicas,
        "starting": starting,
        "desired_replicas": desired.replicas,
        "min": scale.min,
        "max": scale.max,
        "usd_per_hour": round(now.usd_per_hour, 4),
        "desired_usd_per_hour": round(desired.usd_per_hour, 4),
        "one_more_usd_per_hour": round(advice.one_more.usd_per_hour, 4),
        "spill_usd_per_hour": round(now.spill_usd_per_hour, 4),
        "reason": advice.reason,
        "why": explain(backend, advice, scale, starting),
    }


def explain(backend: str, advice: Advice, scale: Scale, starting: int = 0) -> str:
    now, desired = advice.now, advice.desired
    present = f"{_replicas(now.replicas, backend)} {'is' if now.replicas == 1 else 'are'}"
    one_more = _change(backend, now, advice.one_more)
    misses = _MISSES if now.miss_ratio > 1 else ""
    more_saves = advice.one_more.usd_per_hour < now.usd_per_hour
    match advice.reason:
        case "measuring":
            text = f"Advice follows 90 seconds of traffic. {present} serving."
        case "limit" if desired.replicas == now.replicas and (misses or more_saves):
            text = f"{one_more}{misses}, but scale.max is {scale.max}."
        case "limit" if desired.replicas == now.replicas:
            text = f"One fewer {backend} replica would cost less, but scale.min is {scale.min}."
        case "limit":
            text = f"{present} serving, and scale allows {scale.min} to {scale.max}."
        case "misses":
            text = f"{_change(backend, now, desired)}{_MISSES}."
        case "spill" | "idle":
            text = f"{_change(backend, now, desired)}."
        case "trend":
            wanted = _replicas(desired.replicas, backend)
            text = f"Traffic is rising, so {wanted} will soon cost least."
        case "waiting" if advice.best.replicas != now.replicas:
            text = f"If this load lasts: {_change(backend, now, advice.best)}{misses}."
        case "waiting":
            text = f"{present} enough for now. The advice stays at {desired.replicas} for a while."
        case "cheapest":
            repays = ", too little to repay its start" if more_saves else ""
            verdict = "right for" if now.replicas else "needed for"
            text = f"{present} {verdict} this load. {one_more}{repays}."
    if starting and desired.replicas > now.replicas:
        text += f" {_count(starting)} {'is' if starting == 1 else 'are'} starting, or down."
    return text


def _change(backend: str, now: Outlook, other: Outlook) -> str:
    change, saving_usd = other.replicas - now.replicas, now.usd_per_hour - other.usd_per_hour
    replicas = _replicas(abs(change), f"{'more' if change > 0 else 'fewer'} {backend}")
    return f"{replicas} would {'save' if saving_usd > 0 else 'add'} about {_hourly(saving_usd)}"


def _replicas(count: int, kind: str) -> str:
    return f"{_count(count)} {kind} replica{'' if count == 1 else 's'}"


def _count(count: int) -> str:
    return {0: "No", 1: "One"}.get(count, str(count))


def _hourly(usd: float) -> str:
    return f"${abs(usd):,.{0 if abs(usd) >= 10 else 2}f} an hour"
