"""Run a workload over real HTTP: simulated backends, gateways and load, each in its own process."""

import asyncio
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from math import inf
from pathlib import Path

import uvloop

from backends.sim.fleet import REFERENCE_FLEET
from backends.sim.wire import Options, backends_config, serve_fleet
from backends.types import Usage
from router.lab.loadtest import LoadTarget, run_load
from router.lab.scores import Result, Run
from router.policy.types import Candidate

_START_S = 90


def run_over_http(workload, fleet=REFERENCE_FLEET, seed=0, *, gateways=1, sections=None):
    """What `virtual.run` gives, from cold gateways and in as much time as the workload lasts.

    Every arrival needs a budget. `sections` are added to the gateways' config, such as `state`.
    """
    with ExitStack() as stack:
        backends = stack.enter_context(simulated(fleet, Options(seed=seed)))
        urls = [stack.enter_context(gateway(backends, sections)) for _ in range(gateways)]
        run = load(workload, LoadTarget(urls, model="chat", edit_body=hide_length))
    if any(r.usage and r.usage.output_tokens != r.arrival.output_tokens for r in run.results):
        raise RuntimeError("The simulated backends gave answers of other lengths than were asked.")
    return run


def hide_length(body, arrival):
    """Ask for the answer's length in the prompt, which the policy does not read."""
    del body["max_completion_tokens"]
    wish = f" Write {arrival.output_tokens} words."
    message = body["messages"][-1]
    message["content"] = message["content"][: -len(wish)] + wish


def load(workload, target, until_s=inf):
    run = uvloop.run(run_load(workload, target, until_s=until_s))
    return Run([scored(result) for result in run.results])


def scored(seen):
    result = Result(seen.arrival, seen.arrival.budget, seen.met, cost_usd=seen.cost_usd or 0.0)
    result.reason = seen.error or seen.reason
    if not seen.error:
        result.backend = result.endpoint = seen.backend or seen.url
        result.ttft_s, result.latency_s = seen.ttft_s, seen.latency_s
        result.usage = Usage(seen.input_tokens, seen.output_tokens, seen.cached_tokens)
        result.predicted = Candidate(
            seen.backend,
            seen.backend,
            "chosen",
            "",
            seen.predicted_ttft_s,
            seen.predicted_latency_s,
        )
    return result


@contextmanager
def simulated(fleet, options):
    """Serve the fleet, and give the `backends` section of a config for it."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(fleet, options, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.terminate()
        process.join()


def _serve(fleet, options, pipe):
    async def forever():
        async with serve_fleet(fleet, options) as servers:
            pipe.send(backends_config(servers))
            await asyncio.Event().wait()

    uvloop.run(forever())


@contextmanager
def gateway(backends, sections=None):
    """Run `serve` with nothing learned and these backends as model `chat`, and give its URL."""
    values = {"backends": backends, "models": {"chat": {"backends": list(backends)}}}
    with tempfile.TemporaryDirectory() as home:
        config, log = Path(home, "config.yaml"), Path(home, "log")
        config.write_text(json.dumps(values | (sections or {})))
        command = [sys.executable, "-m", "router", "serve", "--config", config, "--port=0"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("OTEL_")}
        environment["XDG_STATE_HOME"] = home
        with log.open("w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            give_up_at = time.monotonic() + _START_S
            while not (found := re.search(r"Listening on (http://[\w.]+:\d+)", log.read_text())):
                if process.poll() is not None or time.monotonic() > give_up_at:
                    raise RuntimeError(f"The gateway did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()
            process.wait()
