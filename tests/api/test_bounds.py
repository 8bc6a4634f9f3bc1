"""What a reply repeats or the gateway keeps has a limit, and so has the work of reading a body."""

import asyncio
import json
from pkgutil import resolve_name
from threading import Event

import pytest
from fastapi import APIRouter
from msgspec import Raw

from backends.errors import Broken
from router.api.chat_request import parse_chat
from router.api.json_limits import check_shape, has_long_number
from router.api.operations import parse_operation
from router.api.server import serving
from router.errors import ApiError
from router.gateway import Gateway
from tests.faults.rig import FINISH, assert_whole, healthy, rig_of, streams
from tests.support.gateway import HELLO, client_for, eventually
from tests.support.scripted import DONE, call_delta, chunk

BODY = {"model": "chat", "max_tokens": 5}
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/route": {"messages": HELLO},
    "/v1/messages": {"messages": HELLO},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/tokenize": {"prompt": "Hello"},
}
LONG = "x" * 500_000
MANY = HELLO * 4100


def chat_with(fields):
    return b'{"model":"chat","messages":[{"role":"user","content":"Hi"}],%b}' % fields


async def test_a_long_model_is_refused_on_every_route():
    async with rig_of(healthy) as rig:
        http, header = rig.served.http, {"x-latency-class": "batch"}
        for path, fields in ROUTES.items():
            body = BODY | fields | {"model": f"chat:{LONG}"}
            reply = await http.post(path, json=body, headers=header)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model"), path
            assert len(reply.content) < 500
        assert (await http.get(f"/v1/models/chat:{LONG[:600]}")).status_code == 400
        assert not rig.a.calls


async def test_long_fields_are_refused_and_not_quoted(monkeypatch):
    monkeypatch.setattr("router.api.responses.tools.MAX_TOOLS", 10)
    fields = [
        *({name: LONG} for name in ("user", "prompt_cache_key", "safety_identifier")),
        {"metadata": {"a": LONG}},
        {"metadata": {LONG: "a"}},
        {"metadata": dict.fromkeys(map(str, range(300)), "a")},
        {"reasoning": {"effort": LONG}},
        {"routing": {LONG: 1}},
        {"routing": {"class": LONG}},
        {"routing": {"only": [LONG]}},
        {"provider": {LONG: 1}},
        {"provider": {"order": ["a"] * 5000}},
        {"tools": [{"name": "clock"}] * 11},
    ]
    async with rig_of(healthy) as rig:
        http = rig.served.http
        for field in fields:
            reply = await http.post("/v1/responses", json={"model": "chat", "input": "Hi", **field})
            assert reply.status_code in (400, 413)
            assert len(reply.content) < 1000
        assert len((await http.get("/admin/usage", params={LONG[:30_000]: 1})).content) < 1000
        page = await http.get("/", headers={"x-forwarded-prefix": f"/{LONG[:30_000]}"})
        assert LONG[:100] not in page.text


async def test_long_headers_are_neither_repeated_nor_kept():
    headers = dict.fromkeys(("x-request-id", "tracestate"), LONG[:20_000])
    async with rig_of(healthy) as rig:
        answer = await rig.ask(headers)
        assert_whole(answer, "a")
        await rig.idle()
        assert LONG[:200] not in f"{answer} {rig.served.gateway.telemetry.recent.ended}"


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        (b'"x":[%b{}]' % (b"{}," * 250_000), "250000 JSON objects"),
        (b'"x":[%b[]]' % (b"[]," * 250_000), "250000 JSON objects and lists"),
        (b'"x":[%b0]' % (b"0," * 10**6), "1000000 JSON values"),
        (b'"x":[%b0]' % (b'{%b"y":{},%b"z":0},' % ((b'"x":0,' * 600,) * 2) * 252), "300000 memb"),
        (b",".join(b'"%d":0' % number for number in range(100_000)), "100000 fields"),
        (b'"tools":[%b{}]' % (b"{}," * 100_000), "100000 tools"),
        (b'"x":{"y":%b}' % (b"9" * 401), "400 digits"),
        (b'"x":"%b"' % (rb"\ud83d" * 500_001), "500000 lone surrogates"),
    ],
    ids=["objects", "lists", "numbers", "members", "fields", "tools", "digits", "surrogates"],
)
def test_a_body_that_would_take_long_to_read_is_refused(fields, limit):
    with pytest.raises(ApiError, match=f"over {limit}"):
        check_shape(chat_with(fields), 64)
        parse_chat(chat_with(fields))


def test_a_body_may_hold_a_quarter_million_objects_and_lists():
    fields = b",".join(b'"%d":0' % number for number in range(2000))
    items = b'{"a":1,"b":2,"c":[%b{}]},' % (b"{}," * 996) * 250
    check_shape(body := chat_with(b'%b,"x":[%b0]' % (fields, items)), 64)
    _, payload = parse_chat(body)
    assert (len(payload.options), len(payload.options["x"])) == (2001, 251)


@pytest.mark.parametrize("escapes", ['"', "\\", '\\"', "\\\\\n"])
def test_an_escape_may_lie_across_two_steps_of_the_check(monkeypatch, escapes):
    body = json.dumps({"a": [f"[{escapes}", f"{escapes}[[", {escapes: "]"}]}).encode()
    for step_bytes in range(1, 12):
        monkeypatch.setattr("router.api.json_limits._STEP_BYTES", step_bytes)
        assert check_shape(body, 3) == 8


