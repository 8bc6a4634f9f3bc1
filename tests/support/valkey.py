"""A real Valkey or Redis on a loopback port, which keeps nothing across a restart unless told."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time

import pytest
import redis

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")

needs_valkey = pytest.mark.skipif(
    not PROGRAM, reason="needs valkey-server or redis-server: see .ci/tools/valkey.sh"
)

_DELETE_MATCHING = """
for _, pattern in ipairs(ARGV) do
  for _, key in ipairs(redis.call('KEYS', pattern)) do redis.call('DEL', key) end
end
"""


class Valkey:
    def __init__(self, *options, host="127.0.0.1", port=0):
        with socket.create_server((host, port)) as probe:
            self.host, self.port = probe.getsockname()
        self.url = f"redis://{host}:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, decode_responses=True)
        self._options = options

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        self._directory.cleanup()

    def start(self):
        command = [PROGRAM, "--bind", self.host, "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [*command, *self._options], cwd=self._directory.name, stdout=subprocess.DEVNULL
        )
        while True:
            assert self.process.poll() is None, "the store did not start"
            with socket.socket() as probe:
                if probe.connect_ex((self.host, self.port)) == 0:
                    return
            time.sleep(0.005)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def lose(self, *kinds):
        """Delete the gateways' keys of these kinds, such as `spend`, all at once."""
        patterns = [f"latency-router:v?:{kind}*" for kind in kinds]
        self.client.eval(_DELETE_MATCHING, 0, *patterns)

    def freeze(self):
        """It keeps its connections open, and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
