"""Which of a config's models a name stands for. The gateway and the lab must agree on that."""

from collections.abc import Mapping

from router.config.aliases import is_pattern, matches, specificity
from router.config.schema import ModelConfig


def resolve_model(models: Mapping[str, ModelConfig], asked: str) -> tuple[str, str | None] | None:
    """The model, and the class if the name ends in `:class`.

    Exact names come before patterns. Within each, the whole name comes before `name:class`.
    """
    stem, colon, suffix = asked.rpartition(":")
    for look_up in (_by_exact_name, _by_pattern):
        if (name := look_up(models, asked)) is not None:
            return name, None
        if colon and (name := look_up(models, stem)) is not None:
            return name, suffix
    return None


def _by_exact_name(models: Mapping[str, ModelConfig], asked: str) -> str | None:
    if asked in models:
        return asked
    return next((name for name, model in models.items() if asked in model.aliases), None)


def _by_pattern(models: Mapping[str, ModelConfig], asked: str) -> str | None:
    matching = {
        alias: name
        for name, model in models.items()
        for alias in model.aliases
        if is_pattern(alias) and matches(alias, asked)
    }
    # Of equals, `max` keeps the first in the config.
    return matching[max(matching, key=specificity)] if matching else None
