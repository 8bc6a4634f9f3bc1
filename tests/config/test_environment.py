import os

import pytest

from router.config.environment import config_from_environment
from router.config.errors import ConfigError
from tests.support.scripted import Scripted

PRICING = {"prompt": "0.00000015", "completion": "0.0000006"}


@pytest.fixture
def configure(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("VLLM_", "TPU_", "GROQ_"))]:
        monkeypatch.delenv(name)

    def configure(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return config_from_environment({})

    return configure


async def test_a_list_of_servers_may_be_typed_loosely(configure):
    config = await configure(VLLM_URL="127.0.0.1:1, http://127.0.0.1:2/v1,")
    assert config.backends["gpu"].url == ("http://127.0.0.1:1", "http://127.0.0.1:2/v1")


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [("TPU_URL", "127.0.0.1:1,127.0.0.1:x", "not an HTTP URL"), ("VLLM_API_KEY", "a b", "the key")],
)
async def test_a_mistake_names_its_variable(configure, name, value, problem):
    with pytest.raises(ConfigError, match=f"^{name}: {problem}"):
        await configure(VLLM_URL="127.0.0.1:1", **{name: value})


async def test_groqs_priced_models_are_served_with_the_likeliest_first(configure):
    async with Scripted() as groq:
        groq.pages["/models"]["data"] += [
            {"id": name, "pricing": PRICING} for name in ("guard", "openai/gpt-oss-120b")
        ]
        config = await configure(GROQ_API_KEY="gsk_test", GROQ_BASE_URL=groq.url)
    models = [(name, backend.model) for name, backend in config.backends.items()]
    assert models == [("groq", "openai/gpt-oss-120b"), ("groq/guard", "guard")]


async def test_groq_with_no_prices_says_so(configure):
    async with Scripted() as groq:
        with pytest.raises(ConfigError, match="no model with a price"):
            await configure(GROQ_API_KEY="gsk_test", GROQ_BASE_URL=groq.url)
