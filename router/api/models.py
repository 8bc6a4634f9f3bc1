"""Which models a key may use, and which one a request names."""

import re

from backends.replies import Json
from router.api.access import Access
from router.config.aliases import is_pattern
from router.config.errors import suggest
from router.config.keys import KeyConfig
from router.config.model_names import resolve_model
from router.config.schema import ModelConfig
from router.errors import ApiError, invalid
from router.gateway import Gateway

# Every chunk of a reply repeats the name. This leaves room for a long path, and a class after it.
_MAX_MODEL_CHARS = 512
# A prompt has spaces, and an API key has a long run of letters, or of letters and digits.
_LIKE_A_NAME = re.compile(r"[\w./:@\[\]-]{1,100}", re.ASCII)
_LIKE_A_SECRET = re.compile(r"[A-Za-z]{20}|(?=[A-Za-z]*\d)[A-Za-z\d]{10}")


def names_for(gateway: Gateway, key: KeyConfig | None) -> dict[str, str]:
    """The names and exact aliases that a key may ask for, each with its model."""
    return {
        alias: name
        for name, model in gateway.fleet.models().items()
        if _may_use(key, name)
        for alias in (name, *model.aliases)
        if alias == name or not is_pattern(alias)
    }


async def find_model(
    gateway: Gateway, asked: str, key: KeyConfig | None
) -> tuple[str, ModelConfig, str | None]:
    """The model's own name, its entry, and the class that the suffix of `asked` names.

    Metrics, logs and the ledger must use this name: a pattern lets callers invent any number.
    """
    if len(asked) > _MAX_MODEL_CHARS:
        raise invalid(f"model is over {_MAX_MODEL_CHARS} characters.", "model")
    fleet, config = gateway.fleet, gateway.config
    found = resolve_model(fleet.models(), asked)
    if not found:
        # It may be a new adapter, or belong to a backend that a reload has only just added.
        await fleet.list_models_again()
        await fleet.wait_for_discovery(() if config.models else config.backends)
        found = resolve_model(fleet.models(), asked)
    if not found:
        raise _no_such_model(gateway, asked, key)
    name, class_name = found
    if key and not _may_use(key, name):
        allowed = ", ".join(key.models or ()) or "none"
        message = f"This key may not use model {name}. Its models: {allowed}."
        raise ApiError(403, "model_not_allowed", message, param="model")
    return name, fleet.models()[name], class_name


def only_model(gateway: Gateway, key: KeyConfig | None) -> str:
    """The model of a request that names none. As in vLLM, that is never an adapter."""
    models = gateway.fleet.models()
    names = [name for name in models if _may_use(key, name) and not models[name].adapter]
    if len(names) > 1:
        raise invalid(f"model is missing; {suggest('', names)}.", "model")
    return names[0] if names else ""


def name_for_log(gateway: Gateway, asked: str, access: Access) -> str:
    """The model's own name or, if there is no such model, what was asked for if that is safe."""
    if not asked:
        return ""
    if found := resolve_model(gateway.fleet.models(), asked):
        return found[0]
    is_name = _LIKE_A_NAME.fullmatch(asked) and not _LIKE_A_SECRET.search(asked)
    return asked if is_name and not access.is_key(asked) else "(not shown)"


def fallbacks_for(model: ModelConfig, key: KeyConfig | None) -> list[str]:
    return [name for name in model.fallbacks if _may_use(key, name)]


def describe_model(gateway: Gateway, name: str, model_name: str) -> Json:
    """An entry of /v1/models. `name` may be an alias. The last three fields are as vLLM's."""
    fleet = gateway.fleet
    adapter, backends = fleet.models()[model_name].adapter, fleet.models()[model_name].backends
    bases = (it.base_of(adapter) for it in fleet.backends_named(backends)) if adapter else ()
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "latency-router",
        "root": model_name,
        "parent": next(filter(None, bases), None),
        "max_model_len": fleet.context_tokens(model_name),
    }


def _may_use(key: KeyConfig | None, model_name: str) -> bool:
    return not key or key.models is None or model_name in key.models


def _no_such_model(gateway: Gateway, asked: str, key: KeyConfig | None) -> ApiError:
    known = names_for(gateway, key)
    unnamed = [
        f"{backend.name} {backend.why_down}"
        for backend in gateway.fleet.backends.values()
        if not (gateway.config.models or backend.model_names)
    ]
    if unnamed and not known:
        # Nothing says yet which backends are those of a key with `models`, so none is named.
        causes = "see the log" if key and key.models is not None else "; ".join(unnamed)
        message = f"No backend has said which model it serves: {causes}."
        return ApiError(503, "no_backend_available", message, retry_after_s=1)
    hint = suggest(asked[:100], known) if known else "this key has no models."
    message = f"There is no model {asked[:100]!r}; {hint}"
    if asked.startswith("claude-"):
        # The user never typed this name: Claude Code picks it by default, and for subagents.
        message += (
            " (Claude Code asks for such names by itself. Give a model the alias claude-*, or set "
            "ANTHROPIC_MODEL and ANTHROPIC_DEFAULT_{HAIKU,SONNET,OPUS,FABLE}_MODEL.)"
        )
    return ApiError(404, "model_not_found", message, param="model")
