"""What the status page says is true, and it stays usable while the figures change."""

import asyncio
import re
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect

from router.fleet import endpoint
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import Scripted, chunk
from tests.telemetry.conversations import cache_counters
from tests.telemetry.teams import KEYS, METERED, bearer

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = "<img src=x>"
ADVICE = {
    "backend": "gpu",
    "replicas": 2,
    "starting": 1,
    "desired_replicas": 3,
    "usd_per_hour": 41.2,
    "desired_usd_per_hour": 30.1,
    "reason": "spill",
    "why": f"One more {MARKUP} replica would save about $11 an hour.",
}
MISS = {"latency_ms": 0.001}
# Elements whose text is clipped, or that stick out of their card or the window.
CUT_OFF = """() => [...document.querySelectorAll("header *, main *:not(svg *, .meter *, option)")]
  .filter((it) => {
    if (!it.checkVisibility()) return false;
    const edge = it.closest(".card")?.getBoundingClientRect().right ?? innerWidth;
    const isCut = it.clientWidth && it.scrollWidth > it.clientWidth + 1 && !it.matches("svg");
    return isCut || it.getBoundingClientRect().right > Math.min(edge, innerWidth) + 1;
  })
  .map((it) => it.outerHTML.slice(0, 120))"""
# A select clips its label without scrolling, so it is compared with one that has its own width.
NARROW_SELECTS = """() => [...document.querySelectorAll("select")].filter((it) => {
  const free = document.body.appendChild(it.cloneNode(true));
  free.style.font = getComputedStyle(it).font;
  const isNarrow = it.checkVisibility() && it.offsetWidth + 1 < free.offsetWidth;
  free.remove();
  return isNarrow;
}).map((it) => it.name)"""


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    for name in ("_LOAD_INTERVAL_S", "_LIST_INTERVAL_S", "_FIRST_RETRY_S", "_MAX_RETRY_S"):
        monkeypatch.setattr(endpoint, name, 0.1)


async def visit(page, served):
    """The page then polls five times a second."""
    await page.add_init_script(
        "const wait = setTimeout; window.setTimeout = (run, ms) => wait(run, ms / 5)"
    )
    await page.goto(served.url)


async def refreshed(page):
    for _ in range(2):
        async with page.expect_response("**/admin/decisions?*"):
            pass


async def sign_in(page):
    await page.get_by_label("Admin key").fill("ops-key")
    await button(page, "Open").click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def card(page, name):
    return page.get_by_role("article", name=name)


async def one_token_then_silence(call):
    await call.start()
    await call.send(chunk("Hi"))
    await call.hang()


@pytest.mark.parametrize("kind", ["vllm", "openai", "groq"])
async def test_an_idle_backend_is_seen_to_die_and_to_come_back(page, monkeypatch, kind):
    monkeypatch.setattr(endpoint, "_HOSTED_LIST_INTERVAL_S", 0.1)
    if kind == "vllm":
        # Its gauges alone must show it.
        monkeypatch.setattr(endpoint, "_LIST_INTERVAL_S", 600)
    up = await Scripted().__aenter__()
    up.pages["/metrics"] = cache_counters(0, 0)
    async with gateway_for({"a": up.config(kind)}, retries={"max_attempts": 1}) as served:
        await visit(page, served)
        tag = card(page, "a").locator(".tag")
        await expect(tag).to_have_text("up")

        await up.__aexit__()
        await expect(tag).to_have_text("down")
        assert await served.metric("router_endpoint_state", state="down") == 1
        assert await served.metric("router_endpoint_healthy") == 0

        # Only a request opens the breaker, and only requests close it.
        assert served.gateway.fleet.backends["a"].endpoints["a"].health.limit(0) is None
        assert (await served.chat()).status_code >= 500
        async with Scripted(port=up.port):
            await expect(tag).to_have_text("on trial")
            await expect(card(page, "a")).to_contain_text("is reachable again")
            assert await served.metric("router_endpoint_healthy") == 1
            await served.chat()
            await expect(card(page, "a")).to_contain_text("is answering again")


