"""Key files that change under a running gateway."""

import asyncio
import json
import logging
import threading
from contextlib import asynccontextmanager

import pytest

from router.api.server import serving
from router.cli import reload
from router.config.key_files import read_key_files
from router.config.load import load_config
from router.gateway import Gateway
from tests.support.gateway import Served, client_for, eventually, gateway_process
from tests.support.scripted import Scripted

A, B, C, D = (f"secret-{letter}-0123456789" for letter in "abcd")
TWO_FILES = {"web": {"key_file": "web"}, "ops": {"key_file": "ops"}}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch, caplog):
    monkeypatch.setattr(reload, "_POLL_S", 0.005)
    caplog.set_level(logging.INFO, "router")


def write_config(folder, upstream, keys):
    config = {"server": {"port": 0}, "backends": {"gpu": upstream.config()}, "keys": keys}
    (folder / "router.yaml").write_text(json.dumps(config))
    return folder / "router.yaml"


@asynccontextmanager
async def following(folder, keys):
    async with Scripted() as upstream:
        path = write_config(folder, upstream, keys)
        reloader, gateway = reload.Reloader(path, {}), Gateway(load_config(path))
        async with serving(gateway) as url, client_for(url) as http:
            task = reloader.follow(gateway, asyncio.Event())
            try:
                yield Served(url, http, gateway), upstream
            finally:
                task.cancel()


async def working(served):
    async def works(key):
        return (await served.http.get("/v1/models", headers={"x-api-key": key})).is_success

    return {key for key in (A, B, C, D) if await works(key)}


async def until_working(served, *keys):
    async def they_do():
        return await working(served) == set(keys)

    await eventually(they_do)


def last_reload_ok(served):
    return served.metric("router_config_last_reload_successful")


async def test_serve_follows_a_kubernetes_secret_and_warns_of_expiry(tmp_path):
    def project(version, text):
        """As the kubelet does: a new folder, then one rename of the link to it."""
        (tmp_path / version).mkdir()
        (tmp_path / version / "web").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    project("..1", A)
    (tmp_path / "web").symlink_to("..data/web")
    keys = {"web": {"key_file": "web"}, "old": {"key": D, "expires": "2020-01-31"}}
    async with Scripted() as upstream:
        path = write_config(tmp_path, upstream, keys)
        async with gateway_process(tmp_path, "serve", "--config", path) as served:
            assert await working(served) == {A}
            project("..2", f"{B}\n{C}\n")
            await until_working(served, B, C)
    log = "".join(served.output)
    assert log.count("Reloaded") == 1
    assert "keys.old: expired at 2020-01-31T23:59:59Z" in log
    assert "secret-" not in log


@pytest.mark.parametrize(
    ("text", "why"), [(None, "cannot be read"), ("", "has no key"), (C[:9], "line 1 is too short")]
)
async def test_a_bad_file_keeps_its_keys_and_holds_up_no_other(tmp_path, caplog, text, why):
    web, ops = tmp_path / "web", tmp_path / "ops"
    web.write_text(A)
    ops.write_text(B)
    async with following(tmp_path, TWO_FILES) as (served, _):
        web.unlink() if text is None else web.write_text(text)
        await eventually(lambda: f"keys.web.key_file: {why}" in caplog.text)
        assert "Its last good keys stay in use" in caplog.text
        ops.write_text(D)
        await until_working(served, A, D)
        assert await last_reload_ok(served) == 0
        web.write_text(C)
        await until_working(served, C, D)
        assert await last_reload_ok(served) == 1
    assert "secret-" not in caplog.text


async def test_a_file_cannot_take_another_names_key(tmp_path, caplog):
    (tmp_path / "web").write_text(A)
    (tmp_path / "ops").write_text(B)
    async with following(tmp_path, TWO_FILES) as (served, _):
        (tmp_path / "web").write_text(f"{B}\n{C}")
        await eventually(lambda: "keys.ops: has the same key as keys.web" in caplog.text)
        assert await working(served) == {A, B}
        (tmp_path / "ops").write_text(D)
        await until_working(served, B, C, D)


async def test_a_slow_key_file_holds_up_no_request(tmp_path, monkeypatch):
    reading, answered, waits = threading.Event(), threading.Event(), []

    def read_slowly(config):
        reading.set()
        waits.append(answered.wait(15))
        return read_key_files(config)

    (tmp_path / "web").write_text(A)
    monkeypatch.setattr(reload, "read_key_files", read_slowly)
    async with following(tmp_path, {"web": {"key_file": "web"}}) as (served, _):
        await eventually(reading.is_set)
        assert await working(served) == {A}
        answered.set()
        (tmp_path / "web").write_text(B)
        await until_working(served, B)
    assert all(waits)


async def test_keys_rotate_while_the_config_file_is_bad(tmp_path, caplog):
    (tmp_path / "web").write_text(A)
    async with following(tmp_path, {"web": {"key_file": "web"}}) as (served, _):
        (tmp_path / "router.yaml").write_text("backends: {")
        await eventually(lambda: "last good config" in caplog.text)
        (tmp_path / "web").write_text(B)
        await until_working(served, B)
        assert await last_reload_ok(served) == 0


async def test_a_config_that_comes_before_its_key_file_lets_nobody_in_until_it_does(tmp_path):
    async with following(tmp_path, {"old": {"key": A}}) as (served, upstream):
        write_config(tmp_path, upstream, {"web": {"key_file": "web"}})
        await until_working(served)
        assert (await served.http.get("/v1/models")).status_code == 401
        (tmp_path / "web").write_text(B)
        await until_working(served, B)
