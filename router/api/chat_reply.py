"""An answer in the form of OpenAI's chat API."""

from backends.payload import Payload
from backends.replies import Json, encode
from router.api.asgi import Responder
from router.api.chat_request import Fields, parse_chat
from router.config.schema import Limits
from router.dispatch.reply import Headers
from router.errors import ApiError

_EVENT = b"data: %b\n\n"
_DONE = _EVENT % b"[DONE]"


class ChatReply(Responder):
    def parse(self, body: bytes, key_name: str, limits: Limits) -> tuple[Fields, Payload]:
        fields, payload = self._parse(body)
        self._include_usage = fields.stream_options and fields.stream_options.include_usage
        return fields, payload

    def _parse(self, body: bytes) -> tuple[Fields, Payload]:
        return parse_chat(body)

    async def whole(self, headers: Headers, completion: Json) -> None:
        await self.json(completion, headers)

    def chunks(self, chunks: list[Json]) -> bool:
        events = b""
        for chunk in chunks:
            events += _EVENT % encode(chunk)
        return self.wire.push(events)

    async def end(self, usage_chunk: Json) -> None:
        usage = _EVENT % encode(usage_chunk) if self._include_usage else b""
        await self._send_last(usage + _DONE)

    async def error(self, headers: Headers, error: ApiError) -> None:
        if self.streaming:
            # No [DONE] follows: some clients look for nothing else.
            await self._send_last(_EVENT % encode(error.body()))
        else:
            await self.refuse(error, headers)
