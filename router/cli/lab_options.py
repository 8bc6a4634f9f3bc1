"""The options that the lab's commands share, so that they mean the same in each."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from router.lab.errors import LabError

SERVER = "Server"
TRAFFIC = "Traffic"
OUTPUT = "Output"
FLEET = "Your own fleet"


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a number above 0")
    return value


def not_negative(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("must be a number, 0 or above")
    return value


def token_count(value: int | None) -> int | None:
    if value is not None and not 1 <= value <= 10_000_000:
        raise typer.BadParameter("must be from 1 to 10,000,000")
    return value


def conversation_rate(value: float | None) -> float | None:
    if value is not None and not 0.001 <= value <= 1000:
        raise typer.BadParameter("must be from 0.001 to 1,000")
    return value


Model = Annotated[
    str | None,
    typer.Option("--model", help="By default the server's only model.", rich_help_panel=SERVER),
]
ApiKey = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        envvar="LOADTEST_API_KEY",
        help="Sent as a bearer token.",
        rich_help_panel=SERVER,
    ),
]
Headers = Annotated[
    list[str] | None,
    typer.Option(
        "--header", metavar="'NAME: VALUE'", help="Send this header too.", rich_help_panel=SERVER
    ),
]
Body = Annotated[
    str,
    typer.Option(
        "--body",
        metavar="JSON",
        help="Fields to add to each request.",
        show_default=False,
        rich_help_panel=SERVER,
    ),
]
Trace = Annotated[
    Path | None,
    typer.Option(
        "--trace",
        metavar="FILE",
        help="An Azure, Mooncake, BurstGPT or WEKA trace, CSV, JSON Lines, "
        "or the log of the gateway or of LiteLLM.",
        rich_help_panel=TRAFFIC,
    ),
]
TraceHints = Annotated[
    list[str] | None,
    typer.Option(
        "--trace-hint",
        metavar="KEY=VALUE",
        help="Settle what a trace leaves unclear: unit=ms, dates=dmy, input=COLUMN.",
        rich_help_panel=TRAFFIC,
    ),
]
Conversations = Annotated[
    float | None,
    typer.Option(
        "--conversations",
        metavar="RATE",
        help="Start this many agents' conversations a second: a WEKA trace's, or generated ones.",
        callback=conversation_rate,
        rich_help_panel=TRAFFIC,
    ),
]
Speed = Annotated[
    float,
    typer.Option(
        "--speed",
        help="Play the traffic this many times faster.",
        callback=positive,
        rich_help_panel=TRAFFIC,
    ),
]
First = Annotated[
    int | None,
    typer.Option(
        "--first", callback=positive, help="Use only the first N requests.", rich_help_panel=TRAFFIC
    ),
]
Budgets = Annotated[
    str | None,
    typer.Option(
        "--budgets",
        metavar="MIX",
        help="Budgets and their weights, such as voice=1,ttft_ms:800=4. "
        "By default the trace's own, else the reference mix.",
        rich_help_panel=TRAFFIC,
    ),
]
PromptAllowance = Annotated[
    float,
    typer.Option(
        "--prompt-allowance-ms",
        help="Add this to first-token and whole-answer budgets for each 1,000 prompt tokens.",
        callback=not_negative,
        rich_help_panel=TRAFFIC,
    ),
]
Seed = Annotated[
    int, typer.Option("--seed", help="Seed of everything drawn at random.", rich_help_panel=TRAFFIC)
]
Replicas = Annotated[
    list[str] | None,
    typer.Option(
        "--replicas",
        metavar="BACKEND=N",
        help="How many replicas a backend of --config has. By default one for each URL.",
        rich_help_panel=FLEET,
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print JSON in place of tables.", rich_help_panel=OUTPUT)
]
Out = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="REPORT.html", help="Also write it as a page.", rich_help_panel=OUTPUT
    ),
]


@contextmanager
def lab_errors() -> Iterator[None]:
    """Turn bad input into its message and exit code 2."""
    try:
        yield
    except LabError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
