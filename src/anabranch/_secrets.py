"""Values that must reach no store, log, error message or model, and how they are recognised.

A value is hidden once, for the whole process, and then scrubbed from all that is recorded or
raised. Hiding too little leaks a key. Hiding too much is no safer a mistake: with the password
"postgres" hidden, that word is gone from every file, reply and fact. So what counts as a
credential is decided here and nowhere else, by how sure we can be:

- A `Secret` or an API key is declared to be one: `hide`.
- A URL has places for them: `hide_in_url`. A value that its public form shows anyway is no secret.
- A model's headers and settings say so by their names: `hide_in_headers`, `without_credentials`.
- Another program's arguments and variables may hold anything: `hide_suspected`.

Take care in changing a pattern. What is left of a model's settings, a memory's URL and an MCP
server's command goes into digests, so a stored run is reused only while the result is the same.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import parse_qsl, quote, unquote, unquote_plus, urlencode, urlsplit

from anabranch.errors import UsageError

MIN_LENGTH = 8
"""Shorter values, such as the key "x" of a local server, would mangle ordinary text."""
MASK = "[secret]"

URL_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")

# The rest are compiled on use, which keeps `import anabranch` quick.
# People leave a "/" or a "?" in a password unescaped, so this takes more than a URL parser would.
_PASSWORD = r"(?P<user>://[^:/@]*):(?P<password>[^?]*|[^/]*)@"
_PASSWORD_PARAMETER = r"(?:ssl)?password=(.*)"
_LOGIN = r"(?<=://)[^/]*@|[?&]password=[^&]*"
_WEB_ADDRESS = r"(https?://)(?:[^\s/?#]*@)?([^\s/?#'\"]+)[^\s'\"]*"

# A header or a query parameter that was added for a model's server is seldom anything else, so
# a hint anywhere in its name is enough. Other names must end in one: AUTHOR and max_tokens do not.
_HEADER_NAME = r"(?i)auth|key|token|secret|cookie|pass|sig|cred|code"
_SETTING_NAME = (
    r"(?i)authorization|(.*[_-])?(api[_-]?key|secret|password|(access|auth\w*|bearer)[_-]?token)"
)
_ARGUMENT_NAME = (
    r"(?i)(key|token|secret|pass(word|wd)?|auth(orization)?|credentials?|cookie|_pat|sig(nature)?)$"
)
_PUBLIC_HEADER = (
    r"(?i)anthropic-(beta|version)|openai-(beta|organization|project)"
    r"|http-referer|x-title|user-agent"
)
_PLAIN_WORD = r"[A-Za-z][a-z]{0,11}"
_RANDOM_TEXT = r"(?=.*\d)(?=.*[A-Za-z])[\w.=+-]{20,}"

_hidden: tuple[str, ...] = ()


def hide(value: str) -> None:
    """From now on, `scrub` removes this value, also in its JSON and URL spellings."""
    global _hidden
    if len(value) >= MIN_LENGTH and value not in _hidden:
        spellings = {value, json.dumps(value)[1:-1], quote(value, safe="", errors="replace")}
        # Longest first, in case one secret contains another.
        _hidden = tuple(sorted({*_hidden, *spellings}, key=len, reverse=True))


def scrub(text: str) -> str:
    for value in _hidden:
        text = text.replace(value, MASK)
    return text


class Scrubber:
    """Scrubs text that comes in pieces, by keeping back an end that a secret may go on from."""

    def __init__(self) -> None:
        self._kept = ""

    def feed(self, piece: str) -> str:
        """The text that is safe to pass on now."""
        text = self._kept + piece
        cut = len(text)
        # Keeping back the start of one secret may cut through another, which then waits too.
        while (start := _start_of_secret_across(text, cut)) < cut:
            cut = start
        self._kept = text[cut:]
        return scrub(text[:cut])

    def rest(self) -> str:
        """What was kept back, once no more will come."""
        return scrub(self._kept)


def _start_of_secret_across(text: str, cut: int) -> int:
    """Where the first secret begins that does or may yet reach past `cut`; else `cut`."""
    first = cut
    for value in _hidden:
        at = text.find(value[0], max(0, cut - len(value) + 1), first)
        while at >= 0 and not value.startswith(text[at : at + len(value)]):
            at = text.find(value[0], at + 1, first)
        if at >= 0:
            first = at
    return first


def scrub_bytes(data: bytes) -> bytes:
    for value in _hidden:
        data = data.replace(os.fsencode(value), MASK.encode())
    return data


def find_secrets(data: bytes) -> list[tuple[int, int]]:
    """Where each value that `scrub_bytes` would remove starts and ends."""
    present = [re.escape(value) for value in map(os.fsencode, _hidden) if value in data]
    return [found.span() for found in re.finditer(b"|".join(present), data)] if present else []


def scrub_json(value: Any) -> Any:
    if not _hidden:
        return value
    if isinstance(value, str):
        return scrub(value)
    if isinstance(value, dict):
        return {scrub_json(key): scrub_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub_json(item) for item in value]
    return value


def hide_variable(name: str) -> str:
    """The key in an environment variable, now hidden; or "" if it is not set."""
    key = os.environ.get(name, "").strip()
    hide(key)
    return key


def hide_in_url(url: str) -> None:
    """Hides the credentials in the URL of a model, a proxy, a store or a memory."""
    shown = public_url(url)
    for value in _web_credentials(url) if _is_web(url) else _passwords(url):
        if value not in shown:
            hide(value)


def public_url(url: str) -> str:
    """The URL as it may be shown and recorded.

    A web address loses its user and most of its query, since either may be a key. Any other URL
    loses only its passwords: the rest is needed to open the same database again.
    """
    if _is_web(url):
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] == "api-version"])
        return parts._replace(netloc=host, query=query, fragment="").geturl()
    base, _, query = re.sub(_PASSWORD, r"\g<user>@", url, count=1).partition("?")
    kept = [part for part in query.split("&") if part and not re.match(_PASSWORD_PARAMETER, part)]
    return f"{base}?{'&'.join(kept)}" if kept else base


def without_login(url: str) -> str:
    """What is the same in a database's URL whoever logs in. It is for digests, not for use."""
    return re.sub(_LOGIN, "", url)


