"""Reading a config file, and checking it against the machine that is to run it."""

import ipaddress
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from router.config.document import Document, KeyPath
from router.config.errors import ConfigError, needs_extra
from router.config.key_files import read_key_files, with_key_files
from router.config.keys import shared_keys
from router.config.network import network_problems
from router.config.paths import anchor_paths
from router.config.schema import Config


def load_config(
    path: Path, server: Mapping[str, Any] | None = None, *, key_files: bool = True
) -> Config:
    """`server` holds the flags that override that section.

    A reload passes `key_files=False` and reads them itself, so that a bad one rejects no config.
    """
    document = Document(str(path), Config)
    values = document.read(path)
    if server and isinstance(values.setdefault("server", {}), dict):
        values["server"].update(server)
    # A config that is piped in has no folder.
    anchor_paths(values, path.parent if path.is_file() else Path())
    return validate(values, document, key_files=key_files)


def validate(
    values: Mapping[str, Any], source: str | Document[Config], *, key_files: bool = True
) -> Config:
    document = Document(source, Config) if isinstance(source, str) else source
    config = document.validate(values)
    files = read_key_files(config) if key_files else {}
    config = with_key_files(config, files, last_good=config)
    problems = _unmet_needs(config) + network_problems(config)
    problems += [
        (("keys", name, "key_file"), it.problem) for name, it in files.items() if it.problem
    ]
    problems += [(("keys", name), problem) for name, problem in shared_keys(config.keys).items()]
    if problems:
        raise document.error(*problems)
    validate_exposure(config, config.server.host, document.name)
    return config


def validate_exposure(config: Config, host: str, source: str) -> None:
    if not (config.keys or config.server.allow_no_keys or _is_loopback(host)):
        raise ConfigError(
            f"{source}: server.host: listening beyond loopback with no keys lets anyone spend your "
            "money; add keys, or opt in with server.allow_no_keys: true or --allow-no-keys"
        )


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _unmet_needs(config: Config) -> list[tuple[KeyPath, str]]:
    """Find what a valid config needs and this machine lacks."""
    problems: list[tuple[KeyPath, str]] = []
    for name, backend in config.backends.items():
        if backend.auth and not (find_spec("google") and find_spec("google.auth")):
            problems.append((("backends", name, "auth"), needs_extra("google")))
        if backend.launch and not shutil.which(backend.launch.program()[0]):
            problem = (
                f"{backend.launch.command[0]} was not found; for vLLM, it {needs_extra('vllm')}"
            )
            problems.append((("backends", name, "launch"), problem))
    return problems
