import pytest

from router.state import ledger, shared
from tests.support.valkey import Valkey, needs_valkey


@pytest.fixture
def valkey():
    with Valkey() as server:
        yield server


@pytest.fixture(params=["file", pytest.param("store", marks=needs_valkey)])
def place(request, tmp_path):
    """The `state` section, and the directory, of a gateway that keeps usage only in that place."""
    if request.param == "file":
        return {}, tmp_path
    return {"url": request.getfixturevalue("valkey").url, "timeout_s": 30}, None


@pytest.fixture
def quick_recovery(monkeypatch):
    monkeypatch.setattr(shared, "RECOVERY_S", 0.03)
    monkeypatch.setattr(shared, "_INTERVAL_S", 0.01)
    monkeypatch.setattr(ledger, "_INTERVAL_S", 0.01)
