"""What a config may say. `docs/config.md` describes each key."""

import os
import shutil
import sysconfig
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from backends.field_rules import ESSENTIAL_FIELDS, TOKEN_LIMITS, FieldRules
from backends.types import Kind, Price
from backends.urls import is_address, versioned_root
from router.config.aliases import Alias
from router.config.classes import ClassConfig
from router.config.errors import suggest
from router.config.fields import (
    ANY_CASE,
    ONE_OR_MANY,
    AllOrUrls,
    Count,
    CountOrZero,
    JsonValue,
    Name,
    Names,
    Origin,
    PathPrefix,
    Positive,
    Secret,
    Section,
    Url,
    Usd,
    UsdPerMillion,
    Version,
)
from router.config.keys import KeyConfig, TeamConfig
from router.config.routing import RoutingConfig
from router.config.scale import ScaleConfig
from router.config.state import Rates, SpendCaps, StateConfig
from router.config.tls import TlsConfig
from router.policy.budget import BUILT_IN_CLASSES
from router.policy.scaling.advisor import Scale
from router.policy.types import Settings

MIB = 1 << 20


class ServerConfig(Section):
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    allow_no_keys: bool = False
    drain_s: Positive = 30
    cors_origins: Annotated[tuple[Origin, ...], ONE_OR_MANY] = ()
    allowed_hosts: Names = ()
    root_path: PathPrefix = ""


class PriceConfig(Section):
    input: UsdPerMillion | None = None
    cached_input: UsdPerMillion | None = None
    output: UsdPerMillion | None = None
    hourly: Usd | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        per_token = (self.input, self.output)
        if None in per_token and (any(p is not None for p in (*per_token, self.cached_input))):
            raise ValueError("give both input and output, in USD per million tokens; 0 is a price")
        if self.input is None and self.hourly is None:
            raise ValueError("give hourly, or input and output; 0 is a price")
        return self

    def price(self) -> Price:
        return Price(self.input or 0, self.output or 0, self.cached_input, self.hourly or 0)


class LaunchConfig(Section):
    model: str
    args: tuple[str, ...] = ()
    command: Annotated[Names, Field(min_length=1)] = ("vllm", "serve")
    env: dict[str, str] = Field({}, repr=False)

    def program(self) -> list[str]:
        """The command. It is looked for in the gateway's own environment before PATH."""
        search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        return [shutil.which(self.command[0], path=search) or self.command[0], *self.command[1:]]


