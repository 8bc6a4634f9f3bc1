"""The `keys` and `teams` sections."""

import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from router.config.classes import Restrictions
from router.config.fields import ONE_OR_MANY, Count, Name, Names, Positive, Secret, Section
from router.config.state import Rates, SpendCaps

UTC_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


def hash_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _sha256(value: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digits := value.strip().lower()):
        raise ValueError('must be 64 hex digits: printf %s "$KEY" | sha256sum')
    return digits


def _expiry(value: Any) -> datetime:
    """A date lasts to its end, in UTC. A time with no offset is in UTC too."""
    text = str(value).upper()
    try:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return datetime.combine(date.fromisoformat(text), time.max, UTC)
        if re.match(r"\d{4}-\d\d-\d\d[T ]", text):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    raise ValueError("not a date; write it like 2027-06-30, or 2027-06-30T18:00:00Z")


Sha256 = Annotated[str, AfterValidator(_sha256)]
Expiry = Annotated[datetime, BeforeValidator(_expiry)]


class TeamConfig(Section):
    weight: Positive = 1
    spend_usd: SpendCaps = SpendCaps()
    rate: Rates = Rates()

    @model_validator(mode="after")
    def _sane_weight(self) -> Self:
        if not 0.01 <= self.weight <= 10_000:
            raise ValueError("weight must be from 0.01 to 10000; only the teams' ratios matter")
        return self


class KeyConfig(Restrictions):
    key: Annotated[tuple[Secret, ...], ONE_OR_MANY] | None = None
    # Once a `key_file` has been read, this has the hashes of its keys.
    sha256: Annotated[tuple[Sha256, ...], ONE_OR_MANY] | None = None
    key_file: str | None = Field(None, repr=False)
    expires: Expiry | None = None
    admin: bool = False
    team: Name | None = None
    class_: str | None = Field(None, alias="class")
    classes: Annotated[Names, Field(min_length=1)] | None = None
    models: Names | None = None
    max_in_flight: Count | None = None
    spend_usd: SpendCaps = SpendCaps()
    rate: Rates = Rates()

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        given = [it for it in (self.key, self.sha256, self.key_file) if it is not None]
        if len(given) != 1 or not given[0]:
            raise ValueError("give either key, or sha256 with the key's hash, or key_file")
        if self.classes and self.class_ not in (None, *self.classes):
            raise ValueError(f"its class, '{self.class_}', is not among its classes; add it there")
        return self

    @property
    def hashes(self) -> tuple[str, ...]:
        return self._hashes_of_key or self.sha256 or ()

    @cached_property
    def _hashes_of_key(self) -> tuple[str, ...]:
        """Cached, so that a reload hashes each key off the event loop. `model_copy` keeps it."""
        return tuple(hash_key(key.get_secret_value().encode()) for key in self.key or ())


def shared_keys(keys: Mapping[str, KeyConfig]) -> dict[str, str]:
    """The problem of each entry that has a key of an earlier one."""
    owners: dict[str, str] = {}
    return {
        name: f"has the same key as keys.{first}; give each its own"
        for name, key in keys.items()
        for sha256 in key.hashes
        if (first := owners.setdefault(sha256, name)) != name
    }
