"""The changes that an operator allows to a request's fields, for one backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from backends.payload import Payload

TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
# The gateway reads a reply by these, or reserves money by them. No rule may drop or set one.
ESSENTIAL_FIELDS = frozenset(
    {"model", "messages", "prompt", "input", "stream", "stream_options", "n", "top_n"}
    | {"best_of", "n_predict", *TOKEN_LIMITS}
)


@dataclass(frozen=True, slots=True)
class FieldRules:
    """Named as the settings are. Each change is described in `changes`, with no user's text."""

    drop_fields: Sequence[str] = ()
    rename_fields: Mapping[str, str] = field(default_factory=dict)
    set_fields: Mapping[str, Any] = field(default_factory=dict)
    default_max_tokens: int | None = None
    clamp_max_tokens: bool = False

    def drop(self, payload: Payload, changes: list[str]) -> Payload:
        if not (dropped := [name for name in self.drop_fields if name in payload.options]):
            return payload
        changes += [f"dropped {name}" for name in dropped]
        kept = {name: value for name, value in payload.options.items() if name not in dropped}
        return replace(payload, options=kept)

    def set_and_rename(self, body: dict[str, Any], changes: list[str]) -> None:
        """These come last, so that they act on the fields as the backend's kind has named them."""
        for name, value in self.set_fields.items():
            if name not in body:
                body[name] = value
                changes.append(f"set {name}")
        for old, new in self.rename_fields.items():
            if old in body:
                body[new] = body.pop(old)
                changes.append(f"renamed {old} to {new}")


def with_max_tokens(payload: Payload, limit: int) -> Payload:
    """The limit goes under whichever name the caller used."""
    names = [name for name in TOKEN_LIMITS if name in payload.options] or ["max_tokens"]
    return replace(payload, options=payload.options | dict.fromkeys(names, limit), max_tokens=limit)


def lacks(what: str, *fields: str) -> str:
    """A reason to rule a backend out, with the setting that would let the request go there."""
    if not ESSENTIAL_FIELDS.isdisjoint(fields):
        return f"does not support {what}"
    return f"does not support {what}; drop_fields: [{', '.join(fields)}] would allow it"
