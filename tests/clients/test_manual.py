"""The configs, the OpenRouter request and the table of versions that the docs show to clients."""

import json
import re
from contextlib import AsyncExitStack
from pathlib import Path

import yaml

from router.config.load import load_config
from tests.clients.manual import DOCS, PAGE, blocks_under
from tests.drop_in.engine import Engine
from tests.faults.rig import fails
from tests.support.gateway import gateway_for
from tests.support.scripted import Scripted


async def test_the_litellm_config_moved_over_serves_the_same_callers(tmp_path, monkeypatch):
    before, after = blocks_under("Move from LiteLLM", (DOCS / "from-litellm.md").read_text())
    monkeypatch.setenv("GROQ_API_KEY", "gsk_test")
    monkeypatch.setenv("LITELLM_MASTER_KEY", "sk-master")
    (tmp_path / "config.yaml").write_text(after)
    config = load_config(tmp_path / "config.yaml")
    values = config.model_dump(by_alias=True, exclude_unset=True)
    values["keys"]["master"]["key"] = config.keys["master"].key[0].get_secret_value()
    values["backends"]["groq"]["api_key"] = config.backends["groq"].api_key.get_secret_value()
    values["server"]["port"] = 0

    deployments = dict(zip(values["backends"], yaml.safe_load(before)["model_list"], strict=True))
    async with AsyncExitStack() as stack:
        upstreams = {}
        for name, deployment in deployments.items():
            engine = Engine(deployment["litellm_params"]["model"].split("/", 1)[1])
            engine.pages["/models"]["data"][0]["pricing"] = {"prompt": "1e-7", "completion": "6e-7"}
            upstreams[name] = await stack.enter_async_context(engine)
            values["backends"][name]["url"] = engine.url
        served = await stack.enter_async_context(gateway_for(**values))
        client = await stack.enter_async_context(served.openai("sk-master"))

        for name, deployment in deployments.items():
            create = client.embeddings.create if "embed" in name else client.responses.create
            only = {"routing": {"only": [name]}}
            await create(model=deployment["model_name"], input="Hello", extra_body=only)
        for _ in range(6):
            assert (await client.responses.create(model="chat", input="Hello")).model == "chat"
        assert len(upstreams["small-gpu"].calls) == 1
        upstreams["gpu"].script = upstreams["groq"].script = fails(500)
        assert (await client.responses.create(model="chat", input="Hello")).model == "small"


async def test_the_openrouter_request():
    [body] = blocks_under("OpenRouter")
    async with (
        Scripted() as gpu,
        Scripted() as groq,
        gateway_for({"gpu": gpu.config(), "groq": groq.config("groq")}) as served,
    ):
        reply = await served.chat(**json.loads(body))
    assert (reply.status_code, reply.headers["x-router-backend"]) == (200, "groq")


async def test_the_cors_config():
    [section] = blocks_under("Browsers")
    async with (
        Scripted() as gpu,
        gateway_for({"gpu": gpu.config()}, **yaml.safe_load(section)) as served,
    ):
        reply = await served.chat({"origin": "https://app.example.com"})
    assert reply.status_code == 200
    assert "x-router-backend" in reply.headers["access-control-expose-headers"]


def test_the_versions_listed_are_those_pinned():
    here = Path(__file__).parent
    python = dict(re.findall(r"(\S+)==(\S+)", (here / "requirements.lock").read_text()))
    node = json.loads((here / "package.json").read_text())["dependencies"]
    pinned = [python[name] for name in ("openai", "openai-agents", "langchain-openai")]
    pinned += [version for name, version in node.items() if name != "zod"]
    assert sorted(re.findall(r"(?<![\d.])\d+\.\d+\.\d+(?![\d.])", PAGE)) == sorted(pinned)
