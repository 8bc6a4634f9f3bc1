"""The `latency-router` command, with a gauge of its asyncio tasks added to /metrics."""

import asyncio

from prometheus_client.core import GaugeMetricFamily

from router.cli import main
from router.gateway import Gateway


class Tasks:
    def collect(self):
        yield GaugeMetricFamily("asyncio_tasks", "Tasks alive.", len(asyncio.all_tasks()))


async def start_with_gauge(gateway, start=Gateway.start):
    gateway.telemetry._registry.register(Tasks())
    await start(gateway)


if __name__ == "__main__":
    Gateway.start = start_with_gauge
    main()
