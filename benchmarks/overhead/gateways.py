"""Installing, starting and metering each gateway."""

import asyncio
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import psutil

from backends.errors import UpstreamError
from backends.http import Pool
from benchmarks.overhead.upstream import MODEL

KEY = "sk-bench-0123456789abcdef"
LAST_RELEASE = "947a167"
_PEERS = {"vllm-router": "vllm-router==0.1.17", "litellm": "litellm[proxy]==1.108.22"}
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "latency-router-bench"


@dataclass
class Running:
    url: str
    process: psutil.Process
    start_s: float
    log_path: Path

    def cpu_s(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def resident_mib(self):
        return sum(process.memory_info().rss for process in self._family()) / 2**20

    def _family(self):
        return [self.process, *self.process.children(recursive=True)]


def install(name):
    """Each peer gets an environment of its own. All start from compiled bytecode."""
    if name == "latency-router":
        code = "import groq, httpcore, router.cli, router.cli.banner, router.cli.process"
        subprocess.run([sys.executable, "-c", code], check=True)
    home = _CACHE / name
    if name == LAST_RELEASE and not (home / "router").exists():
        shutil.rmtree(home, ignore_errors=True)
        clone = ["git", "clone", "--quiet", "--no-checkout", Path(__file__).parents[2], home]
        subprocess.run(clone, check=True)
        subprocess.run(["git", "-C", home, "checkout", "--quiet", name], check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", home], check=True)
    if name in _PEERS and not (home / "bin" / name).exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, home], check=True)
        pip = [*uv, "pip", "install", "--compile-bytecode", "--python", home]
        subprocess.run([*pip, _PEERS[name]], check=True)


@asynccontextmanager
async def started(name, upstream_url=None, patch="", config=None, state_home=None):
    """For latency-router, `patch` is Python to run first, and `config` has sections to replace."""
    port = _free_port()
    command, ready_path = _LAUNCHERS[name]
    command = partial(command, sections=config) if config else command
    with TemporaryDirectory() as home, open(f"{home}/log", "w+") as log:
        arguments = [str(part) for part in command(port, upstream_url, Path(home))]
        if patch:
            arguments[1:3] = "-c", f"{patch}\nfrom router.cli import main; main()"
        variables = {"XDG_STATE_HOME": state_home or home, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        # `python -m` takes its code from the working directory.
        folder, started_at = _CACHE / name if name == LAST_RELEASE else None, monotonic()
        process = psutil.Popen(
            arguments, cwd=folder, env=os.environ | variables, stdout=log, stderr=log
        )
        try:
            url = f"http://127.0.0.1:{port}"
            while not await _answers(url, ready_path):
                if process.poll() is not None or monotonic() - started_at > 300:
                    raise SystemExit(f"{name} did not start:\n{Path(log.name).read_text()}")
                await asyncio.sleep(0.01)
            yield Running(url, process, monotonic() - started_at, Path(log.name))
        finally:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    member.kill()
            process.wait()


def raise_file_limit():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))


def three_digits(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _direct(port, upstream_url, home):
    return [sys.executable, "-m", "benchmarks.overhead.upstream", port]


def _latency_router(port, upstream_url, home, sections=()):
    common = {"url": f"{upstream_url}/v1", "model": MODEL}
    metered = {**common, "api_key": "upstream-key"}
    config = {
        "backends": {
            "gpu": {"kind": "vllm", **common, "price": {"hourly": 8.18}},
            "tpu": {"kind": "tpu", **metered, "price": {"input": 0.10, "output": 0.40}},
            "groq": {"kind": "groq", **metered, "price": {"input": 0.15, "output": 0.60}},
        },
        "models": {"chat": {"backends": ["gpu", "tpu", "groq"]}},
        "keys": {"bench": {"key": KEY}, "ops": {"key": f"{KEY}-ops", "admin": True}},
    }
    (home / "config.yaml").write_text(json.dumps(config | dict(sections)))
    program = sys.executable, "-m", "router"
    return [*program, "serve", "--config", home / "config.yaml", "--port", port]


def _vllm_router(port, upstream_url, home):
    return [
        _CACHE / "vllm-router/bin/vllm-router",
        *("--host", "127.0.0.1", "--port", port, "--worker-urls", upstream_url),
        *("--policy", "round_robin", "--log-level", "error"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port()),
    ]


def _litellm(port, upstream_url, home):
    upstream = {"model": f"openai/{MODEL}", "api_base": f"{upstream_url}/v1", "api_key": "unused"}
    config = {
        "model_list": [{"model_name": "chat", "litellm_params": upstream}],
        "general_settings": {"master_key": KEY},
    }
    (home / "config.yaml").write_text(json.dumps(config))
    return [
        _CACHE / "litellm/bin/litellm",
        *("--config", home / "config.yaml", "--host", "127.0.0.1", "--port", port),
    ]


_LAUNCHERS = {
    "direct": (_direct, "/health"),
    "latency-router": (_latency_router, "/ready"),
    LAST_RELEASE: (_latency_router, "/ready"),
    "vllm-router": (_vllm_router, "/health"),
    "litellm": (_litellm, "/health/readiness"),
}


async def _answers(url, path):
    pool = Pool(url)
    try:
        response = await pool.request("GET", path, {}, connect_s=1)
        response.close()
        return response.status == 200
    except UpstreamError:
        return False
    finally:
        pool.close()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
