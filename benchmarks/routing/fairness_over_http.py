"""The flood and the backlogs of `fairness`, over real sockets and in real time.

    python -m benchmarks.routing.fairness_over_http [GATEWAYS]

The backends are simulated. With more than one gateway, `valkey-server` must be on PATH.
"""

import asyncio
import sys
from contextlib import ExitStack
from time import monotonic

import httpx
import uvloop

from backends.sim.fleet import GPU
from backends.sim.wire import Options
from benchmarks.routing.fairness import (
    AMPLE_GROQ,
    Backlogs,
    Flood,
    all_groq_bill_usd,
    of_team,
    work_done,
)
from benchmarks.routing.served import gateway, hide_length, scored, simulated
from router.lab.loadtest import LoadTarget, run_load
from router.lab.scores import Run
from tests.support.valkey import Valkey

FLOOD = Flood("standard", from_s=20.0, until_s=120.0)
BACKLOGS = Backlogs(("standard", "standard"), from_s=30.0, until_s=120.0)


def serve(workload, fleet, gateways):
    teams = sorted({arrival.team for arrival in workload})
    sections = {
        "keys": {f"{it}-app": {"key": it, "team": it, "admin": True} for it in teams},
        "teams": {"large": {"weight": 3}} if "large" in teams else {},
        # A short queue, so that the run ends soon after its last arrival.
        "routing": {"max_queue": 200 // gateways},
    }

    async def send(team, urls):
        own = [arrival for arrival in workload if arrival.team == team]
        run = await run_load(own, LoadTarget(urls, "chat", team, edit_body=hide_length))
        return [scored(result) for result in run.results]

    async def send_all(urls):
        return await asyncio.gather(*(send(team, urls) for team in teams))

    with ExitStack() as stack:
        if gateways > 1:
            sections["state"] = {"url": stack.enter_context(Valkey()).url}
        backends = stack.enter_context(simulated(fleet, Options(seed=0)))
        urls = [stack.enter_context(gateway(backends, sections)) for _ in range(gateways)]
        before, started_at = _ledger(urls[0], teams[0]), monotonic()
        run = Run([result for results in uvloop.run(send_all(urls)) for result in results])
        after, took_s = _ledger(urls[0], teams[0]), monotonic() - started_at
    bill_usd = GPU.price.hourly * took_s / 3600
    owned, idle = ((end - start) / bill_usd for start, end in zip(before, after, strict=True))
    print(
        f"  Of the hourly bill by the clock, the ledger has {owned:.1%} owned and {idle:.1%} idle"
    )
    return run


def _ledger(url, key):
    reply = httpx.get(f"{url}/admin/usage", headers={"x-api-key": key}, trust_env=False).json()
    return reply["total"]["owned_usd"], reply["idle_total"]["idle_usd"]


def main(gateways=1):
    gateways = int(gateways)
    print("A flood, with nowhere to spill")
    web = FLOOD.scored(serve(FLOOD.both(0), (GPU,), gateways))
    print(f"  web met {web.met_share:.1%} of {len(web.results)} budgets")

    print("A flood, with Groq")
    web = FLOOD.scored(serve(FLOOD.both(0), (GPU, AMPLE_GROQ), gateways))
    spend = web.cost_usd / all_groq_bill_usd(web)
    print(f"  web met {web.met_share:.1%}, and spent {spend:.1%} of its all-Groq bill")

    print("Two backlogs, of weights 3 and 1")
    run, period = serve(BACKLOGS.both(0), (GPU,), gateways), (BACKLOGS.from_s, BACKLOGS.until_s)
    large, small = (work_done(of_team(run, team), *period) for team in ("large", "small"))
    print(f"  their engine time is {large / small:.2f} to 1, and {large + small:.0%} of the GPU's")


if __name__ == "__main__":
    main(*sys.argv[1:])
