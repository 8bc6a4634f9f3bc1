"""The field under which one server takes an earlier answer's reasoning. No I/O.

vLLM, Groq and Cerebras call it `reasoning`; SGLang, llama.cpp and older vLLM `reasoning_content`.
Under the wrong name it is silently lost, or refused.
"""

import re
from collections.abc import Container, Iterable

from backends.error_replies import own_words
from backends.payload import Message

NAMES = ("reasoning", "reasoning_content")

_REFUSED_FOR_S = 600.0


class ReasoningField:
    def __init__(self, likely: str) -> None:
        # A server reads the name that it writes, so its answers replace this guess.
        self.likely = likely
        self._refused_until = dict.fromkeys(NAMES, 0.0)

    def name(self, now: float, besides: Container[str] = ()) -> str | None:
        """`None` if the server takes neither."""
        for name in (self.likely, *NAMES):
            if name not in besides and now >= self._refused_until[name]:
                return name
        return None

    def note_refused(self, names: Iterable[str], now: float) -> None:
        """The server rejected a request with these, and served the same one without."""
        self._refused_until.update(dict.fromkeys(names, now + _REFUSED_FOR_S))


def names_in(messages: list[Message]) -> set[str]:
    return {name for name in NAMES if any(name in message for message in messages)}


def is_named(name: str, error_text: str) -> bool:
    return bool(re.search(rf"\b{name}\b", own_words(error_text)))


def with_reasoning_as(name: str | None, message: Message) -> Message:
    """An assistant message with its reasoning under this name only, or with none."""
    if not (found := [it for it in NAMES if it in message]) or found == [name]:
        return message
    rest = {field: raw for field, raw in message.items() if field not in NAMES}
    return rest | {name: message[found[0]]} if name else rest
