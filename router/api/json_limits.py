"""Limits on a JSON body's shape, which bound the time and the memory that reading one takes.

A long string costs little. Time and memory go on each value, and most on each object, which may be
a message to translate. The checks use only bytes methods, so they cost little on a long prompt.
"""

import re
from collections.abc import Iterable

from msgspec import Raw

from router.errors import ApiError, invalid

# Lists count too. An agent's conversation of a million tokens has some tens of thousands.
MAX_OBJECTS = 1_000_000
MAX_VALUES = 5_000_000
# The members of all wide objects together. A large dict is slow to build, as it outgrows the CPU's
# caches. A `logit_bias` may name every token, and the largest vocabularies have 262,144.
MAX_MEMBERS, _WIDE_OBJECT_MEMBERS = 500_000, 1000
# Routing looks at each of these on the event loop. OpenAI's chat API allows 128 tools.
MAX_FIELDS = MAX_TOOLS = 100_000
# Python reads and writes a whole number in quadratic time. The largest float has 309 digits.
MAX_DIGITS = 400

# For work that makes an object of each piece, so that one step takes some milliseconds.
_STEP_BYTES = 64 * 1024
_DIGITS = b"0123456789"
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}"'))
_NOT_COMMAS = _NOT_BRACKETS.replace(b",", b"")
_NOT_COLONS = _NOT_BRACKETS.replace(b":", b"")
_BRACE_AND_COLONS = re.compile(rb"[{}]:*")
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_DIGITS_AS_ZEROS = bytes.maketrans(_DIGITS, b"0" * len(_DIGITS))
_TOO_MANY_DIGITS = b"0" * (MAX_DIGITS + 1)


def check_members(body: bytes) -> None:
    """For before the body is decoded, which for millions of members is one step of seconds."""
    if len(body) <= MAX_MEMBERS or body.count(b":") <= MAX_MEMBERS:
        return
    marks = _outside_strings(body, _NOT_COLONS).translate(None, b"[]")
    if marks.count(b"{") > MAX_OBJECTS:
        raise too_many(MAX_OBJECTS, "JSON objects and lists")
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


def check_shape(valid_json: bytes, max_depth: int, texts: Iterable[Raw]) -> None:
    """`texts` are the fields that may be token ids, which are never decoded, and do not count."""
    if len(valid_json) > MAX_VALUES and valid_json.count(b",") > MAX_VALUES:
        values = _outside_strings(valid_json, _NOT_COMMAS).count(b",")
        if values > MAX_VALUES and values - sum(map(_count_token_ids, texts)) > MAX_VALUES:
            raise too_many(MAX_VALUES, "JSON values")
    if valid_json.translate(_BRACES_AS_BRACKETS, _NOT_BRACKETS).count(b"[") <= max_depth:
        return
    brackets = _outside_strings(valid_json, _NOT_BRACKETS)
    # Lists of token ids need no exception: a request may have only 65,536 prompts.
    if len(brackets) > 2 * MAX_OBJECTS:
        raise too_many(MAX_OBJECTS, "JSON objects and lists")
    # Each pass takes off the innermost level.
    brackets = brackets.translate(_BRACES_AS_BRACKETS)
    for _ in range(max_depth):
        brackets = brackets.replace(b"[]", b"")
    if brackets:
        raise too_deep(max_depth)


def count_allocations(body: bytes) -> int:
    """Its objects, lists and strings, names included. Not its numbers, which may be token ids."""
    marks = _without_escaped_quotes(body).translate(None, _NOT_BRACKETS)
    return (marks.count(b'"') + len(_outside_strings(marks, b""))) // 2


def has_long_number(value: Raw) -> bool:
    if len(value) <= MAX_DIGITS:
        return False
    zeros = bytes(value).translate(_DIGITS_AS_ZEROS)
    return _TOO_MANY_DIGITS in zeros and _TOO_MANY_DIGITS in _outside_strings(zeros, b"")


def too_many(most: int, things: str) -> ApiError:
    return ApiError(413, "request_too_large", f"The request body holds over {most} {things}.")


def too_deep(max_depth: int) -> ApiError:
    return invalid(
        f"The request body nests more than {max_depth} levels deep (limits.json_depth).",
        code="json_too_deep",
    )


def _without_escaped_quotes(json: bytes) -> bytes:
    return json.replace(b"\\\\", b"").replace(b'\\"', b"") if b'\\"' in json else json


def _outside_strings(valid_json: bytes, unwanted: bytes) -> bytes:
    kept = _without_escaped_quotes(valid_json).translate(None, unwanted)
    outside, quotes = [], 0
    for at in range(0, len(kept), _STEP_BYTES):
        pieces = kept[at : at + _STEP_BYTES].replace(b'""', b"").split(b'"')
        outside.append(b"".join(pieces[quotes % 2 :: 2]))
        quotes += len(pieces) - 1
    return b"".join(outside)


def _count_token_ids(text: Raw) -> int:
    """0 unless it is a list of whole numbers, or a list of such lists."""
    frame = bytes(text).translate(None, _DIGITS + b"- \t\r\n")
    return 0 if frame.translate(None, b"[],") or b"],," in frame else frame.count(b",")
