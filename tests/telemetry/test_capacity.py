"""The advice on replicas, as an operator and an autoscaler read it."""

import pytest

from router.api.capacity import explain
from router.config.errors import ConfigError
from router.config.load import validate
from router.policy.scaling.advisor import Advice, Outlook, Scale
from tests.support.gateway import gateway_for
from tests.support.scripted import Scripted

KEYS = {"web": {"key": "web"}, "ops": {"key": "ops", "admin": True}}


async def test_a_new_gateway_advises_the_replicas_that_serve_within_the_limits_of_its_config():
    async with Scripted() as one, Scripted() as two, Scripted() as groq:
        gpu = one.config(url=[one.url, two.url], price={"hourly": 4})
        async with gateway_for({"gpu": gpu, "groq": groq.config("groq")}, keys=KEYS) as served:
            forbidden = await served.http.get("/admin/capacity", headers={"x-api-key": "web"})
            reply = await served.http.get("/admin/capacity", headers={"x-api-key": "ops"})
            before = await served.metric("router_desired_replicas", backend="gpu")
            served.reload({"gpu": gpu | {"scale": {"min": 3}}}, keys=KEYS)
            after = await served.metric("router_desired_replicas", backend="gpu")

    (entry,) = reply.json()["data"]
    expected = {"backend": "gpu", "replicas": 2, "desired_replicas": 2, "usd_per_hour": 8}
    assert entry.items() >= (expected | {"reason": "measuring"}).items()
    assert (forbidden.status_code, before, after) == (403, 2, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale": {"max": 4}}, "add price.hourly"),
        ({"scale": {"min": 5, "max": 4}, "price": {"hourly": 1}}, "min is 5, above max, 4"),
        ({"scale": {"startup_s": -1}, "price": {"hourly": 1}}, "startup_s"),
    ],
)
def test_a_bad_scale_is_named(settings, message):
    backends = {"gpu": {"kind": "vllm", "url": "http://127.0.0.1:1", **settings}}
    with pytest.raises(ConfigError, match=message):
        validate({"backends": backends}, "test")


@pytest.mark.parametrize(
    ("reason", "desired", "starting", "sentence"),
    [
        ("spill", (3, 29.0), 0, "One more gpu replica would save about $11 an hour."),
        ("spill", (4, 38.5), 1, "2 more gpu replicas would save about $1.50 an hour. One is"),
        ("idle", (1, 35.0), 0, "One fewer gpu replica would save about $5.00 an hour."),
        ("misses", (3, 48.0), 0, "would add about $8.00 an hour, for requests that have"),
        ("trend", (3, 41.0), 0, "Traffic is rising, so 3 gpu replicas will soon cost least."),
        ("waiting", (2, 40.0), 0, "If this load lasts: One fewer gpu replica would save about $10"),
        ("cheapest", (2, 40.0), 0, "are right for this load. One more gpu replica would add"),
    ],
)
def test_the_advice_as_a_sentence(reason, desired, starting, sentence):
    advice = Advice(Outlook(2, 40.0), Outlook(*desired), Outlook(1, 30.0), Outlook(3, 45.0), reason)
    assert sentence in explain("gpu", advice, Scale(8.0), starting)
