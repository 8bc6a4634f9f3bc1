"""Half an emoji is served, with U+FFFD in its place."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.api.json_body import split_object
from router.api.messages.output import ContentBlocks
from router.errors import ApiError
from tests.faults.rig import fails, rig_of
from tests.support.scripted import call_delta

CUT, MENDED = "cut \ud83d", "cut \ufffd"
MESSAGES = {"messages": [{"role": "user", "content": CUT}]}
PIECES = [r"\ud83d", r"\uD83D", r"\ude00", r"\uDE00", r"\ud55c", r"\\", "ud83d", r"\"", "é", "😀"]


REQUESTS = [
    ("/v1/chat/completions", MESSAGES),
    ("/v1/chat/completions", MESSAGES | {"tools": [{"function": {"description": CUT}}]}),
    ("/v1/messages", MESSAGES | {"system": CUT}),
    ("/v1/responses", {"input": CUT, "metadata": {CUT: CUT}}),
    ("/v1/completions", {"prompt": CUT}),
    ("/v1/embeddings", {"input": [CUT]}),
    ("/v1/rerank", {"query": CUT, "documents": [CUT]}),
    ("/tokenize", {"prompt": CUT}),
]


async def test_it_reaches_the_backend_mended_on_every_api():
    async with rig_of(fails(400)) as rig:
        for path, fields in REQUESTS:
            body = json.dumps({"model": "chat", "max_tokens": 5, **fields})
            await rig.served.http.post(path, content=body)
            sent = json.dumps(rig.a.calls.pop().body, ensure_ascii=False)
            assert MENDED in sent and CUT not in sent


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_only_lone_halves_change(text):
    meant = json.loads(f'"{text}"').encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    [(name, value)] = split_object(f'{{"{text}":"{text}"}}'.encode()).items()
    assert name == json.loads(bytes(value)) == meant


def test_a_half_that_is_written_as_bytes_is_mended_too():
    body = f'{{"a":"{CUT} 한"}}'.encode(errors="surrogatepass")
    assert json.loads(bytes(split_object(body)["a"])) == f"{MENDED} 한"


@pytest.mark.parametrize("rest", [b"", b'\0\0"}', b'\xff"}', rb'\ud8zz"}'])
def test_a_body_with_another_fault_is_still_refused(rest):
    with pytest.raises(ApiError, match="not valid JSON"):
        split_object(rb'{"a":"\ud83d' + rest)


@pytest.mark.parametrize("size", [1, 2, 5, 7, 100])
def test_a_calls_arguments_reach_a_messages_caller_mended_however_they_are_split(size):
    arguments = r'{"q":"cut \ud83d","r":"\ude00 \ud83d\ud83d\ude00 \\ud83d \u00e9"}'
    mended = {"q": MENDED, "r": "\ufffd \ufffd😀 \\ud83d é"}
    events = []
    blocks = ContentBlocks(lambda _, fields: events.append(fields), [], show_thinking=True)
    blocks.add({"delta": call_delta(0, "", "c1", "search")}, streamed=True)
    for at in range(0, len(arguments), size):
        blocks.add({"delta": call_delta(0, arguments[at : at + size])}, streamed=True)
    [call], _ = blocks.finish()
    streamed = "".join(it["delta"]["partial_json"] for it in events if "delta" in it)
    assert call["input"] == json.loads(streamed) == mended
