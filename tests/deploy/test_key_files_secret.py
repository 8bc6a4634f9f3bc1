"""The chart's Secret of key files."""

import pytest
import yaml

from router.config.schema import Config
from tests.deploy.support import attempt, needs
from tests.deploy.test_chart import SINGLE, TEMPLATE, find, pod

pytestmark = needs("helm")

SECRET = "--set=keyFilesSecret=caller-keys"


def test_a_key_file_is_in_the_mounted_secret_and_a_date_stays_a_date(tmp_path):
    (tmp_path / "values.yaml").write_text(
        "config: {keys: {web: {key_file: /etc/latency-router-keys/web, expires: 2027-06-30}}}"
    )
    flags = SINGLE, SECRET, f"--values={tmp_path / 'values.yaml'}"
    spec = pod(*flags)["spec"]
    mount = {"name": "keys", "mountPath": "/etc/latency-router-keys", "readOnly": True}
    assert mount in spec["containers"][0]["volumeMounts"]
    assert {"name": "keys", "secret": {"secretName": "caller-keys"}} in spec["volumes"]
    config = Config.model_validate(yaml.safe_load(find("ConfigMap", *flags)["data"]["config.yaml"]))
    assert f"{config.keys['web'].expires:%F %T}" == "2027-06-30 23:59:59"


@pytest.mark.parametrize(
    "flags",
    [
        ("--set=config.keys.web.key_file=/etc/latency-router-keys/web",),
        ("--set=config.keys.web.key_file=web", SECRET),
    ],
)
def test_a_key_file_that_nothing_mounts_stops_the_install(flags):
    assert "Nothing mounts the key_file of key web" in attempt(*TEMPLATE, SINGLE, *flags).stderr