def only_hosts(text: str) -> str:
    """The text scrubbed, with each web address cut down to its host: the rest may be a token."""
    return re.sub(_WEB_ADDRESS, r"\1\2", scrub(text))


def _is_web(url: str) -> bool:
    try:
        return urlsplit(url).scheme in ("http", "https")
    except ValueError:  # such as a bracket in a password
        return False


def _web_credentials(url: str) -> list[str]:
    parts = urlsplit(url)
    login = unquote(parts.password or parts.username or "")
    return [
        login,
        *(value for name, value in parse_qsl(parts.query) if re.search(_HEADER_NAME, name)),
    ]


def _passwords(url: str) -> list[str]:
    """As they are written, and decoded."""
    written = []
    if login := re.search(_PASSWORD, url):
        written.append(login["password"])
    for part in url.partition("?")[2].split("&"):
        if parameter := re.match(_PASSWORD_PARAMETER, part):
            written.append(parameter[1])
    return [*written, *map(unquote, written)]


def hide_in_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if re.search(_HEADER_NAME, name):
            hide(value)
            hide(_token(value))


def public_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Those that may be recorded: only the ones known to hold no credential."""
    return {name: value for name, value in headers.items() if re.fullmatch(_PUBLIC_HEADER, name)}


def without_credentials(value: Any) -> Any:
    """Hides and leaves out the credentials in JSON, such as the token of a hosted tool."""
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    if not isinstance(value, dict):
        return value
    public = {}
    for name, item in value.items():
        if isinstance(item, str) and re.fullmatch(_SETTING_NAME, name):
            hide(_token(item))
        else:
            public[name] = without_credentials(item)
    return public


def hide_suspected(name: str, value: str) -> None:
    """Hides what looks like a credential in another program's argument, variable or header.

    That is a guess, so a plain word is left alone.
    """
    suspects = []
    is_path_or_flag = value.startswith(("/", "-"))
    if URL_SCHEME.match(value):
        for part in _suspected_parts(value):
            suspects += [part, unquote(part), unquote_plus(part)]
    elif re.search(_ARGUMENT_NAME, name) and not is_path_or_flag:
        suspects = [value.strip(), _token(value.strip())]
    for suspect in suspects:
        if not re.fullmatch(_PLAIN_WORD, suspect):
            hide(suspect)


def _suspected_parts(url: str) -> list[str]:
    front, _, query = url.partition("://")[2].partition("?")
    authority, *segments = front.split("/")
    login = authority.rpartition("@")[0]
    parts = [login.split(":", 1)[-1]]
    parts += [segment for segment in segments if re.fullmatch(_RANDOM_TEXT, segment)]
    for pair in query.split("&"):
        name, _, value = pair.partition("=")
        if re.search(_ARGUMENT_NAME, name) or re.fullmatch(_RANDOM_TEXT, value or name):
            parts.append(value or name)
    return parts


def _token(value: str) -> str:
    """The credential itself in such as "Bearer TOKEN"."""
    return value.rpartition(" ")[2]


class Secret:
    """A value for a tool or a sandbox that is scrubbed from everything recorded.

    `Secret.env("NAME")` reads an environment variable when it is used, so a run that holds one
    can be resumed by another process.
    """

    __slots__ = ("_value", "variable")

    def __init__(self, value: str) -> None:
        if not isinstance(value, str) or len(value) < MIN_LENGTH:
            raise UsageError(
                f"A Secret is text of at least {MIN_LENGTH} characters; a shorter one cannot be "
                "told from ordinary text, so it could not be scrubbed."
            )
        hide(value)
        self._value: str | None = value
        self.variable: str | None = None

    @classmethod
    def env(cls, variable: str) -> Secret:
        """The secret that this environment variable holds."""
        secret: Secret = cls.__new__(cls)
        secret._value = None
        secret.variable = variable
        hide(os.environ.get(variable, ""))
        return secret

    def reveal(self) -> str:
        """The value itself."""
        if self._value is not None:
            return self._value
        if self.variable and (value := os.environ.get(self.variable)):
            return Secret(value).reveal()
        raise UsageError(f"The secret {self.variable} is not set. Set that environment variable.")

    def __repr__(self) -> str:
        return f"Secret.env({self.variable!r})" if self.variable else f"Secret({MASK!r})"

    def __reduce__(self) -> NoReturn:
        raise UsageError("A Secret cannot be pickled or copied. Pass the same object instead.")
