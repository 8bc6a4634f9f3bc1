"""Reloading the config on SIGHUP, or when it or a key file changes. A bad file changes nothing."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from backends.tasks import keep_running
from router.cli.check_keys import key_warnings
from router.config.errors import ConfigError
from router.config.key_files import KeyFile, read_key_files, with_key_files
from router.config.keys import shared_keys
from router.config.load import load_config, validate_exposure
from router.config.schema import Config
from router.gateway import Gateway

log = logging.getLogger(__name__)

_POLL_S = 0.5
_NEED_RESTART = (
    "server.host",
    "server.port",
    "server.cors_origins",
    "limits.reader_stall_s",
    "state.url",
    "state.prefix",
    "state.timeout_s",
    "state.load_interval_s",
)


class Reloader:
    """Create it before the file is first loaded, so that no change is missed."""

    def __init__(self, path: Path, flags: dict[str, Any]) -> None:
        self._path = path
        self._flags = flags
        self._loaded = self._read()
        self._is_valid = True

    def follow(self, gateway: Gateway, asked: asyncio.Event) -> asyncio.Task[None]:
        # The last valid config. Its key files are followed even while the file is bad.
        self._config = config = gateway.config
        self._key_files = {
            name: KeyFile(key.hashes) for name, key in config.keys.items() if key.key_file
        }
        return keep_running("reloads the config", partial(self._watch, gateway, asked, config))

    async def _watch(self, gateway: Gateway, asked: asyncio.Event, started_with: Config) -> None:
        previous, previous_key_files = self._loaded, self._key_files
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(asked.wait(), _POLL_S)
            # Compare contents, since Kubernetes swaps a symlink. Wait until they stop changing:
            # a half-written file can be a valid config with no keys.
            content, key_files = self._read(), await self._read_key_files()
            if asked.is_set() or content == previous != self._loaded:
                asked.clear()
                self._loaded = content
                await self._reload(gateway, started_with)
            elif key_files == previous_key_files != self._key_files:
                await self._apply(gateway, key_files, "the key files")
            previous, previous_key_files = content, key_files

    async def _reload(self, gateway: Gateway, started_with: Config) -> None:
        try:
            config = await asyncio.to_thread(load_config, self._path, self._flags, key_files=False)
            validate_exposure(config, started_with.server.host, str(self._path))
        except Exception as error:
            # Only a ConfigError is safe to log: other errors may quote the file's API keys.
            why = error if isinstance(error, ConfigError) else f"{self._path}: cannot be loaded."
            self._is_valid = False
            _reject(gateway, str(why))
            return
        self._config, self._is_valid = config, True
        await self._apply(gateway, await self._read_key_files(), str(self._path))
        for key in _NEED_RESTART:
            if attrgetter(key)(config) != attrgetter(key)(started_with):
                log.warning("The change to %s takes effect only after a restart.", key)
        for warning in await asyncio.to_thread(key_warnings, config):
            log.warning("%s", warning)

    async def _apply(self, gateway: Gateway, key_files: dict[str, KeyFile], changed: str) -> None:
        """One team's bad key file must not hold up another's rotation, or a new config."""
        self._key_files = key_files
        config = with_key_files(self._config, key_files, last_good=gateway.config)
        problems = {name: file.problem for name, file in key_files.items() if file.problem}
        for name, problem in problems.items():
            kept = (
                "Its last good keys stay in use" if config.keys[name].hashes else "It has no keys"
            )
            log.error("keys.%s.key_file: %s. %s.", name, problem, kept)
        if shared := await asyncio.to_thread(shared_keys, config.keys):
            _reject(gateway, "\n".join(f"keys.{name}: {why}" for name, why in shared.items()))
            return
        try:
            gateway.reload(config)
        except Exception:
            gateway.telemetry.config_reloaded(ok=False)
            raise
        gateway.telemetry.config_reloaded(ok=self._is_valid and not problems)
        log.info("Reloaded %s.", changed)

    async def _read_key_files(self) -> dict[str, KeyFile]:
        # There can be thousands, or one on a slow volume, and streams must not wait for them.
        return await asyncio.to_thread(read_key_files, self._config)

    def _read(self) -> bytes | None:
        try:
            # Skip a pipe: it can be read only once, and the loader needs that read.
            return self._path.read_bytes() if self._path.is_file() else None
        except OSError:
            return None


def _reject(gateway: Gateway, why: str) -> None:
    log.error("The last good config stays in use. %s", why)
    gateway.telemetry.config_reloaded(ok=False)
