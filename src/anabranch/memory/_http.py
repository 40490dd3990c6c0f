"""JSON over HTTP for code that blocks. Proxy and certificate settings are the system's."""

from __future__ import annotations

import json
import time
import urllib.request
from collections.abc import Mapping
from functools import cache
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from anabranch._secrets import scrub

_TRANSIENT = {None, 408, 429, 500, 502, 503, 504}


class HttpFault(Exception):
    """A request failed. `status` is None if no answer came."""

    def __init__(self, status: int | None, detail: object) -> None:
        text = " ".join(scrub(str(detail)).split())[:300].rstrip(".")
        super().__init__(f"HTTP {status}, {text}" if status else text)
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to a place that the user did not name."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


@cache
def _opener() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(_NoRedirects)


def call(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: object = None,
    *,
    retries: int = 2,
    timeout: float = 120,
) -> Any:
    """The decoded reply. The request must be safe to repeat."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "User-Agent": "anabranch", **headers}
    attempt = 0
    while True:
        try:
            request = urllib.request.Request(url, data, headers, method=method)
            with _opener().open(request, timeout=timeout) as reply:
                return json.load(reply)
        except HTTPError as error:
            with error:
                fault = HttpFault(error.code, error.read(4000).decode(errors="replace"))
        except json.JSONDecodeError:
            raise HttpFault(200, "but the reply is not JSON") from None
        except ValueError:  # its text would quote the header
            raise HttpFault(None, "the address, the key or the reply is malformed") from None
        except (OSError, HTTPException) as error:
            fault = HttpFault(None, getattr(error, "reason", error))
        if attempt == retries or fault.status not in _TRANSIENT:
            raise fault
        time.sleep(min(0.25 * 3**attempt, 20))
        attempt += 1
