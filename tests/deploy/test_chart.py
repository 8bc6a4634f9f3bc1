"""The Helm chart: what it renders, and whether Kubernetes and the gateway accept that."""

import base64
import json
import os
import tomllib
from functools import cache

import pytest
import yaml

from router.config.load import load_config
from tests.deploy.kube_api import define_kind, helm_for, kube_api
from tests.deploy.support import DEPLOY, ROOT, attempt, needs, run
from tests.support.prometheus import needs_prometheus

pytestmark = needs("helm")

CHART = DEPLOY / "helm" / "latency-router"
TEMPLATE = ("helm", "template", "prod", CHART, "--namespace=llm")
SINGLE, GKE = (f"--values={CHART / 'examples' / name}.yaml" for name in ("single", "gke"))
NAME = "prod-latency-router"
SECRETS = {
    "APP_KEY": "app:'key'#1",
    "ADMIN_KEY": "0123",
    "GROQ_API_KEY": "gsk_test",
    "STATE_URL": "redis://valkey.llm.svc:6379/0",
}
OWN_SECRETS = ("--set=existingSecret=", f"--set-json=secrets={json.dumps(SECRETS)}")
EVERY_OPTION = (
    *OWN_SECRETS,
    "--set=image.tag=v2,image.pullSecrets={registry},env.RETRIES=3,persistence.storageClass=ssd",
    "--set=service.type=LoadBalancer,service.annotations.a=b,serviceAccount.annotations.a=b",
    "--set=podLabels.a=b,podAnnotations.a=b,nodeSelector.a=b,tolerations[0].operator=Exists",
    "--set=disruptionBudget.maxUnavailable=25%,config.server.drain_s=0.5",
)
KEDA = (
    "--set=vllm.gpu.autoscaling.enabled=true,vllm.gpu.autoscaling.maxReplicas=8",
    "--set=keda.prometheusUrl=http://prometheus.monitoring.svc:9090",
)
KEDA_CRD = os.environ.get("KEDA_CRD")

needs_api_server = needs("kubectl", "kube-apiserver", "etcd", "openssl")


@cache
def render(*flags):
    return run(*TEMPLATE, *flags)


def find(kind, *flags, name=NAME):
    objects = yaml.load_all(render(*flags), yaml.SafeLoader)
    return next((o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, name)), None)


def pod(*flags, name=NAME):
    return find("Deployment", *flags, name=name)["spec"]["template"]


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)

    def load(*flags):
        path = tmp_path / "config.yaml"
        path.write_text(find("ConfigMap", *flags)["data"]["config.yaml"])
        return load_config(path, {"host": "0.0.0.0"})

    return load


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with kube_api(tmp_path_factory.mktemp("kube")) as command:
        for kind in ("ServiceMonitor", "PrometheusRule"):
            define_kind(command, "monitoring.coreos.com", kind)
        if KEDA_CRD:
            run(*command, "create", f"--filename={KEDA_CRD}")
            run(*command, "wait", "--for=condition=Established", "crd/scaledobjects.keda.sh")
        else:
            define_kind(command, "keda.sh", "ScaledObject", "v1alpha1")
        run(*command, "create", "namespace", "llm")
        yield command


@pytest.mark.parametrize("values", [SINGLE, GKE], ids=["single", "gke"])
def test_lint_passes(values):
    run("helm", "lint", "--strict", CHART, values)


def test_the_chart_deploys_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert pod(SINGLE)["spec"]["containers"][0]["image"] == f"latency-router:{project['version']}"


@needs_api_server
@pytest.mark.parametrize(
    ("flags", "pod_security"),
    [
        ((SINGLE,), "restricted"),
        ((SINGLE, *EVERY_OPTION), "restricted"),
        # vLLM's images run as root.
        ((GKE, "--set=vllm.gpu.cacheClaim=weights"), "baseline"),
    ],
    ids=["single", "every option", "gke"],
)
def test_a_real_api_server_accepts_every_object(kubectl, flags, pod_security):
    level = f"pod-security.kubernetes.io/warn={pod_security}"
    run(*kubectl, "label", "--overwrite", "namespace/llm", level)
    strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    accepted = run(*kubectl, "apply", *strictly, "--filename=-", input=render(*flags))
    assert accepted.count("created (server dry run)") == render(*flags).count("\nkind: ")


@needs_api_server
@pytest.mark.skipif(not KEDA_CRD, reason="needs KEDA_CRD: the path of KEDA's ScaledObject CRD")
def test_kedas_schema_accepts_the_scaled_objects(kubectl):
    scaled = render(
        GKE,
        *KEDA,
        '--set-json=vllm.tpu.autoscaling={"enabled": true, "minReplicas": 0, "maxReplicas": 2}',
        "--set=keda.metadata.unsafeSsl=true,keda.authenticationRef.name=prometheus",
        "--show-only=templates/keda.yaml",
    )
    apply = (*kubectl, "apply", "--dry-run=server", "--validate=strict", "--filename=-")
    assert run(*apply, input=scaled).count("created (server dry run)") == 2
    misspelt = scaled.replace("scaleDown", "scaledown")
    assert "unknown field" in attempt(*apply, input=misspelt).stderr


