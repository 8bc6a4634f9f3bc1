"""A config made from environment variables, for a first run with no file."""

import os
import re
from collections.abc import Mapping
from typing import Any

from backends import groq
from backends.errors import UpstreamError
from backends.kinds import KINDS
from backends.models import UpstreamModel
from backends.upstream import Target
from router.config.errors import ConfigError
from router.config.load import validate
from router.config.schema import BackendConfig, Config

_VARIABLES = {
    "gpu.url": "VLLM_URL",
    "gpu.api_key": "VLLM_API_KEY",
    "tpu.url": "TPU_URL",
    "tpu.api_key": "TPU_API_KEY",
    "groq.url": "GROQ_BASE_URL",
    "groq.api_key": "GROQ_API_KEY",
}


async def config_from_environment(server: Mapping[str, Any]) -> Config:
    backends: dict[str, dict[str, Any]] = {}
    for name, kind, prefix in (("gpu", "vllm", "VLLM"), ("tpu", "tpu", "TPU")):
        if urls := re.findall(r"[^,\s]+", _variable(f"{prefix}_URL") or ""):
            backends[name] = {
                "kind": kind,
                "url": [url if "://" in url else f"http://{url}" for url in urls],
                "api_key": _variable(f"{prefix}_API_KEY"),
                "one_model": False,
            }
    groq_model = _variable("GROQ_MODEL")
    if key := _variable("GROQ_API_KEY"):
        url = _variable("GROQ_BASE_URL") or groq.DEFAULT_URL
        backends["groq"] = {"kind": "groq", "url": url, "api_key": key, "model": groq_model or "?"}
    if not backends:
        raise ConfigError(
            "No backend is set. Give --config FILE, or set VLLM_URL, TPU_URL or GROQ_API_KEY. "
            "To look around first, run: latency-router demo"
        )

    pool = "all" if key and groq_model else "same_model"
    values = {"server": server, "backends": backends, "pool": pool}
    config = _validate(values)
    if not key or groq_model:
        return config
    template = backends.pop("groq")
    for name, model in (await _groq_models(config)).items():
        backends[name] = template | {"model": model}
    return _validate(values)


def _validate(values: Mapping[str, Any]) -> Config:
    """A mistake is reported under the variable that holds it: the user wrote no keys."""
    try:
        return validate(values, "environment")
    except ConfigError as error:
        text = str(error)
        for key, variable in _VARIABLES.items():
            text = re.sub(rf"environment: backends\.{key}[.\d]*", variable, text)
        raise ConfigError(text) from None


async def _groq_models(config: Config) -> dict[str, str]:
    """A backend name for each of Groq's priced models. The one most likely meant is `groq`."""
    own: list[str] = []
    for backend in config.backends.values():
        try:
            models = await _list_models(backend)
        except UpstreamError as error:
            if backend.kind == "groq" and not own:
                raise ConfigError(
                    f"Groq {error.summary}, so its models are unknown. Check GROQ_API_KEY, "
                    "or set GROQ_MODEL to start without asking."
                ) from None
            models = None
        if backend.kind != "groq":
            own += [model.id for model in (models or [])[:1]]
    if models is None:
        # Groq stays out of rotation until it answers, and is then pooled if it has this model.
        return {"groq": own[0]}
    offered = [model.id for model in models if model.price]
    if not offered:
        raise ConfigError(
            "Groq lists no model with a price. Give its model and price in a config file."
        )
    first = next(model for model in (*own, "openai/gpt-oss-120b", *offered) if model in offered)
    return {"groq": first} | {
        "groq/" + re.sub(r"[^\w./-]", "-", model, flags=re.A): model
        for model in offered
        if model != first
    }


async def _list_models(backend: BackendConfig) -> list[UpstreamModel] | None:
    key = backend.api_key.get_secret_value() if backend.api_key else None
    upstream = KINDS[backend.kind](Target(backend.url[0], api_key=key))
    try:
        return await upstream.list_models()
    finally:
        upstream.close()


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
