"""`/admin/capacity`: the advice on each hourly backend's replicas, in figures and in a sentence."""

from collections import Counter
from time import monotonic

from fastapi import APIRouter

from router.gateway import Gateway
from router.policy.scaling.advisor import Advice, Scale
from router.telemetry.views import Json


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
    change, saving_usd = desired.replicas - now.replicas, now.usd_per_hour - desired.usd_per_hour
    present = f"{_replicas(now.replicas, backend)} {'is' if now.replicas == 1 else 'are'}"
    changed = _replicas(abs(change), f"{'more' if change > 0 else 'fewer'} {backend}")
    if advice.reason == "measuring":
        text = f"{present} serving. Advice follows 90 seconds of traffic."
    elif advice.reason == "limit":
        text = f"{present} serving. Advice is held between {scale.min} and {scale.max} by scale."
    elif advice.reason == "misses":
        cost = f"{'add' if saving_usd < 0 else 'save'} about {_hourly(saving_usd)}"
        text = f"Requests with nowhere to spill are missing their budgets. {changed} would {cost}."
    elif change and saving_usd > 0:
        text = f"{changed} would save about {_hourly(saving_usd)}."
    elif change or advice.reason == "waiting":
        text = f"{present} serving. The advice changes if the present load lasts."
    else:
        extra_usd = advice.one_more.usd_per_hour - now.usd_per_hour
        one_more = f"add about {_hourly(extra_usd)}" if extra_usd > 0 else "not repay its start"
        text = f"{present} right for this load. One more would {one_more}."
    if starting and change > 0:
        text += f" {_count(starting)} {'is' if starting == 1 else 'are'} starting, or down."
    return text


def _replicas(count: int, kind: str) -> str:
    return f"{_count(count)} {kind} replica{'' if count == 1 else 's'}"


def _count(count: int) -> str:
    return {0: "No", 1: "One"}.get(count, str(count))


def _hourly(usd: float) -> str:
    return f"${abs(usd):,.{0 if abs(usd) >= 10 else 2}f} an hour"
