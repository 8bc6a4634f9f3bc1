import pytest
import yaml

from router.config.aliases import MAX_NAME_CHARS
from router.config.load import validate
from tests.support.gateway import eventually, gateway_for, gateway_process
from tests.support.scripted import MODEL, Scripted, events_of

ALIASES = {
    "chat": ["gpt-4o", "claude-*", "opus[1m]*", "*-a"],
    "small": ["claude-*haiku*", "claude-tiny", "gpt-4o:mini", "qwen3:*", "b-*"],
    "claude-own": [],
}
MODELS = {name: {"backends": "gpu", "aliases": aliases} for name, aliases in ALIASES.items()}


@pytest.fixture
async def upstream():
    async with Scripted() as upstream:
        yield upstream


@pytest.fixture
async def served(upstream):
    async with gateway_for({"gpu": upstream.config()}, models=MODELS) as served:
        yield served


@pytest.mark.parametrize(
    ("asked", "model", "class_name"),
    [
        ("gpt-4o", "chat", "standard"),
        ("gpt-4o:batch", "chat", "batch"),
        ("claude-opus-5", "chat", "standard"),
        ("claude-opus-5:batch", "chat", "batch"),
        pytest.param("claude-own", "claude-own", "standard", id="a name beats a pattern"),
        pytest.param("claude-own:batch", "claude-own", "batch", id="also with a class"),
        pytest.param("claude-tiny", "small", "standard", id="an exact alias beats a pattern"),
        pytest.param("claude-3-haiku-1", "small", "standard", id="the longer pattern wins"),
        pytest.param("b-a", "chat", "standard", id="the first of equal patterns wins"),
        pytest.param("gpt-4o:mini", "small", "standard", id="a whole alias beats a suffix"),
        pytest.param("qwen3:8b", "small", "standard", id="a pattern may have a colon"),
        pytest.param("qwen3:8b:batch", "small", "batch", id="and a class after it"),
        pytest.param("opus[1m]-new", "chat", "standard", id="brackets are text"),
    ],
)
async def test_which_model_and_class_a_name_means(served, asked, model, class_name):
    route = (await served.route(model=asked)).json()
    assert (route["model"], route["budget"]["class"]) == (model, class_name)


@pytest.mark.parametrize(
    ("asked", "code", "message"),
    [
        ("gpt-4", "model_not_found", "did you mean 'gpt-4o'?"),
        ("Claude-opus", "model_not_found", "There is no model 'Claude-opus'"),
        ("my-claude-opus", "model_not_found", "There is no model"),
        ("opus1", "model_not_found", "There is no model"),
        ("", "model_not_found", "There is no model"),
        pytest.param("b-" + "x" * MAX_NAME_CHARS, "model_not_found", "no model", id="too long"),
        ("claude-opus-5:btach", "class_not_found", "did you mean 'batch'?"),
    ],
)
async def test_a_name_that_means_nothing_says_so(served, asked, code, message):
    error = (await served.chat(model=asked)).json()["error"]
    assert error["code"] == code
    assert message in error["message"]


async def test_the_upstream_gets_its_own_id_and_the_caller_its_own_name(served, upstream):
    asked = 'claude-"ø\\\r\n%s'
    assert (await served.chat(model=asked)).json()["model"] == asked
    events = events_of(await served.chat(model=asked, stream=True))
    assert {event["model"] for event in events} == {asked}
    assert [call.body["model"] for call in upstream.calls] == [MODEL, MODEL]


async def test_exact_aliases_are_listed_and_any_match_is_retrieved(served):
    listed = (await served.http.get("/v1/models")).json()["data"]
    assert [(entry["id"], entry["root"]) for entry in listed] == [
        ("chat", "chat"),
        ("gpt-4o", "chat"),
        ("small", "small"),
        ("claude-tiny", "small"),
        ("gpt-4o:mini", "small"),
        ("claude-own", "claude-own"),
    ]
    for asked in ("claude-haiku", "claude-haiku:batch"):
        entry = (await served.http.get(f"/v1/models/{asked}")).json()
        assert (entry["id"], entry["root"]) == ("claude-haiku", "small")


async def test_an_alias_is_no_way_round_a_keys_models(upstream):
    keys = {"web": {"key": "web-key", "models": ["chat"]}}
    async with gateway_for({"gpu": upstream.config()}, models=MODELS, keys=keys) as served:
        served.http.headers["authorization"] = "Bearer web-key"
        assert (await served.chat(model="claude-opus")).status_code == 200
        for asked in ("claude-tiny", "claude-haiku", "claude-haiku:batch"):
            assert (await served.chat(model=asked)).json()["error"]["code"] == "model_not_allowed"
            assert (await served.http.get(f"/v1/models/{asked}")).status_code == 403
        listed = (await served.http.get("/v1/models")).json()["data"]
        assert "claude-tiny" not in (await served.chat(model="tiny")).text
    assert [entry["id"] for entry in listed] == ["chat", "gpt-4o"]
    assert len(upstream.calls) == 1


async def test_a_reload_moves_and_removes_aliases(served, upstream):
    assert (await served.route(model="claude-opus")).json()["model"] == "chat"
    models = {"chat": {"backends": "gpu"}, "small": {"backends": "gpu", "aliases": "claude-*"}}
    values = {"backends": {"gpu": upstream.config()}, "models": models}
    served.gateway.reload(validate(values, "test"))
    assert (await served.route(model="claude-opus")).json()["model"] == "small"
    assert (await served.route(model="gpt-4o")).status_code == 404


async def test_with_no_models_claude_codes_own_names_get_the_fix(upstream):
    async with gateway_for({"gpu": upstream.config()}, models={}) as served:
        reply = await served.chat(model="claude-haiku-4-5")
    assert reply.status_code == 404
    assert f"use one of: {MODEL}" in reply.text and "ANTHROPIC_DEFAULT_" in reply.text


async def test_made_up_names_reach_no_metric_log_or_ledger(upstream, tmp_path):
    models = {"chat": {"backends": "gpu", "aliases": "*"}}
    config = {"backends": {"gpu": upstream.config()}, "models": models}
    (tmp_path / "router.yaml").write_text(yaml.safe_dump(config))
    async with gateway_process(tmp_path, "serve", "--config", "router.yaml") as served:
        names = ("invented-1", "invented-2:batch", "invented-3:invented", "")
        assert [(await served.chat(model=it)).status_code for it in names] == [200, 200, 400, 404]

        async def ledger_has_both():
            usage = await served.http.get("/admin/usage", params={"model": "chat"})
            return usage.json()["total"]["requests"] == 2

        await eventually(ledger_has_both)
        assert await served.metric("router_requests_total", model="chat") == 2
        for path in ("/metrics", "/admin/usage?group_by=model", "/admin/decisions"):
            page = (await served.http.get(path)).text
            assert "chat" in page and "invented" not in page, path
    log = "".join(served.output)
    # Two answers and one refusal.
    assert log.count('"model":"chat"') == 3 and "invented" not in log
