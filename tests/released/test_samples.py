"""What the release stored still opens, and nothing in it is lost."""

import hashlib
import json
import re
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
import yaml

from router.config.schema import Config
from tests.released.support import SAMPLES, assert_fields, assert_holds, run, serve
from tests.support.scripted import Scripted
from tests.support.valkey import Valkey, needs_valkey

# What the release itself answered at /admin/usage and /admin/spend when the samples were taken.
USAGE = json.loads((SAMPLES / "usage.json").read_text())
SPEND = json.loads((SAMPLES / "spend.json").read_text())["data"]
DAY = USAGE["data"][0]["day"]
CAPS = {"spend_usd": {"day": 10, "month": 100}}
# Enough traffic for every part of a plan, and little enough to plan in a second.
LIGHT_TRAFFIC = "--first=20", "--rate=0.01"


@pytest.fixture
def state(tmp_path):
    directory = tmp_path / "latency-router"
    directory.mkdir()
    return directory


def today():
    return f"{datetime.now(UTC):%Y-%m-%d}"


def copy_ledger(path, day):
    """Caps count only the present day and month, so the sample's rows are moved to `day`."""
    shutil.copy(SAMPLES / "usage.sqlite3", path)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE usage SET day = ?", [day])


def fill_store(client, day):
    text = (SAMPLES / "redis.json").read_text()
    text = re.sub(rf"{DAY}|{DAY[:7]}", lambda date: day[: len(date[0])], text)
    for key, entry in json.loads(text).items():
        match entry["type"]:
            case "string":
                client.set(key, entry["value"])
            case "hash":
                client.hset(key, mapping=entry["value"])
            case "set":
                client.sadd(key, *entry["value"])
            case "zset":
                # The only one holds leases, which have ended whatever this machine's clock says.
                client.zadd(key, dict.fromkeys(entry["value"], 0))


async def assert_usage_and_caps_carry_on(home, day, **sections):
    async with Scripted() as upstream:
        config = {
            "backends": {"groq": upstream.config("groq", **CAPS)},
            "keys": {"web": {"key": "web-key", **CAPS}, "ops": {"key": "ops-key", "admin": True}},
        }
        async with serve(home, config | sections) as served:
            served.http.headers["authorization"] = "Bearer ops-key"
            usage = (await served.http.get("/admin/usage")).json()
            query = {"group_by": "team,class"}
            [later] = (await served.http.get("/admin/usage", params=query)).json()["data"]
            own = (await served.http.get("/v1/usage")).json()["data"]
            spend = (await served.http.get("/admin/spend")).json()["data"]
    if today() != day:
        pytest.skip("midnight UTC reset the caps during the test")

    def spent(caps):
        return {(it["scope"], it["name"], it["period"]): it["spent_usd"] for it in caps}

    assert_holds(usage, USAGE | {"data": [row | {"day": day} for row in USAGE["data"]]})
    added = ("team", "class", "owned_usd", "saved_usd", "met", "missed")
    assert [later[name] for name in added] == ["", "", 0, 0, 0, 0]
    assert own == [row for row in usage["data"] if row["key"] == "ops"] != []
    assert spent(spend) == pytest.approx(spent(SPEND))
    assert [cap["reserved_usd"] for cap in spend] == pytest.approx([0] * len(SPEND))


async def test_ledger(tmp_path, state):
    copy_ledger(state / "usage.sqlite3", day := today())
    await assert_usage_and_caps_carry_on(tmp_path, day)


@needs_valkey
@pytest.mark.parametrize("kept", ["store", "ledger", "store and ledger"])
async def test_shared_store(tmp_path, state, kept):
    """Either alone holds all the usage, and together they do not count it twice."""
    day = today()
    with Valkey() as valkey:
        if "store" in kept:
            fill_store(valkey.client, day)
        if "ledger" in kept:
            # The name that the release gave to the ledger of this store.
            digest = hashlib.sha256(f"{valkey.url} None latency-router".encode()).hexdigest()
            copy_ledger(state / f"usage-{digest[:12]}.sqlite3", day)
        await assert_usage_and_caps_carry_on(tmp_path, day, state={"url": valkey.url})


