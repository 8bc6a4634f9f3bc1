import json
import re
from dataclasses import replace
from random import Random

import pytest

from backends.sim import profiles
from backends.sim.fleet import GPU, GROQ
from backends.sim.wire import backends_config, serve_fleet
from backends.types import Price
from router.lab import virtual
from router.lab.errors import LabError
from router.lab.own_config import read_own_model
from router.lab.plan.catalogue import figures
from router.lab.plan.offers import load_catalogue, shortlist
from router.lab.plan.own_fleet import own_fleet
from router.lab.workload import synthetic, with_budgets
from router.policy.policy import Policy
from router.policy.types import Settings
from tests.support.gateway import gateway_for

MINE = """\
version: 1
options:
  mine:
    kind: vllm
    engine: {base_ms: 10, prefill_ms: 0.1, seq_ms: 0.05, kv_ms: 3e-5}
    on_demand: {hourly: $4.50}
"""


def load(tmp_path, text):
    path = tmp_path / "mine.yaml"
    path.write_text(text)
    return load_catalogue(path)


def test_every_shipped_number_has_a_basis_and_a_dated_source():
    catalogue = load_catalogue()
    for option in catalogue.options.values():
        for _, figure in figures(option):
            assert figure.basis in ("measured", "fitted", "guessed")
            assert re.search(r"20\d\d-\d\d", catalogue.sources[figure.source].date)


def test_the_catalogue_and_the_simulator_describe_the_same_engines():
    options = load_catalogue().options
    assert options["h100x2"].profile() == profiles.H100_X2
    assert options["h100x4"].profile() == profiles.H100_X4
    assert options["h100x8"].profile() == profiles.H100_X8
    assert options["tpu-v6e-8"].profile() == profiles.TPU_V6E_8
    assert options["groq"].profile().decode_ms == profiles.GROQ.decode_ms


def test_no_chip_is_offered_for_a_model_that_was_not_measured_on_it():
    listed = shortlist([load_catalogue()], "openai/gpt-oss-120b")
    assert list(listed.options) == ["oss-h100x2", "oss-h100x4", "oss-groq"]
    assert listed.absent_chips == ["TPU v6e"]
    with pytest.raises(LabError, match="no data for 'mistral'"):
        shortlist([load_catalogue()], "mistral")


def test_own_hardware_joins_the_model_that_it_serves(tmp_path):
    mine = load(tmp_path, MINE + "    served_as: openai/gpt-oss-120b\n")
    listed = shortlist([load_catalogue(), mine])
    assert (listed.model, listed.warnings) == ("gpt-oss-120b", [])
    assert listed.offers(24)["mine"].monthly_usd == pytest.approx(4.5 * 730)


def test_own_hardware_with_another_model_is_flagged_or_planned_alone(tmp_path):
    catalogues = [load_catalogue(), load(tmp_path, MINE + "    served_as: Qwen3-32B\n")]
    assert "as if that were llama-3.3-70b" in shortlist(catalogues).warnings[0]
    assert list(shortlist(catalogues, "qwen3").options) == ["mine"]


def test_own_options_with_different_models_are_not_mixed(tmp_path):
    qwen = load(tmp_path, MINE + "    served_as: Qwen3-32B\n")
    small = load(tmp_path, MINE.replace("mine", "small") + "    served_as: SmolLM2\n")
    listed = shortlist([load_catalogue(), qwen, small], "qwen3")
    assert list(listed.options) == ["mine"]
    assert listed.warnings == ["small is left out: it serves SmolLM2, not qwen3."]


