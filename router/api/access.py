"""Authentication by bearer token or `x-api-key`.

With no keys set, only cross-site requests are refused.
"""

import ipaddress
from datetime import UTC, datetime
from urllib.parse import urlsplit

from router.api.asgi import RequestHeaders
from router.config.keys import UTC_FORMAT, KeyConfig, hash_key
from router.config.schema import Config
from router.errors import ApiError


class KeyExpired(ApiError):
    def __init__(self, key_name: str, expires: datetime) -> None:
        message = f"The key expired at {expires:{UTC_FORMAT}}. Ask for a new one."
        super().__init__(401, code="expired_api_key", message=message)
        self.key_name = key_name


class Access:
    """The keys of one config."""

    def __init__(self, config: Config) -> None:
        # Keys are looked up by hash, to prevent timing attacks.
        self._keys = {
            sha256: (name, key) for name, key in config.keys.items() for sha256 in key.hashes
        }
        # Not `self._keys`, which is empty if the only key's file has never been readable.
        self._needs_key = bool(config.keys)
        self._server = config.server
        self._hosts = {name.lower() for name in config.server.allowed_hosts}

    def authenticate(self, headers: RequestHeaders) -> tuple[str, KeyConfig | None]:
        """The caller's key and its name. Both are empty where no keys are set."""
        if not self._needs_key:
            self._refuse_other_sites(headers)
            return "", None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        # Anthropic's clients can send both, and one may be left over from another service.
        given = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        if not (tokens := [token.strip() for token in given if token.strip()]):
            message = "Send a key in the header `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(401, "missing_api_key", message)
        expired = None
        for token in tokens:
            if found := self._keys.get(hash_key(token)):
                name, key = found
                if not key.expires or datetime.now(UTC) < key.expires:
                    return found
                expired = KeyExpired(name, key.expires)
        message = "The key is not one of this gateway's `keys`."
        raise expired or ApiError(401, "invalid_api_key", message)

    def is_key(self, text: str) -> bool:
        return hash_key(text.encode()) in self._keys

    def require_admin(self, headers: RequestHeaders) -> None:
        _, key = self.authenticate(headers)
        if key and not key.admin:
            raise ApiError(403, "admin_key_required", "This route needs a key with `admin: true`.")

    def _refuse_other_sites(self, headers: RequestHeaders) -> None:
        server = self._server
        host = headers.get(b"host", b"").decode("latin-1").lower()
        # Browsers send this with every POST, and other callers with none.
        origin = headers.get(b"origin", b"").decode("latin-1").lower()
        unlisted_page = origin and origin not in server.cors_origins
        if unlisted_page and origin.partition("://")[2] != host:
            raise ApiError(
                403,
                "origin_not_allowed",
                "With no keys set, another site's page may not call the gateway. "
                "Name its origin in server.cors_origins, or set keys.",
            )
        # DNS rebinding: a site can point its name at 127.0.0.1 to pass as same-origin. This is
        # checked even with `allow_no_keys`, because a container's port is often on loopback.
        if (unlisted_page or not server.allow_no_keys) and not self._is_own_name(host):
            raise ApiError(
                403,
                "host_not_allowed",
                "With no keys set, the gateway answers only to localhost and to IP addresses. "
                "Add this host name to server.allowed_hosts, or set keys.",
            )

    def _is_own_name(self, host: str) -> bool:
        if host.startswith("127.0.0.1:"):
            return True
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
            if name.rpartition(".")[2] != "localhost" and name not in self._hosts:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
