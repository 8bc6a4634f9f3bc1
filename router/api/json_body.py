"""Reading a JSON request body, with errors that name the field and never quote its value."""

import codecs
import re
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw

from backends.payload import decode_items, decode_members, first_byte
from backends.worker import yield_to_loop
from router.api.json_limits import (
    MAX_DIGITS,
    MAX_FIELDS,
    check_values,
    has_long_number,
    too_many,
)
from router.errors import ApiError, invalid

T = TypeVar("T")

_MAX_LONE_SURROGATES = 500_000
# A longer list or object is decoded in steps: see `backends.worker`.
_ONE_STEP_BYTES, _ITEMS_PER_STEP = 2**20, 100

_any = msgspec.json.Decoder()
# An escaped high surrogate that no low one follows, or a low one that follows no high one.
_LONE_ESCAPE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|[c-fC-F](?<!\\u[dD][89abAB]..\\u..)[0-9a-fA-F]{2})"
)
# The same, written as three bytes in the manner of UTF-8.
_LONE_BYTES = re.compile(
    rb"\xed(?:[\xa0-\xaf][\x80-\xbf](?!\xed[\xb0-\xbf])"
    rb"|[\xb0-\xbf](?<!\xed[\xa0-\xaf].\xed.)[\x80-\xbf])"
)
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()


def split_object(body: bytes, text_fields: Iterable[str] = ()) -> dict[str, Raw]:
    """The top-level fields of a JSON object, each still as bytes. It has passed `check_shape`.

    `text_fields` may hold any number of token ids.
    """
    # If the body was translated from another API, writing it was one long call.
    yield_to_loop(body)
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        try:
            fields = _decode_utf8_object(body)
        except ValueError:
            fields = _decode_utf8_object(body := mend_surrogates(body))
    except RecursionError:
        message = "The request body nests too deeply, in brackets that do not pair up."
        raise invalid(message, code="json_too_deep") from None
    except msgspec.ValidationError:
        raise invalid("The request body must be a JSON object.", code="invalid_json") from None
    except ValueError as error:
        why = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        raise invalid(f"The request body is not valid JSON: {why}.", code="invalid_json") from None
    if len(fields) > MAX_FIELDS:
        raise too_many(MAX_FIELDS, "fields")
    check_values(body, (fields[name] for name in text_fields if name in fields))
    yield_to_loop(body)
    return fields


def decode(raw: Raw, decoder: "msgspec.json.Decoder[T]", field: str) -> T:
    if len(raw) > _ONE_STEP_BYTES and first_byte(raw) == b"[":
        return cast(T, _decode_list_in_steps(raw, decoder, field))
    try:
        return decoder.decode(raw)
    except ValueError as error:
        raise _misshapen(error, field) from None


def decode_any(raw: Raw, field: str) -> Any:
    if has_long_number(raw):
        raise invalid(f"{field[:200]} has a number of over {MAX_DIGITS} digits.", field[:200])
    try:
        return _decode_any_in_steps(raw)
    except ValueError as error:
        raise _misshapen(error, field) from None


def convert(value: Any, shape: type[T], field: str = "") -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise _misshapen(error, field) from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def mend_surrogates(body: bytes) -> bytes:
    """Put U+FFFD for each lone surrogate, which is what is left of an emoji that was cut in two."""
    # NUL is never valid in JSON, so it can stand in for an escaped backslash during the search.
    if b"\0" in body:
        return body
    masked = body.replace(b"\\\\", b"\0")
    for lone in (_LONE_ESCAPE, _LONE_BYTES):
        masked, count = lone.subn(_REPLACEMENT, masked, count=_MAX_LONE_SURROGATES + 1)
        if count > _MAX_LONE_SURROGATES:
            raise too_many(_MAX_LONE_SURROGATES, "lone surrogates")
    return masked.replace(b"\0", b"\\\\")


def _decode_list_in_steps(raw: Raw, decoder: "msgspec.json.Decoder[Any]", field: str) -> list[Any]:
    items, decoded = decode_items(raw), []
    yield_to_loop(raw)
    for at in range(0, len(items), _ITEMS_PER_STEP):
        step = msgspec.json.encode(items[at : at + _ITEMS_PER_STEP])
        yield_to_loop(step)
        try:
            decoded += decoder.decode(step)
        except ValueError as error:
            raise _misshapen(error, field, first_index=at) from None
        yield_to_loop(step)
    return decoded


def _decode_any_in_steps(raw: Raw) -> Any:
    if len(raw) <= _ONE_STEP_BYTES:
        return _any.decode(raw)
    yield_to_loop(raw)
    if first_byte(raw) == b"[":
        return [_decode_any_in_steps(item) for item in decode_items(raw)]
    if first_byte(raw) == b"{":
        return {name: _decode_any_in_steps(it) for name, it in decode_members(raw).items()}
    value = _any.decode(raw)
    yield_to_loop(raw)
    return value


def _decode_utf8_object(body: bytes) -> dict[str, Raw]:
    fields = decode_members(body)
    yield_to_loop(body)
    if not body.isascii():
        # Check the UTF-8 in steps: decoded whole, the body could take four times its size.
        utf8 = codecs.getincrementaldecoder("utf-8")()
        for at in range(0, len(body), _ONE_STEP_BYTES):
            utf8.decode(body[at : at + _ONE_STEP_BYTES])
    return fields


def _misshapen(error: Exception, field: str, first_index: int = 0) -> ApiError:
    problem, _, path = str(error).partition(" - at `$")
    path = re.sub(r"^\[(\d+)", lambda index: f"[{first_index + int(index[1])}", path)
    problem = re.sub(
        r"^Invalid (enum )?value.*", "Not one of its allowed values", problem, flags=re.S
    )
    param = (field + path.rstrip("`")).lstrip(".")[:200]
    return invalid(f"Invalid {param or 'request'}: {problem[:200]}.", param or None)
