"""The serve command."""

from __future__ import annotations

import argparse
import ipaddress
import os
import re
import secrets

from anabranch import _plugins, _secrets, _text_input
from anabranch._bridge import wait
from anabranch._cli import cluster, inputs, placing
from anabranch._cli.commands import Args, Commands, add_upgrade_flag
from anabranch._cli.loading import add_deps_flag, add_parameters_flag, load_deps, load_flow
from anabranch._cli.output import note
from anabranch.errors import UsageError

_VARIABLE = "ANABRANCH_TOKEN"
_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{16,512}")
_MAKE_ONE = "Make one with: openssl rand -hex 24"


def register(commands: Commands) -> None:
    parser = commands.add("serve", serve, "run a workflow for HTTP clients", run=False, json=False)
    add = parser.add_argument
    add("flow", metavar="FLOW", help="file.py:Name or module:Name")
    add_parameters_flag(parser)
    add("--host", default="127.0.0.1", help="any but loopback needs a token (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    add("--token-file", metavar="FILE", help=f"bearer tokens, one a line (default: ${_VARIABLE})")
    add("--name", help="the start of its runs' ids (default: from FLOW and where that is)")
    add("--model", help="for agents that name none, such as openai:gpt-5")
    placing.add_flags(parser)
    add(
        "--budget",
        metavar="NAME=LIMIT",
        type=inputs.limit,
        action="append",
        help="limit each run's tokens, requests, cost (US dollars) or seconds",
    )
    for flag, default, meaning in (
        ("--max-runs", 256, "runs at once"),
        ("--max-body", 10 << 20, "bytes in a request"),
        ("--grace", 20, "seconds that runs get to end when it is stopped"),
    ):
        add(flag, metavar="N", type=_whole, default=default, help=f"{meaning} (default: {default})")
    add_deps_flag(parser)
    cluster.add_flag(parser)
    add_upgrade_flag(parser)
    parser.set_defaults(prompt=None, prompt_file=None, files=None)


def _whole(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise argparse.ArgumentTypeError(f"give a whole number, not {text!r}")
    return int(text)


def _tokens(args: Args) -> list[str]:
    # Taken out, so that no command that the workflow runs inherits it.
    text = os.environ.pop(_VARIABLE, None)
    place = _VARIABLE
    if args.token_file is not None:
        text = _text_input.read_file(args.token_file)
        place = args.token_file
    if text is None:
        return []
    tokens = [line.strip() for line in text.splitlines() if line.strip()]
    if not tokens or not all(map(_TOKEN.fullmatch, tokens)):
        raise UsageError(
            f"{place} must hold tokens, one a line, each of 16 to 512 letters, digits and "
            f"-._~+/=. {_MAKE_ONE}"
        )
    return tokens


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # a name, which may lead anywhere
        return False


def serve(args: Args) -> None:
    given = _tokens(args)
    host = "127.0.0.1" if args.host == "localhost" else args.host
    if not given and not _is_loopback(host):
        raise UsageError(
            f"{host!r} is not a loopback address, so serving on it needs a token. "
            f"Set {_VARIABLE}, or give --token-file. {_MAKE_ONE}"
        )
    if args.deps is not None and args.temporal is not None:
        raise UsageError("deps cannot travel to a cluster. Give --deps to each worker instead.")
    if not (args.max_runs and args.max_body):
        raise UsageError("--max-runs and --max-body are above zero.")
    with _plugins.extra("web", "The service"):
        from anabranch._serve.supervisor import Supervisor
        from anabranch._serve.terms import Terms
        from anabranch._web import guards, server
        from anabranch._web.service import create_service

    tokens = given or [secrets.token_urlsafe(24)]
    for token in tokens:
        _secrets.hide(token)
    frontend = None if args.temporal is None else cluster.frontend_at(args.temporal)
    terms = Terms(
        flow=load_flow(args.flow, args.parameters),
        store=args.store,
        name=args.name,
        model=inputs.model(args),
        budget=inputs.budget(args, None),
        sandbox=placing.sandbox(args),
        cluster=frontend,
        max_runs=args.max_runs,
        upgrade=args.upgrade,
        deps=load_deps(args.deps),
    )
    supervisor = Supervisor(terms)
    place = f"[{host}]" if ":" in host else host
    # With a token of the operator's, a proxy in front may pass on a name of its own.
    hosts = None if given else (*guards.LOOPBACK, place)
    app = create_service(
        supervisor, tokens=tokens, hosts=hosts, max_body=args.max_body, grace=args.grace
    )
    # What cannot be reached should fail here, and not in every request.
    args.store.run("-")
    if frontend is not None:
        wait(frontend.connect())
    with server.listen(host, args.port) as listener:
        note(f"Serving {args.flow} as {supervisor.ids.name}, from {args.store.url}. Ctrl-C stops.")
        address = f"http://{place}:{listener.getsockname()[1]}/"
        print(address if given else f"{address}?token={tokens[0]}", flush=True)
        server.serve(app, listener)
