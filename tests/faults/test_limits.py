"""Each limit is above what users bring, and what passes one is refused before it does harm."""

import asyncio
import gc
import json
import socket
from collections import Counter

import psutil
import pytest

from tests.faults.rig import (
    FINISH,
    assert_refused,
    assert_whole,
    chat_bytes,
    fails,
    healthy,
    logged_errors,
    rig_of,
    saying,
    silent,
)
from tests.support.caller import Caller, request_bytes
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import DONE, Scripted, chunk

MIB = 1 << 20


async def test_a_twenty_megabyte_image_gets_through():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 27 * MIB}}
    async with rig_of(healthy) as rig:
        assert_whole(await rig.ask(messages=saying([image])), "a")
        assert rig.a.calls[0].body["messages"] == saying([image])


async def test_a_body_that_is_too_large_is_refused_before_it_has_been_sent():
    declared = request_bytes(b"", {"content-length": 2001})
    chunked = {"content-length": None, "transfer-encoding": "chunked"}
    undeclared = request_bytes(b"%x\r\n%b\r\n" % (2001, b" " * 2001), chunked)
    async with rig_of(healthy, limits={"body_bytes": 2000}) as rig:
        for request in (declared, undeclared):
            answer = await rig.send(request)
            assert_refused(answer, 413, "request_too_large")
            assert "limits.body_bytes" in answer.error["message"]


@pytest.mark.parametrize("chunked", [False, True], ids=["declared", "chunked"])
async def test_a_body_past_the_total_is_refused_until_there_is_room(chunked):
    def padded(size):
        body = b'{"model":"chat","messages":[{"role":"user","content":"Hi"}]}'.ljust(size)
        if not chunked:
            return request_bytes(body)
        headers = {"content-length": None, "transfer-encoding": "chunked"}
        return request_bytes(b"%x\r\n%b\r\n0\r\n\r\n" % (size, body), headers)

    async with rig_of(silent, limits={"total_body_bytes": 6000}) as rig:
        first = await rig.connect()
        first.send(padded(3000))
        await eventually(lambda: rig.a.calls)
        rig.a.script = healthy
        answer = await rig.send(padded(3500)[:-100])
        assert_refused(answer, 503, "overloaded")
        assert "limits.total_body_bytes" in answer.error["message"]
        assert answer.headers["retry-after"] == "1"
        assert_whole(await rig.send(padded(2000)), "a")

        first.hang_up()
        await rig.idle()
        # Alone, even one that is over the total is served.
        assert_whole(await rig.send(padded(8000)), "a")


async def test_a_body_of_many_values_takes_more_room_than_text_of_its_size():
    async with rig_of(silent, limits={"total_body_bytes": 50_000}) as rig:
        await rig.begin()
        await eventually(lambda: rig.a.calls)
        rig.a.script = healthy
        for value in ([], {}, "a"):
            assert_refused(await rig.ask(x=[value] * 2000), 503, "overloaded")
        assert_whole(await rig.ask(messages=saying('[], {}, "a", ' * 1000)), "a")


async def test_a_body_gives_its_room_back_however_its_request_ends():
    async with rig_of(fails(400), limits={"body_bytes": 2000}) as rig:
        gateway = rig.served.gateway
        leaving = await rig.connect()
        leaving.send(request_bytes(b" " * 1500)[:-500])
        await eventually(lambda: gateway.held_body_bytes == 1000)
        leaving.hang_up()
        chunks = b"3e8\r\n%b\r\n" % (b" " * 1000) * 3
        requests = [
            request_bytes(chunks, {"content-length": None, "transfer-encoding": "chunked"}),
            request_bytes(b"not JSON"),
            chat_bytes(model="unknown"),
            chat_bytes(),
        ]
        assert [(await rig.send(it)).status for it in requests] == [413, 400, 404, 400]
        assert (await rig.served.route()).status_code == 200
        await rig.idle()
        assert gateway.held_body_bytes == 0


