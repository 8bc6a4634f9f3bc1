"""vLLM's OpenAI-compatible server."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from backends.errors import Broken, WrongModel
from backends.field_rules import lacks
from backends.models import UpstreamModel, name_some
from backends.options import NOT_IN_VLLM, OPENAI_ONLY, Defaults, is_plain
from backends.payload import Message, Payload
from backends.types import EngineLoad
from backends.upstream import Upstream

# One series for each data-parallel engine. The names that start with `gpu_` are the older ones.
_SERIES = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|(?:kv|gpu)_cache_usage_perc"
    rb"|(?:gpu_)?prefix_cache_(?:queries|hits)|cache_config_info|engine_sleep_state)"
    rb"(?:_total)?(\{.*\})? +(\S+)"
)
_LABEL = re.compile(rb'(\w+)="(\d+)"')


class Vllm(Upstream):
    unsupported: ClassVar[Defaults] = {**OPENAI_ONLY, **NOT_IN_VLLM}
    reports_running_usage = lists_models = True
    known_reasoning_field = "reasoning"

    def find_model(self, models: list[UpstreamModel] | None, wanted: str | None) -> UpstreamModel:
        if not models:
            if wanted is None:
                raise Broken("offers no list of models; check its url, or set its model")
            return UpstreamModel(wanted)
        # The base model comes first. Then its other names, and adapters, which state no context.
        for model in models:
            if wanted in (None, model.id):
                return replace(
                    model, context_tokens=model.context_tokens or models[0].context_tokens
                )
        raise WrongModel(f"does not serve {wanted}; it offers {name_some(models)}")

    def adapters(self, models: list[UpstreamModel]) -> set[str]:
        # It has one base model, which an adapter's `parent` may call by any name.
        return set() if self.model.parent else {model.id for model in models if model.parent}

    async def read_load(self) -> EngineLoad | None:
        body = await self._look_up(self._path.removesuffix("/v1") + "/metrics")
        return None if body is None else parse_load(body)

    @property
    def can_prefill(self) -> bool:
        # vLLM's prompt builder for gpt-oss ignores the request to continue, and opens a new turn.
        return self.target.prefill is not False and not self.model.is_gpt_oss

    def _unsupported(self, payload: Payload) -> str | None:
        effort = payload.options.get("reasoning_effort")
        if self.model.is_gpt_oss and effort == "none":
            return lacks("reasoning_effort none with this model", "reasoning_effort")
        return super()._unsupported(payload)

    def _with_reasoning_as(self, name: str | None, message: Message) -> Message:
        # A vLLM that writes `reasoning` also reads the older name.
        return message if name == "reasoning" else super()._with_reasoning_as(name, message)

    def _guards(self, name: str, options: Mapping[str, Any]) -> bool:
        return not is_plain(name, options[name])


def parse_load(metrics: bytes) -> EngineLoad | None:
    values: dict[bytes, list[float]] = defaultdict(list)
    cache_configs = []
    for name, labels, text in _SERIES.findall(b"\n" + metrics):
        if name == b"cache_config_info":
            cache_configs.append({label: int(value) for label, value in _LABEL.findall(labels)})
            continue
        if name == b"engine_sleep_state" and b'sleep_state="awake"' not in labels:
            continue
        try:
            value = float(text)
        except ValueError:
            continue
        if math.isfinite(value):
            values[name].append(value)
    if not values[b"num_requests_running"]:
        return None
    kv_usage = values[b"kv_cache_usage_perc"] or values[b"gpu_cache_usage_perc"]
    return EngineLoad(
        running=round(sum(values[b"num_requests_running"])),
        waiting=round(sum(values[b"num_requests_waiting"])),
        kv_usage=sum(kv_usage) / len(kv_usage) if kv_usage else None,
        kv_capacity_tokens=_kv_capacity_tokens(cache_configs) or None,
        cache_queries=_total(
            values[b"prefix_cache_queries"] or values[b"gpu_prefix_cache_queries"]
        ),
        cache_hits=_total(values[b"prefix_cache_hits"] or values[b"gpu_prefix_cache_hits"]),
        asleep=0 in values[b"engine_sleep_state"],
    )


def _total(counts: list[float]) -> float | None:
    total = sum(counts)
    return total if counts and 0 <= total < math.inf else None


def _kv_capacity_tokens(engines: list[dict[bytes, int]]) -> int:
    """Each engine gives its own `kv_cache_size_tokens`, but the `num_gpu_blocks` of them all."""
    in_blocks = [it.get(b"num_gpu_blocks", 0) * it.get(b"block_size", 0) for it in engines]
    return sum(it.get(b"kv_cache_size_tokens", 0) for it in engines) or max(in_blocks, default=0)
