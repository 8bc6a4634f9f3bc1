"""Whose fault a rejection is: the request's, or the backend's. No I/O.

A backend that rejects a request is not taken at its word. One other endpoint is asked for a second
opinion: if that rejects it too, the request is at fault, and if that serves it, the first one is.
`Health` has what an endpoint's earlier rejections showed.
"""

from typing import NamedTuple

from backends.errors import Filtered, UpstreamError
from router.fleet.health import Health
from router.policy.types import EndpointSpec


class FailedAttempt(NamedTuple):
    endpoint: EndpointSpec
    error: UpstreamError
    health: Health
    sent_at: float


class Rejection:
    """The rejection that a request's caller is told of, unless another endpoint serves it."""

    def __init__(self, failure: FailedAttempt) -> None:
        self.failure = failure
        # Another backend served the last request that this endpoint rejected.
        self.is_doubted = failure.health.rejects_wrongly
        # The request itself is at fault, so no other endpoint is tried.
        self.is_final = False

    def gives_way_to(self, later: FailedAttempt) -> bool:
        return self.is_doubted or isinstance(later.error, Filtered)

    @property
    def is_likely_right(self) -> bool:
        """One that nobody has checked is believed, unless its endpoint seems to reject all."""
        return self.is_final or not self.failure.health.may_reject_all

    def is_believed(self, now: float) -> bool | None:
        """For when no other backend could be asked. `None` if other requests are about to show."""
        health = self.failure.health
        if self.is_doubted or health.rejects_wrongly:
            return False
        return None if health.is_rejecting(now) and health.is_working(now) else True
