"""With many models and keys, series and log lines follow what is in use."""

from prometheus_client.parser import text_string_to_metric_families

from router.telemetry.views import describe_request
from tests.support.gateway import HELLO, gateway_for
from tests.support.scripted import Scripted


def labels(families, name, label):
    return {sample.labels[label] for sample in families[name].samples}


async def test_unused_models_and_caps_have_few_series():
    models = {f"m{n}": {"backends": ["api"]} for n in range(60)}
    keys = {f"k{n}": {"key": f"k{n}", "spend_usd": {"day": 9}} for n in range(300)}
    async with Scripted() as api:
        backends = {"api": api.config(price={"input": 1, "output": 1})}
        async with gateway_for(backends, models=models, keys=keys) as served:
            body = {"model": "m7", "messages": HELLO, "max_tokens": 5}
            await served.http.post("/v1/chat/completions", json=body, headers={"x-api-key": "k3"})
            text = (await served.http.get("/metrics")).text

    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert labels(families, "router_requests", "model") == set(models)
    assert labels(families, "router_request_duration_seconds", "model") == {"m7"}
    assert labels(families, "router_spend_cap_usd", "name") == {"k3"}


async def test_a_log_line_names_few_of_many_endpoints():
    async with Scripted() as api:
        backends = {f"b{n}": api.config(price={"input": n + 1, "output": 1}) for n in range(40)}
        async with gateway_for(backends) as served:
            await served.http.post(
                "/v1/chat/completions", json={"model": "chat", "messages": HELLO}
            )
            (record,) = served.gateway.telemetry.recent.ended

    verdicts = describe_request(record)["verdicts"]
    assert (len(verdicts), verdicts["b0"]) == (32, "chosen")
