"""The `routing` section: the few choices that the policy leaves to the operator."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from router.config.fields import Count, Positive, Section
from router.policy.types import Settings

_DEFAULT = Settings()


class RoutingConfig(Section):
    hold: bool = _DEFAULT.hold
    max_hold_s: Positive | None = _DEFAULT.max_hold_s
    max_queue: Count = _DEFAULT.max_queue
    max_queue_s: Positive = 300
    hedge_share: Annotated[float, Field(ge=0, le=1)] = _DEFAULT.hedge_share
    prefix_cache: bool = _DEFAULT.prefix_cache

    def settings(self, team_weights: Mapping[str, float] | None = None) -> Settings:
        return Settings(**self.model_dump(exclude={"max_queue_s"}), team_weights=team_weights or {})