class BackendConfig(Section):
    kind: Annotated[Kind, ANY_CASE]
    url: Annotated[tuple[Url, ...], ONE_OR_MANY] = ()
    # Follow every address that the URL's host name resolves to, as its own endpoint.
    dns: bool = False
    model: str | None = None
    # If false, each endpoint serves whichever model it has.
    one_model: bool = True
    drain: AllOrUrls = False
    api_key: Secret | None = None
    auth: Literal["google"] | None = None
    tls: TlsConfig = TlsConfig()
    price: PriceConfig | None = None
    scale: ScaleConfig = ScaleConfig()
    context_tokens: Count | None = None
    max_output_tokens: Count | None = None
    max_in_flight: Count | None = None
    pass_fields: Names = ()
    drop_fields: Names = ()
    rename_fields: dict[str, str] = Field({})
    set_fields: dict[str, JsonValue] = Field({}, repr=False)
    default_max_tokens: Count | None = None
    clamp_max_tokens: bool = False
    prefill: bool | None = None
    watts: Positive | None = None
    spend_usd: SpendCaps = SpendCaps()
    rate: Rates = Rates()
    launch: LaunchConfig | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.launch and (self.kind != "vllm" or len(self.url) > 1 or self.dns):
            raise ValueError(
                "launch starts one local server; it needs kind: vllm and at most one url"
            )
        if not self.url and self.kind != "groq" and not self.launch:
            raise ValueError("add url, such as http://127.0.0.1:8000/v1")
        if len(set(self.url)) < len(self.url):
            raise ValueError("url lists one address twice; remove the copy")
        if self.dns and len(self.url) != 1:
            raise ValueError("dns follows one host name; give exactly one url")
        if self.kind == "groq" and not self.api_key:
            raise ValueError("add api_key, such as ${GROQ_API_KEY}")
        if self.kind == "groq" and not self.model:
            raise ValueError("add model, such as openai/gpt-oss-120b: Groq serves several")
        if self.kind == "openai" and not self.price:
            raise ValueError(
                "add price: {input: ..., output: ...}, or price: {hourly: 0} if it is free"
            )
        if self.auth and (self.kind != "tpu" or self.api_key):
            raise ValueError("auth: google needs kind: tpu, and takes the place of api_key")
        if "scale" in self.model_fields_set and not self.hourly_usd:
            raise ValueError("scale weighs a replica's price against spill; add price.hourly")
        if self.model and not self.one_model:
            raise ValueError("model names the one model of all its endpoints; remove one_model")
        return self

    @model_validator(mode="after")
    def _drains_its_own(self) -> Self:
        # A misspelt URL would leave in service a GPU that is about to be stopped.
        own = [versioned_root(url) for url in self.url]
        for url in () if isinstance(self.drain, bool) else self.drain:
            if self.dns and not is_address(urlsplit(url).hostname or ""):
                raise ValueError("with dns, drain lists addresses, such as http://10.0.0.5:8000")
            if not self.dns and versioned_root(url) not in own:
                raise ValueError(f"drain lists {url}, but url does not; correct or remove it")
        return self

    @model_validator(mode="after")
    def _keeps_essential_fields(self) -> Self:
        # A token limit may take another name, as it still reaches the server.
        renames = self.rename_fields.items()
        renamed = [name for pair in renames if pair[0] not in TOKEN_LIMITS for name in pair]
        renamed += [new for _, new in renames if new not in (*TOKEN_LIMITS, "n_predict")]
        for setting, names in (
            ("drop_fields", self.drop_fields),
            ("set_fields", self.set_fields),
            ("rename_fields", renamed),
        ):
            for name in sorted(ESSENTIAL_FIELDS.intersection(names)):
                fix = (
                    "use default_max_tokens or clamp_max_tokens"
                    if name in TOKEN_LIMITS
                    else "remove it"
                )
                raise ValueError(
                    f"{setting} cannot change {name}, which the gateway relies on; {fix}"
                )
        return self

    @property
    def hourly_usd(self) -> float:
        return (self.price and self.price.hourly) or 0.0

    def field_rules(self) -> FieldRules:
        return FieldRules(
            self.drop_fields,
            self.rename_fields,
            self.set_fields,
            self.default_max_tokens,
            self.clamp_max_tokens,
        )

    def drains(self, url: str, address: str | None) -> bool:
        """Whether the endpoint at this URL, and with `dns` at this address, is to be drained."""
        if isinstance(self.drain, bool):
            return self.drain
        if address:
            return address in (urlsplit(drained).hostname for drained in self.drain)
        return versioned_root(url) in (versioned_root(drained) for drained in self.drain)


class ModelConfig(Section):
    backends: Annotated[Names, Field(min_length=1)]
    aliases: Annotated[tuple[Alias, ...], ONE_OR_MANY] = ()
    # The id of a LoRA adapter on those backends, to ask for in place of their own model.
    adapter: str | None = None
    # Other models, in order, for when this one cannot answer.
    fallbacks: Names = ()
    report_model: Literal["asked", "served"] = "asked"
    class_: str | None = Field(None, alias="class")
    continuation: bool = False
    # What to do with tools that a provider would run, such as web search. No backend runs them.
    hosted_tools: Literal["ignore", "reject"] = "ignore"

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len(set(self.backends)) < len(self.backends):
            raise ValueError("backends lists one name twice; remove the copy")
        return self


class Timeouts(Section):
    connect_s: Positive = 3
    first_token_s: Positive = 60
    idle_s: Positive = 30
    tool_call_s: Positive = 300
    response_s: Positive = 600
    # A stream with no token yet starts after this long, and so loses its status and headers.
    keepalive_s: Positive | None = None

    @model_validator(mode="after")
    def _wait_longer_if_kept_alive(self) -> Self:
        if self.keepalive_s and "first_token_s" not in self.model_fields_set:
            # Assignment would mark it as set by the operator, and `tool_call_s` would not apply.
            self.__dict__["first_token_s"] = 300
        return self


class Retries(Section):
    max_attempts: Count = 3
    # The retry budget, as a share of all requests.
    share: float = Field(0.2, ge=0, le=1)
    max_wait_s: Positive = 10


class Limits(Section):
    body_bytes: Count = 32 * MIB
    total_body_bytes: Count = 512 * MIB
    json_depth: Annotated[Count, Field(le=256)] = 64
    event_bytes: Count = 16 * MIB
    reply_bytes: Count = 64 * MIB
    recent_output_bytes: CountOrZero = 16 * MIB
    in_flight: Count = 10_000
    upload_s: Positive = 60
    reader_stall_s: Positive = 120


