"""What a key's `classes` allow: only those classes, and no time limit tighter than theirs."""

from collections.abc import Sequence
from math import inf

from backends.payload import Payload
from router.api.overrides import Routing
from router.config.keys import KeyConfig
from router.errors import ApiError
from router.policy.budget import STANDARD_TPOT_S, STANDARD_TTFT_S, Budget

_LIMIT_NAMES = {"latency_ms": "whole-answer", "ttft_ms": "first-token", "tpot_ms": "TPOT"}


def default_class(key: KeyConfig | None, model_class: str | None) -> str:
    """A request that names no class is never refused for the one that it gets."""
    if key and key.class_:
        return key.class_
    if key and key.classes:
        return next((it for it in (model_class, "standard") if it in key.classes), key.classes[0])
    return model_class or "standard"


def require_class(name: str, allowed: Sequence[str]) -> None:
    if name not in allowed:
        message = f"This key may not use class {name}. Its classes: {', '.join(allowed)}."
        raise ApiError(403, "class_not_allowed", message, param="routing.class")


def enforce_limits(overrides: Routing, allowed: Sequence[Budget], payload: Payload) -> None:
    """Refuse a time limit that is tighter than in every allowed class. It may edit `overrides`."""
    floors_ms = _floors_ms(allowed, payload.max_tokens)
    for field, floor_ms in floors_ms.items():
        asked_ms = getattr(overrides, field)
        if asked_ms is not None and round(asked_ms, 3) < floor_ms:
            raise _too_tight(field, floor_ms, allowed, payload.max_tokens)
    # An unstreamed deadline needs both TTFT and TPOT, and a missing one defaults to `standard`'s.
    # If that is under this key's floor, use the floor.
    if overrides.class_ is None and not payload.stream and (overrides.ttft_ms or overrides.tpot_ms):
        for field, implied_s in (("ttft_ms", STANDARD_TTFT_S), ("tpot_ms", STANDARD_TPOT_S)):
            if getattr(overrides, field) is None and 1000 * implied_s < floors_ms[field] < inf:
                setattr(overrides, field, floors_ms[field])


def _floors_ms(allowed: Sequence[Budget], max_tokens: int | None) -> dict[str, float]:
    """The tightest of each limit that a class states or implies. Infinite if none does."""
    limits_s = {
        "latency_ms": [
            it.unstreamed_limit_s(max_tokens) if max_tokens else it.latency_s for it in allowed
        ],
        "ttft_ms": [it.ttft_s or it.latency_s for it in allowed],
        "tpot_ms": [it.tpot_s for it in allowed],
    }
    return {
        field: round(1000 * min(filter(None, each_s), default=inf), 3)
        for field, each_s in limits_s.items()
    }


def _too_tight(
    field: str, floor_ms: float, allowed: Sequence[Budget], max_tokens: int | None
) -> ApiError:
    limit, classes = _LIMIT_NAMES[field], ", ".join(it.class_name for it in allowed)
    if floor_ms < inf:
        rule = f"allow no {limit} limit under {floor_ms:.12g} ms. Raise it, or leave it out."
    else:
        rule = f"have no {limit} limit, so it may set none. Leave it out."
    if field == "latency_ms" and _floors_ms(allowed, 1)[field] < floor_ms:
        rule += f" A {'lower' if max_tokens else 'low'} max_tokens allows a tighter one."
    message = f"This key's classes ({classes}) {rule}"
    return ApiError(403, "budget_not_allowed", message, param=f"routing.{field}")
