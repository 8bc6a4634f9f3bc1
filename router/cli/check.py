"""`latency-router check`"""

from pathlib import Path

import typer

from router.cli.findings import show
from router.cli.options import ConfigFile, run


def check(config: ConfigFile = None) -> None:
    """Validate the config, then try each backend with one very short request."""
    if not run(_check(config)):
        raise typer.Exit(1)


async def _check(path: Path | None) -> bool:
    from router.cli.check_keys import check_keys
    from router.cli.check_network import check_network
    from router.cli.check_store import check_store
    from router.cli.preflight import check_backends
    from router.config.environment import config_from_environment
    from router.config.load import load_config

    config = load_config(path) if path else await config_from_environment({})
    typer.echo(f"{path or 'The environment'} is a valid config.")
    checks = (check_keys, check_store, check_network, check_backends)
    return all([show(await check(config)) for check in checks])