def test_a_written_catalogue_reads_back(tmp_path):
    assert load(tmp_path, load_catalogue().to_yaml()) == load_catalogue()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", ":1: version: this release reads version 1"),
        ("$4.50", "-1", ":6: options.mine.on_demand.hourly"),
        ("$4.50", "'4,50'", "not an amount in US dollars"),
        ("$4.50", "4,50", "a comma splits a number"),
        ("$4.50", "{valeu: 4, basis: guessed}", "did you mean 'value'"),
        ("$4.50", "{value: 4, source: quote}", "'quote' is not under sources"),
        ("base_ms", "bas_ms", "did you mean 'base_ms'"),
        ("on_demand: {hourly: $4.50}", "committed: [{yrs: 1, hourly: 3}]", "did you mean 'years'"),
        ("on_demand: {hourly: $4.50}", "watts: 700", "add a way to pay"),
        ("kind: vllm", "kind: vllm\n    per_token: {input: 1, output: 1}", "make it two options"),
        (MINE, "", "start with `options:`"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(LabError, match=re.escape(message)):
        load(tmp_path, MINE.replace(old, new))


CONFIG = """\
backends:
  gpu: {kind: vllm, url: "http://127.0.0.1:1", price: {hourly: 8}, watts: 1500}
  groq: {kind: groq, api_key: k, model: m, price: {input: 0.5, output: 1}}
  idle: {kind: vllm, url: "http://127.0.0.1:2", price: {hourly: 8}}
"""


def learned_catalogue(config, directory):
    fleet = own_fleet(read_own_model(config, None), directory)
    return fleet.catalogue, {backend.name: backend.speed for backend in fleet.backends}


def test_what_a_gateway_has_learned_becomes_options(tmp_path):
    policy = Policy(Settings(), Random(0))
    virtual.run(policy, with_budgets(synthetic(120)), [GPU, GROQ])
    snapshot = policy.snapshot()
    snapshot["endpoints"] = {
        "vllm http://127.0.0.1:1/v1 org/model": snapshot["endpoints"]["gpu"],
        "groq https://api.groq.com/openai/v1 m": snapshot["endpoints"]["groq"],
    }
    (tmp_path / "learned.json").write_text(json.dumps(snapshot))
    (tmp_path / "config.yaml").write_text(CONFIG)

    catalogue, speeds = learned_catalogue(tmp_path / "config.yaml", tmp_path)
    gpu, groq = catalogue.options["gpu"], catalogue.options["groq"]
    assert speeds == {"gpu": "learned", "groq": "learned", "idle": "assumed"}
    assert (gpu.served_as, gpu.watts.value, gpu.on_demand.hourly.value) == ("org/model", 1500, 8)
    assert gpu.profile().base_ms == pytest.approx(GPU.profile.base_ms, rel=0.25)
    assert gpu.profile().prefill_ms == pytest.approx(GPU.profile.prefill_ms, rel=0.25)
    assert dict(groq.profile().decode_ms)[0.5] == pytest.approx(2.63, rel=0.3)
    assert groq.per_token.price().output == 1
    assert groq.hosted.tokens_per_minute.basis == "guessed"
    listed = shortlist([load_catalogue(), catalogue])
    assert (listed.offers(24)["groq"].chip, listed.absent_chips) == ("Groq LPU", [])


async def test_a_live_gateways_backends_are_planned_with(tmp_path):
    fleet = [replace(GPU, price=Price()), GROQ]
    async with serve_fleet(fleet) as servers:
        backends = backends_config(servers)
        del backends["gpu"]["model"]
        backends["groq"]["rate"] = {"tokens_per_minute": 500_000}
        config = tmp_path / "router.yaml"
        config.write_text(json.dumps({"backends": backends}))
        async with gateway_for(backends, tmp_path) as served:
            for name in backends:
                reply = await served.chat(provider={"only": [name]}, max_tokens=8, stream=True)
                assert reply.headers["x-router-backend"] == name

    # What the same server ran before must not be averaged in.
    learned = json.loads((tmp_path / "learned.json").read_text())
    identity, profile = next(iter(learned["endpoints"].items()))
    before = {f"{identity}-before": profile | {"peak_sequences": 999}}
    learned["endpoints"] = before | learned["endpoints"]
    (tmp_path / "learned.json").write_text(json.dumps(learned))

    catalogue, speeds = learned_catalogue(config, tmp_path)
    gpu, groq = catalogue.options["gpu"], catalogue.options["groq"]
    assert (speeds["gpu"], gpu.served_as) == ("learned", servers["gpu"].options.model)
    assert (gpu.max_replicas, gpu.profile().max_sequences) == (1, 16)
    assert groq.profile().tokens_per_minute == 500_000


def test_a_learned_file_that_is_damaged_is_named(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "learned.json").write_text("[")
    with pytest.raises(LabError, match="cannot use"):
        learned_catalogue(tmp_path / "config.yaml", tmp_path)


def test_a_logged_model_with_a_class_is_the_config_s_model(tmp_path):
    config = tmp_path / "router.yaml"
    config.write_text(
        "backends: {gpu: {kind: vllm, url: 'http://127.0.0.1:1'}}\n"
        "models: {chat: {backends: [gpu]}, code: {backends: [gpu]}}"
    )
    model = read_own_model(config, "chat")
    assert model.answers_to("chat:realtime") and model.belongs_to_another("code:batch")
