"""A backend's `scale` section: the bounds of the advice on its replicas."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from router.config.fields import Count, CountOrZero, Section
from router.policy.scaling.advisor import Scale

_DEFAULT = Scale(hourly_usd=0)


class ScaleConfig(Section):
    min: CountOrZero = _DEFAULT.min
    max: Count = _DEFAULT.max
    startup_s: Annotated[float, Field(ge=0, le=86_400)] = _DEFAULT.startup_s

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min}, above max, {self.max}; lower it or raise max")
        return self

    def scale(self, hourly_usd: float) -> Scale:
        return Scale(hourly_usd, self.min, self.max, self.startup_s)
