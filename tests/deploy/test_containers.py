"""The Dockerfile, Compose and the workflow, as far as they can be checked with no engine."""

import json
import os
import re
import shutil
from pathlib import PurePosixPath

import pytest
import yaml

from router.config.errors import ConfigError
from router.config.load import load_config
from tests.deploy.support import DEPLOY, ROOT, needs, run

KEYS = "ROUTER_API_KEY=app\nROUTER_ADMIN_KEY=admin\n"


@pytest.fixture
def compose(tmp_path):
    """A profile's services, with these lines added to a copy of .env.example."""

    def services(profile, variables=""):
        shutil.copy(DEPLOY / "compose.yaml", tmp_path)
        (tmp_path / ".env").write_text((DEPLOY / ".env.example").read_text() + variables)
        command = ("docker-compose", f"--profile={profile}", "config", "--format=json")
        text = run(*command, cwd=tmp_path, env={"PATH": os.environ["PATH"]})
        return json.loads(text.replace(str(tmp_path), str(DEPLOY)))["services"]

    return services


@pytest.fixture
def config_of(monkeypatch):
    def load(service):
        environment = {name: value or "" for name, value in service["environment"].items()}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return load_config(on_host(service, service["command"][-1].removeprefix("--config=")))

    return load


def on_host(service, path):
    """The file that a container sees at this path."""
    path = PurePosixPath(path)
    [mount] = [volume for volume in service["volumes"] if path.is_relative_to(volume["target"])]
    return DEPLOY / mount["source"] / path.relative_to(mount["target"])


def test_the_build_context_is_what_the_dockerfile_copies_and_no_more():
    copies = re.findall(r"^COPY (?!--)(.+) \S+$", (DEPLOY / "Dockerfile").read_text(), re.M)
    copied = set(" ".join(copies).split())
    ignore = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in ignore
    assert {line[1:] for line in ignore if line.startswith("!")} == copied
    assert all((ROOT / name).exists() for name in copied)


@needs("docker-compose")
@pytest.mark.parametrize(
    ("profile", "own"), [("demo", ["demo"]), ("serve", ["gateway"]), ("gpu", ["gateway", "vllm"])]
)
def test_each_profile_is_watched_and_published_on_loopback_only(compose, profile, own):
    services = compose(profile)
    assert set(services) == {*own, "prometheus", "grafana"}
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}

    prometheus = on_host(services["prometheus"], "/etc/prometheus/prometheus.yml")
    [job] = yaml.safe_load(prometheus.read_text())["scrape_configs"]
    gateway = services[own[0]]
    names = (gateway["networks"]["default"] or {}).get("aliases", own[:1])
    assert job["static_configs"] == [{"targets": [f"{names[0]}:{gateway['ports'][0]['target']}"]}]


@needs("docker-compose")
def test_grafana_is_given_the_dashboards_and_this_prometheus(compose):
    services = compose("demo")
    grafana = services["grafana"]

    def provisioned(kind):
        [path] = on_host(grafana, f"/etc/grafana/provisioning/{kind}").iterdir()
        return yaml.safe_load(path.read_text())

    [provider] = provisioned("dashboards")["providers"]
    assert len(list(on_host(grafana, provider["options"]["path"]).glob("*.json"))) == 4
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert on_host(grafana, home).exists()
    [source] = provisioned("datasources")["datasources"]
    prometheus = on_host(services["prometheus"], "/etc/prometheus/prometheus.yml")
    interval = yaml.safe_load(prometheus.read_text())["global"]["scrape_interval"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert source["jsonData"]["timeInterval"] == interval


@needs("docker-compose")
def test_the_gpu_profile_serves_its_own_vllm(compose, config_of):
    config = config_of(compose("gpu", KEYS)["gateway"])
    assert {name: it.url for name, it in config.backends.items()} == {"gpu": ("http://vllm:8000",)}


@needs("docker-compose")
def test_a_groq_key_adds_groq_with_the_same_model_and_a_cap(compose, config_of):
    services = compose("gpu", KEYS + "GROQ_API_KEY=gsk_test\nMODEL=a/b\nVLLM_ARGS=--x=1 --y\n")
    groq = config_of(services["gateway"]).backends["groq"]
    assert services["vllm"]["command"] == ["a/b", "--port=8000", "--x=1", "--y"]
    assert groq.model == "a/b"
    assert groq.spend_usd.day


@needs("docker-compose")
def test_groqs_model_is_not_guessed_for_a_server_that_runs_elsewhere(compose, config_of):
    services = compose("serve", KEYS + "GROQ_API_KEY=gsk_test\nVLLM_URL=http://gpu:8000\n")
    with pytest.raises(ConfigError, match="GROQ_MODEL is not set"):
        config_of(services["gateway"])


@needs("docker-compose")
def test_the_gateway_has_no_default_key(compose, config_of):
    with pytest.raises(ConfigError, match="ROUTER_API_KEY is not set"):
        config_of(compose("serve")["gateway"])


@needs("actionlint")
def test_the_workflow_is_valid():
    run("actionlint", *(ROOT / ".github" / "workflows").iterdir())


TOOL_FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser=openai"]


@needs("docker-compose")
@pytest.mark.parametrize(
    ("variables", "model", "flags"),
    [
        ("", "openai/gpt-oss-20b", TOOL_FLAGS),
        ("MODEL=openai/gpt-oss-120b\n", "openai/gpt-oss-120b", TOOL_FLAGS),
        ("MODEL=Qwen/Qwen3-8B\n", "Qwen/Qwen3-8B", []),
    ],
)
def test_only_gpt_oss_is_started_with_its_tool_parser(compose, tmp_path, variables, model, flags):
    vllm = compose("gpu", f"{KEYS}{variables}VLLM_ARGS=--seed=1\n")["vllm"]
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    # `config` prints a dollar sign doubled, as the file has it.
    command = [word.replace("$$", "$") for word in vllm["entrypoint"] + vllm["command"]]
    started_with = run(*command, env={"PATH": f"{tmp_path}:{os.defpath}"}).split()
    assert started_with == ["serve", model, *flags, "--port=8000", "--seed=1"]


def test_the_launch_example_starts_gpt_oss_with_its_tool_parser():
    backends = yaml.safe_load((ROOT / "config" / "launch.yaml").read_text())["backends"]
    assert set(TOOL_FLAGS) <= set(backends["gpu"]["launch"]["args"])


@needs("docker-compose")
@pytest.mark.parametrize("groq", ["", "GROQ_API_KEY=gsk_test\nMODEL=a/b\n"])
def test_streams_are_kept_alive(compose, config_of, groq):
    assert config_of(compose("gpu", KEYS + groq)["gateway"]).timeouts.keepalive_s == 15
