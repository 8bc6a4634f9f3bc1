"""Checking the proxy and TLS files that a config's backends would use, without connecting."""

from collections.abc import Iterator

from backends.groq import DEFAULT_URL as GROQ_URL
from backends.http.failures import BadSetting
from backends.http.proxy import proxy_for
from backends.http.tls import Tls, validate_files
from router.config.document import KeyPath
from router.config.paths import shown_path
from router.config.schema import BackendConfig, Config


def https_urls(backend: BackendConfig) -> list[str]:
    urls = backend.url or ([GROQ_URL] if backend.kind == "groq" else [])
    return [url for url in urls if url.lower().startswith("https:")]


def network_problems(config: Config) -> list[tuple[KeyPath, str]]:
    """A variable that no backend would use is no problem, and a bad one is reported once."""
    problems: dict[KeyPath, str] = {}
    for name, backend in config.backends.items():
        for error in _bad_settings(backend):
            key: KeyPath = tuple(error.setting.split("."))
            if key[0] == "tls":
                key = ("backends", name, *key)
            problems[key] = error.problem + shown_path(error.path)
    return list(problems.items())


def _bad_settings(backend: BackendConfig) -> Iterator[BadSetting]:
    tls, urls = backend.tls.files(), https_urls(backend)
    if (tls.ca or tls.cert or tls.key) and not urls:
        yield BadSetting("tls", "has no effect, as url is not https://; change one of them")
    elif tls.key and not tls.cert:
        yield BadSetting("tls.key", "needs its certificate; add tls.cert")
    for url in urls:
        try:
            proxy = None if backend.dns else proxy_for(url)
            validate_files(tls)
            if proxy and proxy.uses_tls:
                validate_files(Tls())
        except BadSetting as error:
            yield error
