"""A gateway's config as the lab reads it: with no key, on any machine, and calling nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from router.config.document import Document, KeyPath
from router.config.errors import ConfigError, suggest
from router.config.model_names import resolve_model
from router.config.schema import BackendConfig, Config, ModelConfig
from router.lab.errors import LabError
from router.policy.budget import Budget

# These say who may call and how backends are reached, which changes nothing in a simulation.
_UNUSED_SECTIONS = ("server", "keys", "teams", "state", "telemetry")
_UNUSED_BACKEND_KEYS = ("tls", "drain", "set_fields")
# How a URL begins that stands in for one whose variable is not set.
UNSET_URL = "http://unset.invalid/"


@dataclass(frozen=True, slots=True)
class OwnModel:
    """The one model of a config that is simulated."""

    config: Config
    name: str
    # Every model of the config, including those that it only implies.
    models: dict[str, ModelConfig]

    @property
    def backends(self) -> dict[str, BackendConfig]:
        return {name: self.config.backends[name] for name in self.models[self.name].backends}

    @property
    def classes(self) -> dict[str, Budget]:
        return {name: it.budget(name) for name, it in self.config.all_classes.items()}

    @property
    def default_class(self) -> str:
        return self.models[self.name].class_ or "standard"

    def answers_to(self, asked: str) -> bool:
        return self._resolve(asked) == self.name

    def belongs_to_another(self, asked: str) -> bool:
        return self._resolve(asked) not in (self.name, None)

    def _resolve(self, asked: str) -> str | None:
        found = resolve_model(self.models, asked)
        return found[0] if found else None


def read_own_model(path: Path, name: str | None, *, or_first: bool = False) -> OwnModel:
    """The named model, by default the first. `or_first` also takes that for an unknown name."""
    document = _KeylessDocument(str(path), Config)
    try:
        values = document.read(path)
        if "model_list" in values:
            raise LabError(
                f"{path} is LiteLLM's config, and --config takes the gateway's. "
                "docs/from-litellm.md shows how to write one from the other."
            )
        config = document.validate(values)
    except ConfigError as error:
        raise LabError(str(error)) from None
    models = config.models or _implied_models(config)
    if name is not None and name not in models and not or_first:
        raise LabError(f"--model: {path.name} has no model {name!r}; {suggest(name, models)}")
    return OwnModel(config, name if name in models else next(iter(models)), models)


def upstream_model(backend: BackendConfig) -> str | None:
    return backend.model or (backend.launch.model if backend.launch else None)


def _implied_models(config: Config) -> dict[str, ModelConfig]:
    """With no `models`, each upstream id is one. A backend that names none joins them all."""
    served = {name: upstream_model(backend) for name, backend in config.backends.items()}
    ids = list(dict.fromkeys(filter(None, served.values()))) or ["your model"]
    if config.pool == "all":
        return {ids[0]: ModelConfig(backends=tuple(served))}
    return {
        id_: ModelConfig(backends=tuple(name for name in served if served[name] in (id_, None)))
        for id_ in ids
    }


class _KeylessDocument(Document[Config]):
    """Needs no variable that holds only a secret or an address."""

    def _read(self, node: yaml.Node, path: KeyPath) -> Any:
        match path:
            case (section,) if section in _UNUSED_SECTIONS:
                return None
            case ("backends", _, "api_key") | ("backends", _, "launch", "env", _):
                return None if node.tag.endswith(":null") else "unused"
        try:
            return super()._read(node, path)
        except ConfigError:
            if path[0:1] != ("backends",) or path[2:3] != ("url",):
                raise
            # An address only finds what was learned, and tells one replica from another.
            return UNSET_URL + "-".join(("replica", *path[3:]))

    def _read_mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        if len(path) == 2 and path[0] == "backends":
            used = [pair for pair in node.value if pair[0].value not in _UNUSED_BACKEND_KEYS]
            node = yaml.MappingNode(node.tag, used)
        return super()._read_mapping(node, path)
