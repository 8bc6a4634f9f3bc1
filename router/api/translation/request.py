"""Reading another API's request body, and making a chat request of what was translated."""

from collections.abc import Container, Mapping
from typing import Any

from backends.payload import Payload
from backends.replies import Json, encode
from backends.worker import yield_to_loop
from router.api.chat_request import Fields, parse_chat, read_options
from router.api.json_body import split_object, without_nulls
from router.errors import ApiError, invalid


def read_fields(body: bytes, refused: Mapping[str, str]) -> Json:
    """The body's fields, less nulls. `refused` says why a field must be empty or false."""
    stated = read_options(split_object(body))
    for name, why in refused.items():
        if stated.get(name):
            raise unsupported(name, why)
    if stated.get("n", 1) != 1:
        raise unsupported("n", "a reply has one answer. Use /v1/chat/completions for several.")
    return stated


def chat_request(
    stated: Json, consumed: Container[str], translated: Json
) -> tuple[Fields, Payload]:
    """Fields that the translation has not consumed, such as `routing`, act as they do in chat."""
    chat = {name: value for name, value in stated.items() if name not in consumed}
    chat |= without_nulls(translated)
    yield_to_loop(body := encode(chat))
    return parse_chat(body)


def unsupported(param: str, why: str) -> ApiError:
    return invalid(f"{param} is not supported: {why}", param, "unsupported_parameter")


def type_named(value: Any) -> str:
    """Name a type in an error. Only an identifier is quoted: other text could be the prompt."""
    plain = isinstance(value, str) and len(value) <= 40 and value.isidentifier()
    return f"the type {value}" if plain else "this type"
