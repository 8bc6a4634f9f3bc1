"""Options and error handling that the serving commands share."""

import asyncio
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

T = TypeVar("T")

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        help="A YAML config. With none, VLLM_URL, TPU_URL, GROQ_API_KEY and GROQ_MODEL are read.",
    ),
]
Host = Annotated[str | None, typer.Option(help="Address to listen on (default 127.0.0.1).")]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="Port (default 8080).")]
AllowNoKeys = Annotated[
    bool, typer.Option("--allow-no-keys", help="Listen beyond loopback though no keys are set.")
]


def server_flags(host: str | None, port: int | None, allow_no_keys: bool) -> dict[str, Any]:
    flags = {"host": host, "port": port, "allow_no_keys": allow_no_keys or None}
    return {name: value for name, value in flags.items() if value is not None}


def run(command: Coroutine[Any, Any, T]) -> T:
    """Run a command's work. A config mistake is printed, and exits with status 2."""
    from router.config.errors import ConfigError

    try:
        if sys.platform == "win32":
            return asyncio.run(command)
        import uvloop

        return uvloop.run(command)
    except ConfigError as error:
        typer.echo(error, err=True)
        raise typer.Exit(2) from None