async def test_json_that_is_too_deep_or_too_many_is_refused():
    def with_field(value):
        body = b'{"model":"chat","messages":[{"role":"user","content":"[[["}],"x":%b}' % value
        return rig.send(request_bytes(body))

    async with rig_of(healthy) as rig:
        assert_whole(await with_field(b"[" * 63 + b"]" * 63), "a")
        for depth in (64, 100_000):
            assert_refused(await with_field(b"[" * depth + b"]" * depth), 400, "json_too_deep")
        assert_refused(await with_field(b"[%b{}]" % (b"{}," * 10**6)), 413, "request_too_large")


@pytest.mark.parametrize("slip", [rb"match \d", b"C:\\", b'a 5" disk'])
async def test_a_badly_escaped_string_is_not_taken_for_nesting(slip):
    messages = [{"role": "user", "content": text} for text in ["SLIP", *["in [0, 1)"] * 70]]
    body = json.dumps({"model": "chat", "messages": messages}).encode().replace(b"SLIP", slip)
    async with rig_of(healthy) as rig:
        assert_refused(await rig.send(request_bytes(body)), 400, "invalid_json")


async def test_one_request_too_many_is_refused_and_the_probes_still_answer():
    async with rig_of(silent, limits={"in_flight": 2}) as rig:
        first, _ = await rig.begin(), await rig.begin()
        await eventually(lambda: len(rig.a.calls) == 2)
        answer = await rig.ask()
        assert_refused(answer, 503, "overloaded")
        assert answer.headers["retry-after"] == "1"
        assert (await rig.served.http.get("/health")).status_code == 200

        first.hang_up()
        await eventually(lambda: rig.a.calls[0].hung_up or rig.a.calls[1].hung_up)
        rig.a.script = healthy
        assert_whole(await rig.ask(), "a")


async def test_an_upload_that_stalls_anywhere_loses_its_connection():
    async def stalled(data):
        caller = await rig.connect()
        caller.send(data)
        answer = await caller.read()
        await caller.closed()
        return answer

    async with rig_of(healthy, limits={"upload_s": 0.1}) as rig:
        refused_early = chat_bytes({"content-encoding": "br"})[:-5]
        parts = (b"", chat_bytes()[:40], chat_bytes()[:-5], refused_early)
        nothing, in_headers, in_body, refused = await asyncio.gather(*map(stalled, parts))
        assert nothing.status == 0
        assert_refused(in_headers, 408, "upload_timeout")
        assert_refused(in_body, 408, "upload_timeout")
        assert_refused(refused, 415, "unsupported_encoding")


async def test_the_upload_limit_cuts_neither_a_long_answer_nor_an_idle_connection():
    async def slow(call):
        await asyncio.sleep(0.8)
        await call.answer()

    async with rig_of(slow, limits={"upload_s": 0.5}) as rig:
        caller = await rig.begin()
        assert_whole(await caller.read(), "a")
        await asyncio.sleep(0.8)
        rig.a.script = healthy
        caller.send(chat_bytes())
        assert_whole(await caller.read(), "a")


async def test_headers_that_never_end_are_refused():
    async with rig_of(healthy) as rig:
        caller = await rig.connect()
        caller.send(b"POST /v1/chat/completions HTTP/1.1\r\nx-endless: ")
        reading = asyncio.create_task(caller.read())
        while not reading.done():
            caller.writer.write(b"x" * 40_000)
            await asyncio.wait([reading], timeout=0.1)
        assert_refused(reading.result(), 431, "headers_too_large")


async def test_headers_that_are_too_large_are_refused_though_they_come_at_once():
    async with rig_of(healthy) as rig:
        assert_whole(await rig.ask({"cookie": "x" * 60_000}), "a")
        assert_refused(await rig.ask({"cookie": "x" * 66_000}), 431, "headers_too_large")


async def test_a_connection_cannot_queue_requests_without_end():
    async with rig_of(silent) as rig:
        assert (await rig.send(chat_bytes() * 300)).status == 0


async def test_what_is_not_http_gets_an_error_in_openais_shape():
    async with rig_of(healthy) as rig:
        assert_refused(await rig.send(b"\x16\x03\x01\x02\x00"), 400, "invalid_http")


