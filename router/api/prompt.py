"""Measuring a prompt: its size, a bound on its tokens, and the hashes of its prefix.

The size and the hashes describe one byte stream, so N matching blocks are N blocks of the size.
The stream is the JSON as the caller wrote it, in a chat template's order: the tools and other
in-prompt fields, then the messages. Two things in it are replaced:

- A Unicode escape becomes its character in UTF-8, which is what the tokenizer reads.
- A media part becomes MEDIA_PART_BYTES made from a digest of its content.

Neither touches the bytes around it, so a conversation's stream only grows at its end.
"""

import re
from collections.abc import Sequence
from zlib import crc32

from msgspec import Raw

from backends.worker import yield_to_loop
from router.policy.types import MEDIA_PART_BYTES, PREFIX_BLOCK_BYTES

# What a chat template can add to the tokens of the messages' own JSON.
_TEMPLATE_TOKENS = 256
# An image's tokens depend on its pixels and the model, not on its bytes.
_MEDIA_TOKENS_MAX = 16_384
_MAX_HASHED_BYTES = 2 * 2**20
# Enough of a media part to find it by. Searching for all of a large one takes milliseconds.
_PART_HEAD_BYTES = 64

# A longer prompt is read in steps: see `backends.worker`.
_STEP_BYTES = 2**20
# Well clear of any escape, or between two escapes that are not a pair of surrogates.
_BETWEEN_CHARACTERS = re.compile(rb"(?<=[^\\]{6})[^\x80-\xbf]|(?<=[^\\])\\(?!u[dD][c-fC-F])")

_BACKSLASH = ord("\\")
_ESCAPE = re.compile(rb"\\u")
# Control characters, quotes and backslashes, which a template that writes JSON escapes again.
_NEEDED_ESCAPES = (rb"\u000", rb"\u001", rb"\u0022", rb"\u005c", rb"\u005C")
_NEEDED_ESCAPE = re.compile(b"|".join(map(re.escape, _NEEDED_ESCAPES)))


def measure_prompt(
    fields: Sequence[Raw], messages: Raw, media: Sequence[Raw]
) -> tuple[int, int, list[int]]:
    """Returns `prompt_bytes`, `prompt_tokens_max` and `prefix_blocks`, as `Request` has them.

    `media` is the media parts of `messages`, in order.
    """
    # Less the list's closing bracket, where the next turn has a comma.
    written = b"".join((*fields, memoryview(messages)[:-1])).rstrip()
    yield_to_loop(written)
    if media:
        return _measure_with_media(written, sum(map(len, fields)), media)
    stream, tokens_max = _as_utf8(written)
    return len(stream), tokens_max + _TEMPLATE_TOKENS, _prefix_blocks(stream)


def _measure_with_media(
    written: bytes, messages_at: int, media: Sequence[Raw]
) -> tuple[int, int, list[int]]:
    hashed: list[bytes] = []
    size, tokens_max, start = 0, _TEMPLATE_TOKENS, 0
    for part in map(bytes, media):
        part_at = _find(part, written, max(start, messages_at))
        text, text_tokens_max = _as_utf8(written[start:part_at])
        # Past the cap nothing is built, as many tiny parts would stand for gigabytes.
        if size < _MAX_HASHED_BYTES:
            hashed += text, _stand_in(part)
        size += len(text) + MEDIA_PART_BYTES
        tokens_max += text_tokens_max + _MEDIA_TOKENS_MAX
        start = part_at + len(part)
    text, text_tokens_max = _as_utf8(written[start:])
    return size + len(text), tokens_max + text_tokens_max, _prefix_blocks(b"".join((*hashed, text)))


def _find(part: bytes, written: bytes, start: int) -> int:
    at = written.index(part[:_PART_HEAD_BYTES], start)
    return at if written.startswith(part, at) else written.index(part, at)


def _stand_in(part: bytes) -> bytes:
    """The digest comes first, so that even a block that ends early in the part depends on it."""
    return crc32(_as_utf8(part)[0]).to_bytes(4).ljust(MEDIA_PART_BYTES)


def _as_utf8(json: bytes) -> tuple[bytes, int]:
    """The JSON without Unicode escapes, and the most tokens that it can be: one for each byte."""
    if len(json) <= _STEP_BYTES:
        return _unescaped(json)
    pieces, at = [], 0
    while at < len(json):
        start, at = at, _end_of_step(json, at)
        pieces.append(_unescaped(json[start:at]))
    return b"".join([text for text, _ in pieces]), sum([tokens for _, tokens in pieces])


def _end_of_step(json: bytes, start: int) -> int:
    at = start + _STEP_BYTES
    if json.startswith(b"\\" * 16, at):
        # In a run of backslashes, each second one ends a character.
        return at + (_STEP_BYTES - len(json[start:at].rstrip(b"\\"))) % 2
    cut = _BETWEEN_CHARACTERS.search(json, at)
    return cut.start() if cut else len(json)


def _unescaped(json: bytes) -> tuple[bytes, int]:
    # Looking for one byte is many times faster than looking for two.
    if _BACKSLASH not in json or not _ESCAPE.search(json):
        return json, len(json)
    # This codec replaces Unicode escapes and no others, but reads all else as Latin-1.
    latin1 = json if json.isascii() else json.decode().encode("raw_unicode_escape")
    text = latin1.decode("raw_unicode_escape")
    try:
        utf8 = text.encode()
    except UnicodeEncodeError:
        # An emoji is escaped as a pair of surrogates, which the codec leaves apart.
        utf8 = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
    needed = sum(map(json.count, _NEEDED_ESCAPES)) if _NEEDED_ESCAPE.search(json) else 0
    return utf8, len(utf8) + len("u0000") * needed


def _prefix_blocks(stream: bytes) -> list[int]:
    """Each hash covers all that comes before it."""
    if len(stream) < PREFIX_BLOCK_BYTES:
        return []
    view, digest, blocks = memoryview(stream)[:_MAX_HASHED_BYTES], 0, []
    for stop in range(PREFIX_BLOCK_BYTES, len(view) + 1, PREFIX_BLOCK_BYTES):
        digest = crc32(view[stop - PREFIX_BLOCK_BYTES : stop], digest)
        blocks.append(digest)
    return blocks