@pytest.mark.parametrize("escape", [*(f"\\{it}" for it in '"\\/bfnrt'), "\\u005c"])
def test_a_string_may_end_in_any_escape(escape):
    body = b'{"a":["%b","[[[[","x%b"]}' % (escape.encode(), escape.encode())
    assert check_shape(body, 2) == 6


def test_utf8_is_checked_wherever_a_step_ends(monkeypatch):
    body = chat_with('"x":"é色🙂"'.encode())
    for step_bytes in range(1, 6):
        monkeypatch.setattr("router.api.json_body._ONE_STEP_BYTES", step_bytes)
        assert parse_chat(body)[1].options["x"] == "é色🙂"
        with pytest.raises(ApiError, match="not UTF-8"):
            parse_chat(body.replace("🙂".encode(), "🙂".encode()[:-1]))


def test_a_long_list_is_read_whole_and_its_errors_name_the_item():
    messages = [{"role": "user", "content": f"{n:500}"} for n in range(2500)]
    _, payload = parse_chat(json.dumps(BODY | {"messages": messages}).encode())
    assert [int(json.loads(bytes(it["content"]))) for it in payload.messages] == [*range(2500)]
    nested = {"a": [1.5, None, {"b": messages}]}
    assert parse_chat(chat_with(b'"x":%b' % json.dumps(nested).encode()))[1].options["x"] == nested
    with pytest.raises(ApiError, match=r"messages\[2500\]"):
        parse_chat(json.dumps(BODY | {"messages": [*messages, 7]}).encode())


@pytest.mark.parametrize(
    ("step", "path", "fields"),
    [
        ("router.api.chat_reply.ChatReply.parse", "/v1/chat/completions", {"x": [0] * 110_000}),
        ("router.api.responses.reply.ResponsesReply.parse", "/v1/responses", {"input": MANY}),
        ("backends.upstream.Upstream.prepare", "/v1/messages", {"messages": MANY}),
        ("backends.upstream.Upstream.prepare", "/v1/route", {"messages": MANY}),
    ],
)
async def test_others_are_served_during_the_work_on_a_huge_body(monkeypatch, step, path, fields):
    began, may_end, real = Event(), Event(), resolve_name(step)

    def slow_at_first(*args):
        if not began.is_set():
            began.set()
            assert may_end.wait(15)
        return real(*args)

    async with rig_of(healthy) as rig:
        monkeypatch.setattr(step, slow_at_first)
        huge = asyncio.create_task(rig.served.http.post(path, json=BODY | ROUTES[path] | fields))
        await eventually(began.is_set)
        assert_whole(await rig.ask(), "a")
        may_end.set()
        assert (await huge).status_code == 200


def test_what_is_inside_a_string_does_not_count():
    text = '{"a":[1,' * 1_100_000 + "9" * 500
    body = chat_with(b'"x":%b' % json.dumps(text).encode())
    assert check_shape(body, 64) == 12
    _, payload = parse_chat(body)
    assert payload.options["x"] == text


def test_the_most_prompts_may_each_be_a_list_of_token_ids():
    body = b'{"input":[%b[1]]}' % (b"[1]," * 65_535)
    assert parse_operation("embeddings", body)[1].prompts == 65_536


def test_token_ids_do_not_count(monkeypatch):
    monkeypatch.setattr("router.api.json_limits.MAX_VALUES", 1000)
    ids = b"[%b1]" % (b"1, " * 600)
    assert parse_operation("embeddings", b'{"input":[%b,%b]}' % (ids, ids))[1].prompts == 2
    with pytest.raises(ApiError, match="JSON values"):
        parse_operation("embeddings", b'{"input":[[1],%b1]}' % (b"1," * 1100))


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("delta", ["x" * 600, "語" * 200, call_delta(0, " " * 600, "c1", "clock")])
async def test_a_streamed_answer_that_is_kept_has_a_limit(path, delta):
    script = streams(chunk(delta), chunk(delta), FINISH, DONE)
    async with rig_of(script, limits={"reply_bytes": 1000}) as rig:
        reply = await rig.served.http.post(path, json=BODY | ROUTES[path] | {"stream": True})
        assert "reply_too_large" in reply.text
        assert "message_stop" not in reply.text and "response.completed" not in reply.text


async def test_a_reply_that_is_too_large_names_a_setting_only_if_one_would_help(monkeypatch):
    async with rig_of(healthy, limits={"reply_bytes": 10}) as rig:
        assert "over 10 bytes (limits.reply_bytes)" in (await rig.served.chat()).text
        monkeypatch.setattr("backends.upstream._MAX_LOOKUP_BYTES", 10)
        with pytest.raises(Broken, match=r"over 10 bytes$"):
            await rig.served.gateway.fleet.backends["a"].discovered().upstream.list_models()


async def test_a_route_that_takes_no_prompt_takes_no_large_body():
    routes = APIRouter()

    @routes.post("/echo")
    async def echo(body: dict[str, str]) -> dict[str, str]:
        return body

    async with rig_of(healthy) as rig:
        second = Gateway(rig.served.gateway.config)
        async with serving(second, [routes]) as url, client_for(url) as http:
            assert (await http.post("/admin/echo", json={"a": "b"})).json() == {"a": "b"}
            reply = await http.post("/admin/echo", json={"a": LONG})
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize("before", [0, 65_536 - 200, 65_536])
def test_a_long_number_is_found_wherever_a_step_ends(before):
    assert has_long_number(Raw(b" " * before + b"9" * 401))
    assert not has_long_number(Raw(b" " * before + b'"%b"' % (b"9" * 401)))
