"""The keys and classes of whichever config is current."""

from typing import Self

from starlette.requests import Request

from router.api.access import Access
from router.api.budgets import BudgetResolver
from router.config.keys import KeyConfig
from router.config.schema import Config
from router.gateway import Gateway


class CallerRules:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._config: Config | None = None

    def current(self) -> Self:
        config = self._gateway.config
        if config is not self._config:
            self._config, self.access = config, Access(config)
            self.budgets = BudgetResolver(config, self._gateway.fleet.models)
        return self

    def authenticate(self, request: Request) -> tuple[str, KeyConfig | None]:
        return self.current().access.authenticate(dict(request.headers.raw))