async def test_an_engine_that_refuses_its_key_is_down_though_its_gauges_answer(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_RETRY_S", 600)

    class KeyChanges(Scripted):
        takes_key = True

        async def _answer(self, call):
            if self.takes_key or call.path.endswith("/metrics"):
                await super()._answer(call)
            else:
                await call.reply({"error": "Unauthorized"}, 401)

    async with KeyChanges() as up:
        up.pages["/metrics"] = cache_counters(0, 0)
        async with gateway_for({"gpu": up.config()}) as served:
            await served.gateway.fleet.wait_for_discovery(["gpu"])
            gpu = served.gateway.fleet.backends["gpu"].endpoints["gpu"]
            up.takes_key = False
            await gpu.list_again()
            polls = len(up.gets)
            await eventually(lambda: len(up.gets) >= polls + 2)
            assert await served.metric("router_endpoint_state", state="down") == 1

            up.takes_key = True
            await gpu.list_again()
            assert await served.metric("router_endpoint_state", state="up") == 1


async def test_it_says_how_old_its_news_of_a_hosted_api_is(page):
    async with Scripted() as up, gateway_for({"groq": up.config("groq")}) as served:
        await served.gateway.fleet.wait_for_discovery(["groq"])
        served.gateway.fleet.backends["groq"].endpoints["groq"]._poll_answered_at -= 20
        await visit(page, served)
        await expect(card(page, "groq").locator(".tag.soft")).to_have_text(
            re.compile(r"up \d+ s ago")
        )
        assert await served.metric("router_endpoint_check_age_seconds") >= 20
        await served.chat()
        await expect(card(page, "groq").locator(".tag.good")).to_have_text("up")


async def test_a_backend_is_believed_slow_against_its_own_best_speed(page):
    def learn(step_s):
        for _ in range(20):
            work = speed.weights._make([0, 0, 0, 0, 100, 100, 0])
            speed.learn_tpot(work, 100 * step_s, endpoint.monotonic())

    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        speed = served.gateway.policy.speed_of("gpu")
        # Far slower than the prior, which is no fault.
        learn(step_s=0.1)
        await visit(page, served)
        await expect(card(page, "gpu").locator(".tag")).to_have_text("up")

        speed.expect_recovery()
        learn(step_s=0.4)
        await expect(card(page, "gpu").locator(".tag.warn")).to_have_text("up, believed slow")
        await expect(card(page, "gpu")).to_contain_text("its best time, as measured")
        assert await served.metric("router_endpoint_slowdown_ratio") > 2

        speed.expect_recovery()
        learn(step_s=0.1)
        await expect(card(page, "gpu").locator(".tag")).to_have_text("up")


async def test_too_slow_names_the_limit_that_decided(page):
    cases = {
        "first": (True, {"ttft_ms": 1, "tpot_ms": 900}, "over the first token limit of 1 ms"),
        "pace": (True, {"ttft_ms": 9000, "tpot_ms": 1}, "over the per token limit of 1 ms"),
        "whole": (True, {"ttft_ms": 9000, "latency_ms": 9}, "over the whole answer limit of 9 ms"),
        "unstreamed": (False, {"ttft_ms": 10, "tpot_ms": 1}, "over the combined deadline of"),
    }
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await visit(page, served)
        for name, (stream, limits, _) in cases.items():
            # Each has a new backend, whose speed is still the prior.
            served.reload({name: up.config(url=f"{up.url}/{name}")})
            routing = limits | {"on_miss": "reject"}
            await served.chat({"x-request-id": name}, stream=stream, routing=routing)
            await expect(page.locator("button.row")).to_have_count(list(cases).index(name) + 1)
        for index, (_, _, words) in enumerate(reversed(cases.values())):
            await page.locator("button.row").nth(index).click()
            await expect(page.locator(".candidate")).to_contain_text("too slow")
            await expect(page.locator(".candidate")).to_contain_text(words)

        await served.chat({"x-request-id": "answered"}, routing={"ttft_ms": 9000, "tpot_ms": 500})
        await page.get_by_label("Request id").fill("answered")
        await expect(page.locator("button.row")).to_have_count(1)
        await page.locator("button.row").click()
        await expect(page.locator(".explanation")).to_contain_text("deadline: 10 s for 3 tokens")
        await expect(page.locator("tr", has_text="Whole answer")).to_contain_text("10 s")


async def test_the_headline_counts_requests_that_were_turned_away(page):
    keys = KEYS | {"one": {"key": "one-key", "max_in_flight": 1}}
    keys["capped"] = {"key": "capped-key", "spend_usd": {"day": 0}}
    async with Scripted() as up, gateway_for({"a": up.config(price=METERED)}, keys=keys) as served:
        await visit(page, served)
        await sign_in(page)
        tile = page.locator("#tiles .card").first
        for name in ("web", "wrong"):
            await served.chat(bearer(name), model="chat:batch", max_tokens=5)
        await expect(tile).to_contain_text("1 refused as invalid")
        await expect(tile.locator("strong.good")).to_have_text("100%")

        for _ in range(2):
            await served.chat(bearer("capped"), max_tokens=5)
        up.script = one_token_then_silence
        running = asyncio.create_task(served.chat(bearer("one"), model="chat:batch", stream=True))
        await eventually(lambda: len(up.calls) == 2)
        await served.chat(bearer("one"))
        await expect(tile).to_contain_text("3 of 4 turned away")
        await expect(tile.locator("strong.bad")).to_have_text("25%")
        await expect(page.locator(".class.short")).to_contain_text("0 of 2, 2 rejected")

        await served.chat(bearer("web"), max_tokens="many")
        teams = page.locator(".caller")
        await expect(teams.filter(has_text="capped")).to_contain_text("0% 0 of 2")
        await expect(teams.filter(has_text="0 of 1")).to_contain_text("1 turned away")
        search = teams.filter(has_text="search")
        await expect(search).to_contain_text("1 refused as invalid")
        await expect(search.locator(".share.good")).to_have_text("100%")
        running.cancel()


async def test_draining_and_stale_figures_get_a_banner_that_stays_in_view(page):
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await page.set_viewport_size({"width": 320, "height": 500})
        await visit(page, served)
        await served.gateway.drain()
        await expect(page.locator("#notice")).to_contain_text("is draining")
    await expect(page.locator("#notice")).to_contain_text("The figures are from")
    await page.locator("#recent").scroll_into_view_if_needed()
    assert await page.evaluate("scrollY") > 500
    await expect(page.locator("#notice")).to_be_in_viewport(ratio=1)


async def test_signing_in_tries_again_until_the_gateway_answers(page):
    async with Scripted() as up, gateway_for({"gpu": up.config()}, keys=KEYS) as served:
        await visit(page, served)
        await expect(page.get_by_label("Admin key")).to_be_visible()
        await page.route("**/admin/status", lambda route: route.abort())
        await sign_in(page)
        await expect(page.locator("#notice")).to_contain_text("Trying again")
        await page.unroute("**/admin/status")
        await expect(card(page, "gpu")).to_be_visible()
        await expect(page.locator("#notice")).to_be_hidden()


async def test_every_miss_can_be_paged_to_and_an_id_is_found_under_any_filter(page):
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await served.chat({"x-request-id": "fine"}, model="chat:batch")
        for _ in range(15):
            await served.chat(routing=MISS)
        await visit(page, served)
        rows = page.locator("button.row")
        await page.get_by_label("Result").select_option("missed")
        await button(page, "Older").click()
        await expect(rows).to_have_count(3)
        await expect(button(page, "Older")).to_be_disabled()

        await served.chat(routing=MISS)
        await refreshed(page)
        await expect(rows).to_have_count(3)
        await button(page, "Newer").click()
        await expect(rows).to_have_count(12)

        await page.get_by_label("Request id").fill("fine")
        await expect(rows.locator(".tag")).to_have_text(["met"])


async def test_a_browser_gets_only_the_decisions_of_the_key_that_it_asks_for(page):
    async with Scripted() as up, gateway_for({"gpu": up.config()}, keys=KEYS) as served:
        for key in ("web", "indexer"):
            await served.chat(bearer(key))
        await page.set_extra_http_headers(bearer("ops"))
        try:
            reply = await page.goto(f"{served.url}/admin/decisions?key=web")
            assert [it["key"] for it in (await reply.json())["data"]] == ["web"]
        finally:
            await page.set_extra_http_headers({})


async def test_rows_stand_still_under_keyboard_focus(page):
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await served.chat(model="chat:batch")
        await visit(page, served)
        rows = page.locator("button.row")
        await expect(rows).to_have_count(1)
        await page.get_by_label("Result").focus()
        await page.keyboard.press("Tab")
        await served.chat(routing=MISS)
        await refreshed(page)
        await expect(page.locator("button.row:focus")).to_contain_text("batch")
        await expect(page.locator("#paused")).to_be_visible()
        await page.keyboard.press("Shift+Tab")
        await expect(rows).to_have_count(2)


async def test_a_double_click_sends_once_and_stop_needs_no_prompt(page):
    async with Scripted(one_token_then_silence) as up, gateway_for({"gpu": up.config()}) as served:
        await visit(page, served)
        await page.get_by_label("Budget").first.select_option("batch")
        await button(page, "Send").dblclick()
        await expect(page.locator("#answer .tag")).to_have_text("running")
        assert [call.hung_up for call in up.calls] == [False]

        await page.get_by_label("Prompt").fill("")
        await button(page, "Stop").click()
        await expect(page.locator("button.row .tag")).to_have_text("cancelled")
        await expect(page.locator("#classes")).to_contain_text("Callers cancelled 1")
        await expect(page.get_by_text("No request has ended")).to_have_count(0)


async def test_no_label_is_cut_or_overflows_on_a_desktop_or_a_phone(page):
    name, model = "llama-70b-on-h100-us-east", "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8"
    async with Scripted(id=model) as up:
        up.pages["/metrics"] = cache_counters(0, 0)
        price = METERED | {"hourly": 12.5}
        backends = {name: up.config(price=price), "b": up.config(), "c": up.config()}
        async with gateway_for(backends, keys=KEYS) as served:
            asked = {"model": "chat:interactive", "stream": True}
            await served.chat(bearer("web"), **asked, max_tokens=5, routing={"only": [name]})
            await served.chat(bearer("evals"), **asked, max_tokens=10**6, routing={"only": [name]})
            await page.route("**/capacity", lambda route: route.fulfill(json={"data": [ADVICE]}))
            await visit(page, served)
            await sign_in(page)
            await page.locator("button.row").nth(1).click()
            await expect(page.locator("#ledger table")).to_be_visible()
            for width in (1280, 800, 320):
                await page.set_viewport_size({"width": width, "height": 800})
                assert await page.evaluate(CUT_OFF) == [], width
                assert await page.evaluate(NARROW_SELECTS) == [], width


async def test_savings_and_budgets_come_from_the_ledger_for_any_days(page):
    async with Scripted() as gpu, Scripted() as groq:
        dear = groq.config("groq", price={"input": 100_000, "output": 0})
        async with gateway_for({"gpu": gpu.config(), "groq": dear}) as served:
            await served.chat(model="chat:batch", max_tokens=500)
            await served.chat(routing=MISS | {"only": ["gpu"]})
            await visit(page, served)
            ledger = page.locator("#ledger")
            for text in ("Saved$1.00against $1.00 on the fastest backend", "50%1 of 2"):
                await expect(ledger).to_contain_text(text)
            await expect(ledger.locator("tr").nth(1)).to_contain_text(f"{datetime.now(UTC):%Y-}")
            await expect(page.locator("#savings")).to_contain_text("The baseline is")

            await page.get_by_label("To", exact=True).fill("2020-01-31")
            await expect(ledger).to_contain_text("is after")
            await page.get_by_label("From", exact=True).fill("2020-01-01")
            await expect(ledger).to_contain_text("nothing for these days")
            await button(page, "All").click()
            await expect(ledger).to_contain_text("50%1 of 2")

            await page.route("**/admin/usage?*", lambda route: route.abort())
            await button(page, "Today").click()
            await expect(ledger).to_have_text("The ledger could not be read.")
            await expect(page.locator("#notice")).to_be_hidden()


async def test_scaling_advice_is_shown_as_text_and_the_page_works_without_it(page):
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await page.clock.install()
        await page.route("**/admin/capacity", lambda route: route.fulfill(json={"data": [ADVICE]}))
        await page.goto(served.url)
        advice = page.locator("#advice")
        await expect(advice.locator(".why")).to_have_text(ADVICE["why"])
        await expect(advice).to_contain_text("1 starting or down · with 3, $30.10 an hour")

        await page.route("**/admin/capacity", lambda route: route.fulfill(status=500))
        await served.chat()
        await page.clock.fast_forward(6000)
        await expect(advice).to_be_hidden()
        await expect(page.locator("button.row")).to_have_count(1)
        await expect(page.locator("#notice")).to_be_hidden()
