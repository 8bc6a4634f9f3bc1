"""Serving the app with uvicorn, in one process: the policy must see every request."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from math import ceil

import uvicorn
from fastapi import APIRouter

from router.api.app import create_app
from router.api.uvicorn_internals import SHUTDOWN_ERROR_S, EmbeddedServer, protocol_for
from router.config.errors import ConfigError
from router.gateway import Gateway

# Wildcard hosts, each with the loopback address at which a client can reach it.
EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_BACKLOG = 8192
# Longer than a load balancer's idle timeout, so that the balancer closes an idle connection first.
_KEEP_ALIVE_S = 620


@asynccontextmanager
async def serving(
    gateway: Gateway, extra_admin_routes: Sequence[APIRouter] = ()
) -> AsyncIterator[str]:
    """Start the gateway and yield its URL. On exit, requests in flight get a shutdown error."""
    with _bind(gateway) as listener:
        server = EmbeddedServer(
            uvicorn.Config(
                create_app(gateway, extra_admin_routes),
                http=protocol_for(gateway),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                workers=1,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_S,
                # Leaves time for the requests of dropped callers to reach the ledger.
                timeout_graceful_shutdown=ceil(SHUTDOWN_ERROR_S) + 1,
            )
        )
        try:
            await gateway.start()
            listener.listen(_BACKLOG)
            task = asyncio.create_task(server.serve([listener]))
            try:
                yield url_of(*listener.getsockname()[:2])
            finally:
                gateway.cut_off()
                server.should_exit = True
                await task
        finally:
            await gateway.close()


def url_of(host: str, port: int) -> str:
    host = EVERY_ADDRESS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind(gateway: Gateway) -> socket.socket:
    """Called before anything else starts, so that a port in use is reported at once."""
    host, port = gateway.config.server.host, gateway.config.server.port
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel drops a caller that reads nothing for this long, which frees its upstream.
        stall_ms = min(int(1000 * gateway.config.limits.reader_stall_s), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_ms)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener
