"""The dashboards as typed code, in Grafana's own SDK."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.source.accelerators import accelerators
from deploy.grafana.source.cost import cost
from deploy.grafana.source.overview import overview
from deploy.grafana.source.teams import teams

FOLDER = Path(__file__).parent.parent / "dashboards"


def files() -> dict[str, str]:
    """The text of each file in `FOLDER`."""
    encoder = JSONEncoder(indent=2)
    return {
        f"{build.__name__}.json": encoder.encode(build()) + "\n"
        for build in (overview, accelerators, cost, teams)
    }
