"""Sending one request to an engine directly and through the gateway, and comparing the replies."""

import pytest

from tests.support.scripted import events_of

# These differ from one call to the next.
_PER_CALL = ("id", "created", "cached_tokens", "created_cache_tokens")


async def assert_same_reply(direct, served, path, body):
    """Returns the gateway's reply. An error need only have the same status."""
    expected = await direct.post(path, json=body)
    reply = await served.http.post(path, json=body)
    assert reply.status_code == expected.status_code, (reply.text, expected.text)
    if reply.is_success:
        ours, theirs = (
            _joined(events_of(it)) if body.get("stream") else [it.json()]
            for it in (reply, expected)
        )
        # The one field that is added on purpose.
        (ours[-1].get("usage") or {}).pop("cost", None)
        assert _comparable(ours, lambda it: it) == _comparable(theirs, _about)
    return reply


def _joined(events):
    """A stream of one choice, with each run of tokens in one chunk.

    A busy vLLM sends several tokens in a chunk, so the cuts differ from one call to the next.
    """
    joined = []
    for event in events:
        if joined and _carries_on(joined[-1], event):
            (before,), (choice,) = joined[-1]["choices"], event["choices"]
            joined[-1] = event | {"choices": [_added(before, choice)]}
        else:
            joined.append(event)
    return joined


def _carries_on(earlier, event):
    match earlier["choices"], event["choices"]:
        case [before], [after] if earlier | {"choices": []} == event | {"choices": []}:
            is_open = before["index"] == after["index"] and not before["finish_reason"]
            return is_open and "role" not in after.get("delta", ())
    return False


def _added(before, after):
    if isinstance(before, dict) and isinstance(after, dict):
        return before | {name: _added(before.get(name), item) for name, item in after.items()}
    if isinstance(before, str | list) and after is not None:
        return before + after
    return before if after is None else after


def _about(number):
    """A cached prompt changes the last digits of a logprob."""
    return pytest.approx(number, abs=1e-3)


def _comparable(value, on_float):
    if isinstance(value, list):
        return [_comparable(item, on_float) for item in value]
    if isinstance(value, dict):
        # A chunk's `"usage": null` is left out.
        kept = {k: v for k, v in value.items() if k not in _PER_CALL and (k, v) != ("usage", None)}
        return {name: _comparable(item, on_float) for name, item in kept.items()}
    return on_float(value) if isinstance(value, float) else value
