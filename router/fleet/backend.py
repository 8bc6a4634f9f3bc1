"""One entry under `backends`, and its endpoints: listed, followed through DNS, or launched."""

import asyncio
import logging
import socket
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import count
from time import monotonic
from urllib.parse import urlsplit

from backends import groq
from backends.kinds import KINDS
from backends.launch import supervise
from backends.tasks import keep_running
from backends.upstream import Target, Upstream
from router.config.schema import BackendConfig, LaunchConfig
from router.fleet.endpoint import Endpoint
from router.policy.policy import Policy

log = logging.getLogger(__name__)

DNS_INTERVAL_S = 2.0
# Settings that can change while the endpoints, and a launched server, run on.
_CHANGED_IN_PLACE = frozenset(
    {"price", "context_tokens", "max_output_tokens", "max_in_flight", "watts"}
    | {"spend_usd", "rate", "drain", "scale"}
)


class Backend:
    def __init__(
        self,
        name: str,
        config: BackendConfig,
        policy: Policy,
        removed: list[Endpoint],
        on_models_changed: Callable[[], None],
        before: "Backend | None" = None,
    ) -> None:
        """`removed` is the fleet's list of endpoints that have left it, and may still be busy.

        `before` is the backend of this name that a reload is replacing.
        """
        self.name = name
        self.config = config
        self.endpoints: dict[str, Endpoint] = {}
        # The configured model, or else the one that its endpoints were found to serve.
        self.model_id: str | None = config.model or (before.model_id if before else None)
        # Until its first endpoint has answered, a model that was found is only provisional.
        self._is_settled: bool = bool(before and before._is_settled)
        # An endpoint has listed that id, so the others are expected to.
        self._id_is_listed = False
        # Runs the local server or follows DNS.
        self._task: asyncio.Task[None] | None = None
        self._policy = policy
        self._removed = removed
        self._on_models_changed = on_models_changed
        self._resolved = asyncio.Event()

        urls = urls_of(config)
        if config.dns:
            self._task = keep_running(f"looks up {name}", partial(self._follow_dns, urls[0]))
            return
        self._resolved.set()
        self._set_endpoints([connect(config, url) for url in urls])
        if config.launch:
            launch = partial(self._launch, config.launch, urls[0])
            self._task = keep_running(f"runs backend {name}", launch)

    @property
    def model_names(self) -> list[str]:
        """What it serves, as far as is known. Only with `one_model: false` can it be several."""
        if self.config.one_model and self.model_id:
            return [self.model_id]
        return list(dict.fromkeys(it.model_name for it in self.endpoints.values() if it.spec))

    @property
    def why_down(self) -> str:
        reasons = (endpoint.down_error.summary for endpoint in self.endpoints.values())
        return next(reasons, "has no address in DNS")

    def discovered(self, besides: Container[str] = ()) -> Endpoint | None:
        """Any endpoint that has been discovered. Those of one model serve it in the same way."""
        for endpoint in self.endpoints.values():
            if endpoint.spec and endpoint.name not in besides:
                return endpoint
        return None

    def base_of(self, adapter: str) -> str | None:
        """The first model that has it. On another, an adapter of that name is another model."""
        return next(
            (it.model_name for it in self.endpoints.values() if adapter in it.adapters), None
        )

    def endpoints_without(self, model: str, adapter: str | None) -> dict[str, str]:
        """The discovered endpoints that cannot answer for this model, and why."""
        if self.config.one_model and not adapter:
            return {}
        found = [endpoint for endpoint in self.endpoints.values() if endpoint.spec]
        if adapter:
            base, why = self.base_of(adapter), f"has not loaded the adapter {adapter}"
            return {
                it.name: why
                for it in found
                if not (adapter in it.adapters and it.model_name == base)
            }
        # Where it only stands in for another backend, it does so with its first model.
        wanted = model if model in self.model_names else self.model_id or self.name
        return {it.name: f"serves {it.model_name}" for it in found if it.model_name != wanted}

    def close(self, drain_s: float) -> asyncio.Task[None] | None:
        """Take it out of the fleet now. The task ends when all that it started has stopped."""
        endpoints = list(self.endpoints.values())
        self._set_endpoints([])
        self._resolved.set()
        if self._task and self.config.launch:
            return asyncio.create_task(_stop_server(self._task, endpoints[0], drain_s))
        if self._task:
            self._task.cancel()
        return self._task

    def update(self, config: BackendConfig) -> bool:
        """Take a new config in place if its endpoints can run on, and say whether it did."""
        changed = {name for name, value in config if getattr(self.config, name) != value}
        needs_price = config.kind == "groq" and "price" in changed and config.price is None
        only_relisted = set() if config.dns or config.launch else {"url"}
        if needs_price or changed - _CHANGED_IN_PLACE - only_relisted:
            return False
        self.config = config
        if "url" in changed:
            self._set_endpoints([connect(config, url) for url in urls_of(config)])
        for endpoint in self.endpoints.values():
            endpoint.configure(config)
        return True

    async def wait_for_discovery(self) -> bool:
        """Wait until each endpoint is discovered or has failed once. False if all already had."""
        waited = not self._resolved.is_set()
        await self._resolved.wait()
        for endpoint in list(self.endpoints.values()):
            waited |= not endpoint.tried.is_set()
            await endpoint.tried.wait()
        return waited

    def _set_endpoints(self, upstreams: Sequence[Upstream]) -> None:
        """Have exactly these servers. One that it had before keeps its name and its flights."""
        servers = {(it.url, it.target.address): it for it in upstreams}
        for gone in [it for it in self.endpoints.values() if it.server not in servers]:
            gone.close()
            self._removed.append(gone)
        earlier = {it.server: it for it in self._removed if it.backend == self.name}
        earlier |= {it.server: it for it in self.endpoints.values()}
        taken = {it.name for it in earlier.values() if it.server in servers or it.health.flights}

        self.endpoints = {}
        for position, (server, upstream) in enumerate(servers.items(), start=1):
            endpoint = earlier.get(server)
            if endpoint is None or endpoint.removed:
                name = (
                    endpoint.name
                    if endpoint
                    else self._new_name(upstream, position, len(servers), taken)
                )
                taken.add(name)
                endpoint = self._start_endpoint(name, upstream, endpoint)
            self.endpoints[endpoint.name] = endpoint
        self._choose_model()

    def _new_name(self, upstream: Upstream, position: int, total: int, taken: set[str]) -> str:
        if upstream.target.address:
            return f"{self.name}@{upstream.target.address}"
        if total == 1 and self.name not in taken:
            return self.name
        # The bare name counts as number 1.
        numbers = count(max(position, 2) if self.name in taken else position)
        return next(name for number in numbers if (name := f"{self.name}#{number}") not in taken)

    def _start_endpoint(self, name: str, upstream: Upstream, before: Endpoint | None) -> Endpoint:
        endpoint = Endpoint(
            name, self.name, self.config, upstream, self._policy, self._choose_model
        )
        if before:
            endpoint.health.flights, endpoint.listed = before.health.flights, before.listed
        self._removed[:] = [it for it in self._removed if it.name != name]
        return endpoint

    def _choose_model(self, just_listed: Endpoint | None = None) -> None:
        """With none configured it is the first endpoint's. That holds while any still lists it."""
        endpoints, before = list(self.endpoints.values()), (self.model_id, self._id_is_listed)
        holds = self._is_settled and any(it.lists(self.model_id) for it in endpoints)
        if not (self.config.model or holds):
            self.model_id = next(filter(None, (it.own_model_id for it in endpoints)), self.model_id)
        if just_listed:
            # Addresses from DNS have no order.
            self._is_settled |= just_listed is endpoints[0] or self.config.dns
            self._id_is_listed |= any(it.lists(self.model_id) for it in endpoints)

        all_change = (self.model_id, self._id_is_listed) != before
        for endpoint in endpoints:
            if endpoint is just_listed or (all_change and endpoint.has_answered):
                # Of a server with no list, nothing says that it has its neighbours' model.
                shared = self.model_id if self.config.one_model and endpoint.listed else None
                endpoint.adopt(self.config.model or shared, self._id_is_listed)
        self._on_models_changed()

    async def _follow_dns(self, url: str) -> None:
        host = urlsplit(url).hostname or ""
        known: set[str] = set()
        while True:
            try:
                addresses = await resolve(host)
            except (OSError, UnicodeError):
                # A resolver that fails says nothing about the servers, so they stay.
                if not self._resolved.is_set():
                    log.warning("Backend %s: %s does not resolve yet.", self.name, host)
            else:
                if addresses != known:
                    known = addresses
                    self._set_endpoints([connect(self.config, url, it) for it in sorted(known)])
            finally:
                self._resolved.set()
            await asyncio.sleep(DNS_INTERVAL_S)

    async def _launch(self, launch: LaunchConfig, url: str) -> None:
        parts = urlsplit(url)
        command = [*launch.program(), launch.model]
        command += ["--host", parts.hostname or "", "--port", str(parts.port or 80)]
        if self.config.model:
            command += ["--served-model-name", self.config.model]
        # In the environment, as any user of the machine can read a command line.
        key = self.config.api_key
        env = {"VLLM_API_KEY": key.get_secret_value()} if key else {}
        await supervise(self.name, [*command, *launch.args], env | launch.env)


