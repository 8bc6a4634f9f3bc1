import asyncio
from types import SimpleNamespace

import pytest

# So that a failed assert in a helper shows its values.
pytest.register_assert_rewrite(
    "tests.agents.loopback",
    "tests.deploy.kube_api",
    "tests.deploy.support",
    "tests.faults.rig",
    "tests.real.compare",
    "tests.released.support",
    "tests.support",
    "tests.translation.messages_wire",
    "tests.translation.responses_wire",
)


@pytest.fixture(scope="session", autouse=True)
def uvicorn_stops_quickly():
    """Its two pauses of 0.1 s at shutdown would be most of the time that a test takes."""

    async def sleep(seconds):
        await asyncio.sleep(seconds / 10)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uvicorn.server.asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
        yield
