"""The `classes` section: budgets with a name."""

from dataclasses import replace

from pydantic import Field

from router.config.fields import Names, Positive, Section, Usd
from router.policy.budget import BUILT_IN_CLASSES, Budget, OnMiss


class Restrictions(Section):
    """What a key or a class may set, and a request can only tighten."""

    only: Names | None = None
    ignore: Names = ()
    max_cost_usd: Usd | None = None


class ClassConfig(Restrictions):
    latency_ms: Positive | None = None
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    target: float = Field(0.99, gt=0, le=1)
    hold: bool | None = None
    on_miss: OnMiss = "best_effort"

    def budget(self, name: str) -> Budget:
        """This class as a budget. A built-in class keeps the limits that the config leaves out."""
        base = BUILT_IN_CLASSES.get(name, Budget(name))

        def limit_s(field: str, default_s: float | None) -> float | None:
            if field not in self.model_fields_set:
                return default_s
            limit_ms: float | None = getattr(self, field)
            return None if limit_ms is None else limit_ms / 1000

        return replace(
            base,
            latency_s=limit_s("latency_ms", base.latency_s),
            ttft_s=limit_s("ttft_ms", base.ttft_s),
            tpot_s=limit_s("tpot_ms", base.tpot_s),
            max_cost_usd=self.max_cost_usd,
            target=self.target,
            may_hold=base.may_hold if self.hold is None else self.hold,
            may_queue=self.hold is not False,
            on_miss=self.on_miss,
        )