async def _stop_server(supervisor: asyncio.Task[None], endpoint: Endpoint, drain_s: float) -> None:
    """Stop a launched server once its answers in progress have ended."""
    give_up_at = monotonic() + drain_s
    while endpoint.health.flights and monotonic() < give_up_at:
        await asyncio.sleep(0.05)
    supervisor.cancel()
    await asyncio.wait([supervisor])


def connect(config: BackendConfig, url: str, address: str | None = None) -> Upstream:
    target = Target(
        url=url,
        address=address,
        api_key=config.api_key.get_secret_value() if config.api_key else None,
        google_auth=config.auth == "google",
        tls=config.tls.files(),
        pass_fields=frozenset(config.pass_fields),
        prefill=config.prefill,
        rules=config.field_rules(),
    )
    return KINDS[config.kind](target)


def urls_of(config: BackendConfig) -> tuple[str, ...]:
    if config.url:
        return config.url
    if config.launch is None:
        return (groq.DEFAULT_URL,)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return (f"http://127.0.0.1:{probe.getsockname()[1]}",)


async def resolve(host: str) -> set[str]:
    """A host's addresses. A pod with one of each family counts once, by its IPv4 address."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4 = {str(address[0]) for family, *_, address in found if family == socket.AF_INET}
    return ipv4 or {str(address[0]) for *_, address in found}
