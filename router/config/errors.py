"""The error for a bad config, and the hints that end its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(Exception):
    """A mistake in the config. The message is written for the user."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The closing words of an error about an unknown name."""
    names = sorted(known)
    if close := get_close_matches(word.lower(), names, n=1):
        return f"did you mean '{close[0]}'?"
    return f"use one of: {', '.join(names)}"


def needs_extra(extra: str) -> str:
    """The closing words of every message about a missing extra."""
    return (
        f"needs the {extra} extra: in a clone, run uv tool install '.[{extra}]' or "
        f"pipx install --force '.[{extra}]', naming every extra that you use"
    )