async def test_learned(tmp_path, state):
    async with Scripted() as known, Scripted() as new:
        # Speeds are stored by URL, and this run has other ports.
        text = (SAMPLES / "learned.json").read_text()
        text = re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{known.port}", text)
        (state / "learned.json").write_text(text)
        config = {
            "backends": {"known": known.config(), "new": new.config()},
            "models": {"other": {"backends": ["known", "new"]}},
        }
        async with serve(tmp_path, config) as served:
            candidates = (await served.route(model="other")).json()["candidates"]
            # This gives it something new to save, and touches nothing that the sample holds.
            await served.chat(model="other", routing={"only": ["new"], "class": "voice"})

    # The two backends differ only in what the file says of one.
    assert len({candidate["predicted_latency_ms"] for candidate in candidates}) == 2
    saved, sample = json.loads((state / "learned.json").read_text()), json.loads(text)
    assert len(saved["endpoints"]) > len(sample["endpoints"])
    assert_holds(saved, {part: sample[part] for part in ("endpoints", "margins")})
    for part in ("answers", "tokens_per_byte"):
        assert [entry for entry in sample[part] if entry not in saved[part]] == []


async def test_request_log(tmp_path):
    log = SAMPLES / "requests.jsonl"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    requests = [line for line in lines if line["event"] == "request"]
    arrivals = [line["arrived_unix_s"] for line in requests]

    report = json.loads(await run(tmp_path, "simulate", "--trace", log, "--json"))
    assert report["requests"] == len(requests)
    assert report["duration_s"] == pytest.approx(max(arrivals) - min(arrivals), abs=0.01)
    classes = {line["budget"]["class"] for line in requests}
    assert set(report["routers"][0]["met_share_by_class"]) == classes


async def test_catalogue(tmp_path):
    shipped, profiled = SAMPLES / "catalogue.yaml", SAMPLES / "catalogue-from-profile.yaml"
    options = [yaml.safe_load(path.read_text())["options"] for path in (shipped, profiled)]
    seen = set()
    for model in ("llama-3.3-70b", "gpt-oss-120b"):
        arguments = "--catalogue", shipped, "--add", profiled, "--model", model
        report = json.loads(await run(tmp_path, "plan", *arguments, *LIGHT_TRAFFIC, "--json"))
        seen |= {entry["option"] for entry in report["break_evens"] + report["quotas"]}
        if model == "llama-3.3-70b":
            assert_fields("outputs", "plan --json", report)
            rents = {
                entry["option"]: entry["monthly_usd"]
                for entry in report["break_evens"]
                if entry["pay"] == "on demand"
            }
            assert rents["h100x2"] == pytest.approx(8.18 * 730)
    assert seen == set().union(*options)


@pytest.mark.parametrize("name", ["config-from-plan.yaml", "config-every-key.yaml"])
def test_config_keeps_every_value(name):
    text = re.sub(r"\$\{\w+\}", "secret", (SAMPLES / name).read_text())
    written = yaml.safe_load(text)
    loaded = Config.model_validate(written).model_dump(by_alias=True)
    assert_holds(as_written(loaded, written), written)


def as_written(loaded, written):
    """Undoes the two things that loading does: it hides secrets, and makes one URL a list."""
    if isinstance(written, dict):
        return {key: as_written(loaded[key], item) for key, item in written.items()}
    if isinstance(loaded, tuple) and isinstance(written, str):
        [loaded] = loaded
    return loaded.get_secret_value() if hasattr(loaded, "get_secret_value") else loaded


async def test_plan_reads_the_config_file_with_what_was_learned(tmp_path, state):
    # Unlike `serve` and `check`, `plan` loads a config without calling its backends.
    shutil.copy(SAMPLES / "learned.json", state)
    arguments = "--config", SAMPLES / "config-every-key.yaml", *LIGHT_TRAFFIC, "--json"
    report = json.loads(await run(tmp_path, "plan", *arguments, WEB_KEY="web-key"))
    assert "gpu" in {entry["option"] for entry in report["break_evens"]}
