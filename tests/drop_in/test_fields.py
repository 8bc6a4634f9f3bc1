"""Template switches, and the settings that change a request's fields for one backend."""

import re

import pytest
import yaml

from router.config.errors import ConfigError
from router.config.load import load_config
from tests.drop_in.engine import Engine
from tests.faults.rig import rig_of
from tests.support.gateway import HELLO, gateway_for
from tests.support.scripted import Call, Scripted

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# As Qwen3's model card has it.
QWEN3 = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5, **NO_THINKING}
REASONS = {"supported_features": ["reasoning"]}


async def sent(kind, fields, model=None, **settings):
    """The body that a backend gets, or else the reason why it gets none."""
    async with Scripted(**model or {}) as upstream:
        backend = upstream.config(kind, **settings) | {
            "model": upstream.pages["/models"]["data"][0]["id"]
        }
        async with gateway_for({"one": backend}) as served:
            route = (await served.route(**fields)).json()
            await served.chat(**fields)
            [decision] = (await served.http.get("/admin/decisions")).json()["data"]
    if not upstream.calls:
        return route["candidates"][0]["detail"]
    assert decision["attempts"][0]["changes"] == route["changes"]
    return upstream.calls[0].body | {"changes": route["changes"]}


async def test_plain_switches_and_a_salt_reach_vllm():
    fields = QWEN3 | {"cache_salt": "team-a"}
    assert (fields | {"changes": []}).items() <= (await sent("vllm", fields)).items()


@pytest.mark.parametrize(
    "switches",
    [
        {"chat_template": "{% for a in range(9) %}{% endfor %}"},
        {"tokenize": True},
        {"padding": "max_length", "max_length": 10**9},
        {"pad_to_multiple_of": 10**9},
        {"tools": "x"},
        {"anything": {"nested": 1}},
        {"anything": "x" * 5000},
        "enable_thinking",
    ],
)
async def test_what_could_replace_the_template_or_stall_the_server_is_refused(switches):
    assert "pass_fields" in await sent("vllm", {"chat_template_kwargs": switches})


@pytest.mark.parametrize(
    ("model", "fields", "effort"),
    [
        (REASONS, NO_THINKING, "none"),
        (REASONS, {"chat_template_kwargs": {"thinking": True}}, None),
        (REASONS, NO_THINKING | {"reasoning_effort": "low"}, "low"),
        ({"supported_features": []}, NO_THINKING, None),
        ({"id": "gpt-oss"}, {"chat_template_kwargs": {"reasoning_effort": "high"}}, "high"),
    ],
)
async def test_groq_gets_the_switch_under_its_own_name(model, fields, effort):
    body = await sent("groq", fields, model)
    assert (body.get("reasoning_effort"), "chat_template_kwargs" in body) == (effort, False)


@pytest.mark.parametrize(
    ("kind", "model", "fields"),
    [
        ("groq", REASONS, QWEN3),
        ("groq", REASONS, {"cache_salt": "a", "chat_template_kwargs": {"persona": "x"}}),
        ("groq", {"id": "gpt-oss"}, NO_THINKING),
        ("groq", {"max_completion_tokens": 100}, {"max_tokens": 101}),
        ("vllm", {"max_model_len": 100}, {"max_completion_tokens": 101}),
        ("tpu", {}, {"repetition_penalty": 1.1}),
        ("tpu", {}, {"seed": 1}),
    ],
)
async def test_the_setting_that_a_refusal_names_lets_the_request_through(kind, model, fields):
    [setting] = re.findall(r"; (.*) would allow it", await sent(kind, fields, model))
    assert (await sent(kind, fields, model, **yaml.safe_load(setting)))["changes"]


async def test_no_setting_is_offered_for_a_field_that_cannot_be_dropped():
    assert await sent("groq", {"n": 2, "cache_salt": "a"}) == "does not support n, cache_salt"


