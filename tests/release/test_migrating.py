"""The peers' code in docs/migrating.md runs, and does what the page says of it.

It needs the environments that `benchmarks/peers/run.py` installs.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support import ROOT
from support.provider import Raw, provider  # noqa: F401

CLAIMS = {
    "openrath": """
said = [row.payload["content"] for row in result.chunk_table.rows]
assert said.count("Tabs or spaces?") == 2, said
start = Session.from_user_message("Hi")
assert start.to("local") is start
""",
    "langgraph": """
    calls = []
    model = type("Counting", (), {"invoke": lambda self, _: calls.append(1) or ("ai", "Again.")})()
    (old,) = [state for state in graph.get_state_history(thread) if state.next == ("draft",)]
    graph.invoke(None, old.config)
    assert calls == [1]
    fork = graph.update_state(old.config, {"messages": [("user", "It is urgent.")]})
    assert len(graph.get_state(fork).values["messages"]) == 2
    assert len(graph.get_state(old.config).values["messages"]) == 1

from langchain.agents import create_agent
from langchain_core.messages import convert_to_openai_messages
from langgraph.func import entrypoint, task
from langgraph.types import CachePolicy, Send

assert convert_to_openai_messages(result["messages"]) == [
    {"role": "user", "content": "Where is my parcel?"},
    {"role": "assistant", "content": "An answer."},
]
""",
}


@pytest.mark.parametrize("peer", CLAIMS)
def test_the_peers_code(peer, provider, tmp_path):  # noqa: F811
    pythons = sorted(Path.home().glob(f".cache/peer-bench/venvs/{peer}-*/bin/python"))
    if not pythons:
        pytest.skip("Run benchmarks/peers/run.py to install the peers.")
    page = (ROOT / "docs/migrating.md").read_text()
    (code,) = re.findall(f'title="needs {peer}"\n(.*?)```', page, re.S)
    message = {"role": "assistant", "content": "An answer."}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    provider.answer = lambda _: Raw({"id": "c", "created": 0, "model": "m", "choices": choices})
    url = f"{provider.url}/v1"
    settings = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "x", "LANGSMITH_TRACING": "false"}
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "DO_NOT_TRACK": "1", **settings}
    command = [pythons[-1], "-c", code + CLAIMS[peer]]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "An answer.\n"), done.stderr
