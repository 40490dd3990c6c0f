"""Posting to an endpoint, over one pool of connections for each event loop."""

from __future__ import annotations

import asyncio
import errno
import io
import os
import ssl
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from anabranch.errors import ModelError
from anabranch.models._endpoint import Endpoint
from anabranch.models._faults import Unreachable, shown
from anabranch.models._protocol import Transient
from anabranch.models._settings import check_url

_CONNECT_SECONDS = 10
_OPEN_FILES = 10_240
_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_Keeper = AsyncGenerator[aiohttp.ClientSession, None]
_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, _Keeper]] = {}


async def _keep(loop: asyncio.AbstractEventLoop) -> _Keeper:
    # A generator, because closing those is the only hook that a loop runs when it shuts down.
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_most_connections()),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    try:
        yield session
    finally:
        _pools.pop(loop, None)
        await session.close()


async def _open_pool(loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    for other in list(_pools):
        # A loop that was closed by hand never shut its generators down.
        if other.is_closed() and (pool := _pools.pop(other, None)):
            await pool[1].aclose()
    keeper = _keep(loop)
    session = await anext(keeper)
    _pools[loop] = session, keeper
    return session


@cache
def _most_connections() -> int:
    """A share of the limit on open files, which leaves enough for stores and sandboxes."""
    if sys.platform == "win32":
        return 0
    import resource

    soft, hard = (
        sys.maxsize if limit < 0 else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(hard, _OPEN_FILES)):
        # The usual soft limits, 256 and 1,024, are less than one wide fan-out needs.
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted, -1 if hard == sys.maxsize else hard)
            )
            soft = wanted
    return soft * 3 // 4


def _proxy(endpoint: Endpoint) -> URL | None:
    if endpoint.loopback:
        return None
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(endpoint.url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    check_url(proxy, f"The proxy in {parts.scheme.upper()}_PROXY or ALL_PROXY")
    return URL(proxy)


def _tls(endpoint: Endpoint) -> ssl.SSLContext | bool:
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    file = next(filter(None, map(os.environ.get, names)), None)
    folder = os.environ.get("SSL_CERT_DIR") or None
    if not endpoint.url.startswith("https:") or not (file or folder):
        return True
    try:
        return _trusting(file, folder)
    except OSError as error:
        raise ModelError(
            f"Cannot read the certificates in {file or folder}: {error}. Check {', '.join(names)}."
        ) from None


@cache
def _trusting(file: str | None, folder: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=file, capath=folder)


class Line:
    """The way to one endpoint. The environment is read once, here."""

    def __init__(self, endpoint: Endpoint, idle_seconds: float) -> None:
        self._endpoint = endpoint
        self._url = URL(endpoint.url)
        self._proxy, self._tls = _proxy(endpoint), _tls(endpoint)
        self._timeout = aiohttp.ClientTimeout(
            total=None, sock_connect=min(_CONNECT_SECONDS, idle_seconds), sock_read=idle_seconds
        )

    async def post(self, body: bytes) -> aiohttp.ClientResponse:
        """Sends a request and waits for its headers. The caller releases the response."""
        loop = asyncio.get_running_loop()
        session = pool[0] if (pool := _pools.get(loop)) else await _open_pool(loop)
        try:
            return await session.post(
                self._url,
                data=body if len(body) < 2**20 else io.BytesIO(body),
                headers=self._endpoint.headers,
                allow_redirects=False,
                proxy=self._proxy,
                ssl=self._tls,
                timeout=self._timeout,
            )
        except _FAULTS as error:
            fault = self._explain(error)
        # Raised out here, so that aiohttp's error, which holds the headers, is not its context.
        raise fault

    async def read(self, response: aiohttp.ClientResponse) -> bytes:
        """The next bytes of a reply, or none at its end."""
        try:
            return await response.content.readany()
        except _FAULTS as error:
            fault = self._explain(error)
        raise fault

    def _explain(self, error: Exception) -> ModelError:
        base, advice = self._endpoint.base, self._endpoint.url_advice
        if self._proxy:
            base += f" through the proxy {self._proxy.host}:{self._proxy.port}"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return ModelError(
                f"The certificate of {base} is not trusted ({shown(error.certificate_error)}). "
                "Set SSL_CERT_FILE to the certificate of its authority."
            )
        if isinstance(error, aiohttp.InvalidURL):
            return ModelError(f"{base} is not a usable URL. {advice}")
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return Unreachable(f"Cannot reach {base} (HTTP {error.status}). Check HTTPS_PROXY.")
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return Unreachable(f"Cannot reach {base} (no connection in time). {advice}")
        if isinstance(error, aiohttp.ClientConnectorError) and error.errno != errno.ECONNRESET:
            cause = error.os_error
            refused = isinstance(cause, ConnectionRefusedError)
            reason = "connection refused" if refused else shown(cause.strerror or cause)
            return Unreachable(f"Cannot reach {base} ({reason}). {advice}")
        if isinstance(error, TimeoutError):
            return Transient(
                f"{base} sent nothing for {self._timeout.sock_read:g} s. If the model is that "
                "slow, raise ab.Model(..., timeout=SECONDS)."
            )
        return Transient(f"The connection to {base} broke ({type(error).__name__}).")
