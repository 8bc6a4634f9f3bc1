"""A backend's URL, from whichever form of it was typed."""

import re
from urllib.parse import urlsplit

_CHAT_ROUTE = "/chat/completions"


def api_root(url: str, bare_host_path: str) -> str:
    """The URL that `/chat/completions` follows. A full URL with a path before that is as given."""
    as_given = _before_chat_route(url)
    if as_given and urlsplit(as_given).path:
        return as_given
    return versioned_root(url, bare_host_path)


def other_root(url: str, bare_host_path: str) -> str | None:
    """The root to try if the server has nothing under `api_root`.

    Only a full URL with no version has one. `/llm/chat/completions` may be the real route, or may
    stand for `/llm/v1/chat/completions`.
    """
    readings = {_before_chat_route(url), versioned_root(url, bare_host_path)}
    return next(filter(None, readings - {api_root(url, bare_host_path)}), None)


def versioned_root(url: str, bare_host_path: str = "/v1") -> str:
    """The root with a version added if it has none. All forms of one URL give the same."""
    url = url.rstrip("/").removesuffix(_CHAT_ROUTE)
    path = urlsplit(url).path
    if not path:
        return url + bare_host_path
    return url if re.search(r"/v\d\w*(/|$)", path) else f"{url}/v1"


def _before_chat_route(url: str) -> str | None:
    url = url.rstrip("/")
    return url.removesuffix(_CHAT_ROUTE) if url.endswith(_CHAT_ROUTE) else None


def is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdigit()
