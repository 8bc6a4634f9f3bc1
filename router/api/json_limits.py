"""Limits on a JSON body's shape, which bound the time and the memory that reading one takes.

A long string costs little. Time and memory go on each value, and most on each object, which may be
a message to translate. The checks use only bytes methods, so they cost little on a long prompt.
"""

import re
from collections.abc import Iterable

from msgspec import Raw

from router.errors import ApiError, invalid

# Lists count too. An agent's conversation of a million tokens has some tens of thousands.
MAX_OBJECTS = 250_000
MAX_VALUES = 1_000_000
# The members of all wide objects together. A large dict is slow to build, as it outgrows the CPU's
# caches. A `logit_bias` may name every token, and the largest vocabularies have 262,144.
MAX_MEMBERS, _WIDE_OBJECT_MEMBERS = 300_000, 1000
# Routing looks at each of these on the event loop. OpenAI's chat API allows 128 tools.
MAX_FIELDS = MAX_TOOLS = 100_000
# Python reads and writes a whole number in quadratic time. The largest float has 309 digits.
MAX_DIGITS = 400

# A body is read in steps of this size: see `backends.worker`.
_STEP_BYTES = 64 * 1024
_DIGITS, _BACKSLASH = b"0123456789", ord("\\")
# A backslash, and all that may follow one.
_IN_ESCAPES = b'\\"/bfnrtu'
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}"'))
_NOT_COMMAS = _NOT_BRACKETS.replace(b",", b"")
_NOT_COLONS = _NOT_BRACKETS.replace(b":", b"")
_BRACE_AND_COLONS = re.compile(rb"[{}]:*")
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_DIGITS_AS_ZEROS = bytes.maketrans(_DIGITS, b"0" * len(_DIGITS))
_TOO_MANY_DIGITS = b"0" * (MAX_DIGITS + 1)


def check_shape(body: bytes, max_depth: int) -> int:
    """For before the body is decoded. Returns how many objects, lists, names and strings it has."""
    brackets, strings = _outside_strings(body, _NOT_BRACKETS)
    # Lists of token ids need no exception: a request may have only 65,536 prompts.
    if len(brackets) > 2 * MAX_OBJECTS:
        raise too_many(MAX_OBJECTS, "JSON objects and lists")
    if strings > MAX_MEMBERS:
        _check_members(body)
    # Each pass takes off the innermost level.
    nested = brackets.translate(_BRACES_AS_BRACKETS)
    for _ in range(max_depth):
        if not (nested := nested.replace(b"[]", b"")):
            break
    # Brackets that do not pair up are invalid JSON, and the decoder can say where.
    if b"[]" in nested and nested.count(b"[") == nested.count(b"]"):
        message = f"The request body nests more than {max_depth} levels deep (limits.json_depth)."
        raise invalid(message, code="json_too_deep")
    return strings + len(brackets) // 2


def check_values(body: bytes, texts: Iterable[Raw]) -> None:
    """`texts` are the fields that may be token ids, which are never decoded, and do not count."""
    if len(body) > MAX_VALUES and body.count(b",") > MAX_VALUES:
        values = _outside_strings(body, _NOT_COMMAS)[0].count(b",")
        if values > MAX_VALUES and values - sum(map(_count_token_ids, texts)) > MAX_VALUES:
            raise too_many(MAX_VALUES, "JSON values")


def _check_members(body: bytes) -> None:
    marks = _outside_strings(body, _NOT_COLONS)[0].translate(None, b"[]")
    # The members so far of each object that is open, and of the wide ones that have closed.
    members, in_wide = [0], 0
    for run in _BRACE_AND_COLONS.finditer(marks):
        if run[0].startswith(b"{"):
            members.append(0)
        elif len(members) == 1:
            break
        elif (count := members.pop()) > _WIDE_OBJECT_MEMBERS:
            in_wide += count
        members[-1] += len(run[0]) - 1
    if in_wide + sum(members) > MAX_MEMBERS:
        raise too_many(MAX_MEMBERS, f"members in objects of over {_WIDE_OBJECT_MEMBERS} each")


def has_long_number(value: Raw) -> bool:
    if len(value) <= MAX_DIGITS:
        return False
    view = memoryview(value)
    steps = (view[at : at + _STEP_BYTES + MAX_DIGITS] for at in range(0, len(view), _STEP_BYTES))
    if not any(map(_has_many_digits, steps)):
        return False
    return _has_many_digits(_outside_strings(bytes(value), b"")[0])


def too_many(most: int, things: str) -> ApiError:
    return ApiError(413, "request_too_large", f"The request body holds over {most} {things}.")


def _outside_strings(json: bytes, unwanted: bytes) -> tuple[bytes, int]:
    """The bytes outside its strings, less those that are unwanted, and the number of strings."""
    outside, quotes, at = [], 0, 0
    unwanted_unless_escape = unwanted.translate(None, _IN_ESCAPES)
    while step := json[at : at + _STEP_BYTES]:
        at += _STEP_BYTES
        if _BACKSLASH in step:
            # `replace` is slow, so shrink the step first, keeping each valid escape whole.
            step = step.translate(None, unwanted_unless_escape)
            step = step.replace(b"\\\\", b"").replace(b'\\"', b"")
            # What a last backslash escapes is in the next step.
            at += step.endswith(b"\\")
        kept = step.translate(None, unwanted)
        outside.append(b"".join(kept.replace(b'""', b"").split(b'"')[quotes % 2 :: 2]))
        quotes += kept.count(b'"')
    return b"".join(outside), quotes // 2


def _has_many_digits(json: bytes | memoryview) -> bool:
    return _TOO_MANY_DIGITS in bytes(json).translate(_DIGITS_AS_ZEROS)


def _count_token_ids(text: Raw) -> int:
    """0 unless it is a list of whole numbers, or a list of such lists."""
    frame = bytes(text).translate(None, _DIGITS + b"- \t\r\n")
    return 0 if frame.translate(None, b"[],") or b"],," in frame else frame.count(b",")