@needs_api_server
@pytest.mark.parametrize("from_the_start", [True, False], ids=["scaled", "fixed at first"])
def test_an_upgrade_keeps_the_count_that_keda_chose(kubectl, from_the_start):
    namespace = f"--namespace={'scaled' if from_the_start else 'fixed'}"
    helm = (*helm_for(kubectl), namespace)
    release = ("prod", CHART, GKE, "--set=monitoring.dashboards.enabled=false")
    engine = (namespace, f"deployment/{NAME}-gpu")

    def count_after(*command):
        run(*helm, *command)
        return int(run(*kubectl, "get", *engine, "--output=jsonpath={.spec.replicas}"))

    run(*helm, "install", *release, "--create-namespace", *(KEDA if from_the_start else ()))
    if not from_the_start:
        assert count_after("upgrade", *release, *KEDA) == 2
    run(*kubectl, "scale", *engine, "--replicas=5")
    assert count_after("upgrade", *release, *KEDA, "--set=vllm.gpu.image=vllm:next") == 5
    if from_the_start:
        assert count_after("rollback", "prod") == 5


def test_the_rendered_config_loads_with_its_secrets(config_of):
    # Helm reads every number as a float.
    config = config_of(SINGLE, '--set-json=config.limits={"body_bytes": 67108864}')
    assert list(config.backends) == ["gpu", "groq"]
    assert config.keys["app"].key[0].get_secret_value() == SECRETS["APP_KEY"]
    assert config.limits.body_bytes == 64 << 20


def test_vllm_pods_become_backends_that_follow_a_headless_service(config_of):
    backends = config_of(GKE).backends
    for name, kind, resource in (
        ("gpu", "vllm", "nvidia.com/gpu"),
        ("tpu", "tpu", "google.com/tpu"),
    ):
        backend, engine = backends[name], pod(GKE, name=f"{NAME}-{name}")
        service = find("Service", GKE, name=f"{NAME}-{name}")["spec"]
        [container] = engine["spec"]["containers"]
        assert (backend.kind, backend.dns) == (kind, True)
        assert backend.url == (f"http://{NAME}-{name}.llm.svc:8000",)
        assert backend.price.hourly > 0
        assert backend.model == container["args"][0]
        assert resource in container["resources"]["limits"]
        assert service["clusterIP"] == "None"
        assert service["selector"] == engine["metadata"]["labels"]


def test_the_gateways_service_and_budget_select_no_vllm_pod():
    selector = find("Service", GKE)["spec"]["selector"]
    assert find("PodDisruptionBudget", GKE)["spec"]["selector"]["matchLabels"] == selector
    assert selector.items() <= pod(GKE)["metadata"]["labels"].items()
    assert not selector.items() <= pod(GKE, name=f"{NAME}-gpu")["metadata"]["labels"].items()


def test_secrets_reach_the_pod_and_stand_nowhere_else():
    flags = (SINGLE, *EVERY_OPTION)
    stored = find("Secret", *flags)["data"]
    assert {name: base64.b64decode(value).decode() for name, value in stored.items()} == SECRETS
    assert pod(*flags)["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": NAME}}]
    assert SECRETS["GROQ_API_KEY"] not in render(*flags)


@pytest.mark.parametrize("name", [NAME, f"{NAME}-gpu"])
def test_a_stopping_pod_has_time_to_drain(name):
    spec = pod(GKE, "--set=config.server.drain_s=600", name=name)["spec"]
    _, delay_s = spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert spec["terminationGracePeriodSeconds"] > int(delay_s) + 600


def test_one_replica_keeps_its_ledger_on_a_volume_and_several_need_none():
    assert find("PersistentVolumeClaim", SINGLE)
    assert find("Deployment", SINGLE)["spec"]["strategy"] == {"type": "Recreate"}
    assert not find("PersistentVolumeClaim", GKE)
    assert find("HorizontalPodAutoscaler", GKE)["spec"]["minReplicas"] == 3
    assert "replicas" not in find("Deployment", GKE)["spec"]


def test_pods_are_replaced_only_for_a_change_that_a_reload_cannot_take():
    assert pod(GKE, "--set=config.backends.groq.spend_usd.day=5") == pod(GKE)
    assert pod(GKE, "--set=config.state.prefix=other") != pod(GKE)


@needs_prometheus
def test_the_rules_read_the_job_that_the_service_monitor_makes(tmp_path):
    [endpoint] = find("ServiceMonitor", GKE)["spec"]["endpoints"]
    job = endpoint["relabelings"][0]["replacement"]
    groups = find("PrometheusRule", GKE)["spec"]
    for rule in (rule for group in groups["groups"] for rule in group["rules"]):
        assert rule["expr"].count("{") == rule["expr"].count(f'{{job="{job}"') > 0
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(groups))
    run("promtool", "check", "rules", tmp_path / "rules.yml")