async def test_each_setting_and_its_record():
    settings = {
        "drop_fields": ["top_k", "min_p"],
        "rename_fields": {"max_completion_tokens": "max_tokens"},
        "set_fields": {"service_tier": "flex", "temperature": 0.2},
        "default_max_tokens": 500,
    }
    body = await sent("groq", {"top_k": 5, "temperature": 1}, **settings)
    del body["model"], body["messages"]
    assert body == {
        "temperature": 1,
        "service_tier": "flex",
        "max_tokens": 500,
        "changes": [
            "dropped top_k",
            "set max_tokens to 500",
            "set service_tier",
            "renamed max_completion_tokens to max_tokens",
        ],
    }


async def test_one_backends_settings_do_not_reach_the_next():
    settings = {"a": {"drop_fields": "top_k", "default_max_tokens": 5, "set_fields": {"seed": 1}}}
    async with rig_of(
        Call.hang, Call.answer, backends=settings, timeouts={"response_s": 0.2}
    ) as rig:
        await rig.served.chat(top_k=5)
    assert rig.b.calls[0].body.keys() == {"model", "messages", "top_k"}


async def test_a_clamped_limit_does_not_send_the_request_to_a_longer_context():
    clamped = {"a": {"clamp_max_tokens": True}}
    async with rig_of(Engine(), Engine(context=200_000), backends=clamped) as rig:
        for limit in (128_000, 9):
            await rig.served.chat(max_tokens=limit)
    assert [call.body["max_tokens"] for call in rig.a.calls] == [2048, 9]


@pytest.mark.parametrize("has_headers", [True, False])
async def test_groq_always_gets_a_limit_and_one_that_its_quota_allows(has_headers):
    async def small_plan(call):
        if call.body["max_completion_tokens"] < 6000:
            return await call.answer()
        quota = {"x-ratelimit-limit-tokens": 6000, "x-ratelimit-remaining-tokens": 6000}
        error = {"message": "Request too large", "code": "rate_limit_exceeded"}
        error["message"] += "" if has_headers else " (TPM): Limit 6000, Requested 8200"
        return await call.reply({"error": error}, 413, quota if has_headers else {})

    async with Scripted(small_plan) as groq, gateway_for({"groq": groq.config("groq")}) as served:
        assert [(await served.chat()).status_code for _ in range(2)] == [200, 200]
    assert [call.body["max_completion_tokens"] for call in groq.calls] == [8192, 2048, 2048]


def load(tmp_path, setting):
    path = tmp_path / "config.yaml"
    path.write_text(f"backends:\n  gpu:\n    kind: vllm\n    url: http://a\n    {setting}\n")
    return load_config(path).backends["gpu"]


def test_set_fields_keep_their_types(tmp_path):
    setting = "set_fields: {top_k: 20, tier: flex, kwargs: {a: False, b: [0.5, 007]}}"
    expected = {"top_k": 20, "tier": "flex", "kwargs": {"a": False, "b": [0.5, "007"]}}
    assert load(tmp_path, setting).set_fields == expected


@pytest.mark.parametrize(
    "setting",
    [
        "drop_fields: [max_tokens]",
        "set_fields: {n: 4}",
        "rename_fields: {user: model}",
        "rename_fields: {user: max_tokens}",
        "rename_fields: {max_tokens: n}",
    ],
)
def test_no_setting_changes_what_caps_and_replies_rely_on(tmp_path, setting):
    with pytest.raises(ConfigError, match=f"{setting.split(':')[0]} cannot change"):
        load(tmp_path, setting)


@pytest.mark.parametrize("dropped", [[], ["reasoning_effort"]])
async def test_a_dropped_effort_does_not_come_back_from_a_translation(dropped):
    body = await sent("groq", NO_THINKING, REASONS, drop_fields=dropped)
    async with rig_of(Call.answer, backends={"a": {"drop_fields": dropped}}) as rig:
        asked = {"messages": HELLO, "max_tokens": 9, "output_config": {"effort": "high"}}
        await rig.served.http.post("/v1/messages", json={"model": "chat", **asked})
    assert ("dropped chat_template_kwargs" in body["changes"]) == bool(dropped)
    for upstream_body in (body, rig.a.calls[0].body):
        assert ("reasoning_effort" in upstream_body) == (not dropped)
