"""The ledger's file: restarts, kill -9, schema versions and a disk that fails."""

import asyncio
import json
import resource
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from router.config.errors import ConfigError
from router.state import ledger_file
from tests.support.accounts import accounts_for, config_with, refusal, serve, total
from tests.support.gateway import eventually, gateway_process
from tests.support.scripted import Scripted

CAPPED = config_with({"spend_usd": {"day": 10, "month": 100}})


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchone()[0]


def stored_requests(home):
    return sql(home / "latency-router/usage.sqlite3", "SELECT total(requests) FROM usage")


@pytest.fixture
def first_release(tmp_path):
    path = tmp_path / "usage.sqlite3"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("usage-v1.sql").read_text())
    return path


def write_config(home, paid, **settings):
    backends = {"paid": paid.config("groq", max_output_tokens=100, **settings)}
    path = home / "config.yaml"
    path.write_text(json.dumps({"backends": backends, "models": {"chat": {"backends": ["paid"]}}}))
    return path


async def test_usage_and_caps_outlive_a_restart(tmp_path):
    for _ in range(2):
        async with accounts_for(CAPPED, tmp_path) as accounts:
            await serve(accounts, 4)

    async with accounts_for(CAPPED, tmp_path) as accounts:
        assert await refusal(serve(accounts, 4))
        await serve(accounts, 1)
        assert (await total(accounts), await total(accounts, "requests")) == (9, 3)


async def test_two_processes_can_write_one_file(tmp_path):
    async with accounts_for(CAPPED, tmp_path) as old, accounts_for(CAPPED, tmp_path) as new:
        await serve(old, 1)
        await serve(new, 2)

    assert sql(tmp_path / "usage.sqlite3", "SELECT sum(cost_usd) FROM usage") == 3


async def test_the_first_release_s_file_opens_and_is_migrated_once(first_release, monkeypatch):
    later = [*ledger_file.MIGRATIONS, "ALTER TABLE usage ADD COLUMN note TEXT"]
    monkeypatch.setattr(ledger_file, "MIGRATIONS", later)

    for _ in range(2):
        async with accounts_for(CAPPED, first_release.parent) as accounts:
            assert await total(accounts) == 15
            assert {cap.period: cap.spent_usd for cap in accounts.local.caps()} == {
                "day": 3,
                "month": 7,
            }
    assert sql(first_release, "PRAGMA user_version") == len(later)


async def test_a_migration_that_fails_leaves_the_file_as_it_was(first_release, monkeypatch):
    monkeypatch.setattr(
        ledger_file, "MIGRATIONS", [*ledger_file.MIGRATIONS, "DELETE FROM usage", "oops"]
    )

    with pytest.raises(ConfigError):
        async with accounts_for(CAPPED, first_release.parent):
            pass

    assert sql(first_release, "SELECT count(*) FROM usage") == 4
    assert sql(first_release, "PRAGMA user_version") == 1


@pytest.mark.parametrize("cause", ["a later release", "not a database"])
async def test_a_file_that_cannot_be_read_stops_start_up_and_is_left_alone(first_release, cause):
    if cause == "a later release":
        with closing(sqlite3.connect(first_release)) as db:
            db.execute("PRAGMA user_version = 99")
    else:
        first_release.write_bytes(b"something else" * 100)
    content = first_release.read_bytes()

    with pytest.raises(ConfigError, match=rf"usage\.sqlite3: .*{cause}"):
        async with accounts_for(CAPPED, first_release.parent):
            pass

    assert first_release.read_bytes() == content


async def test_a_directory_that_cannot_be_made_is_reported_until_it_can(tmp_path):
    (tmp_path / "state").write_text("a file is in the way")

    async with accounts_for(CAPPED, tmp_path / "state/gateway") as accounts:
        await serve(accounts, 1)
        assert accounts.store_statuses["ledger"].problem
        (tmp_path / "state").unlink()

    assert sql(tmp_path / "state/gateway/usage.sqlite3", "SELECT sum(cost_usd) FROM usage") == 1


async def test_a_locked_file_delays_no_request(tmp_path):
    async with accounts_for(CAPPED, tmp_path) as accounts:
        with closing(sqlite3.connect(tmp_path / "usage.sqlite3")) as other:
            other.execute("BEGIN EXCLUSIVE")
            for _ in range(8):
                await serve(accounts, 1)
                await asyncio.sleep(0.05)

    assert sql(tmp_path / "usage.sqlite3", "SELECT sum(cost_usd) FROM usage") == 8


async def test_after_kill_9_the_ledger_opens_and_the_cap_still_holds(tmp_path):
    async with Scripted() as paid:
        arguments = ("serve", "--config", write_config(tmp_path, paid, spend_usd={"day": 0.0007}))
        async with gateway_process(tmp_path, *arguments) as served:
            while (await served.chat()).status_code == 200:
                pass
            await eventually(lambda: stored_requests(tmp_path) == len(paid.calls))
            served.process.kill()

        async with gateway_process(tmp_path, *arguments) as served:
            assert (await served.chat()).json()["error"]["code"] == "spend_cap_reached"
            usage = (await served.http.get("/admin/usage")).json()

    assert usage["total"]["requests"] == len(paid.calls) > 5


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
async def test_a_disk_that_takes_no_more_is_reported_and_loses_nothing(tmp_path):
    async def is_up():
        return await served.metric("router_state_up", store="ledger")

    async def is_down():
        return not await is_up()

    async with Scripted() as paid:
        config = write_config(tmp_path, paid)
        async with gateway_process(tmp_path, "serve", "--config", config) as served:
            pid = served.process.pid
            usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, usual[1]))
            await served.chat()
            await eventually(is_down)

            assert (await served.chat()).status_code == 200
            assert (await served.http.get("/admin/usage")).json()["total"]["requests"] == 2
            assert (await served.http.get("/admin/state")).json()["stores"]["ledger"]["problem"]
            assert stored_requests(tmp_path) == 0

            resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
            await eventually(is_up)
            await eventually(lambda: stored_requests(tmp_path) == 2)

    assert sum("usage.sqlite3 fails" in line for line in served.output) == 1