def test_the_dashboards_arrive_whole():
    shipped = find("ConfigMap", GKE, name=f"{NAME}-dashboards")["data"]
    assert {name: json.loads(text) for name, text in shipped.items()} == {
        f"latency-router-{path.name}": json.loads(path.read_text())
        for path in (DEPLOY / "grafana" / "dashboards").iterdir()
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Add config.backends"),
        (("--set=vllm.gpu.enabled=true",), "Add config.keys"),
        ((SINGLE, "--set=replicas=2"), "Set config.state.url"),
        ((SINGLE, "--set=autoscaling.enabled=true"), "Set config.state.url"),
        ((SINGLE, "--set=existingSecret="), "uses ${GROQ_API_KEY}, which nothing sets"),
        ((SINGLE, "--set=secrets.APP_KEY=a"), "either existingSecret or secrets"),
        ((SINGLE, "--set=monitoring.rules.enabled=true"), "serviceMonitor.enabled too"),
        ((SINGLE, "--set=replicaCount=2"), "replicaCount"),
    ],
)
def test_a_mistake_stops_the_install_and_names_the_fix(flags, message):
    done = attempt(*TEMPLATE, *flags)
    assert done.returncode != 0
    assert message in done.stderr


TOOL_FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser=openai"]


def container(*flags, name=NAME):
    return pod(*flags, name=name)["spec"]["containers"][0]


def engine(name="gpu", **values):
    flags = [f"--set-json=vllm.{name}.{key}={json.dumps(value)}" for key, value in values.items()]
    return container(GKE, *flags, name=f"{NAME}-{name}")


def test_streams_are_kept_alive_unless_that_is_turned_off(config_of):
    assert config_of(SINGLE).timeouts.keepalive_s == 15
    assert config_of(SINGLE, "--set=config.timeouts.keepalive_s=null").timeouts.keepalive_s is None


def test_gpt_oss_gets_its_tool_parser_and_no_other_model_does():
    def tool_flags(**values):
        return [flag for flag in engine(**values)["args"] if "tool" in flag]

    assert tool_flags() == tool_flags(name="tpu") == TOOL_FLAGS
    assert tool_flags(model="/models/GPT-OSS-20b", args=["--max-model-len=8192"]) == TOOL_FLAGS
    named = ["--served-model-name=openai/gpt-oss-120b"]
    assert tool_flags(model="/models/oss", args=named) == TOOL_FLAGS
    assert tool_flags(args=TOOL_FLAGS) == TOOL_FLAGS
    assert tool_flags(model="Qwen/Qwen3-8B") == []


def test_numbers_come_out_as_typed(config_of):
    typed = {"X": 1800000, "Y": 0.00001, "Z": -12345678901, "ON": True, "VLLM_NO_USAGE_STATS": 0}
    texts = {"X": "1800000", "Y": "0.00001", "Z": "-12345678901", "ON": "true"}
    texts["VLLM_NO_USAGE_STATS"] = "0"
    gpu = engine(env=typed, args=["--max-model-len", 1048576])
    flags = (GKE, f"--set-json=env={json.dumps(typed)}", "--set-json=stopDelaySeconds=1000000")
    for it in (gpu, container(*flags)):
        assert {entry["name"]: entry["value"] for entry in it["env"] if "value" in entry} == texts
    assert gpu["args"][-2:] == ["--max-model-len", "1048576"]
    assert (
        "e+0" not in render(*flags, "--set-json=autoscaling.maxReplicas=1000000").split("rules")[0]
    )

    limit = "--set-json=config.classes.cheap.max_cost_usd=0.0000001"
    assert config_of(SINGLE, limit).classes["cheap"].max_cost_usd == 1e-7
    rounded = attempt(*TEMPLATE, SINGLE, "--set-json=env.X=12345678901234567890")
    assert "Put it in quotes" in rounded.stderr


@pytest.mark.parametrize("name", [NAME, f"{NAME}-gpu"])
def test_pods_can_listen_on_ipv6(name):
    assert "--host=0.0.0.0" in container(GKE, name=name)["args"]
    assert "--host=::" in container(GKE, "--set=ipv6=true", name=name)["args"]


def test_a_120b_model_requests_room_unless_told_otherwise():
    needs = {"cpu": "8", "memory": "64Gi", "ephemeral-storage": "100Gi"}
    assert engine()["resources"]["requests"] == engine("tpu")["resources"]["requests"] == needs
    own = engine(
        cacheClaim="weights", resources={"requests": {"cpu": 2}, "limits": {"memory": "9Gi"}}
    )
    assert own["resources"]["requests"] == {"cpu": 2, "ephemeral-storage": "10Gi"}
    assert "requests" not in engine(model="Qwen/Qwen3-8B")["resources"]
