"""A request's content, as it goes upstream, and the size of its prompt."""

from collections.abc import Sequence
from typing import Any, Literal
from zlib import crc32

from msgspec import Raw, Struct, json

Operation = Literal[
    "chat", "completions", "embeddings", "rerank", "score", "tokenize", "detokenize"
]

# A message's values stay JSON bytes, so that a long prompt is copied but never decoded.
Message = dict[str, Raw]

NULL = Raw(b"null")
ASSISTANT = Raw(b'"assistant"')

# These decode one level, and leave the values as JSON bytes.
decode_items = json.Decoder(list[Raw]).decode
decode_members = json.Decoder(dict[str, Raw]).decode

_TOKEN_ID_FIELDS = ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids")


class Payload(Struct):
    # Empty unless the operation is chat.
    messages: list[Message]
    # The body's other fields, less nulls and those that the gateway itself acts on.
    options: dict[str, Any]
    stream: bool = False
    max_tokens: int | None = None
    operation: Operation = "chat"
    # The fields that hold another operation's text, such as `prompt` or `documents`, still as JSON.
    texts: dict[str, Raw] = {}
    # The prompt is token ids, which mean something only to one model.
    tokenized: bool = False
    # The choices, vectors or scores in a whole answer.
    results: int = 1
    # The types of content part in the messages, other than text.
    media: set[str] = set()
    # The name that the answer gives its model. If empty, it gives the upstream's id.
    model: str = ""
    # The id of a LoRA adapter to ask for, in place of the server's own model.
    adapter: str | None = None
    # A preferred reasoning effort. Unlike `reasoning_effort` in `options` it rules no backend out:
    # each is sent the nearest effort that it takes.
    effort_hint: str | None = None
    # Another backend may finish the answer if its stream breaks.
    continuation: bool = False
    # Ask for token counts with every chunk, so that they are known if the stream breaks.
    running_usage: bool = False
    # So large that any pass over its messages or fields runs in `backends.worker`'s thread.
    is_huge: bool = False
    # These six are for the policy's `Request`, which describes them.
    prompts: int = 1
    prompt_bytes: int = 0
    prompt_tokens_max: int = 0
    prefix_blocks: Sequence[int] = ()
    media_parts: int = 0
    has_history: bool = False

    @property
    def generates(self) -> bool:
        return self.operation in ("chat", "completions")

    @property
    def runs_model(self) -> bool:
        """Tokenizing does not: the server's front end answers it."""
        return self.operation not in ("tokenize", "detokenize")

    @property
    def model_specific(self) -> bool:
        """No other model may answer: its vectors, scores or token ids would not compare."""
        return self.tokenized or not self.generates or any(map(self.options.get, _TOKEN_ID_FIELDS))

    @property
    def may_call_tools(self) -> bool:
        has_tools = "tools" in self.options or "functions" in self.options
        return has_tools and self.options.get("tool_choice") != "none"

    def cache_blocks(self) -> Sequence[int]:
        """`prefix_blocks` as an engine caches them: apart for each adapter and each salt."""
        salt = self.options.get("cache_salt")
        if not (salt or self.adapter):
            return self.prefix_blocks
        scope = crc32(repr((salt, self.adapter)).encode())
        return [block ^ scope for block in self.prefix_blocks]


def first_byte(value: Raw) -> bytes:
    """It tells a JSON value's type."""
    return memoryview(value)[0].to_bytes()
