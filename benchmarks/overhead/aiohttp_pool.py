"""`backends.http`'s interface on aiohttp, to measure what the hand-written client saves.

aiohttp is called directly, as httpx-aiohttp's transport only adds work on top of the same calls.
Everything optional is off: cookies, redirects, default headers, timers and the connection limit.
Errors are not translated, which also favours aiohttp.
"""

from functools import cache, cached_property

import aiohttp
from yarl import URL

_HEADERS = {"user-agent": "latency-router", "content-type": "application/json"}


class AiohttpPool:
    def __init__(self, url, address=None, tls=None):
        self._url_of = cache(URL(url).with_path)

    @cached_property
    def _session(self):
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=("accept", "accept-encoding"),
        )

    async def request(self, method, path, headers, body=b"", *, connect_s):
        response = await self._session.request(
            method,
            self._url_of(path),
            headers=_HEADERS | headers,
            data=body or None,
            allow_redirects=False,
        )
        return AiohttpResponse(response)

    def close(self):
        """Nothing to do: the benchmark kills the process."""


class AiohttpResponse:
    def __init__(self, response):
        self.status = response.status
        self.headers = {name.lower(): value for name, value in response.raw_headers}
        self.read = response.content.readany
        self.close, self.release = response.close, response.release
        self._content = response.content

    async def pump(self, consume):
        read = self.read
        while consume(data := await read()) and data:
            pass

    async def read_all(self, max_bytes, setting=""):
        return await self._content.read()

    def fail(self, error):
        self._content.set_exception(error)
        self.close()