async def test_an_offer_of_http_2_is_declined_and_the_request_served():
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEA"}
    async with rig_of(healthy) as rig:
        caller = await rig.connect()
        for _ in range(2):
            caller.send(chat_bytes(offer))
            assert_whole(await caller.read(), "a")


class Firehose:
    """An upstream that sends as fast as it is read, until told to finish."""

    PIECE = "x" * 2**16

    def __init__(self):
        self.pieces = 0
        self.finish = False

    async def __call__(self, call):
        await call.start()
        while not self.finish:
            await call.send(chunk(self.PIECE))
            self.pieces += 1
            await asyncio.sleep(0)
        await call.send(FINISH, DONE)
        await call.end()

    async def stalled(self):
        before = -1
        while self.pieces != before or not before:
            before = self.pieces
            assert before * len(self.PIECE) < 64 * MIB, "more than the kernel's buffers hold"
            await asyncio.sleep(0.2)


async def test_a_slow_reader_slows_its_upstream_and_is_not_held_against_it():
    firehose = Firehose()
    async with rig_of(firehose, timeouts={"idle_s": 1}) as rig:
        caller = await rig.connect(receive_buffer_bytes=2**16)
        caller.send(chat_bytes())
        await firehose.stalled()
        await asyncio.sleep(1)
        firehose.finish = True
        answer = await caller.read()
        assert (answer.error, len(answer.text)) == (None, firehose.pieces * len(Firehose.PIECE))
        assert rig.metric("time_to_first_token_seconds_count") == 1
        assert rig.metric("time_per_output_token_seconds_count") == 0


async def test_a_slow_reader_does_not_change_what_is_predicted_of_its_backend():
    async def predicted_pace_ms():
        [candidate] = (await rig.served.route(stream=True, max_tokens=100)).json()["candidates"]
        return candidate["predicted_latency_ms"] - candidate["predicted_ttft_ms"]

    firehose = Firehose()
    async with rig_of(firehose) as rig:
        before_ms = await predicted_pace_ms()
        caller = await rig.connect(receive_buffer_bytes=2**16)
        caller.send(chat_bytes())
        await firehose.stalled()
        await asyncio.sleep(1)
        firehose.finish = True
        await caller.read()
        assert await predicted_pace_ms() <= 1.05 * before_ms


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
async def test_a_reader_that_never_reads_is_dropped_and_frees_its_upstream():
    async with rig_of(Firehose(), limits={"reader_stall_s": 0.3}) as rig:
        caller = await rig.connect(receive_buffer_bytes=2**16)
        caller.send(chat_bytes())
        await eventually(lambda: rig.a.calls and rig.a.calls[0].hung_up)
        await rig.idle()
        assert rig.metric("requests_total", result="cancelled") == 1


async def test_a_reader_that_never_reads_does_not_keep_the_gateway_from_stopping():
    async with Scripted(firehose := Firehose()) as a:
        with logged_errors() as errors:
            async with gateway_for({"a": a.config()}) as served:
                caller = await Caller.connect(served.url, receive_buffer_bytes=2**16)
                caller.send(chat_bytes())
                await firehose.stalled()
        caller.hang_up()
        assert (served.gateway.in_flight, errors) == (0, [])


async def test_objects_tasks_and_descriptors_do_not_grow_with_requests_served():
    async def by_prompt(call):
        scripts = {"ok": healthy, "bad": fails(400), "left": silent}
        await scripts[call.body["messages"][0]["content"]](call)

    async def held_after(rounds):
        for _ in range(rounds):
            leaving = await rig.begin(messages=saying("left"))
            await asyncio.gather(*(rig.ask(messages=saying(t)) for t in ["bad"] + ["ok"] * 8))
            leaving.hang_up()
        await rig.idle()
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        ours = [k for k in kinds if str(k.__module__).startswith(("router.", "backends."))]
        return sum(kinds[k] for k in ours), len(asyncio.all_tasks()), psutil.Process().num_fds()

    async with rig_of(by_prompt, telemetry={"recent_requests": 10}) as rig:
        early, late = await held_after(5), await held_after(50)
        assert max(b - a for a, b in zip(early, late, strict=True)) < 40, (early, late)