class TelemetryConfig(Section):
    # `auto` is text on a terminal, and JSON anywhere else.
    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["info", "warning", "error"] = "info"
    log_requests: bool = True
    # Whether /metrics, which takes no key, has the series that name keys and teams.
    key_metrics: bool = True
    # How many requests the status page and /admin/decisions remember.
    recent_requests: int = Field(2000, ge=0, le=100_000)


class Config(Section):
    version: Version = 1
    server: ServerConfig = ServerConfig()
    backends: Annotated[dict[Name, BackendConfig], Field(min_length=1)]
    models: dict[str, ModelConfig] = Field({})
    # With no `models`, each upstream id is a model. This says which backends serve it.
    pool: Literal["same_model", "all"] = "same_model"
    classes: dict[Name, ClassConfig] = Field({})
    teams: dict[Name, TeamConfig] = Field({})
    keys: dict[Name, KeyConfig] = Field({})
    routing: RoutingConfig = RoutingConfig()
    timeouts: Timeouts = Timeouts()
    retries: Retries = Retries()
    limits: Limits = Limits()
    state: StateConfig = StateConfig()
    telemetry: TelemetryConfig = TelemetryConfig()

    @property
    def all_classes(self) -> dict[str, ClassConfig]:
        return {name: ClassConfig() for name in BUILT_IN_CLASSES} | self.classes

    def team_of(self, key_name: str) -> str:
        """A key with no team is a team of its own."""
        key = self.keys.get(key_name)
        return (key and key.team) or key_name

    def weight_of(self, team: str) -> float:
        return self.teams[team].weight if team in self.teams else 1.0

    @cached_property
    def team_weights(self) -> dict[str, float]:
        """Of the teams that have a key. `model_copy` keeps it, whatever the copy changes."""
        return {team: self.weight_of(team) for team in map(self.team_of, self.keys)}

    def scales(self) -> dict[str, Scale]:
        """Of the backends that have an hourly price."""
        backends = self.backends.items()
        return {name: it.scale.scale(it.hourly_usd) for name, it in backends if it.hourly_usd}

    def policy_settings(self) -> Settings:
        return self.routing.settings(self.team_weights)

    @model_validator(mode="after")
    def _aliases_are_unambiguous(self) -> Self:
        owners: dict[str, str] = {}
        for name, model in self.models.items():
            for alias in model.aliases:
                path = f"models.{name}.aliases"
                if alias in self.models:
                    raise ValueError(f"{path}: '{alias}' is the name of a model; remove the alias")
                if alias in owners:
                    raise ValueError(
                        f"{path}: '{alias}' is already an alias of {owners[alias]}; remove one"
                    )
                owners[alias] = name
        for name, key in self.keys.items():
            for alias in key.models or ():
                if alias in owners:
                    raise ValueError(
                        f"keys.{name}.models: '{alias}' is an alias; name its model, "
                        f"{owners[alias]}, which allows all of its aliases"
                    )
        return self

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        classes = self.all_classes
        for name, model in self.models.items():
            _require(f"models.{name}.backends", model.backends, self.backends)
            _require(f"models.{name}.class", [model.class_], classes)
            _require(f"models.{name}.fallbacks", model.fallbacks, self.models)
            if len({name, *model.fallbacks}) <= len(model.fallbacks):
                raise ValueError(f"models.{name}.fallbacks: list other models, each of them once")
        for section, entries in (("classes", self.classes), ("keys", self.keys)):
            for name, entry in entries.items():
                _require(f"{section}.{name}.only", entry.only or (), self.backends)
                _require(f"{section}.{name}.ignore", entry.ignore, self.backends)
        for name, key in self.keys.items():
            _require(f"keys.{name}.class", [key.class_], classes)
            _require(f"keys.{name}.classes", key.classes or (), classes)
            if self.models:
                _require(f"keys.{name}.models", key.models or (), self.models)
        if "custom" in self.classes:
            raise ValueError(
                "classes.custom: this name is kept for budgets with no class; rename it"
            )
        return self

    @model_validator(mode="after")
    def _no_key_joins_a_team_unasked(self) -> Self:
        # It would share that team's caps, and could read its usage.
        teams = {*self.teams, *(key.team for key in self.keys.values())}
        for name, key in self.keys.items():
            if key.team is None and name in teams:
                raise ValueError(
                    f"keys.{name}: has no team, but has the name of one; "
                    f"add team: {name} to join it, or rename the key or the team"
                )
        return self


def _require(path: str, names: Iterable[str | None], known: Collection[str]) -> None:
    for name in names:
        if name is not None and name not in known:
            raise ValueError(f"{path}: '{name}' is not defined; {suggest(name, known)}")
