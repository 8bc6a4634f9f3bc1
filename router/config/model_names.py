"""Which of a config's models a name stands for. The gateway and the lab must agree on that."""

from collections.abc import Mapping

from router.config.aliases import is_pattern, matches, specificity
from router.config.schema import ModelConfig


def model_by_exact_name(models: Mapping[str, ModelConfig], asked: str) -> str | None:
    if asked in models:
        return asked
    return next((name for name, model in models.items() if asked in model.aliases), None)


def model_by_pattern(models: Mapping[str, ModelConfig], asked: str) -> str | None:
    matching = {
        alias: name
        for name, model in models.items()
        for alias in model.aliases
        if is_pattern(alias) and matches(alias, asked)
    }
    # Of equals, `max` keeps the first in the config.
    return matching[max(matching, key=specificity)] if matching else None
