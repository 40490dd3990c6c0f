"""MCP servers for the tests: third-party ones, one made with the SDK, and one that misbehaves.

As a script: `raw MODE` serves stdio by hand, and `http FD` or `sse FD` serves with the SDK.
"""

import json
import os
import sys
import time

PNG = "iVBORw0KGgo="
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "raw", "version": "1"},
}


def installed(name):
    """The command of a third-party server: time, git or filesystem."""
    from support import TOOLS, need

    home = TOOLS / "mcp-servers"
    need((home / "bin/node").exists(), "mcp-servers")
    if name == "filesystem":
        return [home / "bin/node", home / "node_modules/.bin/mcp-server-filesystem"]
    return [home / f"bin/mcp-server-{name}"]


def raw(mode="plain"):
    return [sys.executable, "-S", __file__, "raw", mode]


def _tools(mode, cursor):
    def tool(name, **schema):
        return {
            "name": name,
            "description": f"Does {name}.",
            "inputSchema": {"type": "object", **schema},
        }

    if mode == "paged":
        return (
            {"tools": [tool("second")]} if cursor else {"tools": [tool("first")], "nextCursor": "2"}
        )
    if mode == "stuck":
        return {"tools": [tool("first")], "nextCursor": "same"}
    if mode == "endless":
        return {"tools": [tool("first")], "nextCursor": f"{cursor}+"}
    if mode == "odd":
        names = ["a.b", "a/b", "1st", "x" * 100, "x" * 99 + "y", "größe", "expand"]
        return {"tools": [*map(tool, names), tool("broken", properties={"a": {"$ref": "#/no"}})]}
    pay = tool("pay", properties={"amount": {"type": "integer"}}, required=["amount"])
    names = ["list_issues", "pid", "env", "picture", "data", "fail", "die", "hang", "grow"]
    return {"tools": [pay, *map(tool, names), *[tool("grown")] * (mode == "grown")]}


def _call(name, args, mode):
    if name == "die":
        sys.exit("out of memory")
    if name == "data" and args.get("bare"):
        return {"structuredContent": {"a": 1}}
    if name == "data":
        return {"content": [], "structuredContent": {"a": 1}}
    texts = {"pid": str(os.getpid()), "env": json.dumps(dict(os.environ))}
    content = [{"type": "text", "text": texts.get(name, f"{mode} {name} {json.dumps(args)}")}]
    content += [{"type": "image", "data": PNG, "mimeType": "image/png"}] * (name == "picture")
    return {"content": content, "isError": name == "fail"}


def _serve_raw(mode):
    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

    if mode == "crash":
        sys.exit(f"Bad token {os.environ.get('API_TOKEN')}")
    if mode == "banner":
        print("Starting up...", flush=True)
    for request in map(json.loads, sys.stdin if mode != "mute" else ()):
        method, params = request["method"], request.get("params") or {}
        if "id" not in request or params.get("name") == "hang":
            continue
        if method == "initialize":
            send(id=request["id"], result=HELLO)
        elif method == "tools/list":
            send(id=request["id"], result=_tools(mode, params.get("cursor")))
        elif method == "tools/call":
            if params["name"] == "grow":
                mode = "grown"
                send(method="notifications/tools/list_changed")
            send(id=request["id"], result=_call(params["name"], params["arguments"], mode))
        else:
            send(id=request["id"], error={"code": -32601, "message": "No such method"})
    if mode in ("stubborn", "mute"):
        time.sleep(100)


def http_app(transport, token):
    """An SDK server that wants a token, in a header or in the query."""
    from mcp.server.mcpserver import MCPServer
    from starlette.responses import PlainTextResponse

    server = MCPServer("adder", log_level="CRITICAL")

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    app = server.sse_app() if transport == "sse" else server.streamable_http_app()

    async def guarded(scope, receive, send):
        shown = repr([scope.get("headers"), scope.get("query_string")])
        allowed = scope["type"] != "http" or token in shown
        await (app if allowed else PlainTextResponse("No.", 401))(scope, receive, send)

    return guarded


if __name__ == "__main__":
    if sys.argv[1] == "raw":
        _serve_raw(sys.argv[2])
    else:
        import uvicorn

        app = http_app(sys.argv[1], os.environ["TOKEN"])
        uvicorn.run(app, fd=int(sys.argv[2]), log_level="critical")
