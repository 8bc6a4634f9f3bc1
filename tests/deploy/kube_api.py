"""A real kube-apiserver and its etcd, on loopback. It checks objects, and runs no pod."""

import json
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.deploy.support import attempt, run

_START_S = 120


@contextmanager
def kube_api(directory):
    """Gives the start of a kubectl command that reaches it."""
    store, peer, api = (f"127.0.0.1:{port}" for port in _free_ports(3))
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (directory / "kubeconfig").touch()
    run("openssl", "genrsa", "-out", directory / "accounts.key", "2048")
    commands = {
        "etcd": [
            f"--listen-client-urls=http://{store}",
            f"--advertise-client-urls=http://{store}",
            f"--listen-peer-urls=http://{peer}",
            f"--initial-advertise-peer-urls=http://{peer}",
            f"--initial-cluster=default=http://{peer}",
        ],
        "kube-apiserver": [
            f"--etcd-servers=http://{store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={api.partition(':')[2]}",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            f"--service-account-issuer=https://{api}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
        ],
    }
    kubectl = [
        "kubectl",
        f"--kubeconfig={directory / 'kubeconfig'}",
        f"--cache-dir={directory / 'cache'}",
        f"--server=https://{api}",
        f"--certificate-authority={directory / 'apiserver.crt'}",
        f"--token={token}",
    ]
    with ExitStack() as stack:
        log = stack.enter_context((directory / "log").open("a+"))
        servers = []
        for program, flags in commands.items():
            server = subprocess.Popen([program, *flags], cwd=directory, stdout=log, stderr=log)
            servers.append(stack.enter_context(server))
            stack.callback(server.kill)
        deadline = time.monotonic() + _START_S
        while attempt(*kubectl, "get", "--raw=/readyz").returncode:
            alive = all(server.poll() is None for server in servers)
            assert alive and time.monotonic() < deadline, (directory / "log").read_text()
            time.sleep(0.5)
        yield kubectl


def define_kind(kubectl, group, kind, version="v1"):
    """Makes a custom kind known. Only its metadata is checked: its `spec` may hold anything."""
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    only = {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [only],
        },
    }
    run(*kubectl, "create", "--validate=false", "--filename=-", input=json.dumps(definition))
    run(*kubectl, "wait", "--for=condition=Established", f"crd/{plural}.{group}")


def helm_for(kubectl):
    """The start of a helm command that reaches the same server."""
    given = dict(flag.split("=", 1) for flag in kubectl[1:])
    return [
        "helm",
        f"--kubeconfig={given['--kubeconfig']}",
        f"--kube-apiserver={given['--server']}",
        f"--kube-ca-file={given['--certificate-authority']}",
        f"--kube-token={given['--token']}",
    ]


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
