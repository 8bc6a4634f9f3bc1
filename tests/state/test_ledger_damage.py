"""A damaged ledger stops start-up. A first start, however it ends, leaves no damage."""

import asyncio
import errno
import os
import sqlite3
import sys
from contextlib import closing

import pytest

from router.config.errors import ConfigError
from router.state import ledger_file
from router.state.usage import Row, Totals, UsageLabels
from tests.support.accounts import (
    accounts_for,
    config_with,
    refusal,
    request_for,
    serve,
    spent,
    total,
)
from tests.support.gateway import eventually

pytestmark = pytest.mark.usefixtures("quick_recovery")

CAPPED = config_with({"spend_usd": {"day": 10}})
PAGE = 4096


@pytest.fixture
def path(tmp_path):
    """A ledger of several pages, with $3 spent today and a long past."""
    days = [f"{year}-01-15" for year in range(1800, 2030)] + ["2030-01-15"]
    rows = [
        Row("writer", UsageLabels(day, "web", "chat", "paid"), Totals(1, 10, 0, 3, 3.0))
        for day in days
    ]
    ledger_file.write(file := tmp_path / "usage.sqlite3", rows)
    assert file.stat().st_size >= 4 * PAGE
    return file


async def assert_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=f"ledger {path}: "):
        async with accounts_for(CAPPED, path.parent):
            pass
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


async def test_a_file_cut_anywhere_stops_start_up_and_is_left_alone(path):
    whole = path.read_bytes()
    page_ends = [end + step for end in range(PAGE, len(whole), PAGE) for step in (-1, 0, 1)]
    for size in (0, 1, 99, 100, 5000, *page_ends, *range(512, len(whole), 512), len(whole) - 1):
        await assert_refused(path, whole[:size])


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
async def test_so_does_an_overwritten_page_even_of_the_distant_past(path, filler):
    whole = path.read_bytes()
    for end in range(PAGE, len(whole) + 1, PAGE):
        for size in (PAGE, 200):
            await assert_refused(path, whole[: end - size] + filler * size + whole[end:])


@pytest.mark.parametrize(
    "change",
    [
        "PRAGMA user_version = 0",
        "DROP TABLE usage",
        "UPDATE usage SET cost_usd = 'three' WHERE day = '2030-01-15'",
        "UPDATE usage SET owned_usd = 'three' WHERE day = '2030-01-15'",
        "UPDATE usage SET day = '2030-01-1?' WHERE day = '2030-01-15'",
    ],
)
async def test_so_does_a_database_that_is_no_ledger(path, change):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(change)

    await assert_refused(path, path.read_bytes())


@pytest.mark.parametrize("size", [0, 5000])
async def test_a_file_cut_while_serving_is_reported_and_not_started_anew(path, size):
    async with accounts_for(CAPPED, path.parent) as accounts:
        os.truncate(path, size)
        await serve(accounts, 7)
        await eventually(lambda: accounts.store_statuses["ledger"].problem)

        assert (await refusal(serve(accounts, 1))).code == "spend_cap_reached"
        assert (await refusal(total(accounts))).code == "state_unavailable"
    assert path.stat().st_size == size


async def test_a_file_removed_while_serving_gets_this_process_s_usage_again(tmp_path):
    path = tmp_path / "usage.sqlite3"
    async with accounts_for(CAPPED, tmp_path) as accounts:
        await serve(accounts, 1, request_for(model="other"))
        await eventually(lambda: ledger_file.read(path, "0", "9"))
        path.unlink()
        await serve(accounts, 2)
        await eventually(lambda: len(ledger_file.read(path, "0", "9")) == 2)

    assert sum(row.totals.cost_usd for row in ledger_file.read(path, "0", "9")) == 3


# Forks once for each call that a first write makes into SQLite or the file system, and kills the
# child at that call.
CRASH_AT_EVERY_STEP = """
import itertools, os, sys
from pathlib import Path
from router.state import ledger_file

def crash(frame, event, function):
    global steps_left
    if event == "c_call" and function.__name__ in ("connect", "execute", "close", "link", "unlink"):
        steps_left -= 1
        if steps_left < 0:
            os._exit(1)

for steps_left in itertools.count():
    if not os.fork():
        path = Path(sys.argv[1], str(steps_left), "usage.sqlite3")
        sys.setprofile(crash)
        ledger_file.write(path, [])
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


async def test_a_crash_at_any_step_of_a_first_start_stops_no_later_one(tmp_path):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CRASH_AT_EVERY_STEP, tmp_path
    )
    assert await process.wait() == 0

    directories = list(tmp_path.iterdir())
    assert len(directories) > 10
    for directory in directories:
        async with accounts_for(CAPPED, directory) as accounts:
            await serve(accounts, 1)
        assert len(ledger_file.read(directory / "usage.sqlite3", "0", "9")) == 1


@pytest.mark.parametrize("moved_away", [False, True])
async def test_a_crash_in_a_write_is_undone_and_touches_no_new_file(path, moved_away):
    crashed = path.parent / "crashed"
    crashed.mkdir()
    with closing(sqlite3.connect(path)) as db:
        # With so small a cache, changes reach the file before they are committed.
        db.execute("PRAGMA cache_size = 1")
        db.execute("UPDATE usage SET cost_usd = 9, model = hex(zeroblob(500))")
        for file in path.parent.glob("usage*-journal" if moved_away else "usage*"):
            (crashed / file.name).write_bytes(file.read_bytes())

    for _ in range(2):
        async with accounts_for(CAPPED, crashed) as accounts:
            assert spent(accounts) == {"day": 0 if moved_away else 3}
            assert not accounts.store_statuses["ledger"].problem


async def test_a_first_start_needs_no_hard_links_and_takes_any_directory(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    directory = tmp_path / "a state?of #100%"
    for spent_usd in (0, 1):
        async with accounts_for(CAPPED, directory) as accounts:
            assert spent(accounts) == {"day": spent_usd}
            await serve(accounts, 1)

    assert [file.name for file in directory.iterdir()] == ["usage.sqlite3"]
