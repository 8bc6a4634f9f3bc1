import json
import tracemalloc

import pytest

from router.api.chat_request import parse_chat
from router.policy.policy import Policy
from router.policy.types import MEDIA_PART_BYTES, PREFIX_BLOCK_BYTES
from tests.support.gateway import gateway_for
from tests.support.scripted import Scripted

RUSSIAN = "Съешь ещё этих мягких французских булок. " * 100
STYLES = [{}, {"separators": (",", ":")}, {"indent": 2}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def text(words):
    return {"type": "text", "text": words}


def tools(description):
    return [{"type": "function", "function": {"name": "f", "description": description}}]


def parsed(messages, style=None, **fields):
    body = json.dumps({"model": "chat", "messages": messages, **fields}, **style or {})
    return parse_chat(body.encode())[1]


def measures(chat):
    return chat.prompt_bytes, chat.prompt_tokens_max, chat.prefix_blocks


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "words", [RUSSIAN, "é 😀 中" * 500, 'C:\\users\\Ж \\u0416 \\U "\x1b\n' * 200], ids=range(3)
)
def test_escaped_text_measures_like_raw_utf8(words, style):
    messages = [user(words), user([text(words), image("ж"), text(words)])]
    escaped = parsed(messages, style, tools=tools(words))
    raw = parsed(messages, style | {"ensure_ascii": False}, tools=tools(words))

    assert measures(escaped) == measures(raw)
    assert len(raw.prefix_blocks) == raw.prompt_bytes // PREFIX_BLOCK_BYTES


def test_escapes_may_be_mixed_with_raw_utf8():
    raw = json.dumps({"model": "chat", "messages": [user("é<Ж😀" * 900)]}, ensure_ascii=False)
    mixed = raw.replace("<", "\\u003C")
    assert measures(parse_chat(mixed.encode())[1]) == measures(parse_chat(raw.encode())[1])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("added", ["plain", "Ж😀", [image("AAAA")]], ids=range(3))
def test_a_later_turn_begins_with_the_earlier_turns_blocks(added, style):
    empty = parsed([user([text("a/b\n")])], style, tools=tools("t")).prompt_bytes
    # The earlier turn ends before, on and after a block's end.
    for length in range(2 * PREFIX_BLOCK_BYTES - empty - 4, 2 * PREFIX_BLOCK_BYTES - empty + 4):
        first = [user([text("a/b\n" + "x" * length)])]
        earlier = parsed(first, style, tools=tools("t")).prefix_blocks
        later = parsed([*first, assistant("Yes"), user(added)], style, tools=tools("t"))
        assert earlier and later.prefix_blocks[: len(earlier)] == earlier


@pytest.mark.parametrize(
    ("name", "value"),
    [("tools", tools("t" * 7000)), ("documents", [{"text": "d" * 7000}])],
    ids=["tools", "documents"],
)
def test_in_prompt_fields_are_the_first_blocks(name, value):
    one, other = (parsed([user(letter * 3000)], **{name: value}) for letter in "ab")

    assert len(one.prefix_blocks) == one.prompt_bytes // PREFIX_BLOCK_BYTES == 4
    assert one.prefix_blocks[:3] == other.prefix_blocks[:3]
    assert one.prefix_blocks[3] != other.prefix_blocks[3]


def test_an_image_has_one_size_and_is_told_apart_by_its_content():
    def with_image(data):
        return parsed([user([text("x" * 2100), image(data), text("y" * 2100)])])

    small, large, other = with_image("A"), with_image("A" * 99_999), with_image("A" * 99_998 + "B")
    without = parsed([user([text("x" * 2100), text("y" * 2100)])])

    assert small.prompt_bytes == without.prompt_bytes + len(", ") + MEDIA_PART_BYTES
    assert measures(small)[:2] == measures(large)[:2]
    assert large.prefix_blocks[0] == other.prefix_blocks[0]
    assert large.prefix_blocks[1] != other.prefix_blocks[1]
    assert (large.media_parts, large.media) == (1, {"image_url"})


def test_a_media_part_is_not_confused_with_a_field_that_begins_like_it():
    def with_image(data):
        return parsed([{"role": "user", "note": image("A" * 99), "content": [image(data)]}])

    assert with_image("A" * 500).prompt_bytes == with_image("B").prompt_bytes


def test_blocks_cover_two_megabytes():
    chat = parsed([user("x" * 3_000_000)])
    assert len(chat.prefix_blocks) * PREFIX_BLOCK_BYTES == 2 * 2**20 < chat.prompt_bytes


def test_many_tiny_media_parts_take_little_memory():
    tracemalloc.start()
    chat = parsed([user([{"type": "image"}] * 10_000)])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert chat.prompt_bytes > 10_000 * MEDIA_PART_BYTES > 4 * peak


def test_the_token_bound_covers_every_byte_that_a_template_could_write():
    as_json = json.dumps(RUSSIAN + "\x1b" * 1000, ensure_ascii=False).encode()
    refusal = {"type": "refusal", "refusal": "n" * 50_000}

    assert parsed([user("")], tools=tools(json.loads(as_json))).prompt_tokens_max > len(as_json)
    assert parsed([assistant([refusal])]).prompt_tokens_max > 50_000
    assert parsed([user([image("A")] * 2)]).prompt_tokens_max > 2 * 16_384


async def test_the_policy_is_told_of_history_and_media(monkeypatch):
    seen, route = [], Policy.route

    def watched(policy, request, now):
        seen.append((request.has_history, request.media_parts))
        return route(policy, request, now)

    monkeypatch.setattr(Policy, "route", watched)
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await served.chat(messages=[user("a"), assistant("A prefill")])
        await served.chat(messages=[user([image("A")]), assistant("b"), user([image("A")])])
    assert seen == [(False, 0), (True, 2)]


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_prompt_measures_the_same_however_it_is_cut_into_steps(monkeypatch, ensure_ascii):
    text = 'é語😀😀\\u00e9 \\\\"\x01 plain words, then 語語語' * 300
    text += "\\" * 50 + "u0041 and é"
    messages = [{"role": "user", "content": text}]
    body = json.dumps({"model": "chat", "messages": messages}, ensure_ascii=ensure_ascii).encode()
    whole = measures(parse_chat(body)[1])
    for step_bytes in (1, 2, 5, 13):
        monkeypatch.setattr("router.api.prompt._STEP_BYTES", step_bytes)
        assert measures(parse_chat(body)[1]) == whole
