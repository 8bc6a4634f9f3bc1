"""How soon a cold gateway's advice is right, over real sockets and in real time.

    python -m benchmarks.scaling.over_http

Two gateways in turn get the same steady load, for one simulated GPU at two prices, and Groq.
"""

import threading
import time

import httpx

from backends.sim.fleet import GPU
from backends.sim.wire import Options
from benchmarks.routing.fairness import AMPLE_GROQ
from benchmarks.routing.served import gateway, hide_length, load, simulated
from benchmarks.scaling.traffic import TRAFFIC
from router.lab.loadtest import LoadTarget

LOAD, DURATION_S = 2.5, 120


def watch(url):
    """Print the advice whenever it changes."""
    started_at, last = time.monotonic(), None
    while (elapsed_s := time.monotonic() - started_at) < DURATION_S:
        (entry,) = httpx.get(f"{url}/admin/capacity", trust_env=False).json()["data"]
        if (advice := (entry["desired_replicas"], entry["reason"])) != last:
            print(f"  {elapsed_s:3.0f} s: {advice[0]}, {advice[1]}. {entry['why']}", flush=True)
        last = advice
        time.sleep(1)


def main():
    workload = TRAFFIC["standard"].workload(lambda _: LOAD, LOAD, DURATION_S, seed=1)
    for hourly_usd in (GPU.price.hourly, 40):
        print(f"At ${hourly_usd} an hour")
        with simulated((GPU, AMPLE_GROQ), Options(seed=0)) as backends:
            backends["gpu"]["price"] = {"hourly": hourly_usd}
            with gateway(backends) as url:
                watcher = threading.Thread(target=watch, args=(url,))
                watcher.start()
                run = load(workload, LoadTarget([url], model="chat", edit_body=hide_length))
                watcher.join()
        spill_usd = run.cost_usd * 3600 / DURATION_S
        print(f"  {run.met_share:.1%} met, and ${spill_usd:.2f} an hour spilled")


if __name__ == "__main__":
    main()
