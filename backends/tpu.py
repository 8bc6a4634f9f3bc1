"""vLLM on a TPU: on a VM or GKE, or behind a Vertex AI endpoint."""

import re
from typing import ClassVar

from backends.error_replies import ErrorReply
from backends.errors import Busy, UpstreamError
from backends.field_rules import lacks
from backends.google_auth import GoogleToken
from backends.models import UpstreamModel
from backends.options import PENALTIES_AND_BIASES, Defaults
from backends.payload import Payload
from backends.types import EngineLoad
from backends.upstream import Target
from backends.vllm import Vllm

# An endpoint that has scaled to zero takes minutes to come back.
_COLD_START_COOLDOWN_S = 30.0


class Tpu(Vllm):
    # The TPU sampler accepts fields that reshape the logits, then does not apply them.
    unsupported: ClassVar[Defaults] = {
        **Vllm.unsupported,
        **PENALTIES_AND_BIASES,
        "thinking_token_budget": (),
    }

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._on_vertex = bool(re.search(r"/projects/.+/locations/.+/endpoints/", self._path))
        if self._on_vertex:
            self.operations = ("chat",)
        self._token = GoogleToken() if target.google_auth else None

    def close(self) -> None:
        if self._token:
            self._token.close()
        super().close()

    async def list_models(self) -> list[UpstreamModel] | None:
        if self._token:
            await self._token.start()
        # Vertex exposes only the chat route, and a call to that can start a paid scale-up.
        return None if self._on_vertex else await super().list_models()

    def find_model(self, models: list[UpstreamModel] | None, wanted: str | None) -> UpstreamModel:
        # A Vertex endpoint is one model, and takes an empty name for it.
        return super().find_model(models, wanted or "" if self._on_vertex else wanted)

    async def read_load(self) -> EngineLoad | None:
        return None if self._on_vertex else await super().read_load()

    @property
    def can_prefill(self) -> bool:
        # An endpoint with no name for its model may be serving gpt-oss.
        return super().can_prefill and bool(self.model.id or self.target.prefill)

    def _unsupported(self, payload: Payload) -> str | None:
        # A seed with sampling fails as a 500 on a TPU, and the default temperature samples.
        sampled = payload.options.get("temperature") != 0
        if sampled and "seed" in payload.options and "seed" not in self._passed:
            return lacks("seed unless temperature is 0", "seed")
        return super()._unsupported(payload)

    def classify(self, reply: ErrorReply) -> UpstreamError:
        if reply.status == 429 and "not yet ready for inference" in reply.message:
            return Busy(
                "is scaling up from zero (429)",
                status=503,
                retry_after_s=reply.retry_after_s or _COLD_START_COOLDOWN_S,
            )
        if reply.status == 401 and self._token:
            self._token.refresh_soon()
        return super().classify(reply)

    def _auth_headers(self) -> dict[str, str]:
        if self._token:
            return self._token.headers()
        return super()._auth_headers()
