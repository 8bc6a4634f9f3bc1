"""Background tasks that meet a bug or hang, and the limits on waits and buffers."""

import asyncio
import json
import threading

import pytest

from router.config.errors import ConfigError
from router.state import accounts as accounts_module
from router.state import gossip, ledger, ledger_file
from router.state.usage import KEPT_DAYS, Caller
from tests.support.accounts import (
    Clock,
    accounts_for,
    attempt,
    config_with,
    recovered,
    refusal,
    reserve,
    serve,
    spent,
    total,
)
from tests.support.gateway import eventually
from tests.support.valkey import needs_valkey

pytestmark = pytest.mark.usefixtures("quick_recovery")

CAP = {"spend_usd": {"day": 10}}
SECRET = "a secret"


def break_once(monkeypatch, owner, name):
    """Returns a list of the calls made from now on, of which the first raises."""
    usual, calls = getattr(owner, name), []

    def broken(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            raise RuntimeError(SECRET)
        return usual(*arguments)

    monkeypatch.setattr(owner, name, broken)
    return calls


def hang(monkeypatch, name):
    """Makes a function of the ledger's file block until the returned event is set."""
    usual, released = getattr(ledger_file, name), threading.Event()

    def hanging(*arguments):
        released.wait(30)
        return usual(*arguments)

    monkeypatch.setattr(ledger_file, name, hanging)
    return released


async def test_the_ledger_s_task_starts_again_and_loses_no_row(tmp_path, monkeypatch, caplog):
    async with accounts_for(config_with(), tmp_path) as accounts:
        break_once(monkeypatch, ledger_file, "write")
        await serve(accounts, 1)
        await eventually(lambda: ledger_file.read(tmp_path / "usage.sqlite3", "0", "9"))

    assert "writes the usage ledger met a bug" in caplog.text
    assert SECRET not in caplog.text


@needs_valkey
async def test_the_sync_task_answers_its_callers_and_starts_again(valkey, monkeypatch, caplog):
    async with accounts_for(config_with(CAP, url=valkey.url, timeout_s=30)) as accounts:
        await serve(accounts, 1)
        break_once(monkeypatch, accounts._shared.store, "sync")
        await serve(accounts, 2)
        await recovered(accounts)

        assert (await total(accounts), spent(accounts)) == (3, {"day": 3})
    assert "syncs with the shared store met a bug" in caplog.text
    assert SECRET not in caplog.text


@needs_valkey
@pytest.mark.parametrize("name", ["export_shared", "_receive", "import_shared"])
async def test_each_task_that_shares_load_starts_again(valkey, monkeypatch, caplog, name):
    config = config_with(url=valkey.url, timeout_s=30)
    async with accounts_for(config) as accounts, accounts_for(config):
        sharing = accounts._shared.gossip
        calls = break_once(monkeypatch, sharing if name == "_receive" else sharing._policy, name)
        await eventually(lambda: len(calls) > 1)

    assert "load met a bug" in caplog.text


@needs_valkey
async def test_nobody_waits_for_a_sync_that_never_ends(valkey, monkeypatch, caplog):
    config = config_with(CAP, url=valkey.url, timeout_s=0.05, when_down="refuse")
    async with accounts_for(config) as accounts:
        await recovered(accounts)
        monkeypatch.setattr(accounts._shared.store, "sync", lambda _: asyncio.Future())

        assert (await refusal(reserve(accounts, 1))).code == "state_unavailable"
    assert "syncs with the shared store did not finish" in caplog.text


@needs_valkey
@pytest.mark.parametrize("limit", ["_MAX_PEERS", "_MAX_REPORT_BYTES"])
async def test_reports_past_a_limit_are_ignored_and_logged(valkey, monkeypatch, caplog, limit):
    monkeypatch.setattr(gossip, limit, 0)
    async with accounts_for(config_with(url=valkey.url, timeout_s=30)) as accounts:
        message = json.dumps({"replica": "other", "life_s": 60, "report": {}})
        await eventually(lambda: valkey.client.publish("latency-router:v1:load:0", message))
        await eventually(lambda: "ignored" in caplog.text)

        assert not accounts._shared.gossip._expiry


async def test_a_disk_that_hangs_is_reported_and_loses_nothing(tmp_path, monkeypatch):
    async with accounts_for(config_with(), tmp_path) as accounts:
        with monkeypatch.context() as patch:
            patch.setattr(ledger, "_WRITE_WAIT_S", 0.01)
            released = hang(patch, "write")
            await serve(accounts, 1)
            await eventually(lambda: "took more than" in accounts.store_statuses["ledger"].problem)
        await serve(accounts, 2)
        released.set()
        await eventually(lambda: not accounts.store_statuses["ledger"].problem)

    [row] = ledger_file.read(tmp_path / "usage.sqlite3", "0", "9")
    assert row.totals.cost_usd == 3


async def test_a_disk_that_hangs_holds_up_neither_start_up_nor_shutdown(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(ledger, "_WRITE_WAIT_S", 0.01)
    released = [hang(monkeypatch, "write")]
    async with accounts_for(config_with(), tmp_path) as accounts:
        await serve(accounts, 1)
    assert "a write took more than 0.01 s" in caplog.text

    monkeypatch.setattr(ledger, "_LOAD_WAIT_S", 0.01)
    released.append(hang(monkeypatch, "load"))
    with pytest.raises(ConfigError, match=r"usage\.sqlite3 within 0\.01 s"):
        async with accounts_for(config_with(), tmp_path):
            pass
    for event in released:
        event.set()


async def test_usage_reports_are_limited_in_number_and_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr(accounts_module, "_REPORT_WAIT_S", 0.01)
    async with accounts_for(config_with(), tmp_path) as accounts:
        released = hang(monkeypatch, "read")
        errors = await asyncio.gather(*(refusal(total(accounts)) for _ in range(65)))
        released.set()
        monkeypatch.undo()

        assert {(error.status, error.code) for error in errors} == {(503, "state_unavailable")}
        assert "not read within 0.01 s" in errors[0].message
        assert "64 usage reports are already waiting" in errors[-1].message
        assert await total(accounts) == 0


async def test_one_team_s_reports_leave_room_for_others(tmp_path):
    async with accounts_for(config_with(), tmp_path) as accounts:
        callers = [Caller("web", "search")] * 70 + [Caller("shop", "ads"), None]
        errors = await asyncio.gather(*(refusal(accounts.usage("0", "9", it)) for it in callers))

    assert [not error for error in errors] == [True] * 8 + [False] * 62 + [True] * 2
    assert "8 usage reports of this team" in errors[8].message


async def test_usage_that_cannot_be_stored_is_kept_for_40_days(tmp_path, caplog):
    clock = Clock()
    (tmp_path / "state").write_text("a file is in the way")
    async with accounts_for(config_with(), tmp_path / "state/gateway", clock) as accounts:
        for _ in range(KEPT_DAYS + 1):
            await serve(accounts, 1)
            clock.jump(1)

        assert await total(accounts) == KEPT_DAYS
    assert "Usage of 2030-01-15 is dropped" in caplog.text


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=needs_valkey)])
async def test_a_cost_above_its_reservation_is_booked_in_full(request, shared):
    state = {"url": request.getfixturevalue("valkey").url, "timeout_s": 30} if shared else {}
    async with accounts_for(config_with(CAP, **state)) as accounts:
        (await reserve(accounts, 1)).settle(attempt(12))

        assert (await total(accounts), spent(accounts)) == (12, {"day": 12})
        assert (await refusal(reserve(accounts, 0.01))).code == "spend_cap_reached"
