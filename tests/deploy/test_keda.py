"""Scaling the chart's vLLM through KEDA. The checks on a real API server are in test_chart.py."""

import pytest
import yaml

from router.config.schema import Config
from tests.deploy.support import attempt, needs, run
from tests.deploy.test_chart import GKE, KEDA, NAME, SECRETS, TEMPLATE, find, render
from tests.support.prometheus import needs_prometheus

pytestmark = needs("helm")

ENGINE = f"{NAME}-gpu"
SCALED = (GKE, *KEDA)
FROM_ZERO = (
    *SCALED,
    "--set=vllm.gpu.autoscaling.minReplicas=0,vllm.gpu.autoscaling.startupSeconds=420",
)


def config(*flags):
    text = find("ConfigMap", *flags)["data"]["config.yaml"]
    return yaml.safe_load(text.replace("${STATE_URL}", SECRETS["STATE_URL"]))


def trigger(*flags):
    [only] = find("ScaledObject", *flags, name=ENGINE)["spec"]["triggers"]
    return only


def test_it_is_off_by_default():
    assert "ScaledObject" not in render(GKE)
    assert "scale" not in config(GKE)["backends"]["gpu"]
    assert find("Deployment", GKE, name=ENGINE)["spec"]["replicas"] == 2


def test_keda_and_the_gateway_get_the_same_limits():
    spec = find("ScaledObject", *FROM_ZERO, name=ENGINE)["spec"]
    assert (spec["minReplicaCount"], spec["maxReplicaCount"]) == (0, 8)
    assert config(*FROM_ZERO)["backends"]["gpu"]["scale"] == {"min": 0, "max": 8, "startup_s": 420}
    target = find("Deployment", *FROM_ZERO, name=spec["scaleTargetRef"]["name"])
    assert "replicas" not in target["spec"]
    assert find("Deployment", *FROM_ZERO, name=f"{NAME}-tpu")["spec"]["replicas"] == 1


def test_the_gateway_accepts_the_scale():
    scale = Config.model_validate(config(*FROM_ZERO)).backends["gpu"].scale
    assert (scale.min, scale.max, scale.startup_s) == (0, 8, 420)


def test_values_from_before_keda_still_render():
    # As `helm upgrade --reuse-values` gives them: without the chart's newer defaults.
    older = "--set=keda=null,vllm.gpu.autoscaling=null,vllm.tpu.autoscaling=null"
    assert render(GKE, older) == render(GKE)


def test_the_advice_is_the_count_and_no_data_is_not_zero():
    it = trigger(*SCALED)
    assert (it["metricType"], it["metadata"]["threshold"]) == ("AverageValue", "1")
    assert it["metadata"]["ignoreNullValues"] == "false"
    assert "fallback" not in find("ScaledObject", *SCALED, name=ENGINE)["spec"]


def test_it_can_read_a_prometheus_that_is_set_up_another_way():
    it = trigger(
        *SCALED,
        "--set=monitoring.serviceMonitor.enabled=false,monitoring.rules.enabled=false",
        '--set-literal=keda.selector=job="gateway", cluster="eu"',
        "--set=keda.metadata.unsafeSsl=true,keda.authenticationRef.name=prometheus",
    )
    query = it["metadata"]["query"]
    assert query.count("{") == query.count('{job="gateway", cluster="eu"')
    assert it["metadata"]["unsafeSsl"] == "true"
    assert it["authenticationRef"] == {"name": "prometheus"}


@needs_prometheus
def test_the_query_gives_one_number_from_this_releases_settled_pods(tmp_path):
    [endpoint] = find("ServiceMonitor", *SCALED)["spec"]["endpoints"]
    own_job = endpoint["relabelings"][0]["replacement"]
    query = trigger(*SCALED)["metadata"]["query"]

    def gateway(instance, advice, started="-600x9", job=own_job, backend="gpu"):
        """Its series, with a sample each minute."""
        labels = f'job="{job}", instance="{instance}"'
        return [
            {
                "series": f'router_desired_replicas{{{labels}, backend="{backend}"}}',
                "values": advice,
            },
            {"series": f"process_start_time_seconds{{{labels}}}", "values": started},
        ]

    def case(name, series, by_minute):
        checks = [
            {
                "expr": query,
                "eval_time": f"{minute}m",
                "exp_samples": [] if count is None else [{"labels": "{}", "value": count}],
            }
            for minute, count in by_minute.items()
        ]
        return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": checks}

    # At minute 2 it knows only of the one pod that serves.
    new = gateway("new", "_ _ 1 1 3 3", started="_ _ 110 110 110 110")
    cases = [
        case("several pods", gateway("a", "3 4 2") + gateway("b", "3 3 2"), {0: 3, 1: 4, 2: 2}),
        case("zero is advice", gateway("a", "0"), {0: 0}),
        case(
            "another release or backend",
            gateway("a", "3")
            + gateway("b", "7", job=f"other/{NAME}")
            + gateway("c", "8", backend="tpu"),
            {0: 3},
        ),
        case("a rolling restart", gateway("old", "4 4 4 4 stale") + new, {2: 4, 3: 4, 4: 3}),
        case("the one pod is replaced", gateway("old", "4 stale") + new, {1: None, 3: None, 4: 3}),
        case(
            "a container restarts",
            gateway("a", "4 0 1 4", started="-600 50 50 50"),
            {0: 4, 1: None, 2: None, 3: 4},
        ),
        case("a new pod's last sample does not age", gateway("a", "0", started="-10"), {4: None}),
    ]
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"tests": cases}))
    run("promtool", "test", "rules", tmp_path / "cases.yml")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("vllm.tpu.autoscaling.enabled=true", "Set vllm.tpu.autoscaling.maxReplicas"),
        ("vllm.gpu.autoscaling.minReplicas=9", "minReplicas is above its maxReplicas"),
        ("vllm.gpu.autoscaling.maxPods=3", "maxPods"),
        ("config.backends.gpu=null", "Set config.backends.gpu.price.hourly above 0"),
        ("config.backends.gpu.price.hourly=0", "Set config.backends.gpu.price.hourly above 0"),
        ("config.backends.gpu.scale.max=3", "Remove config.backends.gpu.scale"),
        ("keda.prometheusUrl=", "Set keda.prometheusUrl"),
        ("keda.prometheusUrl=prometheus:9090", "prometheusUrl"),
        ("keda.selector=job=gateway", "selector"),
        ("keda.metadata.ignoreNullValues=true", "Remove keda.metadata.ignoreNullValues"),
        (
            "monitoring.serviceMonitor.enabled=false,monitoring.rules.enabled=false",
            "needs the gateway's metrics",
        ),
    ],
)
def test_a_mistake_stops_the_install_and_names_the_fix(values, message):
    done = attempt(*TEMPLATE, *SCALED, f"--set={values}")
    assert done.returncode != 0
    assert message in done.stderr


def test_the_only_backend_may_not_scale_to_zero():
    alone = (
        "--set=vllm.gpu.enabled=true,vllm.gpu.autoscaling.minReplicas=0",
        "--set=config.backends.gpu.price.hourly=8,config.server.allow_no_keys=true",
        "--set=monitoring.serviceMonitor.enabled=true",
    )
    assert "add a backend to spill to" in attempt(*TEMPLATE, *KEDA, *alone).stderr
