"""The status page in real Chromium."""

import json

import pytest
from playwright.async_api import expect

from router.policy.types import Move, TeamShare
from tests.support.gateway import eventually, gateway_for, gateway_process
from tests.support.scripted import MODEL, Scripted, chunk
from tests.telemetry.conversations import cache_counters, cached_answer, decide_a_move
from tests.telemetry.teams import (
    KEYS,
    METERED,
    SHARES,
    TEAMS,
    bearer,
    fix_owned_use,
    fix_shares,
    many_keys,
)

MARKUP = '<img src="x" onerror="alert(1)">'

pytestmark = pytest.mark.asyncio(loop_scope="module")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def test_the_page_and_the_api_docs_work_under_a_prefix_with_no_internet(page):
    async with Scripted() as a, Scripted() as b:
        gpu = a.config(url=[a.url, b.url], drain=[b.url], drop_fields=["top_k"])
        async with gateway_for({"gpu": gpu}, server={"root_path": "/llm"}) as served:
            await served.chat(top_k=5)
            await page.goto(f"{served.url}/llm")
            await expect(page.get_by_text("drained: it has nothing in flight")).to_be_visible()
            await page.get_by_role("link", name="API").click()
            await expect(page.get_by_text("/v1/embeddings", exact=True)).to_be_visible()
    assert page.url.endswith("/llm/docs")


async def test_the_demo_from_a_prompt_to_a_dead_backend(page, tmp_path):
    async with gateway_process(tmp_path, "demo", "--no-traffic") as served:
        await page.goto(served.url)
        await expect(page.get_by_text("Demo: simulated backends")).to_be_visible()
        await expect(page.get_by_text("No requests to show.")).to_be_visible()
        answer, groq = page.locator("#answer"), page.get_by_role("article", name="groq")

        await page.get_by_label("Seconds").fill("1.5")
        await page.get_by_label("Max tokens").fill("400")
        await button(page, "Send").click()
        await expect(answer).to_contain_text("Went to groq")
        await expect(answer).to_contain_text("This is a simulated answer.")
        await page.locator("button.row").click()
        await expect(page.locator("#decisions")).to_contain_text("gpu too slow")
        await expect(page.locator("#decisions")).to_contain_text("400 out")
        await expect(page.locator("#classes")).to_contain_text("of 1")

        await page.get_by_label("Budget").first.select_option("batch")
        await page.get_by_label("Max tokens").fill("600")
        await button(page, "Send").click()
        await expect(answer).to_contain_text("Went to gpu")
        await button(page.get_by_role("article", name="gpu"), "Kill").click()
        await expect(answer).to_contain_text("That stream broke, and")
        await page.reload()

        await button(groq, "Slow down").click()
        await expect(button(groq, "Slow down")).to_have_attribute("aria-pressed", "true")
        await button(groq, "Kill").click()
        await expect(button(groq, "Kill")).to_have_attribute("aria-pressed", "true")
        assert (await served.chat(routing={"only": ["groq"]})).status_code >= 500
        await button(groq, "Normal").click()

        async def groq_answers():
            return (await served.chat(routing={"only": ["groq"]}, max_tokens=1)).is_success

        await eventually(groq_answers, within_s=60)

        await button(page, "Send a burst").click()
        await eventually(lambda: served.metric("router_in_flight_requests"))
        for width in (1400, 800, 360):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate("document.documentElement.scrollWidth") <= width
    await expect(page.get_by_text("The gateway is not answering")).to_be_visible()


async def test_with_keys_it_asks_for_one_and_shows_markup_as_text(page):
    keys = {
        "web": {"key": "web-key", "spend_usd": {"day": 50}},
        "ops": {"key": "ops-key", "admin": True},
        "old": {"key": "old-key", "admin": True, "expires": "2020-01-31"},
    }
    models = {MARKUP: {"backends": ["gpu"]}}

    async def markup_then_silence(call):
        await call.start()
        await call.send(chunk(MARKUP))
        await call.hang()

    async with (
        Scripted(markup_then_silence, id=MARKUP) as up,
        gateway_for({"gpu": up.config()}, keys=keys, models=models) as served,
    ):
        await page.goto(served.url)
        for key, reply in (
            ("wrong", "not one of this gateway's"),
            ("old-key", "The key expired"),
            ("web-key", "needs a key with"),
            ("ключ", "only ASCII"),
            (" ops-key ", "Recent decisions"),
        ):
            await page.get_by_label("Admin key").fill(key)
            await button(page, "Open").click()
            await expect(page.get_by_text(reply)).to_be_visible()
            await expect(page.locator("#notice")).to_be_hidden()
        await page.reload()

        await expect(page.get_by_role("article", name="gpu")).to_contain_text(MARKUP)
        await expect(page.locator("#teams")).to_contain_text("$0 of $50.00 a day")
        await expect(button(page, "Kill")).to_have_count(0)
        await page.get_by_label("Budget").first.select_option("batch")
        await button(page, "Send").click()
        await expect(page.locator(".output")).to_have_text(MARKUP)
        await expect(page.locator("#answer")).to_contain_text(f"{MARKUP}:batch · key ops")
        await expect(page.locator("main img")).to_have_count(0)
        await button(page, "Stop").click()
        await expect(page.locator("#answer .tag")).to_have_text("cancelled")
        await eventually(lambda: up.calls[0].hung_up)

        await expect(page.locator("button.row")).to_have_count(1)
        await page.get_by_label("Result").select_option("missed")
        await expect(page.locator("button.row")).to_have_count(0)

        colors = set()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            colors.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colors) == 2

        await button(page, "Forget key").click()
        await expect(page.get_by_label("Admin key")).to_be_visible()


