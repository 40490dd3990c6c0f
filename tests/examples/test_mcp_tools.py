import os
import subprocess
import sys

from support import ROOT
from support.mcp_servers import installed
from support.provider import Say, provider  # noqa: F401


def test_the_example_asks_a_real_server(provider):  # noqa: F811
    provider.script = [
        Say(calls=[("get_current_time", '{"timezone": "Asia/Tokyo"}')]),
        Say("Late."),
    ]
    env = {"ANABRANCH_MODEL": "openai:m", "OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "k"}
    env["PATH"] = f"{installed('time')[0].parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, ROOT / "examples/mcp_tools.py"]
    out = subprocess.check_output(command, env={**os.environ, **env}, text=True)
    assert "+09:00" in provider.last["messages"][-1]["content"]
    assert out.endswith("Late.\nReplayed: True\n")
