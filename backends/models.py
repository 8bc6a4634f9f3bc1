"""The models that a server lists. No I/O."""

from dataclasses import dataclass
from typing import Any

import msgspec

from backends.errors import Broken
from backends.types import Price


@dataclass(frozen=True, slots=True)
class UpstreamModel:
    id: str
    context_tokens: int | None = None
    max_output_tokens: int | None = None
    price: Price | None = None
    # Abilities that the server reports. `None` is unknown.
    reasons: bool | None = None
    reads_images: bool | None = None
    # The weights' repository or path, if the server reports it. `id` may be only an alias.
    source: str = ""
    # For a LoRA adapter, the id of its base model.
    parent: str | None = None

    @property
    def is_gpt_oss(self) -> bool:
        return "gpt-oss" in self.id or "gpt-oss" in self.source


def name_some(models: list[UpstreamModel] | None) -> str:
    if not models:
        return "no list of models"
    more = f" and {len(models) - 8} more" if len(models) > 8 else ""
    return ", ".join(model.id for model in models[:8]) + more


def read_models(body: bytes) -> list[UpstreamModel]:
    try:
        listing = msgspec.json.decode(body)
        # Together's is a bare list.
        return [
            _read_model(it) for it in (listing if isinstance(listing, list) else listing["data"])
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        summary = "did not answer /models with a list of models; check its url"
        raise Broken(summary, status=200) from None


def _read_model(entry: dict[str, Any]) -> UpstreamModel:
    # The field's name in vLLM and SGLang, in hosted APIs, and in llama.cpp.
    context = (
        entry.get("max_model_len")
        or entry.get("context_length")
        or (entry.get("meta") or {}).get("n_ctx")
    )
    return UpstreamModel(
        str(entry["id"]),
        int(context) if context else None,
        source=str(entry.get("root") or ""),
        parent=str(entry.get("parent") or "") or None,
    )
