"""Reading the answers of the operations other than chat. No I/O."""

import msgspec

from backends.error_replies import ErrorReply
from backends.errors import Broken
from backends.payload import NULL, Operation, decode_items, decode_members
from backends.replies import MISSHAPEN, AnswerReader, Json
from backends.types import Usage

_NO_OUTPUT = {"completion_tokens": 0, "output_tokens": 0, "total_tokens": 0}


class CompletionReader(AnswerReader):
    """A text completion. It is like a chat answer, but its choices hold bare text."""

    _EXPECTED = "a text completion"

    def _read_message(self, choice: Json) -> None:
        self._read_output(choice, {"content": choice["text"]})

    def _read_delta(self, choice: Json) -> None:
        self._read_output(choice, {"content": choice.get("text")})


class VectorReader(AnswerReader):
    """Embeddings or scores. They stay JSON bytes, so that each number arrives as it was written."""

    _LIST = "data"

    def read_whole(self, body: bytes) -> Json:
        try:
            fields: Json = decode_members(body)
            for name in fields.keys() & {"usage", "error", "object"}:
                fields[name] = msgspec.json.decode(fields[name])
            count = len(decode_items(self._read_envelope(fields)[self._LIST]))
        except MISSHAPEN:
            raise Broken(f"sent a reply with no list of {self._LIST}") from None
        if count != len(self._unfinished):
            raise Broken(f"sent {count} results, where {len(self._unfinished)} were asked for")
        self.finished = True
        return fields

    def counted(self) -> Usage | None:
        # Some rerankers give only a total.
        usage = self.usage or {}
        tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
        return self._counts({**usage, "prompt_tokens": tokens, **_NO_OUTPUT})


class RerankReader(VectorReader):
    _LIST = "results"


class TokenReader(AnswerReader):
    """The reply to tokenize or detokenize, which servers shape as they like. It uses no tokens."""

    def read_whole(self, body: bytes) -> Json:
        try:
            fields: Json = decode_members(body)
        except MISSHAPEN:
            raise Broken("sent a reply that is not a JSON object") from None
        if fields.get("error", NULL) != NULL:
            raise self._classify(ErrorReply.from_json(msgspec.json.decode(body)))
        self.finished = True
        return fields

    def counted(self) -> Usage:
        return Usage(0, 0)


READERS: dict[Operation, type[AnswerReader]] = {
    "chat": AnswerReader,
    "completions": CompletionReader,
    "embeddings": VectorReader,
    "rerank": RerankReader,
    "score": VectorReader,
    "tokenize": TokenReader,
    "detokenize": TokenReader,
}
