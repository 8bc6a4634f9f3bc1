"""The bodies of the operations other than chat. Their text is sized, and passed on undecoded."""

import re
from itertools import chain

from msgspec import Raw
from starlette.types import Scope, Send

from backends.payload import NULL, Operation, Payload, decode_items, first_byte
from router.api.chat_reply import ChatReply
from router.api.chat_request import Fields, read_options, take_fields
from router.api.json_body import convert, split_object
from router.api.prompt import measure_prompt
from router.errors import invalid

# OpenAI takes 2,048 inputs in one request.
MAX_RESULTS = 65_536

# For each operation, the sets of fields that can hold its text. The first is the usual one.
_TEXT_FIELDS: dict[Operation, tuple[tuple[str, ...], ...]] = {
    "completions": (("prompt",), ("prompt_embeds",)),
    "embeddings": (("input",), ("messages",)),
    "rerank": (("query", "documents"),),
    "score": (
        ("queries", "documents"),
        ("queries", "items"),
        ("text_1", "text_2"),
        ("data_1", "data_2"),
    ),
    "tokenize": (("prompt",), ("messages",), ("content",)),
    "detokenize": (("tokens",),),
}
_TOKEN_IDS = re.compile(rb"\[\s*(\[\s*)?[\d-]")


class OperationReply(ChatReply):
    """These operations' answers, streams and errors are framed as chat's are."""

    def __init__(self, operation: Operation, scope: Scope, send: Send, request_id: str) -> None:
        super().__init__(scope, send, request_id)
        self._operation: Operation = operation

    def _parse(self, body: bytes) -> tuple[Fields, Payload]:
        return parse_operation(self._operation, body)


def parse_operation(operation: Operation, body: bytes) -> tuple[Fields, Payload]:
    raw = split_object(body, chain.from_iterable(_TEXT_FIELDS[operation]))
    texts = _find_texts(operation, raw)
    # `prompt_embeds` is guarded, and the guard reads the options.
    options = read_options(
        {name: raw[name] for name in raw if name not in texts or name == "prompt_embeds"}
    )
    # As in vLLM, the model may be left out.
    options.setdefault("model", "")
    # A limit of 0 only scores the prompt, as lm-eval does. The engine still takes one step.
    fields = take_fields(options, {"max_tokens": 1} if options.get("max_tokens") == 0 else {})
    if str(options.get("encoding_format")).startswith("bytes"):
        raise invalid("encoding_format must be float or base64.", "encoding_format")

    # With no text to write, one step of the engine answers it.
    payload = Payload([], options, max_tokens=1, operation=operation, texts=texts)
    if payload.runs_model:
        _measure(payload)
    if payload.generates:
        payload.stream, payload.max_tokens = fields.stream, fields.max_tokens
    payload.results = _count_results(payload, fields.n)
    return fields, payload


def _find_texts(operation: Operation, raw: dict[str, Raw]) -> dict[str, Raw]:
    for names in _TEXT_FIELDS[operation]:
        if all(raw.get(name, NULL) != NULL for name in names):
            return {name: raw[name] for name in names}
    usual = _TEXT_FIELDS[operation][0]
    missing = next(name for name in usual if raw.get(name, NULL) == NULL)
    raise invalid(f"{missing} is missing: {operation} needs {' and '.join(usual)}.", missing)


def _measure(payload: Payload) -> None:
    counts = {name: _count_texts(name, text) for name, text in payload.texts.items()}
    payload.prompts = max(counts.values())
    for name, text in payload.texts.items():
        size, tokens_max, blocks = measure_prompt((), text, ())
        # A single query is read again with each document.
        repeats = payload.prompts if counts[name] == 1 else 1
        payload.prompt_bytes += size * repeats
        payload.prompt_tokens_max += tokens_max * repeats
        payload.tokenized |= bool(_TOKEN_IDS.match(text)) or name == "prompt_embeds"
        if payload.generates and payload.prompts == 1:
            payload.prefix_blocks = blocks


def _count_texts(name: str, text: Raw) -> int:
    """A list is a batch, unless it is one prompt's token ids or one conversation's messages."""
    if first_byte(text) != b"[" or ((ids := _TOKEN_IDS.match(text)) and not ids[1]):
        return 1
    if not (items := decode_items(text)):
        raise invalid(f"{name} is an empty list.", name)
    return 1 if name == "messages" and first_byte(items[0]) != b"[" else len(items)


def _count_results(payload: Payload, choices: int) -> int:
    results = payload.prompts * (choices if payload.generates else 1)
    if results > MAX_RESULTS:
        message = f"The request asks for {results} results, and at most {MAX_RESULTS} are allowed."
        raise invalid(f"{message} Split it.", next(reversed(payload.texts)))
    top_n = convert(payload.options.get("top_n", 0), int, "top_n")
    return min(results, top_n) if top_n > 0 and payload.operation == "rerank" else results
