"""How this machine reaches the network: its proxies, certificates and package indexes.

A command with the network needs them, but not the files that hold them, where passwords are too.
So the few settings are read from pip's and npm's files, and passed as variables.
"""

from __future__ import annotations

import configparser
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from anabranch._secrets import hide_in_url

_PROXIES = """
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY PIP_PROXY NPM_CONFIG_PROXY NPM_CONFIG_HTTPS_PROXY
    NPM_CONFIG_NOPROXY
""".split()  # noqa: SIM905
_CERTIFICATES = """
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS PIP_CERT
    GIT_SSL_CAINFO CARGO_HTTP_CAINFO NPM_CONFIG_CAFILE
""".split()  # noqa: SIM905
_INDEXES = """
    PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST UV_INDEX_URL UV_DEFAULT_INDEX UV_NATIVE_TLS
    UV_SYSTEM_CERTS NPM_CONFIG_REGISTRY COREPACK_NPM_REGISTRY GOPROXY
""".split()  # noqa: SIM905
_PIP_FILES = (
    "/etc/xdg/pip/pip.conf",
    "/etc/pip.conf",
    "~/.pip/pip.conf",
    "~/Library/Application Support/pip/pip.conf",
    "~/.config/pip/pip.conf",
)


def network_settings() -> tuple[dict[str, str], list[str]]:
    """The variables, and the paths of the certificates that they name."""
    configured = _pip_settings() | _npm_settings()
    overridden = {name.upper() for name in os.environ}
    given = {name: value for name, value in configured.items() if name not in overridden}
    # In a new home folder, each would ask its index about itself at every install.
    variables = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "NPM_CONFIG_UPDATE_NOTIFIER": "false"}
    paths = []
    for name, value in (given | os.environ).items():
        if name.upper() in _PROXIES:
            hide_in_url(value)
            variables[name] = value
        elif name.upper() in _CERTIFICATES and os.path.exists(path := os.path.expanduser(value)):
            variables[name] = os.path.realpath(path)
            paths.append(variables[name])
        elif name.upper() in _INDEXES and "@" not in value and "file:" not in value:
            # An index's password may also allow publishing. `inherit` passes one on.
            variables[name] = " ".join(value.split())
    return variables, paths


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for path in (*_PIP_FILES, os.environ.get("PIP_CONFIG_FILE", "")):
        with suppress(configparser.Error, UnicodeError):
            parser.read(os.path.expanduser(path), encoding="utf-8")
    sections = [parser[name] for name in ("global", "install") if name in parser]
    return {_variable("PIP", key): value for each in sections for key, value in each.items()}


def _npm_settings() -> dict[str, str]:
    files = [Path("/etc/npmrc"), Path("~/.npmrc").expanduser()]
    if node := shutil.which("node"):
        files.insert(0, Path(node).resolve().parent.parent / "etc/npmrc")
    settings = {}
    for file in files:
        with suppress(OSError):
            text = file.read_text(errors="replace")
            for key, value in re.findall(r"^ *([\w-]+) *= *(.*?) *$", text, re.MULTILINE):
                settings[_variable("NPM_CONFIG", key)] = value.strip("\"'")
    return settings


def _variable(prefix: str, key: str) -> str:
    return f"{prefix}_{key.upper().replace('-', '_')}"
