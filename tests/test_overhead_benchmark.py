"""The benchmark's parts still fit the gateway. Its figures are not checked here."""

from benchmarks.overhead.client import Client
from benchmarks.overhead.gateways import started
from benchmarks.size import bodies


async def test_whole_and_streamed_answers_pass_through():
    async with started("direct") as upstream, started("latency-router", upstream.url) as gateway:
        with Client(gateway.url, tokens=8) as whole, Client(gateway.url, 8, gap_ms=1) as streams:
            await whole.whole()
            await streams.stream()
        assert len(streams.token_delay_s) == 8
        assert gateway.cpu_s() > 0


async def test_the_agents_turn_is_400_kb_and_is_answered_in_each_api():
    async with started("direct") as upstream, started("latency-router", upstream.url) as gateway:
        for path, turn, _ in bodies.APIS.values():
            body = bodies.encoded(turn())
            assert 380_000 < len(body) < 420_000
            await bodies._answered(gateway, path, body)