async def test_a_banner_shows_a_bad_config_and_a_failing_store_until_they_are_mended(
    page, tmp_path
):
    async with Scripted() as up:
        config, good = tmp_path / "config.yaml", json.dumps({"backends": {"gpu": up.config()}})
        config.write_text(good)
        async with gateway_process(tmp_path, "serve", "--config", config) as served:
            config.write_text("backends: [")
            state = tmp_path / "latency-router"
            state.rename(tmp_path / "moved")
            state.touch()
            await served.chat(model=MODEL)
            await page.goto(served.url)
            banner = page.locator("#notice")
            await expect(banner).to_contain_text("The config or a key file has a mistake")
            await expect(banner).to_contain_text("The ledger store is failing")

            config.write_text(good)
            state.unlink()
            await expect(banner).to_be_hidden()


async def test_it_shows_cache_hits_and_why_a_conversation_moved(page, monkeypatch):
    decide_a_move(monkeypatch, Move("gpu", "would_evict_others"))
    async with Scripted() as gpu, Scripted(cached_answer) as groq:
        gpu.pages["/metrics"] = cache_counters(0, 0)
        async with gateway_for({"gpu": gpu.config(), "groq": groq.config("groq")}) as served:
            await served.chat(provider={"order": ["groq", "gpu"]})
            await page.goto(served.url)
            await expect(page.get_by_role("article", name="gpu")).to_contain_text("KV cache")
            gpu.pages["/metrics"] = cache_counters(1000, 930)

            await expect(page.get_by_role("article", name="gpu")).to_contain_text("Cache hits 93%")
            await expect(page.get_by_role("article", name="groq")).to_contain_text("Cache hits 40%")
            await page.locator("button.row", has_text="moved").click()
            for sentence in (
                "The conversation moved from gpu, because its KV cache holds conversations",
                "About 6 prompt tokens were predicted to be cached, and the backend reported 4.",
            ):
                await expect(page.locator(".explanation")).to_contain_text(sentence)


async def test_every_team_and_key_can_be_found_with_its_share_and_results(page, monkeypatch):
    async def refreshed():
        for _ in range(2):
            async with page.expect_response("**/admin/keys?*"):
                pass

    fix_owned_use(monkeypatch)
    keys = KEYS | many_keys(5000)
    async with Scripted() as up:
        backends = {"gpu": up.config(price=METERED, spend_usd={"day": 9})}
        async with gateway_for(backends, teams=TEAMS, keys=keys) as served:
            fix_shares(served, [*SHARES, TeamShare("ops", MARKUP, 1, 1, False)])
            for name in ("web", "evals", "evals", "evals"):
                await served.chat(bearer(name), max_tokens=5)
            await page.goto(served.url)
            await page.get_by_label("Admin key").fill("ops-key")
            await button(page, "Open").click()
            rows, shown = page.locator(".caller:not(.titles)"), page.locator("#shown")
            search = page.get_by_label("Find a team or key")

            await expect(shown).to_have_text("1\u201310 of 5,004 teams")
            await expect(page.locator("#caps")).to_contain_text("of $9.00 a day")
            for text in ("giving way", "uses 40% · entitled to 25%", "2 turned away", "a month"):
                await expect(rows.first).to_contain_text(text)
            for text in ("weight 3", "$0.000016 metered", "$0.25 owned"):
                await expect(rows.nth(1)).to_contain_text(text)
            await expect(rows.first.locator(".share.bad")).to_have_text("33.3%")
            await expect(rows.nth(1).locator(".share.good")).to_have_text("100%")
            for width in (1280, 800, 320):
                await page.set_viewport_size({"width": width, "height": 800})
                assert await page.evaluate("document.documentElement.scrollWidth") <= width

            await button(page, "2 keys").click()
            await expect(shown).to_have_text("1\u20132 of 2 found among 5,004 keys")
            await expect(rows.first).to_contain_text("of $50.00 a day")

            await search.fill("app-49")
            await expect(shown).to_contain_text("of 100 found")
            await refreshed()
            await page.keyboard.type("9")
            await expect(shown).to_contain_text("of 10 found")

            await search.fill("99")
            await expect(shown).to_contain_text("1\u201310 of 95 found")
            await button(page, "Next").focus()
            for _ in range(12):
                await page.keyboard.press("Enter")
            await expect(shown).to_contain_text("91\u201395 of 95")
            await expect(rows.last).to_contain_text("app-4999")
            await expect(button(page, "Next")).to_be_focused()

            served.reload(backends, teams=TEAMS, keys=KEYS)
            await expect(shown).to_have_text("0 found among 4 keys")
            await search.fill("ops")
            await button(page, "Teams").click()
            await expect(rows.first).to_contain_text(MARKUP)
            await expect(page.locator("main img")).to_have_count(0)
