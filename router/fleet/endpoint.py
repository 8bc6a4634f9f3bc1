"""One server in the fleet: following its list of models, and polling its gauges for the policy."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import inf
from time import monotonic

from backends.errors import Broken, Rejected, TimedOut, Unreachable, UpstreamError, WrongModel
from backends.features import Features
from backends.models import UpstreamModel
from backends.tasks import keep_running
from backends.types import EngineLoad, Price, Quota
from backends.upstream import Upstream
from router.config.schema import BackendConfig
from router.fleet.health import Health
from router.policy.policy import Policy
from router.policy.types import EndpointSpec
from router.record import EndpointState, EndpointStatus, Slowdown

log = logging.getLogger(__name__)

_LOAD_INTERVAL_S = 0.5
# In a large fleet, idle engines are read less often: this many a second, up to this interval.
_IDLE_READS_PER_S, _MAX_IDLE_LOAD_INTERVAL_S = 150, 3.0
# A model, its adapters or its price can change under a running gateway, and /metrics can appear.
_LIST_INTERVAL_S, _HOSTED_LIST_INTERVAL_S, _MIN_LIST_INTERVAL_S = 5.0, 60.0, 0.1
_FIRST_RETRY_S, _MAX_RETRY_S = 0.25, 5.0
_WARNING_INTERVAL_S = 60.0
# In reply to a poll: its key is no longer taken, or a proxy cannot reach it.
_DOWN_STATUSES = (401, 502, 503, 504)


class Endpoint:
    def __init__(
        self,
        name: str,
        backend: str,
        config: BackendConfig,
        upstream: Upstream,
        policy: Policy,
        on_listed: Callable[["Endpoint"], None],
    ) -> None:
        """`on_listed` is called with each new list of models, and must then call `adopt`."""
        self.name = name
        self.backend = backend
        self.config = config
        self.upstream = upstream
        self.health = Health()
        # `None` until the server has been discovered, and while it serves another model.
        self.spec: EndpointSpec | None = None
        self.down_error: UpstreamError = Broken("has not answered yet")
        # Set once discovery has succeeded, or has failed for the first time.
        self.tried = asyncio.Event()
        self.has_answered = False
        # Its latest list of models. It is empty if the server has no way to say.
        self.listed: list[UpstreamModel] = []
        self.adapters: set[str] = set()
        self.quota: Quota | None = None
        self.removed = False
        # As the server described it, without the overrides in the config.
        self._model: UpstreamModel | None = None
        self._list_now = asyncio.Event()
        self._next_listing = asyncio.Event()
        self._load: EngineLoad | None = None
        self._poll_answered_at = self._poll_failed_at = -inf
        self._poll_error: UpstreamError | None = None
        # The least time that a typical answer from this model has been predicted to take.
        self._fastest_answer_s = inf
        self._policy = policy
        self._on_listed = on_listed
        self._logged_state: EndpointState = "up"
        self._warned_at: dict[str, float] = {}
        self.configure(config)
        self._watcher = keep_running(f"watches backend {name}", self._watch)

    @property
    def server(self) -> tuple[str, str | None]:
        """What stays the same across reloads: its URL and, with `dns`, its address."""
        return self.upstream.url, self.upstream.target.address

    @property
    def model_name(self) -> str:
        """A Vertex endpoint has no id for its model."""
        return self.upstream.model.id or self.backend

    @property
    def own_model_id(self) -> str | None:
        """The model that it serves when asked for none in particular."""
        with suppress(UpstreamError):
            return self.upstream.find_model(self.listed, None).id or None
        return None

    @property
    def is_hosted(self) -> bool:
        """An API's models seldom change, and each look at them may count against its limits."""
        metered = bool(self.spec and self.spec.price.metered)
        return self.config.kind == "groq" or (self.config.kind == "openai" and metered)

    def lists(self, model_id: str | None) -> bool:
        return any(model.id == model_id for model in self.listed)

    def close(self) -> None:
        """Take it out of the fleet. Attempts in flight run on."""
        self.removed, self._load = True, None
        self._watcher.cancel()
        self.tried.set()
        if self.spec:
            self._policy.remove(self.name)
        self.upstream.close()

    def configure(self, config: BackendConfig) -> None:
        """Take a config that names the same server and model."""
        self.config = config
        self.health.draining = config.drains(*self.server)
        if self._model:
            self._join(self._model)

    def adopt(self, model_id: str | None, must_list: bool) -> None:
        """Serve this model or, given none, its own. If it has another, it leaves rotation."""
        try:
            model = self.upstream.find_model(self.listed, model_id)
            if must_list and len(self.listed) == 1 and not self.lists(model.id):
                raise WrongModel(f"does not serve {model.id}; it offers {self.listed[0].id}")
            self._join(model)
        except UpstreamError as error:
            if isinstance(error, WrongModel) and self.spec:
                self._policy.remove(self.name)
                self.spec = self._model = self._load = None
            self._note_down(error)
        self.adapters = self.upstream.adapters(self.listed) if self.spec else set()

    async def list_again(self) -> None:
        """Ask for its models now, and wait until it has answered or failed."""
        self._list_now.set()
        await self._next_listing.wait()

    def note_answer(self, sent_at: float) -> None:
        self.health.answered(sent_at, monotonic())
        if self._logged_state != "up":
            self._log_state()

    def note_failure(self, error: UpstreamError, features: Features) -> None:
        """Call it after `RetryState.failed`, which tells `health` if the endpoint is at fault."""
        self._log_state(error)
        if self.health.fails_for(features, monotonic()):
            text = "keeps failing requests with %s: it %s. Those go elsewhere if they can."
            self.warn(text, ", ".join(sorted(features)) or "plain chat", error.summary)
        if self.health.may_reject_all and not self.health.rejects_wrongly:
            self.warn("%s, and has served none of its last few requests.", _with_code(error))
        if error.status == 404 or isinstance(error, Unreachable):
            # It may have lost an adapter, or be starting again with another model.
            self._list_now.set()

    def note_wrong_rejection(self, error: UpstreamError, by: str, features: Features) -> None:
        if isinstance(error, Rejected):
            self.warn("%s to a request that backend %s then served.", _with_code(error), by)
        self.note_failure(error, features)

    def warn(self, text: str, *values: object) -> None:
        """For what can happen with every request: each text is logged once a minute at most."""
        if (now := monotonic()) > self._warned_at.get(text, -inf) + _WARNING_INTERVAL_S:
            self._warned_at[text] = now
            log.warning(f"Backend %s {text}", self.name, *values)

    def status(self, now: float) -> EndpointStatus:
        state, why = self._state(now)
        checked_at = max(self._heard_at, self._poll_failed_at, self.health.failed_at)
        return EndpointStatus(
            name=self.name,
            backend=self.backend,
            kind=self.config.kind,
            upstream_model=self.upstream.model.id if self.spec else None,
            price=self.spec.price if self.spec else None,
            watts=self.config.watts,
            state=state,
            why="" if state == "up" else why,
            in_flight=len(self.health.flights),
            load=self._load,
            quota=self.quota,
            healthy=state in ("up", "resting") or (state == "half_open" and self._is_back),
            checked_s_ago=now - checked_at if self.spec and checked_at > -inf else None,
            slowdown=self._slowdown(now),
        )

    @property
    def _heard_at(self) -> float:
        """When it last answered a poll or a request."""
        return max(self._poll_answered_at, self.health.answered_at)

    @property
    def _is_back(self) -> bool:
        return self.health.was_unreachable and self._heard_at > self.health.opened_at

    def _state(self, now: float) -> tuple[EndpointState, str]:
        """Polls add to what is reported, but not to routing: a hung engine still answers them."""
        health = self.health
        if self.removed or health.draining:
            why = "was removed from the fleet" if self.removed else health.why
            return "draining" if health.flights else "drained", why
        if not self.spec:
            return "down", self.down_error.summary
        state = health.state(now)
        is_silent = self._poll_failed_at > self._heard_at and not health.is_working(now)
        if self._poll_error and is_silent and state != "open":
            return "down", self._poll_error.summary
        if state in ("open", "half_open") and health.answered_at > health.opened_at:
            return state, "is answering again, and gets more requests with each answer"
        if state in ("open", "half_open") and self._is_back:
            return state, "is reachable again, and its next requests are its trial"
        return state, health.why

    def _slowdown(self, now: float) -> Slowdown | None:
        """Statuses are read every second, which is often enough to see it at its fastest."""
        speed = self._policy.speed_of(self.name) if self.spec and not self.removed else None
        if speed is None or speed.observed_at is None:
            return None
        answer_s = speed.typical_answer_s
        if speed.is_settled:
            self._fastest_answer_s = min(self._fastest_answer_s, answer_s)
        if self._fastest_answer_s == inf:
            return None
        return Slowdown(max(answer_s / self._fastest_answer_s, 1.0), now - speed.observed_at)

    def _log_state(self, error: UpstreamError | None = None) -> None:
        state = self.health.state(monotonic())
        if state == self._logged_state or state not in ("open", "up"):
            return
        self._logged_state = state
        if state == "open":
            why = _with_code(error) if error else self.health.why
            log.warning("Backend %s %s. It is out of rotation.", self.name, why)
        else:
            log.info("Backend %s is back in full rotation.", self.name)

    async def _watch(self) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            self._list_now.clear()
            listing, self._next_listing = self._next_listing, asyncio.Event()
            answered = await self._list_models()
            self.tried.set()
            listing.set()

            listed_at = monotonic()
            # A connection that is refused counts against no API's limits.
            is_unreachable = isinstance(self._poll_error, Unreachable)
            if self.spec and (answered or (self.is_hosted and not is_unreachable)):
                wait_s = _HOSTED_LIST_INTERVAL_S if self.is_hosted else _LIST_INTERVAL_S
                retry_s = _FIRST_RETRY_S
            else:
                wait_s, retry_s = retry_s, min(2 * retry_s, _MAX_RETRY_S)
            await (self._follow_load(listed_at + wait_s) if self.spec else asyncio.sleep(wait_s))
            await asyncio.sleep(max(listed_at + _MIN_LIST_INTERVAL_S - monotonic(), 0))

    async def _list_models(self) -> bool:
        """Whether the server answered."""
        asked_at = monotonic()
        try:
            models = await self.upstream.list_models()
            self._poll_error = None
            if models is not None or self.upstream.withholds_models:
                self._poll_answered_at = monotonic()
            listed = models or self.listed
            if listed != self.listed or not self.spec:
                self.listed, self.has_answered = listed, True
                self._on_listed(self)
        except UpstreamError as error:
            self._note_down(error)
            self._note_failed_poll(error, asked_at)
        except Exception as error:
            # Requests wait on `tried`, so nothing that a server sends may end this task.
            self._note_down(Broken(f"gave an unreadable model list ({type(error).__name__})"))
        else:
            return True
        return False

    def _join(self, model: UpstreamModel) -> None:
        spec = self._describe(model)
        if self.spec is None and self.tried.is_set():
            log.info("Backend %s is up, with model %s.", self.name, model.id)
        elif self._model and self._model.id != model.id:
            log.warning("Backend %s now serves %s, not %s.", self.name, model.id, self._model.id)
        if not (self._model and self._model.id == model.id):
            self._fastest_answer_s = inf
        self._model = model
        if spec != self.spec:
            self.spec = spec
            self._policy.add(spec, self.health)

    def _describe(self, found: UpstreamModel) -> EndpointSpec:
        """What the config says wins over what the server said."""
        config, upstream = self.config, self.upstream
        price = config.price.price() if config.price else found.price
        if price is None and config.kind == "groq":
            raise Broken(f"lists no price for {found.id}; set its price")
        model = upstream.model = replace(
            found,
            context_tokens=config.context_tokens or found.context_tokens,
            max_output_tokens=config.max_output_tokens or found.max_output_tokens,
        )
        # The config's limits are not sent, so a server with a higher one can write that much.
        most_tokens = max(it.max_output_tokens or it.context_tokens or 0 for it in (found, model))
        return EndpointSpec(
            name=self.name,
            backend=self.backend,
            kind=config.kind,
            price=price or Price(),
            identity=f"{config.kind} {' '.join(filter(None, self.server))} {model.id}",
            context_tokens=model.context_tokens,
            max_output_tokens=upstream.default_max_tokens or most_tokens or None,
            max_in_flight=config.max_in_flight,
            clamps_max_tokens=config.clamp_max_tokens,
        )

    def _note_down(self, error: UpstreamError) -> None:
        # While a server has the right model, only its answers to requests take it out of rotation.
        if self.spec:
            return
        if error.summary != self.down_error.summary and not self.health.draining:
            log.warning("Backend %s %s. It will be tried again.", self.name, error.summary)
        self.down_error = error

    def _note_failed_poll(self, error: UpstreamError, asked_at: float) -> None:
        """It is dated by its start, so that an answer which came meanwhile outweighs it."""
        if isinstance(error, Unreachable | TimedOut) or error.status in _DOWN_STATUSES:
            self._poll_error, self._poll_failed_at = error, asked_at
        else:
            self._poll_error = None

    async def _follow_load(self, until: float) -> None:
        while (now := monotonic()) < until and not self._list_now.is_set():
            try:
                self._load = await self.upstream.read_load()
                has_gauges = self._load is not None
            except UpstreamError as error:
                self._load = None
                has_gauges = (error.status or 500) >= 500
                # Any other failure may be that of /metrics alone.
                if isinstance(error, Unreachable):
                    self._note_failed_poll(error, now)
            self._note_sleep(bool(self._load and self._load.asleep))
            if self._load:
                # vLLM gives its gauges without a key, so they cannot show that ours is taken again.
                if not (self._poll_error and self._poll_error.status == 401):
                    self._poll_answered_at = monotonic()
                self._policy.observe_load(self.name, self._load, monotonic())
            with suppress(TimeoutError):
                async with asyncio.timeout(self._load_interval_s if has_gauges else until - now):
                    await self._list_now.wait()

    @property
    def _load_interval_s(self) -> float:
        if self.health.flights or not self._load or self._load.running or self._load.waiting:
            return _LOAD_INTERVAL_S
        idle_s = self._policy.endpoint_count / _IDLE_READS_PER_S
        return min(max(idle_s, _LOAD_INTERVAL_S), _MAX_IDLE_LOAD_INTERVAL_S)

    def _note_sleep(self, asleep: bool) -> None:
        if asleep and not self.health.asleep:
            log.warning("Backend %s is asleep. It is out of rotation.", self.name)
        elif self.health.asleep and not asleep:
            log.info("Backend %s is no longer asleep.", self.name)
        self.health.asleep = asleep


def _with_code(error: UpstreamError) -> str:
    code = error.upstream_code
    return f"{error.summary}, with code {code}" if code else error.summary
