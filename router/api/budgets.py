"""Resolving a request's budget and constraints from its overrides, class, key and model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from backends.payload import Payload
from router.api.key_classes import default_class, enforce_limits, require_class
from router.api.openrouter import MaxPrice, Provider
from router.api.overrides import Routing
from router.config.classes import Restrictions
from router.config.errors import suggest
from router.config.keys import KeyConfig
from router.config.schema import Config, ModelConfig
from router.errors import invalid
from router.policy.budget import Budget
from router.policy.types import Constraints


class BudgetResolver:
    """The classes of one config."""

    def __init__(self, config: Config, models: Callable[[], Mapping[str, ModelConfig]]) -> None:
        self.classes = config.all_classes
        self._budgets = {name: entry.budget(name) for name, entry in self.classes.items()}
        self._backends = config.backends.keys()
        self._models = models

    def resolve(
        self,
        overrides: Routing,
        provider: Provider,
        key: KeyConfig | None,
        model_class: str | None,
        payload: Payload,
    ) -> tuple[Budget, Constraints]:
        name = default_class(key, model_class) if overrides.class_ is None else overrides.class_
        allowed = key.classes if key else None
        if name not in self.classes:
            raise invalid(
                f"There is no class {name[:64]!r}; {suggest(name[:64], allowed or self.classes)}",
                "routing.class",
                "class_not_found",
            )
        # A request may override its own class, but not its key or its key's classes.
        fixed: list[Restrictions] = [key] if key else []
        if key and key.class_:
            fixed.append(self.classes[key.class_])
        if allowed:
            require_class(name, allowed)
            if overrides.latency_ms or overrides.ttft_ms or overrides.tpot_ms:
                enforce_limits(overrides, [self._budgets[it] for it in allowed], payload)
            fixed.append(self.classes[name])
        self._require_backends(overrides, provider, key, fixed)
        return self._budget(name, overrides, fixed), self._constraints(
            name, overrides, provider, fixed
        )

    def _budget(self, name: str, overrides: Routing, fixed: list[Restrictions]) -> Budget:
        budget = self._budgets[name]
        limits_ms = overrides.latency_ms, overrides.ttft_ms, overrides.tpot_ms
        if any(limits_ms):
            if overrides.class_ is None:
                # It may be held, unless its class has `hold: false`, which clears `may_queue`.
                budget = Budget(
                    "custom",
                    max_cost_usd=budget.max_cost_usd,
                    target=budget.target,
                    may_hold=budget.may_queue,
                    may_queue=budget.may_queue,
                    on_miss=budget.on_miss,
                )
            latency_s, ttft_s, tpot_s = (ms and ms / 1000 for ms in limits_ms)
            budget = replace(
                budget,
                latency_s=latency_s or budget.latency_s,
                ttft_s=ttft_s or budget.ttft_s,
                tpot_s=tpot_s or budget.tpot_s,
            )
        asked_usd = (
            budget.max_cost_usd if overrides.max_cost_usd is None else overrides.max_cost_usd
        )
        limits_usd = [asked_usd, *(restrictions.max_cost_usd for restrictions in fixed)]
        max_cost_usd = min((usd for usd in limits_usd if usd is not None), default=None)
        if max_cost_usd != budget.max_cost_usd or overrides.on_miss:
            budget = replace(
                budget, max_cost_usd=max_cost_usd, on_miss=overrides.on_miss or budget.on_miss
            )
        return budget

    def _constraints(
        self, name: str, overrides: Routing, provider: Provider, fixed: list[Restrictions]
    ) -> Constraints:
        entry = self.classes[name]
        only: list[Sequence[str] | None] = [
            entry.only if overrides.only is None else overrides.only,
            provider.only or None,
            None if provider.allow_fallbacks else provider.order or None,
        ]
        ignore = [*(entry.ignore if overrides.ignore is None else overrides.ignore)]
        ignore += provider.ignore or ()
        for restrictions in fixed:
            only.append(restrictions.only)
            ignore += restrictions.ignore
        allowed = [frozenset(names) for names in only if names is not None]
        max_price = provider.max_price or MaxPrice()
        return Constraints(
            frozenset.intersection(*allowed) if allowed else None,
            frozenset(ignore),
            max_price.prompt,
            max_price.completion,
            failover=provider.allow_fallbacks or bool(provider.order),
            order=list(dict.fromkeys(provider.order)) if provider.order else (),
            sort=provider.sort,
        )

    def _require_backends(
        self,
        overrides: Routing,
        provider: Provider,
        key: KeyConfig | None,
        fixed: list[Restrictions],
    ) -> None:
        # A misspelt name under `ignore` would send the prompt to the backend to be avoided.
        for param, names in (
            ("routing.only", overrides.only),
            ("routing.ignore", overrides.ignore),
            ("provider.only", provider.only),
            ("provider.ignore", provider.ignore),
            ("provider.order", provider.order),
        ):
            for name in names or ():
                if name not in self._backends:
                    own = self._backends_of(key, fixed)
                    hint = suggest(name[:64], own) if own else "this key has no backends."
                    raise invalid(f"{param}: there is no backend {name[:64]!r}; {hint}", param)

    def _backends_of(self, key: KeyConfig | None, fixed: list[Restrictions]) -> set[str]:
        """Those that a key can reach. An error names no others."""
        own = set(self._backends)
        if key and key.models is not None:
            models = [model for name, model in self._models().items() if name in key.models]
            own &= {backend for model in models for backend in model.backends}
        for restrictions in fixed:
            own -= set(restrictions.ignore)
            if restrictions.only is not None:
                own &= set(restrictions.only)
        return own
