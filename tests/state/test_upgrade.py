"""From the first release to this one, side by side, and back."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from backends.types import Price
from router.state.usage import Caller
from tests.support.accounts import (
    accounts_for,
    config_with,
    in_step,
    report,
    request_for,
    serve,
    spent,
    table,
)
from tests.support.valkey import needs_valkey

pytestmark = pytest.mark.usefixtures("quick_recovery")

HERE = Path(__file__).parent
DAY = "2030-01-15"
CAP = {"spend_usd": {"day": 20}}


def old_sync(valkey, number, rows):
    """One update of a first-release replica. Rows are a writer, three labels and seven totals."""
    update = {"replica": "old", "number": number, "confirmed": 0, "lease_s": 0, "reserved": {}}
    update |= {"day": DAY, "month": DAY[:7], "corrections": [], "floors": [], "asks": []}
    update["watched"] = ["key:web", "backend:paid"]
    update["rows"] = [
        [row[0], DAY, row[1], row[3], json.dumps(row[1:4], separators=(",", ":")), row[4:]]
        for row in rows
    ]
    script = (HERE / "sync-v1.lua").read_text()
    *_, balances = valkey.client.eval(script, 0, "latency-router:v1:", json.dumps(update))
    return [float(day_usd) for day_usd, *_ in balances]


def old_usage(valkey):
    stored = valkey.client.hgetall(f"latency-router:v1:usage:{DAY}")
    return {tuple(json.loads(labels)): json.loads(totals) for labels, totals in stored.items()}


def roll_back(path):
    """Runs the manual's SQL, and returns the rows as the first release reads them."""
    [script] = re.findall(r"```sql(.*?)```", (HERE / "../../docs/usage.md").read_text(), re.DOTALL)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
        rows = db.execute("SELECT * FROM usage").fetchall()
    return [(writer, key, model, backend, *rest) for _, key, model, backend, writer, *rest in rows]


async def serve_three_rows(accounts):
    """They differ only in labels that the first release lacks."""
    for usd, team, class_name in (
        (1, "search", "batch"),
        (2, "search", "voice"),
        (4, "ads", "voice"),
    ):
        await serve(accounts, usd, request_for(team=team, class_name=class_name), owned_usd=0.5)


@needs_valkey
async def test_old_and_new_replicas_each_count_both_once(valkey):
    config, prices = config_with(CAP, url=valkey.url, timeout_s=30), {"gpu": Price(hourly=9)}
    old_sync(valkey, 1, [("old", "web", "chat", "paid", 1, 10, 0, 3, 3, 0, 0)])
    async with accounts_for(config, prices=lambda: prices) as new:
        await serve_three_rows(new)
        await in_step(new)
        old_row = ("old", "web", "chat", "paid", 2, 20, 0, 6, 8, 1, 0)
        assert old_sync(valkey, 2, [old_row]) == [15, 15]
        usage = await report(new, "team class")
        own = await report(new, "team", Caller("web", "search"))

        assert spent(new) == {"day": 15}
    assert old_usage(valkey) == {("web", "chat", "paid"): [5, 50, 0, 15, 15, 1, 0]}
    assert table(usage["data"], "team class requests cost_usd owned_usd saved_usd met") == [
        ("", "", 2, 8, 0, 0, 0),
        ("ads", "voice", 1, 4, 0.5, 0, 1),
        ("search", "batch", 1, 1, 0.5, 0, 1),
        ("search", "voice", 1, 2, 0.5, 0, 1),
    ]
    assert table(own["data"], "team cost_usd") == [("", 12), ("search", 3)]


@needs_valkey
async def test_rounding_between_the_formats_makes_no_row_without_a_team(valkey):
    async with accounts_for(config_with(url=valkey.url, timeout_s=30)) as accounts:
        for number in range(60):
            await serve(accounts, 1e5 / (number + 7), request_for(team=f"team-{number % 7}"))
            await accounts.refresh()
            assert (await report(accounts, "key", team=""))["data"] == []


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=needs_valkey)])
async def test_a_file_that_is_rolled_back_and_upgraded_again_counts_once(request, tmp_path, shared):
    valkey = request.getfixturevalue("valkey") if shared else None
    config = config_with(CAP, **({"url": valkey.url, "timeout_s": 30} if shared else {}))
    async with accounts_for(config, tmp_path, prices=lambda: {"gpu": Price(hourly=9)}) as accounts:
        await serve_three_rows(accounts)
    [path] = tmp_path.iterdir()

    rows = roll_back(path)
    assert sorted(row[8] for row in rows) == [1, 2, 4]
    if shared:
        assert old_sync(valkey, 1, rows) == [7, 7]

    async with accounts_for(config, tmp_path) as accounts:
        assert spent(accounts) == {"day": 7}
        rows = table((await report(accounts, "team"))["data"], "team cost_usd")
    assert rows == ([("ads", 4), ("search", 3)] if shared else [("", 7)])
