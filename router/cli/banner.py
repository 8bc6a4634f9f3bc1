"""What the gateway prints when it starts: what it found, and how to call it."""

import json
import logging
import shlex

from rich.console import Console
from rich.table import Table

from router.api.server import EVERY_ADDRESS
from router.cli.check_keys import key_warnings
from router.gateway import Gateway

log = logging.getLogger(__name__)


def announce(gateway: Gateway, url: str, headline: str = "") -> None:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if headline:
        console.print(headline, style="bold yellow")
    table = Table("backend", "kind", "model", "price (USD)", "state", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    uncapped = set()
    for status in gateway.fleet.statuses():
        state = f"down: {status.why}" if status.state == "down" else status.state
        price = status.price.describe() if status.price else ""
        table.add_row(status.name, status.kind, status.upstream_model, price, state)
        backend = gateway.config.backends[status.backend]
        metered = status.price.metered if status.price else backend.kind == "groq"
        if metered and backend.spend_usd.day is None and backend.spend_usd.month is None:
            uncapped.add(status.backend)
    console.print(table)

    models = gateway.fleet.models()
    for name, model in models.items():
        console.print(f"Model {name} is served by {', '.join(model.backends)}.")
    # Only the demo has a headline, and it bills nothing.
    for name in sorted(uncapped) if not headline else ():
        log.warning("Backend %s is metered and has no cap. Set its spend_usd in a config.", name)
    for warning in key_warnings(gateway.config):
        log.warning("%s", warning)

    everywhere = gateway.config.server.host in EVERY_ADDRESS
    also = " and on every other address of this machine" if everywhere else ""
    console.print(f"Listening on {url}{also}", style="bold green")
    if models and not gateway.config.keys:
        body = {
            "model": next(iter(models)),
            "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": 120,
        }
        console.print(
            f"Open it in a browser for the status page, or try:\n"
            f"  curl -i {url}/v1/chat/completions -H 'x-latency-budget-ms: 1500' \\\n"
            f"    -d {shlex.quote(json.dumps(body))}"
        )
