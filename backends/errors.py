"""How an upstream call fails, sorted by what the gateway should do next.

UpstreamError
├── Rejected        it says that the request is at fault: ask one other backend
│   └── Filtered    it refuses the content: tell the caller
├── Unsuited        this backend cannot take this request: try another
│   ├── TooLong     ... one with a longer context
│   ├── NoAdapter   ... one that has loaded its LoRA adapter
│   └── Unsupported it lacks a feature, which counts as a failure if another serves it
├── Busy            full or rate-limited: try another, and put this one in cooldown
└── Broken          try another, and count it against this one's health
    ├── Unreachable nothing was sent
    ├── Blocked     it serves nothing until the operator sees to the account or the deployment
    ├── WrongModel  it lists another model than the one wanted
    └── TimedOut
"""


class UpstreamError(Exception):
    """The summary is the gateway's text and is safe to log. The upstream's `detail` is not."""

    code = "backend_failed"

    def __init__(
        self,
        summary: str,
        *,
        status: int | None = None,
        detail: str = "",
        param: str | None = None,
        code: str | None = None,
        upstream_code: str = "",
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        # Set when the upstream itself reported the error.
        self.status = status
        self.detail = detail
        self.param = param
        self.code = code or self.code
        # The upstream's own identifier for the error. It is for the log, and not for callers.
        self.upstream_code = upstream_code
        self.retry_after_s = retry_after_s


class Rejected(UpstreamError):
    code = "backend_rejected"


class Filtered(Rejected):
    code = "content_filter"


class Unsuited(UpstreamError):
    code = "no_backend_can_serve"


class TooLong(Unsuited):
    code = "context_length_exceeded"


class NoAdapter(Unsuited):
    code = "model_not_found"


class Unsupported(Unsuited):
    pass


class Busy(UpstreamError):
    code = "backend_busy"


class Broken(UpstreamError):
    pass


class Unreachable(Broken):
    code = "backend_unreachable"


class Blocked(Broken):
    pass


class WrongModel(Broken):
    pass


class TimedOut(Broken):
    code = "backend_timeout"
