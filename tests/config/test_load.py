import re
from pathlib import Path

import pytest

from backends.types import Price
from router.config.errors import ConfigError
from router.config.load import load_config

ROOT = Path(__file__).parents[2]
GOOD = """\
backends:
  gpu:
    kind: vllm
    url: http://127.0.0.1:8000
    api_key: ${GPU_KEY}
    price: {input: 0.15, output: 0.60}
models:
  chat: {backends: [gpu]}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_KEY", "secret-key\r\n")

    def load(text, encoding="utf-8"):
        path = tmp_path / "router.yaml"
        path.write_bytes(text.encode(encoding))
        return load_config(path)

    return load


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_each_example_loads(path, monkeypatch, tmp_path):
    for name in re.findall(r"\$\{(\w+)\}", path.read_text()):
        monkeypatch.setenv(name, f"value-of-{name}")
    (tmp_path / "vllm").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config = load_config(path)
    assert "gpt-oss" in config.backends["groq"].model


@pytest.mark.parametrize("typed", ['"0.15"', "$0.15", "'$ 0.15'", "0.15 USD", "15e-2", ".15"])
def test_a_price_is_read_as_people_type_it(load, typed):
    assert load(GOOD.replace("0.15", typed)).backends["gpu"].price.price() == Price(0.15, 0.6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(load, encoding):
    assert load(GOOD.replace("\n", "\r\n"), encoding) == load(GOOD)


def test_text_copied_from_a_web_page_loads(load):
    assert load(GOOD.replace(" ", "\u00a0").replace("vllm", "vLLM")) == load(GOOD)


def test_a_key_loses_its_trailing_newline_and_is_never_shown(load):
    config = load(GOOD)
    assert config.backends["gpu"].api_key.get_secret_value() == "secret-key"
    assert "secret-key" not in repr(config)


def test_yaml_does_not_guess_at_text(load):
    config = load(GOOD + "keys:\n  no: {key: 0123}\n")
    assert config.keys["no"].key[0].get_secret_value() == "0123"


def test_variables_work_inside_braces_and_have_defaults_and_comments_need_none(load):
    config = load(GOOD + "# ${UNSET}\nkeys: {a: {key: ${GPU_KEY}}}\nserver: {port: ${UNSET:-81}}")
    assert config.keys["a"].key[0].get_secret_value() == "secret-key"
    assert config.server.port == 81


def test_anchors_and_empty_sections_work(load):
    text = (
        "backends:\n  a: &a {kind: vllm, url: 'http://a'}\n  b: {<<: *a, url: 'http://b'}\nkeys:\n"
    )
    assert load(text).backends["b"].url == ("http://b",)


def test_a_changed_built_in_class_keeps_its_other_limits(load):
    budget = load(GOOD + "classes: {voice: {ttft_ms: 300}}").classes["voice"].budget("voice")
    assert (budget.ttft_s, budget.tpot_s) == (0.3, 0.05)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("url:", "ulr:", ":4: backends.gpu.ulr: is not a setting; did you mean 'url'?"),
        (
            "output:",
            "outptu:",
            ":6: backends.gpu.price.outptu: is not a setting; did you mean 'out",
        ),
        ("models:", "modles:", ":7: modles: is not a setting; did you mean 'models'?"),
        ("[gpu]", "[gpus]", ":8: models.chat.backends: 'gpus' is not defined; did you mean 'gpu'?"),
        ("vllm", "vlm", ":3: backends.gpu.kind: should be 'vllm', 'groq', 'tpu' or 'openai'"),
        ("0.15", "cheap", ":6: backends.gpu.price.input: not an amount in US dollars"),
        ("0.15", "0,15", ":6: backends.gpu.price: a comma splits a number"),
        ("0.15", "-1", "price.input: should be greater than or equal to 0"),
        ("0.15", "nan", "price.input: should be a finite number"),
        ("0.15", "0.00000015", "price.input: looks like USD per token"),
        ("${GPU_KEY}", "$GPU_KEY", ":5: backends.gpu.api_key: this is a variable's name"),
        ("models:", "keys: {a: {key: os.environ/KEY}}\nmodels:", "write it like ${NAME}"),
        ("{input: 0.15, output: 0.60}", "8", "price: expected {key: value} pairs; its keys are in"),
        ("models:", "timeouts: {idle_s: 30s}\nmodels:", "idle_s: expected a number, with no unit"),
        (":8000", ",http://b", "backends.gpu.url: write several URLs as a list"),
        ("[gpu]", "[gpu], aliases: chat", ":8: models.chat.aliases: 'chat' is the name of a model"),
        (
            "[gpu]}",
            "[gpu], aliases: a*}\n  small: {backends: gpu, aliases: [b, a*]}",
            ":9: models.small.aliases: 'a*' is already an alias of chat; remove one",
        ),
        (
            "[gpu]}",
            "[gpu], aliases: big}\nkeys: {a: {key: secret-key, models: big}}",
            ":9: keys.a.models: 'big' is an alias; name its model, chat",
        ),
        ("[gpu]", "[gpu], aliases: 'a, b'", "an alias has no space or comma; write several as ["),
        ("[gpu]", "[gpu], aliases: ['']", "an alias is empty"),
        ("[gpu]", "[gpu], aliases: [*]", ":8: is not valid YAML: a value that starts with * needs"),
        ("[gpu]", "[gpu], aliases: [*-mini]", "a value that starts with * needs quotes"),
        ("[gpu]", "[gpu], hosted_tools: run", "hosted_tools: should be 'ignore' or 'reject'"),
        ("[gpu]", "[gpu, gpu]", ":8: models.chat: backends lists one name twice"),
        ("backends:\n", "```yaml\nbackends:\n", ":1: is not valid YAML: remove the backticks"),
        (", output: 0.60", "", "price: give both input and output"),
        ("GPU_KEY", "NOT_SET", ":5: backends.gpu.api_key: the environment variable NOT_SET is not"),
        ("http://", "", "backends.gpu.url: not an HTTP URL"),
        ("http://", "http://me:secret-key@", "may hold no user, password or query"),
        ("    kind", "\tkind", ":3: is not valid YAML: indent with spaces"),
        ("    url:", "    kind: tpu\n    url:", ":4: backends.gpu.kind: is given twice"),
        ("models:", "keys: {a: {key:secret-key}}\nmodels:", "put a space after the colon"),
        ("models:", "server: {host: 0.0.0.0}\nmodels:", "add keys, or opt in"),
        ("kind: vllm", "kind: vllm\n    launch: {model: m, command: nope}", "nope was not found"),
        (GOOD, "backends: {a: {kind: openai, url: 'http://a'}}", "backends.a: add price"),
        (GOOD, "", "has no settings"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, old, new, message):
    with pytest.raises(ConfigError) as raised:
        load(GOOD.replace(old, new))
    assert "router.yaml" in str(raised.value)
    assert message in str(raised.value)
    assert "secret-key" not in str(raised.value)


def test_a_missing_file_says_so(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot be read"):
        load_config(tmp_path / "absent.yaml")


def test_a_name_with_a_dot_does_not_move_a_mistake_to_another_line(load):
    with pytest.raises(ConfigError, match=r"router.yaml:9: models.llama-3.1.backends: 'tpu'"):
        load(GOOD + "  llama-3.1: {backends: [tpu]}\n")
